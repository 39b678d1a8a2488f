"""Any transformers model with a head that a task can use, behind our Transformer's methods.

It pads, and it computes whole logits, which stand where our models have final states.
"""

import inspect
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

import torch
from pydantic import BaseModel, ConfigDict, PositiveInt
from torch import Tensor, nn

from seqmill.nn.batch import ModelOutput, PackedBatch, PackedSequences
from seqmill.nn.layout import Layout
from seqmill.nn.logits import as_output
from seqmill.nn.loss import cross_entropy
from seqmill.nn.packed import Memory
from seqmill.nn.recompute import Recomputable
from seqmill.utils.errors import InputError
from seqmill.utils.extras import require

HeadKind = Literal["seq2seq", "causal", "masked", "scoring"]
AUTO_CLASSES: dict[HeadKind, str] = {
    "seq2seq": "AutoModelForSeq2SeqLM",
    "causal": "AutoModelForCausalLM",
    "masked": "AutoModelForMaskedLM",
    "scoring": "AutoModelForSequenceClassification",
}
# Keys by which a configuration can name code, or a kernel to fetch.
_NAMES_CODE = re.compile(r"auto_map|custom_pipelines|.*_implementation.*|.*kernel_config.*")
_DROPOUT = re.compile(r".*(dropout(_rate|_prob)?|pdrop|layerdrop)")


class HfConfig(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    kind: HeadKind
    library: dict[str, Any]  # The model's own `config.json`.
    vocab_size: PositiveInt
    max_length: PositiveInt
    bounded: bool  # Whether further training cannot raise `max_length`.
    width: PositiveInt
    tied: dict[str, str]  # From a parameter's other names to its first.
    dropout: float | None = None  # Replaces every rate that the model has.


def without_code(settings: Any) -> Any:
    if not isinstance(settings, dict):
        return settings
    return {k: without_code(x) for k, x in settings.items() if not _NAMES_CODE.fullmatch(k)}


def transformers_config(settings: dict[str, Any]) -> Any:
    hf = require("transformers", f"a {settings.get('model_type')} model", "transformers")
    hf.logging.disable_progress_bar()
    return hf.AutoConfig.for_model(**without_code(settings))


def tied_names(model: nn.Module) -> dict[str, str]:
    first = {parameter: name for name, parameter in model.named_parameters()}
    every = model.named_parameters(remove_duplicate=False)
    return {name: first[parameter] for name, parameter in every if name != first[parameter]}


class HfModel(Recomputable):
    """Its state holds a tied parameter once."""

    def __init__(self, config: HfConfig) -> None:
        super().__init__()
        self.config, settings = config, transformers_config(config.library)
        settings.get_text_config().vocab_size = config.vocab_size
        if config.dropout is not None:
            _set_dropout(settings, config.dropout)
            _set_dropout(settings.get_text_config(), config.dropout)
        auto = getattr(require("transformers", "it", "transformers"), AUTO_CLASSES[config.kind])
        self.inner: Any = auto.from_config(settings, trust_remote_code=False, dtype=torch.float32)
        # transformers decides from the weights, and not the settings, whether some are tied.
        for name in tied_names(self.inner).keys() | config.tied.keys():
            owner, _, field = name.rpartition(".")
            value = self.inner.get_parameter(config.tied.get(name, name))
            value = value if name in config.tied else nn.Parameter(value.detach().clone())
            setattr(self.inner.get_submodule(owner), field, value)
        if (output := self.inner.get_output_embeddings()) is not None:
            as_output(output)
        self.accepts = set(inspect.signature(self.inner.forward).parameters)
        self.register_state_dict_post_hook(_drop_tied)
        self.register_load_state_dict_pre_hook(_repeat_tied)

    def enable_recompute(self) -> None:
        if not self.inner.supports_gradient_checkpointing:
            raise InputError(
                f"train.recompute: transformers has none for {type(self.inner).__name__}"
            )
        newer = getattr(self.inner, "activation_checkpointing_enable", None)
        (newer or self.inner.gradient_checkpointing_enable)()

    def forward(self, batch: PackedBatch) -> ModelOutput:
        """Run the model on a padded copy of the batch. Its logits stand as the final states."""
        layout = batch.layout
        inputs = _padded(batch.tokens, layout)
        if batch.source is not None:
            memory = self.encode(batch.source)
            inputs = {f"decoder_{name}": value for name, value in inputs.items()}
            inputs |= _reading(memory.layout.grid(memory.states), memory.layout.real)
        is_decoder = self.config.kind in ("seq2seq", "causal")
        if is_decoder:
            inputs["use_cache"] = False
        with _seeded(layout.dropout_keys, site=int(is_decoder)):
            logits = self.inner(**inputs).logits
        cells = layout.cell_of_token if batch.rows is None else layout.cell_of_token[batch.rows]
        logits = logits.flatten(0, 1).index_select(0, cells)
        if batch.targets is None:
            return ModelOutput(logits, {})
        loss = cross_entropy(logits, batch.targets, batch.label_smoothing)
        return ModelOutput(logits, {"targets": loss})

    def encode(self, source: PackedSequences) -> Memory:
        """Run the encoder alone, for the decoder to attend to."""
        with _seeded(source.layout.dropout_keys, site=0):
            output = self.inner.get_encoder()(**_padded(*source))
        return Memory(_packed(output.last_hidden_state, source.layout), source.layout)

    def _run_classifier(
        self, batch: PackedBatch, with_hidden_states: bool
    ) -> tuple[Tensor, list[Tensor]]:
        """Run a sequence classifier on a padded copy of the batch, for a subclass's `forward`.

        Returns `[sequences, labels]` logits in fp32 and, on request, each layer's packed states.
        """
        layout = batch.layout
        inputs = _padded(batch.tokens, layout)
        if layout.segments is not None and self.config.library.get("type_vocab_size", 0) > 1:
            inputs["token_type_ids"] = layout.grid(layout.segments)
        with _seeded(layout.dropout_keys, site=0):
            output = self.inner(**inputs, output_hidden_states=with_hidden_states)
        layers = [_packed(states, layout) for states in output.hidden_states or ()]
        return output.logits.float(), layers

    def hidden_states(self, sequences: PackedSequences) -> list[Tensor]:
        """Return the `[tokens, width]` states of the embeddings and of each block."""
        output = self.inner.base_model(**_padded(*sequences), output_hidden_states=True)
        return [_packed(states, sequences.layout) for states in output.hidden_states]

    def log_probs(self, states: Tensor) -> Tensor:
        """Turn the logits that `forward` returns into log-probabilities in fp32."""
        return states.float().log_softmax(1)

    def cross_attention(self, batch: PackedBatch) -> None:
        """Return None, since transformers' fused attention keeps no weights."""

    def start_decoding(self, memory: Memory | None, prompts: PackedSequences) -> "HfDecoderState":
        """Begin generating. The first step must be given each prompt's last token."""
        return HfDecoderState(self, memory, *prompts)


class HfDecoderState:
    """A `DecoderState`. A model without the usual KV cache rereads its text at each step."""

    def __init__(
        self, model: HfModel, memory: Memory | None, tokens: Tensor, layout: Layout
    ) -> None:
        self._model, self._past = model, None
        self._memory = [memory.layout.grid(memory.states), memory.layout.real] if memory else []
        # Padding goes first, so that every prompt ends in the last column.
        order = layout.real.to(torch.uint8).argsort(dim=1, stable=True)
        self._tokens = layout.grid(tokens).gather(1, order)[:, :-1]
        self._real = layout.real.gather(1, order)[:, :-1]

    def step(self, tokens: Tensor) -> Tensor:
        self._tokens = torch.cat((self._tokens, tokens[:, None]), 1)
        self._real = nn.functional.pad(self._real, (0, 1), value=True)
        new = slice(None) if self._past is None else slice(-1, None)
        inputs: dict[str, Any] = {"input_ids": self._tokens[:, new]}
        inputs["attention_mask"] = self._real.long()
        if self._memory:
            inputs = {f"decoder_{name}": x for name, x in inputs.items()} | _reading(*self._memory)
        positions = (self._real.cumsum(1) - 1).clamp_min(0)[:, new]
        cache = "cache" if "cache" in self._model.accepts else "past_key_values"  # By version.
        optional = {"position_ids": positions, cache: self._past, "logits_to_keep": 1}
        inputs |= {name: x for name, x in optional.items() if name in self._model.accepts}
        found = self._model.inner(**inputs, use_cache=cache in inputs)
        self._past = found.get(cache)
        return self._model.log_probs(found.logits[:, -1])

    def select(self, hypotheses: Tensor, sentences: Tensor | None) -> None:
        if sentences is not None or len(hypotheses) != len(self._tokens):
            self._memory = [x[hypotheses] for x in self._memory]
        self._tokens, self._real = self._tokens[hypotheses], self._real[hypotheses]
        if self._past is not None:
            self._past.reorder_cache(hypotheses)


def _set_dropout(settings: Any, rate: float) -> None:
    """Whole layers are never dropped more often than they were."""
    for name, value in settings.to_dict().items():
        if _DROPOUT.fullmatch(name) and type(value) in (int, float):
            setattr(settings, name, min(rate, value) if name.endswith("layerdrop") else rate)


def _padded(tokens: Tensor, layout: Layout) -> dict[str, Any]:
    return {"input_ids": layout.grid(tokens), "attention_mask": layout.real.long()}


def _packed(grid: Tensor, layout: Layout) -> Tensor:
    return grid.flatten(0, 1).index_select(0, layout.cell_of_token)


def _reading(states: Tensor, real: Tensor) -> dict[str, Any]:
    outputs = require("transformers.modeling_outputs", "it", "transformers")
    return {"encoder_outputs": outputs.BaseModelOutput(states), "attention_mask": real.long()}


@contextmanager
def _seeded(dropout_keys: Tensor | None, site: int) -> Iterator[None]:
    """Make the model's own dropout a function of the micro-batch, so that a run resumes exactly."""
    if dropout_keys is None:
        yield
        return
    with torch.random.fork_rng([dropout_keys.device] if dropout_keys.is_cuda else []):
        torch.manual_seed((int(dropout_keys[0]) + site) % 2**63)
        yield


def _drop_tied(model: HfModel, state: dict[str, Tensor], prefix: str, _: Any) -> None:
    for name in model.config.tied:
        del state[f"{prefix}inner.{name}"]


def _repeat_tied(model: HfModel, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    for name, first in model.config.tied.items():
        state[f"{prefix}inner.{name}"] = state[f"{prefix}inner.{first}"]

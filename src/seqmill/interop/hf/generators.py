"""Exporting encoder-decoders and causal language models to transformers."""

from abc import abstractmethod
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from seqmill.data.tokenizers.base import JsonTokenizer
from seqmill.data.tokenizers.piece_table import PieceTable
from seqmill.interop.base import GeneratorExporter
from seqmill.interop.hf.base import TransformersExporter
from seqmill.interop.hf.tokenizer_files import Template, write_hub_tokenizer, write_new_tokenizer
from seqmill.tasks.common.search import banned_ids
from seqmill.tasks.common.transformer import HubTransformerTask
from seqmill.tasks.seq2seq.predictor import Seq2SeqPredictor
from seqmill.tasks.seq2seq.template import LANGUAGE_TAG, PREFIX_KEY, tag_token
from seqmill.utils.files import read_json, write_json

_FAIRSEQ_PAD = 1  # M2M100 and FSMT count positions from the padding's id, so it must be this.


class _TransformersGeneratorExporter(TransformersExporter, GeneratorExporter):
    """The export of a model that transformers' `generate` runs."""

    _typed_prefix = ""  # What a user of the export must type before each text.

    def write(self, folder: Path) -> None:
        """Write the model, and a `generation_config.json` if it has generation settings."""
        super().write(folder)
        if generation := self._generation_config():
            write_json(folder / "generation_config.json", generation)

    @abstractmethod
    def _generation_config(self) -> dict[str, Any]:
        """Return the content of `generation_config.json`, or nothing to write no such file."""

    def _check_tokenizer(self, text: str, source: list[int], target: list[int]) -> None:
        """Raise unless the exported tokenizer encodes and decodes as the model's own does."""
        known = [token for token in target if token != self.tokenizer.unk]
        expected = self.tokenizer.decode(known)
        decoded = self._hf_tokenizer.decode(
            known, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        if "".join(decoded.split()) != "".join(expected.split()):
            raise self._disagreement(f"its tokenizer writes {decoded!r} for {expected!r}", text)
        hf_ids = self._hf_tokenizer(self._typed_prefix + text)["input_ids"]
        self._check_ids(text, hf_ids, self._predictor.model_input(source, self._options))

    def _generate_greedily(self, limit: int, **inputs: Tensor) -> list[int]:
        """Return the new tokens of a greedy search by seqmill's rules, and not the export's own."""
        self._hf_model.generation_config = self._hf.GenerationConfig(
            max_new_tokens=limit,
            min_new_tokens=1,
            suppress_tokens=self._banned_ids(),
            **self._special_token_ids(),
        )
        prompt_length = inputs.get("decoder_input_ids", inputs["input_ids"]).shape[1]
        output = self._hf_model.generate(**inputs)[0, prompt_length:].tolist()
        return [token for token in output if token != self.tokenizer.eos]

    def _hf_inputs(self, text: str) -> dict[str, Tensor]:
        """Return the exported tokenizer's `[1, tokens]` ids and attention mask for a text."""
        encoded = self._hf_tokenizer([self._typed_prefix + text], return_tensors="pt")
        return {name: encoded[name] for name in ("input_ids", "attention_mask")}

    def _banned_ids(self) -> list[int]:
        """Return the ids that seqmill never generates."""
        return sorted(set(banned_ids(self.tokenizer, self.model)) - {self.tokenizer.eos})

    def _write_new_tokenizer(self, folder: Path, roles: dict[str, int], single: Template) -> None:
        """Write a tokenizer that, like seqmill's, reads a typed special token as plain text."""
        write_new_tokenizer(
            folder,
            self.tokenizer,
            roles,
            single,
            model_max_length=self.task.config.max_length,
            split_special_tokens=True,
        )


class Seq2SeqExporter(_TransformersGeneratorExporter):
    """The export of an encoder-decoder, for `AutoModelForSeq2SeqLM`."""

    _predictor: Seq2SeqPredictor

    def __init__(self, task: HubTransformerTask, model: Any) -> None:
        super().__init__(task, model)
        tokenizer = self.tokenizer
        self._template = self._predictor.template(self._options)
        tag_id = self._template.source_tag
        self._source_tag = "" if tag_id is None else tokenizer.source.pieces([tag_id])[0]
        self._typed_prefix = self._template.prefix
        if self._source_tag.startswith(">>") and not isinstance(tokenizer, JsonTokenizer):
            # Marian's tokenizer looks for its tag in the text.
            self._typed_prefix = f"{self._source_tag} {self._template.prefix}"
        if tokenizer.source is not tokenizer and tokenizer.is_pretokenized:
            raise ValueError("no transformers tokenizer has two dictionaries without SentencePiece")
        if not self._provenance and self._model_type in ("m2m_100", "fsmt"):
            if _FAIRSEQ_PAD not in tokenizer.special_ids - {tokenizer.eos}:
                raise ValueError(
                    f"its classes pad with id {_FAIRSEQ_PAD}, which this tokenizer needs itself"
                )
            self._pad = _FAIRSEQ_PAD

    def write(self, folder: Path) -> None:
        """Write the model, and record its source prefix in `config.json`."""
        super().write(folder)
        settings = read_json(folder / "config.json")
        if self._template.prefix or PREFIX_KEY in settings:
            write_json(folder / "config.json", settings | {PREFIX_KEY: self._template.prefix})

    def usage(self) -> str:
        """Return Python for the model card, which sets `output` from `text` and `folder`."""
        text = f"{self._typed_prefix!r} + text" if self._typed_prefix else "text"
        return (
            f"{self._loading_code()}"
            f'ids = model.generate(**tokenizer([{text}], return_tensors="pt"))\n'
            "output = tokenizer.decode(ids[0], skip_special_tokens=True)\n"
        )

    def _exported_log_probs(self, text: str, target: list[int]) -> list[float]:
        """Return transformers' log-probabilities of the target and EOS, given the source text."""
        ids = torch.tensor([[*self._template.prompt, *target, self.tokenizer.eos]])
        inputs = self._hf_inputs(text)
        logits = self._hf_model(**inputs, decoder_input_ids=ids[:, :-1], use_cache=False).logits
        return _last_log_probs(logits[0], ids[0], len(target) + 1)

    def _exported_greedy(self, text: str, limit: int) -> list[int]:
        """Return the ids that transformers decodes greedily for a source text."""
        prompt = torch.tensor([self._template.prompt])
        return self._generate_greedily(limit, **self._hf_inputs(text), decoder_input_ids=prompt)

    def _special_token_ids(self) -> dict[str, int]:
        """Return the padding, BOS, EOS and decoder-start ids, by transformers' names."""
        return {
            "pad_token_id": self._pad,
            "bos_token_id": self._template.start,
            "eos_token_id": self.tokenizer.eos,
            "decoder_start_token_id": self._template.start,
        }

    def _generation_config(self) -> dict[str, Any]:
        """Return a hub model's own settings or else seqmill's search, forcing any target tag."""
        target_tag = self._template.target_tag
        forced = {} if target_tag is None else {"forced_bos_token_id": target_tag}
        if self._provenance and (self._provenance.generation or not forced):
            return self._provenance.generation | forced
        # No target tag is suppressed, so that `forced_bos_token_id` can ask for any language.
        languages = self.task.stored.framing.target_tags
        allowed = {self.tokenizer.id_of(tag_token(tag), tag) for tag in languages} | {target_tag}
        return {
            "num_beams": 5,
            "early_stopping": True,
            "max_length": self.task.config.max_length,
            "min_length": len(self._template.prompt) + 1,
            **self._special_token_ids(),
            "suppress_tokens": [token for token in self._banned_ids() if token not in allowed],
            **forced,
        }

    def _write_tokenizer(self, folder: Path) -> None:
        """Write a hub model's own tokenizer if it can add the source tag, and else a new one."""
        tokenizer = self.tokenizer
        source_tag = self._template.source_tag
        is_piece_table = isinstance(tokenizer, PieceTable)
        special_tokens = tokenizer.pieces(sorted(tokenizer.special_ids))
        language_tags = [token for token in special_tokens if LANGUAGE_TAG.fullmatch(token)]
        if self._provenance and len(language_tags) > 1:
            # M2M100's tokenizer calls the language of the tag `__de__` just `de`.
            language = self._source_tag.strip("_") if is_piece_table else self._source_tag
            write_hub_tokenizer(folder, tokenizer, src_lang=language)
        elif is_piece_table or (
            self._provenance and tokenizer.special_token_template()[0] == source_tag
        ):
            write_hub_tokenizer(folder, tokenizer)
        else:
            eos = self._template.eos
            single: Template = ["$A", eos] if source_tag is None else [source_tag, "$A", eos]
            self._write_new_tokenizer(folder, {"pad": self._pad, "eos": eos}, single)


class CausalLmExporter(_TransformersGeneratorExporter):
    """The export of a causal language model, for `AutoModelForCausalLM`."""

    def usage(self) -> str:
        """Return Python for the model card, which sets `output` from `text` and `folder`."""
        return (
            f"{self._loading_code()}"
            'inputs = tokenizer([text], return_tensors="pt")\n'
            "ids = model.generate(**inputs, max_new_tokens=64)\n"
            "output = tokenizer.decode(ids[0], skip_special_tokens=True)\n"
        )

    def _exported_log_probs(self, text: str, target: list[int]) -> list[float]:
        """Return transformers' log-probabilities of the target and EOS after the prompt text."""
        ids = torch.tensor([[*self._hf_tokenizer(text)["input_ids"], *target, self.tokenizer.eos]])
        logits = self._hf_model(input_ids=ids[:, :-1], use_cache=False).logits
        return _last_log_probs(logits[0], ids[0], len(target) + 1)

    def _exported_greedy(self, text: str, limit: int) -> list[int]:
        """Return the ids with which transformers greedily continues a prompt."""
        return self._generate_greedily(limit, **self._hf_inputs(text))

    def _special_token_ids(self) -> dict[str, int]:
        """Return the padding, BOS and EOS ids, by transformers' names."""
        return {
            "pad_token_id": self._pad,
            "bos_token_id": self.task.stored.start,
            "eos_token_id": self.tokenizer.eos,
        }

    def _generation_config(self) -> dict[str, Any]:
        """Return the special ids, with a hub model's settings or else the banned tokens."""
        if self._provenance:
            return self._special_token_ids() | self._provenance.generation
        return {**self._special_token_ids(), "suppress_tokens": self._banned_ids()}

    def _write_tokenizer(self, folder: Path) -> None:
        """Write the hub model's tokenizer, or a new one that prepends the start token."""
        if self._provenance:
            write_hub_tokenizer(folder, self.tokenizer)
            return
        start = self.task.stored.start
        roles = {"pad": self._pad, "bos": start, "eos": self.tokenizer.eos}
        self._write_new_tokenizer(folder, roles, [start, "$A"])


def _last_log_probs(logits: Tensor, ids: Tensor, count: int) -> list[float]:
    """Return the log-probabilities of the last `count` ids, from the logits after each earlier id.

    `ids` is `[tokens]`, and `logits` is `[tokens - 1, vocabulary]`.
    """
    return logits[-count:].log_softmax(1).gather(1, ids[-count:, None]).flatten().tolist()

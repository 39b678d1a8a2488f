"""Writing a model in CTranslate2's format directly, so that transformers is not needed."""

import copy
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from seqmill.data.tokenizers.base import JsonTokenizer, SentencePieceTokenizer
from seqmill.interop.base import GeneratorExporter, distinct_pieces
from seqmill.models.config import TransformerConfig
from seqmill.models.transformer import Stack, Transformer
from seqmill.tasks.common.transformer import HubTransformerTask
from seqmill.tasks.seq2seq.task import Seq2Seq
from seqmill.tasks.seq2seq.template import TemplateSettings
from seqmill.utils.extras import require
from seqmill.utils.hardware import keeping_threads

_ACTIVATIONS = {
    "relu": "RELU",
    "gelu": "GELU",
    "gelu_tanh": "GELUTanh",
    "silu": "SWISH",
    "swiglu": "SWISH",
}
_NORM_PARAMETERS = {"weight": "gamma", "bias": "beta"}


class _TokenizerCode(NamedTuple):
    """The Python with which a model card tokenises, since CTranslate2 has no tokenizer."""

    setup: str  # Statements that load the tokenizer from `folder`.
    split: str  # An expression for the pieces of `text`.
    join: str  # An expression for the text of the pieces in `best`.


# The keys are the tokenizers' file names. An export includes whichever file the model has.
_TOKENIZER_CODE = {
    JsonTokenizer.filename: _TokenizerCode(
        "import tokenizers\n\n"
        'tokenizer = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")\n'
        "tokenizer.encode_special_tokens = True\n",
        "tokenizer.encode(text, add_special_tokens=False).tokens",
        "tokenizer.decode([tokenizer.token_to_id(piece) for piece in best])",
    ),
    SentencePieceTokenizer.filename: _TokenizerCode(
        "import sentencepiece\n\n"
        'tokenizer = sentencepiece.SentencePieceProcessor(f"{folder}/tokenizer.model")\n',
        "tokenizer.encode(text, out_type=str)",
        "tokenizer.decode(best)",
    ),
}
_WHITESPACE_CODE = _TokenizerCode("\n", "text.split()", '" ".join(best)')


class Ctranslate2Exporter(GeneratorExporter):
    """The export of a `seq2seq` Transformer to CTranslate2, in fp32 or with int8 weights."""

    library = "CTranslate2"

    def __init__(self, task: HubTransformerTask, model: Transformer, int8: bool = False) -> None:
        if (
            not isinstance(task, Seq2Seq)
            or task.stored.hub
            or task.stored.framing != TemplateSettings()
        ):
            raise ValueError(
                "seqmill writes it only for seq2seq models without tags or a prefix, that did not "
                "come from the hub; export to transformers, and run ct2-transformers-converter"
            )
        super().__init__(task, model)
        self._ct2 = require("ctranslate2", "this export", "ctranslate2")
        if model.config.positions == "rotary":
            raise ValueError("its encoder always adds positions, and model.positions is rotary")
        self.exact = not int8
        self._pieces = distinct_pieces(self.tokenizer)
        self._id_of_piece = {piece: index for index, piece in enumerate(self._pieces)}
        banned_ids = sorted(self.tokenizer.special_ids - {self.tokenizer.eos})
        self._banned_sequences = [[self._pieces[index]] for index in banned_ids]

    def write(self, folder: Path) -> None:
        """Save the model as a CTranslate2 spec in `folder`, beside its tokenizer's files."""
        model = copy.deepcopy(self.model).requires_grad_(False)  # CTranslate2 quantises in place.
        spec = _build_spec(self._ct2.specs, model)
        self._set_vocabularies(spec)
        spec.validate()
        spec.optimize(quantization=None if self.exact else "int8")
        spec.save(str(folder))
        for name, content in self.tokenizer.files.items():
            if name in _TOKENIZER_CODE:
                (folder / name).write_bytes(content)

    def usage(self) -> str:
        """Return Python for the model card, which sets `output` from `text` and `folder`."""
        files = self.tokenizer.files
        code = next((code for name, code in _TOKENIZER_CODE.items() if name in files), None)
        code = code or _WHITESPACE_CODE
        return (
            f"import ctranslate2\n{code.setup}"
            "translator = ctranslate2.Translator(folder)\n"
            f"pieces = {code.split}\n"
            "results = translator.translate_batch([pieces], beam_size=5, "
            f"suppress_sequences={self._banned_sequences})\n"
            "best = results[0].hypotheses[0]\n"
            f"output = {code.join}\n"
        )

    def reload(self, folder: Path, compute_type: str = "float32") -> None:
        """Load the export on the CPU, to compute in `compute_type` however it was stored."""
        with keeping_threads():
            self._translator = self._ct2.Translator(str(folder), "cpu", compute_type=compute_type)

    def _exported_log_probs(self, text: str, target: list[int]) -> list[float]:
        """Return CTranslate2's log-probability of each target token, given the source text."""
        source_pieces = self.tokenizer.source.split(text)
        target_pieces = [self._pieces[token] for token in target]
        (result,) = self._translator.score_batch(
            [source_pieces], [target_pieces], max_input_length=0
        )
        return result.log_probs

    def _exported_greedy(self, text: str, limit: int) -> list[int]:
        """Return the ids of CTranslate2's greedy translation, of at most `limit` tokens."""
        (result,) = self._translator.translate_batch(
            [self.tokenizer.source.split(text)],
            beam_size=1,
            max_input_length=0,
            max_decoding_length=limit,
            suppress_sequences=self._banned_sequences,
        )
        return [self._id_of_piece[piece] for piece in result.hypotheses[0]]

    def _set_vocabularies(self, spec: Any) -> None:
        """Give a CTranslate2 model spec both vocabularies, and name their special tokens."""
        tokenizer = self.tokenizer
        eos = self._pieces[tokenizer.eos]
        spec.config.add_source_eos = True
        spec.config.bos_token = eos
        spec.config.eos_token = eos
        spec.config.decoder_start_token = eos
        # CTranslate2 adds an unknown token of its own to a vocabulary that lacks the one named.
        unk = min(tokenizer.special_ids) if tokenizer.unk is None else tokenizer.unk
        spec.config.unk_token = self._pieces[unk]
        spec.register_source_vocabulary(distinct_pieces(tokenizer.source))
        spec.register_target_vocabulary(self._pieces)


def _build_spec(specs: Any, model: Transformer) -> Any:
    """Return a `TransformerSpec` that holds a model's weights. `specs` is `ctranslate2.specs`."""
    config = model.config
    spec = specs.TransformerSpec.from_config(
        (config.encoder_layers, config.decoder_layers),
        config.heads,
        pre_norm=config.norm_place == "pre",
        activation=specs.Activation[_ACTIVATIONS[config.activation]],
        alignment_heads=0,
        layernorm_embedding=config.embedding_norm,
        ffn_glu=config.activation == "swiglu",
        rms_norm=config.norm == "rms",
    )
    spec.config.layer_norm_epsilon = config.norm_eps
    # Tied tables are cloned, since each use of them is quantised in place.
    spec.encoder.embeddings[0].weight = model.encoder_embedding.weight.clone()
    spec.decoder.embeddings.weight = model.embedding.weight
    spec.decoder.projection.weight = model.projection.weight.clone()
    _set_stack(spec.encoder, model.encoder, config)
    _set_stack(spec.decoder, model.decoder, config)
    return spec


def _set_stack(spec: Any, stack: Stack, config: TransformerConfig) -> None:
    """Give the spec of an encoder or a decoder its positions, norms and blocks."""
    assert stack.positions is not None
    spec.scale_embeddings = config.scale_embedding
    spec.position_encodings.encodings = stack.positions(torch.arange(config.max_length))
    if config.norm_place == "pre":
        _set_norm(spec.layer_norm, stack.norm)
    if config.embedding_norm:
        _set_norm(spec.layernorm_embedding, stack.embedding_norm)
    for block_spec, block in zip(spec.layer, stack.blocks, strict=True):
        _set_block(block_spec, block, is_gated=config.activation == "swiglu")


def _set_block(spec: Any, block: Any, is_gated: bool) -> None:
    """Give the spec of one block its attention and feed-forward weights."""
    attention = block["attention"]
    _set_norm(spec.self_attention.layer_norm, attention.norm)
    _set_linears(spec.self_attention.linear, attention.layer.qkv, attention.layer.out)
    if "cross" in block:
        cross = block["cross"]
        _set_norm(spec.attention.layer_norm, cross.norm)
        _set_linears(spec.attention.linear, cross.layer.q, cross.layer.kv, cross.layer.out)
    ffn = block["ffn"]
    _set_norm(spec.ffn.layer_norm, ffn.norm)
    _set_linears([spec.ffn.linear_0, spec.ffn.linear_1], ffn.layer.up, ffn.layer.out)
    if is_gated:  # CTranslate2 keeps the gate and the value in separate layers.
        gate = spec.ffn.linear_0
        value = spec.ffn.linear_0_noact
        gate.weight, value.weight = (half.clone() for half in gate.weight.chunk(2))
        gate.bias, value.bias = (half.clone() for half in gate.bias.chunk(2))


def _set_norm(spec: Any, norm: nn.Module) -> None:
    """Give the spec of a norm its scale, and its bias if it has one."""
    for name, value in norm.state_dict().items():
        setattr(spec, _NORM_PARAMETERS[name], value)


def _set_linears(specs: list[Any], *layers: nn.Linear) -> None:
    """Give each spec the weight and the bias of the matching linear layer."""
    for spec, layer in zip(specs, layers, strict=True):
        spec.weight = layer.weight
        spec.bias = layer.bias

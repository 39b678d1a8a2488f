"""A model in CTranslate2's format, written directly so that transformers is not needed."""

import copy
from pathlib import Path
from typing import Any

import torch
from torch import nn

from seqmill.data.tokenizers.base import JsonTokenizer, SentencePieceTokenizer
from seqmill.interop.target import GeneratorExporter, vocabulary
from seqmill.models.transformer import Stack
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
# For the model card: setting up, cutting `text` into pieces, and joining `found`.
_TOKENIZING = {
    JsonTokenizer.filename: (
        "import tokenizers\n\n"
        'tokenizer = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")\n'
        "tokenizer.encode_special_tokens = True\n",
        "tokenizer.encode(text, add_special_tokens=False).tokens",
        "tokenizer.decode([tokenizer.token_to_id(piece) for piece in found])",
    ),
    SentencePieceTokenizer.filename: (
        "import sentencepiece\n\n"
        'tokenizer = sentencepiece.SentencePieceProcessor(f"{folder}/tokenizer.model")\n',
        "tokenizer.encode(text, out_type=str)",
        "tokenizer.decode(found)",
    ),
}


class ToCtranslate2(GeneratorExporter):
    library = "CTranslate2"

    def __init__(self, task: Any, model: Any, int8: bool = False) -> None:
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
        self.exact, self._pieces = not int8, vocabulary(self.tokenizer)
        banned = sorted(self.tokenizer.special_ids - {self.tokenizer.eos})
        self._banned = [[self._pieces[index]] for index in banned]
        if self.config.positions == "rotary":
            raise ValueError("its encoder always adds positions, and model.positions is rotary")

    def write(self, folder: Path) -> None:
        specs, ours, pieces = self._ct2.specs, self.config, self._pieces
        model = copy.deepcopy(self.model).requires_grad_(False)  # It quantises in place.
        spec = specs.TransformerSpec.from_config(
            (ours.encoder_layers, ours.decoder_layers),
            ours.heads,
            pre_norm=ours.norm_place == "pre",
            activation=specs.Activation[_ACTIVATIONS[ours.activation]],
            alignment_heads=0,
            layernorm_embedding=ours.embedding_norm,
            ffn_glu=ours.activation == "swiglu",
            rms_norm=ours.norm == "rms",
        )
        spec.encoder.embeddings[0].weight = model.embedding_of(model.encoder).weight.clone()
        spec.decoder.embeddings.weight = model.embedding.weight
        spec.decoder.projection.weight = model.output_weight.clone()
        self._fill(spec.encoder, model.encoder)
        self._fill(spec.decoder, model.decoder)
        spec.config.layer_norm_epsilon, spec.config.add_source_eos = ours.norm_eps, True
        end = pieces[self.tokenizer.eos]
        spec.config.eos_token = spec.config.decoder_start_token = spec.config.bos_token = end
        # It adds an unknown marker of its own to a vocabulary that lacks the one named.
        unk = self.tokenizer.unk
        spec.config.unk_token = pieces[min(self.tokenizer.special_ids) if unk is None else unk]
        spec.register_source_vocabulary(vocabulary(self.tokenizer.source))
        spec.register_target_vocabulary(pieces)
        spec.validate()
        spec.optimize(quantization=None if self.exact else "int8")
        spec.save(str(folder))
        for name in _TOKENIZING.keys() & self.tokenizer.files.keys():
            (folder / name).write_bytes(self.tokenizer.files[name])

    def usage(self) -> str:
        ways = [way for name, way in _TOKENIZING.items() if name in self.tokenizer.files]
        setup, split, join = ways[0] if ways else ("\n", "text.split()", '" ".join(found)')
        return (
            f"import ctranslate2\n{setup}translator = ctranslate2.Translator(folder)\n"
            f"pieces = {split}\n"
            f"results = translator.translate_batch([pieces], beam_size=5, "
            f"suppress_sequences={self._banned})\n"
            f"found = results[0].hypotheses[0]\noutput = {join}\n"
        )

    def reload(self, folder: Path, arithmetic: str = "float32") -> None:
        with keeping_threads():
            self._translator = self._ct2.Translator(str(folder), "cpu", compute_type=arithmetic)
        self._ids = {piece: index for index, piece in enumerate(self._pieces)}

    def log_probs(self, text: str, target: list[int]) -> list[float]:
        source, pieces = self.tokenizer.source.split(text), [self._pieces[n] for n in target]
        return self._translator.score_batch([source], [pieces], max_input_length=0)[0].log_probs

    def greedy(self, text: str, limit: int) -> list[int]:
        (result,) = self._translator.translate_batch(
            [self.tokenizer.source.split(text)],
            beam_size=1,
            max_input_length=0,
            max_decoding_length=limit,
            suppress_sequences=self._banned,
        )
        return [self._ids[piece] for piece in result.hypotheses[0]]

    def _fill(self, spec: Any, stack: Stack) -> None:
        assert stack.positions is not None
        spec.scale_embeddings = self.config.scale_embedding
        places = torch.arange(self.config.max_length)
        spec.position_encodings.encodings = stack.positions(places)
        _norm(getattr(spec, "layer_norm", None), stack.norm)
        _norm(getattr(spec, "layernorm_embedding", None), stack.embedding_norm)
        blocks: Any = stack.blocks
        for theirs, block in zip(spec.layer, blocks, strict=True):
            own, ffn = block["attention"], block["ffn"]
            _norm(theirs.self_attention.layer_norm, own.norm)
            _linears(theirs.self_attention.linear, own.layer.qkv, own.layer.out)
            if "cross" in block:
                cross = block["cross"]
                _norm(theirs.attention.layer_norm, cross.norm)
                _linears(theirs.attention.linear, cross.layer.q, cross.layer.kv, cross.layer.out)
            _norm(theirs.ffn.layer_norm, ffn.norm)
            _linears([theirs.ffn.linear_0, theirs.ffn.linear_1], ffn.layer.up, ffn.layer.out)
            if self.config.activation == "swiglu":
                gate, value = theirs.ffn.linear_0, theirs.ffn.linear_0_noact
                gate.weight, value.weight = (x.clone() for x in gate.weight.chunk(2))
                gate.bias, value.bias = (x.clone() for x in gate.bias.chunk(2))


def _norm(spec: Any, norm: nn.Module) -> None:
    for name, value in norm.state_dict().items():
        setattr(spec, {"weight": "gamma", "bias": "beta"}[name], value)


def _linears(specs: list[Any], *layers: nn.Linear) -> None:
    for spec, layer in zip(specs, layers, strict=True):
        spec.weight, spec.bias = layer.weight, layer.bias

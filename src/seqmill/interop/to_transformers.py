"""A model as a stock transformers class with a stock tokenizer."""

import tempfile
import warnings
from pathlib import Path
from typing import Any

import tokenizers
import torch
from torch import Tensor

from seqmill.data.dictionary import Dictionary
from seqmill.data.tokenizer import JsonTokenizer, SentencePieceTokenizer
from seqmill.extras import require
from seqmill.files import write_json
from seqmill.interop.names import POSITION_OFFSET, foreign_names
from seqmill.interop.target import Target, vocabulary
from seqmill.models.transformer import Transformer
from seqmill.tasks.seq2seq.task import Seq2Seq

# By the norms' place, the positions, and whether the embeddings are normalised.
_FAMILIES = {
    ("pre", "sinusoidal", False): "M2M100",
    ("post", "sinusoidal", False): "FSMT",
    ("pre", "learned", False): "Blenderbot",
    ("pre", "learned", True): "MBart",
    ("post", "learned", True): "Bart",
}
_ACTIVATIONS = {"relu": "relu", "gelu": "gelu", "gelu_tanh": "gelu_pytorch_tanh"}
_PAD = 1  # M2M100 and FSMT count positions from the padding's id.


class ToTransformers(Target):
    library = "transformers"

    def __init__(self, task: Seq2Seq, model: Transformer) -> None:
        super().__init__(task, model)
        config, tokenizer = self.config, self.tokenizer
        self._hf = require("transformers", "this export", "transformers")
        self._family = _FAMILIES.get((config.norm_place, config.positions, config.embedding_norm))
        if config.norm != "layer" or config.activation not in _ACTIVATIONS or not self._family:
            parts = config.model_dump(include={"norm", "norm_place", "positions", "activation"})
            shown = ", ".join(f"model.{name}={value}" for name, value in parts.items())
            raise ValueError(
                f"no stock class has {shown}" + " and normalised embeddings" * config.embedding_norm
            )
        if tokenizer.source is not tokenizer:
            if self._family != "FSMT":
                raise ValueError(
                    f"its class, {self._family}, has one vocabulary and this model two"
                )
            if tokenizer.takes_tokens:
                raise ValueError("no stock tokenizer has two dictionaries without SentencePiece")
        if _PAD not in tokenizer.control - {tokenizer.eos}:
            raise ValueError(f"its classes pad with id {_PAD}, which this tokenizer needs itself")

    def write(self, folder: Path) -> None:
        hf, ours, eos = self._hf, self.config, self.tokenizer.eos
        hf.logging.disable_progress_bar()
        markers = {"pad_token_id": _PAD, "bos_token_id": eos, "eos_token_id": eos}
        markers["decoder_start_token_id"] = eos
        sizes: dict[str, Any] = {"vocab_size": ours.vocab_size}
        if self._family == "FSMT":
            sizes = {
                "src_vocab_size": self.tokenizer.source.size,
                "tgt_vocab_size": ours.vocab_size,
            }
            sizes["langs"] = ["source", "target"]
        for side in ("encoder", "decoder"):
            sizes |= {f"{side}_attention_heads": ours.heads, f"{side}_ffn_dim": ours.ffn}
            sizes |= {f"{side}_layers": getattr(ours, f"{side}_layers"), f"{side}_layerdrop": 0.0}
        config = getattr(hf, f"{self._family}Config")(
            d_model=ours.width,
            max_position_embeddings=ours.max_length,
            activation_function=_ACTIVATIONS[ours.activation],
            scale_embedding=ours.scale_embedding,
            tie_word_embeddings=ours.tie_output and not ours.source_vocab_size,
            **ours.model_dump(include={"dropout", "attention_dropout", "activation_dropout"}),
            **sizes,
            **markers,
        )
        stock = getattr(hf, f"{self._family}ForConditionalGeneration")(config)
        stock.load_state_dict(self._weights(stock.state_dict()))
        stock.generation_config = hf.GenerationConfig(
            num_beams=5,
            early_stopping=True,
            max_length=ours.max_length,
            min_length=2,  # The start counts.
            suppress_tokens=sorted(self.tokenizer.control - {eos}),
            **markers,
        )
        stock.save_pretrained(folder)
        with warnings.catch_warnings(action="ignore"), tempfile.TemporaryDirectory() as scratch:
            self._stock_tokenizer(Path(scratch)).save_pretrained(folder)

    def usage(self) -> str:
        return (
            "from transformers import AutoModelForSeq2SeqLM, AutoTokenizer\n\n"
            "tokenizer = AutoTokenizer.from_pretrained(folder)\n"
            "model = AutoModelForSeq2SeqLM.from_pretrained(folder)\n"
            'ids = model.generate(**tokenizer([text], return_tensors="pt"))\n'
            "output = tokenizer.decode(ids[0], skip_special_tokens=True)\n"
        )

    def reload(self, folder: Path) -> None:
        self._stock = self._hf.AutoModelForSeq2SeqLM.from_pretrained(folder)
        with warnings.catch_warnings(action="ignore"):
            self._tokenize = self._hf.AutoTokenizer.from_pretrained(folder)

    def log_probs(self, text: str, target: list[int]) -> list[float]:
        ids = torch.tensor([[self.tokenizer.eos, *target]])
        inputs = self._tokenize([text], return_tensors="pt")
        logits = self._stock(**inputs, decoder_input_ids=ids, use_cache=False).logits
        return logits[0].log_softmax(1).gather(1, ids.roll(-1).T).flatten().tolist()

    def greedy(self, text: str, limit: int) -> list[int]:
        inputs = self._tokenize([text], return_tensors="pt")
        found = self._stock.generate(
            **inputs, num_beams=1, early_stopping=False, max_length=limit + 1
        )
        return [index for index in found[0].tolist() if index != self.tokenizer.eos]

    def check_tokenizer(self, text: str, target: list[int]) -> str | None:
        ours = [*self.tokenizer.source.encode([text])[0], self.tokenizer.eos]
        if (theirs := self._tokenize(text)["input_ids"]) != ours:
            return f"its tokenizer gives {theirs} and ours {ours}"
        known = [index for index in target if index != self.tokenizer.unk]
        decoded = self._tokenize.decode(known, skip_special_tokens=True)
        if decoded.split() != self.tokenizer.decode(known).split():
            return f"its tokenizer writes {decoded!r} for {self.tokenizer.decode(known)!r}"
        return None

    def _weights(self, like: dict[str, Tensor]) -> dict[str, Tensor]:
        model, found = self.model, dict[str, Tensor]()
        for name, value in model.state_dict().items():
            names = foreign_names(name)
            found |= {f"model.{n}": x for n, x in zip(names, value.chunk(len(names)), strict=True)}
            if name.endswith("positions.weight") and self._family != "Blenderbot":
                found[f"model.{names[0]}"] = torch.nn.functional.pad(
                    value, (0, 0, POSITION_OFFSET, 0)
                )
        found["model.encoder.embed_tokens.weight"] = model.embedding_of(model.encoder).weight
        found["model.shared.weight"] = model.embedding.weight
        found["lm_head.weight"] = found["model.decoder.output_projection.weight"] = (
            model.output_weight
        )
        fixed = ("final_logits_bias", "embed_positions.weight")  # Zeros, and sinusoids.
        return {n: found.get(n, x) if n.endswith(fixed) else found[n] for n, x in like.items()}

    def _stock_tokenizer(self, scratch: Path) -> Any:
        ours, pieces = self.tokenizer, vocabulary(self.tokenizer)
        options = {"pad_token": pieces[_PAD], "eos_token": pieces[ours.eos]}
        options |= {} if ours.unk is None else {"unk_token": pieces[ours.unk]}
        common: dict[str, Any] = {"model_max_length": self.config.max_length}
        common |= {"split_special_tokens": True, "clean_up_tokenization_spaces": False}
        if spm := ours.files.get(SentencePieceTokenizer.filename):
            # Marian's is the stock tokenizer that maps SentencePiece's pieces by a table.
            (scratch / "spm").write_bytes(spm)
            for name, own in (("source", ours.source), ("target", ours)):
                write_json(scratch / name, {x: n for n, x in enumerate(vocabulary(own))})
            files = [str(scratch / name) for name in ("spm", "spm", "source", "target")]
            two = ours.source is not ours
            return self._hf.MarianTokenizer(
                *files[: 3 + two], separate_vocabs=two, **options, **common
            )
        if isinstance(ours, JsonTokenizer):
            inner = tokenizers.Tokenizer.from_buffer(ours.content)
            inner.no_padding()
            inner.no_truncation()
        else:
            assert isinstance(ours, Dictionary)
            table = {piece: index for index, piece in enumerate(pieces)}
            inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(table, pieces[ours.unk]))
            inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
            options["bos_token"] = pieces[0]
        inner.post_processor = tokenizers.processors.TemplateProcessing(
            ["$A", pieces[ours.eos]], special_tokens=[(pieces[ours.eos], ours.eos)]
        )
        names = ["input_ids", "attention_mask"]
        return self._hf.PreTrainedTokenizerFast(
            tokenizer_object=inner, model_input_names=names, **options, **common
        )

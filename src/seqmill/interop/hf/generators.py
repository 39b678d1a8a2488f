"""A model as a stock transformers class with a stock tokenizer."""

import warnings
from abc import abstractmethod
from pathlib import Path
from typing import Any

import torch

from seqmill.data.tokenizers.base import JsonTokenizer
from seqmill.data.tokenizers.piece_table import PieceTable
from seqmill.interop.hf import tokenizer_files
from seqmill.interop.hf.model_files import hf_model_type, write_hf_model
from seqmill.interop.target import Exporter, GeneratorExporter
from seqmill.models.hf_model import AUTO_CLASSES
from seqmill.tasks.common.generation import banned_ids
from seqmill.tasks.seq2seq.template import LANGUAGE_TAG, PREFIX_KEY, tag_token
from seqmill.utils.extras import require
from seqmill.utils.files import read_json, write_json

_PAD = 1  # M2M100 and FSMT count positions from the padding's id.


class ToTransformers(Exporter):
    library = "transformers"

    def __init__(self, task: Any, model: Any) -> None:
        super().__init__(task, model)
        self._hf = require("transformers", "this export", "transformers")
        self._hub, self._auto = task.stored.hub, AUTO_CLASSES[task.kind]
        self._stock_class: str | None = None
        hf_model_type(task)
        tokenizer = self.tokenizer
        pad = tokenizer.id_of("<pad>", "[PAD]")
        self._pad = tokenizer.eos if pad is None else pad
        foreign_pieces = tokenizer_files.has_sentencepiece(tokenizer) or isinstance(
            tokenizer, PieceTable
        )
        if foreign_pieces and task.kind != "seq2seq":
            raise ValueError(
                "no stock tokenizer puts this task's markers around SentencePiece's ids"
            )

    def write(self, folder: Path) -> None:
        self._hf.logging.disable_progress_bar()
        write_hf_model(folder, self.task, self.model, self._markers(), self._stock_class)
        self._write_rest(folder)

    def reload(self, folder: Path) -> None:
        level = self._hf.logging.get_verbosity()
        self._hf.logging.set_verbosity_error()
        try:
            with warnings.catch_warnings(action="ignore"):
                self._load(folder)
        finally:
            self._hf.logging.set_verbosity(level)

    def _load(self, folder: Path) -> None:
        self._stock = getattr(self._hf, self._auto).from_pretrained(folder, trust_remote_code=False)
        self._tokenize = self._hf.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)

    def _loading(self) -> str:
        return (
            f"from transformers import {self._auto}, AutoTokenizer\n\n"
            "tokenizer = AutoTokenizer.from_pretrained(folder)\n"
            f"model = {self._auto}.from_pretrained(folder)\n"
        )

    def _ids_problem(self, text: str, ours: list[int]) -> str | None:
        theirs = self._tokenize(text)["input_ids"]
        return None if theirs == ours else f"its tokenizer gives {theirs} and ours {ours}"

    @abstractmethod
    def _markers(self) -> dict[str, int]: ...

    @abstractmethod
    def _write_rest(self, folder: Path) -> None:
        """The tokenizer, and the settings of generation."""


class _Generating(ToTransformers, GeneratorExporter):
    _lead = ""  # What the user must type before a text.

    def check_tokenizer(self, text: str, source: list[int], target: list[int]) -> str | None:
        known = [index for index in target if index != self.tokenizer.unk]
        decoded = self._tokenize.decode(
            known, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        if "".join(decoded.split()) != "".join(self.tokenizer.decode(known).split()):
            return f"its tokenizer writes {decoded!r} for {self.tokenizer.decode(known)!r}"
        return self._ids_problem(self._lead + text, self.generator.framed(source))

    def _greedy(self, limit: int, **inputs: Any) -> list[int]:
        """By our rules, and not by those that the model came with."""
        self._stock.generation_config = self._hf.GenerationConfig(
            max_new_tokens=limit,
            min_new_tokens=1,
            suppress_tokens=self._banned(),
            **self._markers(),
        )
        given = inputs.get("decoder_input_ids", inputs["input_ids"]).shape[1]
        found = self._stock.generate(**inputs)[0, given:].tolist()
        return [index for index in found if index != self.tokenizer.eos]

    def _inputs(self, text: str) -> dict[str, Any]:
        found = self._tokenize([self._lead + text], return_tensors="pt")
        return {name: found[name] for name in ("input_ids", "attention_mask")}

    def _banned(self) -> list[int]:
        return sorted(set(banned_ids(self.tokenizer, self.model)) - {self.tokenizer.eos})


class Seq2SeqToTransformers(_Generating):
    def __init__(self, task: Any, model: Any) -> None:
        super().__init__(task, model)
        tokenizer, self._template = self.tokenizer, self.generator.template
        tag = self._template.source_tag
        self._tag = "" if tag is None else tokenizer.source.pieces([tag])[0]
        # Marian's tokenizer looks for its tag in the text.
        typed = self._tag.startswith(">>") and not isinstance(tokenizer, JsonTokenizer)
        self._lead = f"{self._tag} " * typed + self._template.prefix
        if tokenizer.source is not tokenizer and tokenizer.takes_tokens:
            raise ValueError("no stock tokenizer has two dictionaries without SentencePiece")
        if not self._hub and hf_model_type(task) in ("m2m_100", "fsmt"):
            if _PAD not in tokenizer.special_ids - {tokenizer.eos}:
                raise ValueError(
                    f"its classes pad with id {_PAD}, which this tokenizer needs itself"
                )
            self._pad = _PAD

    def usage(self) -> str:
        text = f"{self._lead!r} + text" if self._lead else "text"
        return (
            f'{self._loading()}ids = model.generate(**tokenizer([{text}], return_tensors="pt"))\n'
            "output = tokenizer.decode(ids[0], skip_special_tokens=True)\n"
        )

    def log_probs(self, text: str, target: list[int]) -> list[float]:
        prompt = self._template.prompt
        ids = torch.tensor([[*prompt, *target, self.tokenizer.eos]])
        logits = self._stock(
            **self._inputs(text), decoder_input_ids=ids[:, :-1], use_cache=False
        ).logits
        return (
            logits[0].log_softmax(1).gather(1, ids[:, 1:].T).flatten().tolist()[len(prompt) - 1 :]
        )

    def greedy(self, text: str, limit: int) -> list[int]:
        return self._greedy(
            limit, **self._inputs(text), decoder_input_ids=torch.tensor([self._template.prompt])
        )

    def _markers(self) -> dict[str, int]:
        eos, start = self.tokenizer.eos, self._template.start
        return {
            "pad_token_id": self._pad,
            "bos_token_id": start,
            "eos_token_id": eos,
            "decoder_start_token_id": start,
        }

    def _write_rest(self, folder: Path) -> None:
        tokenizer, template = self.tokenizer, self._template
        settings = read_json(folder / "config.json")
        if template.prefix or PREFIX_KEY in settings:
            write_json(folder / "config.json", settings | {PREFIX_KEY: template.prefix})
        tags = {} if template.target_tag is None else {"forced_bos_token_id": template.target_tag}
        if self._hub and (self._hub.generation or not tags):
            generation = self._hub.generation
        else:
            generation = {
                "num_beams": 5,
                "early_stopping": True,
                "max_length": self.config.max_length,
            }
            generation |= {"min_length": len(template.prompt) + 1, **self._markers()}
            # So that `forced_bos_token_id` can ask for any of its languages.
            tagged = self.task.stored.framing.target_tags
            free = {tokenizer.id_of(tag_token(x), x) for x in tagged} | {template.target_tag}
            generation["suppress_tokens"] = [x for x in self._banned() if x not in free]
        if generation:
            write_json(folder / "generation_config.json", generation | tags)

        special_ids = tokenizer.pieces(sorted(tokenizer.special_ids))
        languages = self._hub and sum(bool(LANGUAGE_TAG.fullmatch(x)) for x in special_ids) > 1
        usual = self._hub and tokenizer.special_token_template()[0] == template.source_tag
        if languages or usual or isinstance(tokenizer, PieceTable):
            language = self._tag.strip("_") if isinstance(tokenizer, PieceTable) else self._tag
            tokenizer_files.write_as_it_came(
                folder, tokenizer, {"src_lang": language} if languages else {}
            )
        else:
            single = [
                *([] if template.source_tag is None else [template.source_tag]),
                "$A",
                template.eos,
            ]
            options = {"model_max_length": self.config.max_length, "split_special_tokens": True}
            tokenizer_files.write_new(
                folder, tokenizer, {"pad": self._pad, "eos": template.eos}, single, None, **options
            )


class CausalToTransformers(_Generating):
    def usage(self) -> str:
        return (
            f'{self._loading()}inputs = tokenizer([text], return_tensors="pt")\n'
            "ids = model.generate(**inputs, max_new_tokens=64)\n"
            "output = tokenizer.decode(ids[0], skip_special_tokens=True)\n"
        )

    def log_probs(self, text: str, target: list[int]) -> list[float]:
        ids = torch.tensor([[*self._tokenize(text)["input_ids"], *target, self.tokenizer.eos]])
        logits = self._stock(input_ids=ids[:, :-1], use_cache=False).logits
        return (
            logits[0].log_softmax(1).gather(1, ids[:, 1:].T).flatten().tolist()[-len(target) - 1 :]
        )

    def greedy(self, text: str, limit: int) -> list[int]:
        return self._greedy(limit, **self._inputs(text))

    def _markers(self) -> dict[str, int]:
        return {
            "pad_token_id": self._pad,
            "bos_token_id": self.task.stored.start,
            "eos_token_id": self.tokenizer.eos,
        }

    def _write_rest(self, folder: Path) -> None:
        generation = self._hub.generation if self._hub else {"suppress_tokens": self._banned()}
        write_json(folder / "generation_config.json", self._markers() | generation)
        if self._hub:
            tokenizer_files.write_as_it_came(folder, self.tokenizer, {})
        else:
            roles = {"pad": self._pad, "bos": self.task.stored.start, "eos": self.tokenizer.eos}
            options = {"model_max_length": self.config.max_length, "split_special_tokens": True}
            tokenizer_files.write_new(
                folder, self.tokenizer, roles, [roles["bos"], "$A"], None, **options
            )

"""The transformers exports of encoders: masked language models, and cross-encoders."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from seqmill.hub.families import FAMILIES
from seqmill.hub.pretrained import ONE_LABEL
from seqmill.interop.hf import tokenizer_files
from seqmill.interop.hf.generators import ToTransformers
from seqmill.interop.hf.model_files import hf_model_type
from seqmill.tasks.common.generation import packed
from seqmill.tasks.encoder.bert.examples import SpecialTokens
from seqmill.utils.files import read_json, write_json
from seqmill.utils.hardware import Hardware

# Without it, sentence-transformers would squash the scores, and the best of them would tie.
_RAW_SCORES = {"sentence_transformers": {"activation_fn": "torch.nn.modules.linear.Identity"}}


class _Encoder(ToTransformers):
    _frame: SpecialTokens

    def _verdict(self, what: str, errors: list[Tensor], bound: float) -> str:
        error = float(torch.stack([x.abs().max() for x in errors]).max())
        gap = f"{what} differ by {error:.1e} at most"
        if not error <= bound:
            raise self.disagreement(gap)
        return gap

    def _markers(self) -> dict[str, int]:
        return {"pad_token_id": self._pad}

    def _write_rest(self, folder: Path) -> None:
        if self._hub:
            tokenizer_files.write_as_it_came(folder, self.tokenizer, {})
            return
        markers, length = self._frame, self.config.max_length
        roles = {"pad": self._pad} | markers.model_dump(exclude={"between"})
        single: list[int | str] = [markers.cls, "$A", markers.sep]
        pair = [*single, *[markers.sep] * (markers.between - 1), "$B", markers.sep]
        tokenizer_files.write_new(
            folder, self.tokenizer, roles, single, pair, model_max_length=length
        )


class MaskedToTransformers(_Encoder):
    def __init__(self, task: Any, model: Any) -> None:
        super().__init__(task, model)
        self._frame = task.stored.markers
        if task.stored.next_sentence:
            self._stock_class = "BertForPreTraining"
        elif not task.predicts_tokens:
            raise ValueError("it has no head for masked tokens, and is in that format already")

    def usage(self) -> str:
        return (
            f"{self._loading()}"
            'inputs = tokenizer([f"{text} {tokenizer.mask_token}"], return_tensors="pt")\n'
            "output = tokenizer.decode(model(**inputs).logits[0, -2].argmax())\n"
        )

    def _load(self, folder: Path) -> None:
        super()._load(folder)
        if self.task.stored.next_sentence:
            self._judge = self._hf.BertForNextSentencePrediction.from_pretrained(folder)

    def compare(self, texts: list[str], bound: float) -> str:
        model, errors = self.model, []
        for text, ids in zip(
            texts, map(self._frame.around, self.tokenizer.encode(texts)), strict=True
        ):
            if problem := self._ids_problem(text, ids):
                raise self.disagreement(problem, text)
            ids[len(ids) // 2] = self._frame.mask
            states = model.read(*packed([ids], Hardware.choose("cpu")), torch.arange(len(ids)))
            theirs = self._stock(input_ids=torch.tensor([ids])).logits[0].log_softmax(1)
            errors.append(model.log_probs(model.guess(states)) - theirs)
            if self.task.stored.next_sentence:
                theirs = self._judge(input_ids=torch.tensor([ids])).logits
                errors.append(
                    model.next_sentence(states[:1]).log_softmax(1) - theirs.log_softmax(1)
                )
        return self._verdict("log-probabilities", errors, bound)


class ScoringToTransformers(_Encoder):
    def __init__(self, task: Any, model: Any) -> None:
        super().__init__(task, model)
        self._pairing = task.stored.pairing
        self._frame = self._pairing.markers
        if self._pairing.head != "plain":
            raise ValueError(f"no stock class has model.head={self._pairing.head}")
        if family := FAMILIES.get(hf_model_type(task)):
            self._stock_class = family.stock_class.replace("MaskedLM", "SequenceClassification")

    def usage(self) -> str:
        return (
            "from sentence_transformers import CrossEncoder\n\n"
            'output = CrossEncoder(folder).predict([("Your query.", text)])[0]\n'
        )

    def compare(self, texts: list[str], bound: float) -> str:
        pairing, errors = self._pairing, []
        encoded = dict(zip(texts, map(np.array, self.tokenizer.encode(texts)), strict=True))
        query = min(texts, key=lambda text: len(encoded[text]))
        pairing = pairing.model_copy(
            update=dict.fromkeys(("query_length", "doc_length"), self.task.length)
        )
        for text in texts:
            ours, theirs = (
                pairing.pack([(encoded[query], encoded[text])]),
                self._tokenize(query, text, return_tensors="pt"),
            )
            if len(ours.owners) > 1:
                continue  # transformers knows nothing of chunks.
            if (ids := theirs["input_ids"][0].tolist()) != ours.tokens.tolist():
                raise self.disagreement(
                    f"its tokenizer gives {ids} and ours {ours.tokens.tolist()}", text
                )
            errors.append(
                self.model.classify(ours.tokens, ours.layout, False)[0]
                - self._stock(**theirs).logits
            )
        return self._verdict("scores", errors, bound)

    def _write_rest(self, folder: Path) -> None:
        super()._write_rest(folder)
        settings = read_json(folder / "config.json") | _RAW_SCORES
        write_json(
            folder / "config.json", settings | (ONE_LABEL if self.task.stored.labels == 1 else {})
        )

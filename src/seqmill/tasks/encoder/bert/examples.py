"""Masked sequences, `[CLS] A [SEP] B [SEP]`, as examples."""

from typing import NamedTuple, Self

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict, NonNegativeInt, PositiveInt
from torch import Tensor

from seqmill.core.examples import Batch, Examples
from seqmill.data.sequences import Ids, spans
from seqmill.data.tokenizers.base import Tokenizer
from seqmill.nn.layout import Layout
from seqmill.tasks.common.blanks import MASKS
from seqmill.tasks.encoder.bert.masking import Masker
from seqmill.tasks.encoder.bert.segments import Segments
from seqmill.utils import rng

# The usual names of each marker. A vocabulary that has none of them is given the first.
NAMES = {
    "cls": ("[CLS]", "<s>", "<cls>"),
    "sep": ("[SEP]", "</s>", "<sep>"),
    "mask": MASKS,
}


def with_special_tokens(tokenizer: Tokenizer) -> Tokenizer:
    missing = [names[0] for names in NAMES.values() if tokenizer.id_of(*names) is None]
    return tokenizer.adding([], missing) if missing else tokenizer


class SpecialTokens(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    cls: NonNegativeInt
    sep: NonNegativeInt
    mask: NonNegativeInt
    between: PositiveInt = 1  # Separators between two texts. RoBERTa has two.

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> Self:
        found = {role: tokenizer.id_of(*names) for role, names in NAMES.items()}
        for role in (role for role, index in found.items() if index is None):
            raise ValueError(f"its vocabulary has no {' or '.join(NAMES[role])}")
        between = max(1, len(tokenizer.special_token_template(pair=True)) - 4)
        return cls.model_validate(found | {"between": between})

    def around(self, ids: list[int]) -> list[int]:
        return [self.cls, *ids, self.sep]


class BertInputs(NamedTuple):
    tokens: Tensor
    layout: Layout
    rows: Tensor  # The tokens to predict, and then the first token of each pair.
    targets: Tensor
    labels: Tensor  # For each pair: 1 if its second text is random.


class MaskedExamples(Examples):
    """In evaluation, the draws are the same whatever the run's seed."""

    def __init__(
        self,
        segments: Segments,
        markers: SpecialTokens,
        masker: Masker,
        next_sentence: bool,
        accuracy: bool = True,
        limit: int | None = None,
    ) -> None:
        self._segments, self._markers, self._masker = segments, markers, masker
        self._next_sentence, self._accuracy = next_sentence, accuracy
        self.store, self.digest = segments.store, segments.store.digest
        sizes = segments.lengths + 2 + markers.between * segments.paired
        self.sizes = self.costs = sizes[:limit].astype(np.int32)

    def batch(self, ids: Ids, key: int | None) -> Batch:
        segments, markers, noise = self._segments, self._markers, rng.mix(key or 0, ids)
        starts, lengths, random = segments.place(ids, noise)
        layout = Layout.of(self.sizes[ids], None if key is None else noise)
        bounds = layout.bounds.numpy().astype(np.int64)
        firsts, paired = bounds[:-1], segments.paired[ids]
        seconds = firsts + 1 + lengths[:, 0] + markers.between
        places = spans(np.stack((firsts + 1, seconds), 1).ravel(), lengths.ravel())
        tokens, text = np.full(bounds[-1], markers.sep), np.zeros(bounds[-1], bool)
        tokens[firsts] = markers.cls
        tokens[places] = segments.tokens[
            spans(starts.ravel(), lengths.ravel()) % len(segments.tokens)
        ]
        text[places] = True
        second = np.zeros_like(tokens)
        second[spans(seconds[paired], lengths[paired, 1] + 1)] = 1

        each = rng.mix(np.repeat(noise, self.sizes[ids]), "mask", layout.positions.numpy())
        masked, judged = (
            self._masker.apply(tokens, text, bounds, each),
            paired & self._next_sentence,
        )
        rows, labels = (
            np.concatenate((masked.rows, firsts[judged])),
            random[judged].astype(np.int64),
        )
        inputs = BertInputs(
            torch.from_numpy(masked.tokens),
            layout._replace(segments=torch.from_numpy(second)),
            *map(torch.from_numpy, (rows, masked.targets, labels)),
        )
        terms = {"mlm": len(masked.rows)} | ({"nsp": len(labels)} if self._next_sentence else {})
        figures = ("loss", "accuracy")[: 1 + self._accuracy]
        return Batch(
            inputs, {f"{term}_{x}": count for term, count in terms.items() for x in figures}
        )

    def row(self, index: int) -> int:
        return self._segments.row(index)

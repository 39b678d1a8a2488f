"""Documents as examples. Every token, and one end marker a document, is a target exactly once."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from seqmill.core.examples import Batch, Examples
from seqmill.data.documents import Texts
from seqmill.data.sequences import Ids, spans
from seqmill.nn.layout import Layout
from seqmill.utils import rng


class WindowInputs(NamedTuple):
    previous: Tensor
    target: Tensor
    layout: Layout


class Windows(Examples):
    """A document that is too long for one is cut into windows of `max_length`, and a last one."""

    def __init__(
        self, texts: Texts, start: int, eos: int, max_length: int, limit: int | None = None
    ) -> None:
        self._texts, self._start, self._eos, self.digest = texts, start, eos, texts.store.digest
        self.store = texts.store
        counts = -(-(np.diff(texts.documents) + 1) // max_length)
        documents = np.repeat(np.arange(len(counts)), counts)[:limit]
        offsets = spans(np.zeros_like(counts), counts)[:limit] * max_length
        self._places = texts.documents[documents] + offsets  # Of each window's first target.
        self._opens = offsets == 0
        left = texts.documents[documents + 1] + 1 - self._places
        self._closes = left <= max_length
        self.sizes = self.costs = np.minimum(left, max_length).astype(np.int32)

    def batch(self, ids: Ids, key: int | None) -> Batch:
        lengths, tokens = self.sizes[ids].astype(np.int64), self._texts.tokens
        places, ends = spans(self._places[ids], lengths), np.cumsum(lengths)
        target, previous = (tokens.take(places - n, mode="clip").astype(np.int64) for n in (0, 1))
        target[ends[self._closes[ids]] - 1] = self._eos
        previous[(ends - lengths)[self._opens[ids]]] = self._start
        layout = Layout.of(lengths, None if key is None else rng.mix(key, ids))
        inputs = WindowInputs(torch.from_numpy(previous), torch.from_numpy(target), layout)
        return Batch(inputs, {"loss": len(target)})

    def row(self, index: int) -> int:
        return self._texts.row(self._places[index] - 1 + self._opens[index])

    def openings(self, count: int) -> list[list[int]]:
        """The tokens of the first windows that have any."""
        ends = self._places + self.sizes - self._closes
        chosen = np.flatnonzero(ends > self._places)[:count]
        return [self._texts.tokens[self._places[n] : ends[n]].tolist() for n in chosen]


class ValidWindows(Windows):
    """Also counts bytes: those of the documents' text in UTF-8, line breaks included.

    The windows of a document share its bytes by their tokens, which adds up exactly.
    """

    def __init__(
        self, texts: Texts, start: int, eos: int, max_length: int, limit: int | None
    ) -> None:
        super().__init__(texts, start, eos, max_length, limit)
        totals = np.cumsum([0, *(len(row.cells[0].encode()) for row in texts.store.corpus)])
        bounds = self._places, self._places + self.sizes - self._closes
        first, last = (np.interp(x, texts.rows, totals).round().astype(np.int64) for x in bounds)
        self._bytes = last - first

    def batch(self, ids: Ids, key: int | None) -> Batch:
        inputs, counts, _ = super().batch(ids, key)
        return Batch(inputs, counts | {"bits_per_byte": int(self._bytes[ids].sum())})

"""Documents as examples. Every token, and each document's EOS token, is a target exactly once."""

import numpy as np
import torch

from seqmill.core.examples import Batch, Examples
from seqmill.data.documents import TokenizedDocuments
from seqmill.data.sequences import Ids, spans
from seqmill.nn.batch import PackedBatch
from seqmill.nn.layout import Layout
from seqmill.utils import rng


class Windows(Examples):
    """Documents that are cut into windows of `max_length` targets, and a shorter last one."""

    def __init__(
        self,
        texts: TokenizedDocuments,
        start: int,
        eos: int,
        max_length: int,
        limit: int | None = None,
    ) -> None:
        """Keep the first `limit` windows. A document's first token is predicted from `start`."""
        self.store = texts.store
        self.digest = texts.store.digest
        self._texts = texts
        self._start = start
        self._eos = eos
        targets_per_document = np.diff(texts.documents) + 1
        windows_per_document = -(-targets_per_document // max_length)
        documents = np.repeat(np.arange(len(windows_per_document)), windows_per_document)[:limit]
        numbers = spans(np.zeros_like(windows_per_document), windows_per_document)[:limit]
        # Each window's first target, as an index into the corpus's tokens.
        self._first_targets = texts.documents[documents] + numbers * max_length
        self._opens_document = numbers == 0
        targets_left = texts.documents[documents + 1] + 1 - self._first_targets
        self._closes_document = targets_left <= max_length
        self.sizes = self.costs = np.minimum(targets_left, max_length).astype(np.int32)

    def batch(self, ids: Ids, key: int | None) -> Batch:
        """Pack these windows for teacher forcing, with start and EOS tokens around documents."""
        lengths = self.sizes[ids].astype(np.int64)
        ends = np.cumsum(lengths)
        indices = spans(self._first_targets[ids], lengths)
        # The corpus has no special tokens, so those positions are overwritten afterwards.
        targets = self._texts.tokens.take(indices, mode="clip").astype(np.int64)
        tokens = self._texts.tokens.take(indices - 1, mode="clip").astype(np.int64)
        targets[ends[self._closes_document[ids]] - 1] = self._eos
        tokens[(ends - lengths)[self._opens_document[ids]]] = self._start
        layout = Layout.of(lengths, None if key is None else rng.mix(key, ids))
        inputs = PackedBatch(torch.from_numpy(tokens), layout, targets=torch.from_numpy(targets))
        return Batch(inputs, {"loss": len(targets)})

    def row(self, index: int) -> int:
        """Return the row of `store` in which an example begins."""
        return self._texts.row(self._first_targets[index] - 1 + self._opens_document[index])

    def first_texts(self, count: int) -> list[list[int]]:
        """Return the token ids of the first `count` windows that hold more than an EOS token."""
        starts = self._first_targets
        ends = self._text_ends()
        chosen = np.flatnonzero(ends > starts)[:count]
        return [self._texts.tokens[starts[n] : ends[n]].tolist() for n in chosen]

    def _text_ends(self) -> Ids:
        """Return where each window's targets end in the corpus's tokens, less any EOS token."""
        return self._first_targets + self.sizes - self._closes_document


class ValidWindows(Windows):
    """Windows that also count the UTF-8 bytes of their text, line breaks included.

    The windows of a document share its bytes in proportion to their tokens, which adds up exactly.
    """

    def __init__(
        self, texts: TokenizedDocuments, start: int, eos: int, max_length: int, limit: int | None
    ) -> None:
        super().__init__(texts, start, eos, max_length, limit)
        row_bounds = np.cumsum([0, *(len(row.cells[0].encode()) for row in texts.store.corpus)])

        def byte_offsets(token_indices: Ids) -> Ids:
            """Estimate these tokens' byte offsets, by interpolating between the rows' bounds."""
            return np.interp(token_indices, texts.rows, row_bounds).round().astype(np.int64)

        self._bytes = byte_offsets(self._text_ends()) - byte_offsets(self._first_targets)

    def batch(self, ids: Ids, key: int | None) -> Batch:
        """Pack these windows, and count their bytes for `bits_per_byte`."""
        batch = super().batch(ids, key)
        return Batch(batch.inputs, batch.counts | {"bits_per_byte": int(self._bytes[ids].sum())})

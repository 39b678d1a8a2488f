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

    def __init__(self, texts: TokenizedDocuments, start: int, eos: int, max_length: int) -> None:
        """Take the token from which a document's first is predicted, and the one that ends it."""
        self.store = texts.store
        self.digest = texts.store.digest
        self._texts = texts
        self._start = start
        self._eos = eos
        targets_per_document = np.diff(texts.documents) + 1
        windows_per_document = -(-targets_per_document // max_length)
        documents = np.repeat(np.arange(len(windows_per_document)), windows_per_document)
        numbers = spans(np.zeros_like(windows_per_document), windows_per_document)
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

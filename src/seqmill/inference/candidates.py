"""One query and its candidate documents, given as texts, in the form that a re-ranker takes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from seqmill.data.corpus import encode_cells
from seqmill.data.sequences import Ids, Sequences
from seqmill.data.tokenizers.base import Tokenizer


class TextCandidates:
    """The `CandidateLists` of a single query."""

    def __init__(self, query: str, documents: Sequence[str], tokenizer: Tokenizer) -> None:
        self.bounds = [0, len(documents)]
        texts = list(map(tokenizer.canonical, [*documents, query]))
        self._texts = Sequences.of(encode_cells(tokenizer, texts))
        self._query = self._texts[len(documents)]

    def lengths(self) -> tuple[Ids, Ids]:
        """Return the query's length once for each document, and each document's length."""
        document_lengths = self._texts.lengths()[:-1].astype(np.int64)
        return np.full_like(document_lengths, len(self._query)), document_lengths

    def tokens(self, candidate: int) -> tuple[Any, Any]:
        """Return the token ids of the query, and those of one document."""
        return self._query, self._texts[candidate]

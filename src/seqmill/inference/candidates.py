"""Queries and their candidate documents, given as texts, in the form that a re-ranker takes."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, chain
from typing import Any

import numpy as np

from seqmill.data.corpus import encode_cells
from seqmill.data.sequences import Ids, Sequences
from seqmill.data.tokenizers.base import Tokenizer

_CANDIDATES_AT_ONCE = 2**14  # This is enough to fill batches of like length, and bounds memory.


class TextCandidates:
    """The `CandidateLists` of some queries. A text that recurs is tokenised only once."""

    def __init__(
        self, queries: Sequence[str], documents: Sequence[Sequence[str]], tokenizer: Tokenizer
    ) -> None:
        counts = [len(own) for own in documents]
        self.bounds = [0, *accumulate(counts)]
        row_of = {text: row for row, text in enumerate(dict.fromkeys(chain(queries, *documents)))}
        self._texts = Sequences.of(encode_cells(tokenizer, list(map(tokenizer.canonical, row_of))))
        self._query_rows = np.repeat([row_of[query] for query in queries], counts)
        self._document_rows = np.array([row_of[text] for text in chain(*documents)], np.int64)

    def lengths(self) -> tuple[Ids, Ids]:
        """Return the length of each candidate's query, and that of its document."""
        lengths = self._texts.lengths().astype(np.int64)
        return lengths[self._query_rows], lengths[self._document_rows]

    def tokens(self, candidate: int) -> tuple[Any, Any]:
        """Return the token ids of a candidate's query, and those of its document."""
        return self._texts[self._query_rows[candidate]], self._texts[self._document_rows[candidate]]


def candidate_blocks(
    queries: Sequence[str], documents: Sequence[Sequence[str]], tokenizer: Tokenizer
) -> Iterator[TextCandidates]:
    """Yield the candidates of all the queries in order, those of a few whole queries at a time."""
    start = count = 0
    for end, own in enumerate(documents, 1):
        count += len(own)
        if count >= _CANDIDATES_AT_ONCE or end == len(documents):
            yield TextCandidates(queries[start:end], documents[start:end], tokenizer)
            start, count = end, 0

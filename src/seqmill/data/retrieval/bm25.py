"""A first stage for those who have none: Lucene's BM25, by `bm25s`.

Words are lower-cased runs of letters and digits, with no stemming or stop list, so that it assumes
no language. Its index is held in memory while it runs.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from seqmill.data.retrieval.records import read_record_texts
from seqmill.data.retrieval.runs import Ranking, trec_order
from seqmill.utils.errors import InputError
from seqmill.utils.extras import require
from seqmill.utils.messages import counted, log

_K1 = 1.2  # This sets how soon a word's repeats stop adding to a score.
_B = 0.75  # This sets how far scores are normalised by a document's length.
_WORD = re.compile(r"\w+")


class _Documents(NamedTuple):
    """The documents of a collection, as the numbers of their words."""

    vocabulary: dict[str, int]
    words: dict[str, list[int]]  # By the documents' ids.
    own_rows: dict[str, int]  # The place in `words` of each query that is a document, by its id.


def retrieve(paths: list[Path], encoding: str, queries: Mapping[str, str], depth: int) -> Ranking:
    """Return each query's `depth` best documents, among those in `paths` that share a word with it.

    `queries` maps ids to texts. A query that has no word of any document is left out. Where the
    queries are among the documents, none retrieves itself.
    """
    bm25s = require("bm25s", "retrieving candidates", "rerank")
    log.info(f"Retrieving up to {counted(depth, 'candidate')} for each query, by BM25")
    vocabulary, documents, own_rows = _read_documents(paths, encoding, queries)
    index = bm25s.BM25(k1=_K1, b=_B, method="lucene")
    index.index((list(documents.values()), dict(vocabulary)), show_progress=False)
    names = list(documents)
    ranking: Ranking = {}
    for query, text in queries.items():
        word_ids = [vocabulary[word] for word in _split_words(text) if word in vocabulary]
        if not word_ids:
            continue
        scores = index.get_scores(word_ids)
        if query in own_rows:
            scores[own_rows[query]] = 0
        if found := _top_documents(scores, names, depth):
            ranking[query] = found
    return ranking


def _split_words(text: str) -> list[str]:
    """Return a text's runs of letters and digits, in lower case."""
    return _WORD.findall(text.lower())


def _read_documents(paths: list[Path], encoding: str, queries: Mapping[str, str]) -> _Documents:
    """Number the documents' words, and find the documents that are one of these queries."""
    vocabulary: dict[str, int] = {}
    documents: dict[str, list[int]] = {}
    own_rows: dict[str, int] = {}
    for path in paths:
        for number, name, texts in read_record_texts(path, "doc", encoding):
            words = _split_words(" ".join(texts))
            word_ids = [vocabulary.setdefault(word, len(vocabulary)) for word in words]
            if name in queries and name not in documents and _is_same_text(queries[name], texts):
                own_rows[name] = len(documents)
            if documents.setdefault(name, word_ids) != word_ids:
                raise InputError(f"{path}:{number}: the document {name} has another text already")
    if not vocabulary:
        raise InputError(f"{paths[0]} holds no document with a word in it")
    return _Documents(vocabulary, documents, own_rows)


def _is_same_text(query: str, document_texts: list[str]) -> bool:
    """Return whether a query has just the words of a document, with its title or without."""
    forms = document_texts, document_texts[1:]
    return _split_words(query) in [_split_words(" ".join(texts)) for texts in forms]


def _top_documents(scores: NDArray[np.float32], names: list[str], depth: int) -> dict[str, float]:
    """Return the `depth` highest positive scores by document id, with ties in `trec_order`."""
    count = min(depth, len(scores))
    threshold = np.partition(scores, -count)[-count]
    contenders = np.flatnonzero((scores >= threshold) & (scores > 0)).tolist()
    return dict(trec_order({names[index]: float(scores[index]) for index in contenders})[:depth])

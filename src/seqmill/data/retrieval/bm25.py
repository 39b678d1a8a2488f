"""A first stage for those who have none: Lucene's BM25, by `bm25s`.

Words are lower-cased runs of letters and digits, with no stemming or stop list, so that it assumes
no language. Its index is held in memory while it runs.
"""

import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from seqmill.data.retrieval.records import read_records
from seqmill.data.retrieval.runs import Ranking, trec_order
from seqmill.utils.errors import InputError
from seqmill.utils.extras import require
from seqmill.utils.messages import counted, log

_K1 = 1.2  # This sets how soon a word's repeats stop adding to a score.
_B = 0.75  # This sets how far scores are normalised by a document's length.
_WORD = re.compile(r"\w+")


def retrieve(paths: list[Path], encoding: str, queries: Mapping[str, str], depth: int) -> Ranking:
    """Return each query's `depth` best documents, among those in `paths` that share a word with it.

    `queries` maps ids to texts. A query that has no word of any document is left out.
    """
    bm25s = require("bm25s", "retrieving candidates", "rerank")
    log.info(f"Retrieving up to {counted(depth, 'candidate')} for each query, by BM25")
    vocabulary, documents = _read_documents(paths, encoding)
    index = bm25s.BM25(k1=_K1, b=_B, method="lucene")
    index.index((list(documents.values()), dict(vocabulary)), show_progress=False)
    names = list(documents)
    ranking: Ranking = {}
    for query, text in queries.items():
        word_ids = [vocabulary[word] for word in _split_words(text) if word in vocabulary]
        if word_ids:
            ranking[query] = _top_documents(index.get_scores(word_ids), names, depth)
    return ranking


def _split_words(text: str) -> list[str]:
    """Return a text's runs of letters and digits, in lower case."""
    return _WORD.findall(text.lower())


def _read_documents(
    paths: list[Path], encoding: str
) -> tuple[dict[str, int], dict[str, list[int]]]:
    """Return a number for every word of the documents, and each document's numbers by its id."""
    vocabulary: dict[str, int] = {}
    documents: dict[str, list[int]] = {}
    for path in paths:
        for number, name, text in read_records(path, "doc", encoding):
            word_ids = [vocabulary.setdefault(word, len(vocabulary)) for word in _split_words(text)]
            if documents.setdefault(name, word_ids) != word_ids:
                raise InputError(f"{path}:{number}: the document {name} has another text already")
    if not vocabulary:
        raise InputError(f"{paths[0]} holds no document with a word in it")
    return vocabulary, documents


def _top_documents(scores: NDArray[np.float32], names: list[str], depth: int) -> dict[str, float]:
    """Return the `depth` highest positive scores by document id, with ties in `trec_order`."""
    count = min(depth, len(scores))
    threshold = np.partition(scores, -count)[-count]
    contenders = np.flatnonzero((scores >= threshold) & (scores > 0)).tolist()
    return dict(trec_order({names[index]: float(scores[index]) for index in contenders})[:depth])

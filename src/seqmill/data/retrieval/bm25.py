"""A first stage for those who have none: Lucene's BM25, by `bm25s`.

Words are lower-cased runs of letters and digits, with no stemming or stop list, so that it assumes
no language. Its index is held in memory while it runs.
"""

import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from seqmill.data.retrieval.records import read_records
from seqmill.data.retrieval.runs import Ranking, in_order
from seqmill.utils.errors import InputError
from seqmill.utils.extras import require
from seqmill.utils.messages import counted, log

_K1, _B = 1.2, 0.75
_WORD = re.compile(r"\w+")


def retrieve(paths: list[Path], encoding: str, queries: Mapping[str, str], depth: int) -> Ranking:
    """Each query's best documents, among those that share a word with it."""
    bm25s = require("bm25s", "retrieving candidates", "rerank")
    log.info(f"Retrieving up to {counted(depth, 'candidate')} for each query, by BM25")
    words: dict[str, int] = {}
    documents: dict[str, list[int]] = {}
    for path in paths:
        for number, name, text in read_records(path, "doc", encoding):
            ids = [words.setdefault(x, len(words)) for x in _WORD.findall(text.lower())]
            if documents.setdefault(name, ids) != ids:
                raise InputError(f"{path}:{number}: the document {name} has another text already")
    if not words:
        raise InputError(f"{paths[0]} holds no document with a word in it")
    index = bm25s.BM25(k1=_K1, b=_B, method="lucene")
    index.index((list(documents.values()), dict(words)), show_progress=False)
    names, ranking = list(documents), Ranking()
    for query, text in queries.items():
        if known := [words[x] for x in _WORD.findall(text.lower()) if x in words]:
            scores = index.get_scores(known)
            least = np.partition(scores, -min(depth, len(scores)))[-min(depth, len(scores))]
            found = np.flatnonzero((scores >= least) & (scores > 0)).tolist()
            ranking[query] = dict(in_order({names[n]: float(scores[n]) for n in found})[:depth])
    return ranking

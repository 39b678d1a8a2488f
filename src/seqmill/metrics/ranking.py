"""trec_eval's measures of a ranking, by way of `ir-measures`."""

import re
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from seqmill.data.retrieval.qrels import Qrels
from seqmill.data.retrieval.runs import Ranking, in_order
from seqmill.utils.errors import InputError
from seqmill.utils.extras import require

USUAL = ("ndcg@20", "map", "mrr", "p@10", "recall@20")
_FORM = re.compile(r"map|mrr|(mrr|ndcg|p|recall)@[1-9][0-9]{0,5}")
_THEIRS = {"map": "AP", "mrr": "RR", "ndcg": "nDCG", "p": "P", "recall": "R"}


class Measures(Mapping[str, bool]):
    """Every name that `per_query` knows. Higher is better for all."""

    def __getitem__(self, name: str) -> bool:
        if not _FORM.fullmatch(name):
            raise KeyError(name)
        return True

    def __iter__(self) -> Iterator[str]:
        return iter(("map", "mrr", "mrr@K", "ndcg@K", "p@K", "recall@K"))

    def __len__(self) -> int:
        return len(list(iter(self)))


def check_measures(names: Sequence[str], key: str) -> list[str]:
    require("ir_measures", "measuring a ranking", "rerank")
    names = [name.lower() for name in names]
    if unknown := [name for name in names if name not in Measures()]:
        raise InputError(f"{key}: {unknown[0]} should be one of {', '.join(Measures())}")
    return list(dict.fromkeys(names))


def per_query(name: str, ranking: Ranking, qrels: Qrels) -> NDArray[np.float64]:
    """For each judged query. One that the ranking lacks has zero."""
    library = require("ir_measures", "measuring a ranking", "rerank")
    kind, _, depth = name.partition("@")
    measure = getattr(library, _THEIRS[kind])
    if kind == "mrr" and depth:  # trec_eval has no cut-off for this one.
        ranking = {query: dict(in_order(own)[: int(depth)]) for query, own in ranking.items()}
    elif depth:
        measure = measure @ int(depth)
    found = {x.query_id: x.value for x in library.pytrec_eval.iter_calc([measure], qrels, ranking)}
    return np.array([found.get(query, 0.0) for query in qrels])


def paired_interval(differences: NDArray[np.float64]) -> tuple[float, float]:
    """The 95% interval of their mean, by Student's t."""
    if len(differences) < 2:
        return -np.inf, np.inf
    stats = require("scipy.stats", "measuring a ranking", "rerank")
    half = stats.t.ppf(0.975, len(differences) - 1) * stats.sem(differences)
    return differences.mean() - half, differences.mean() + half

"""trec_eval's measures of a ranking, by way of `ir-measures`."""

import re
from collections.abc import Iterator, Mapping, Sequence
from math import isnan

import numpy as np
from numpy.typing import NDArray

from seqmill.data.retrieval.qrels import Qrels
from seqmill.data.retrieval.runs import Ranking, trec_order
from seqmill.utils.errors import InputError
from seqmill.utils.extras import require

DEFAULT_MEASURES = ("ndcg@20", "map", "mrr", "p@10", "recall@20")  # These are reported by default.
_MEASURE_NAME = re.compile(r"map|mrr|(mrr|ndcg|p|recall)@[1-9][0-9]{0,5}")
_IR_MEASURES_NAMES = {"map": "AP", "mrr": "RR", "ndcg": "nDCG", "p": "P", "recall": "R"}


class Measures(Mapping[str, bool]):
    """A mapping from each valid measure name to whether higher is better, as it is for all.

    A look-up takes any cut-off, as in `ndcg@7`. Iterating gives the forms, as in `ndcg@K`.
    """

    def __getitem__(self, name: str) -> bool:
        if not _MEASURE_NAME.fullmatch(name):
            raise KeyError(name)
        return True

    def __iter__(self) -> Iterator[str]:
        return iter(("map", "mrr", "mrr@K", "ndcg@K", "p@K", "recall@K"))

    def __len__(self) -> int:
        return sum(1 for _ in self)


def check_measures(names: Sequence[str], key: str) -> list[str]:
    """Return the measure names in lower case without repeats, or raise if one is unknown.

    `key` is the recipe key or option that they came from, for the error to name.
    """
    require("ir_measures", "measuring a ranking", "rerank")
    names = [name.lower() for name in names]
    for name in names:
        if name not in Measures():
            raise InputError(f"{key}: {name} should be one of {', '.join(Measures())}")
    return list(dict.fromkeys(names))


def deepest_cutoff(names: Sequence[str]) -> int:
    """Return the largest `K` among measures such as `ndcg@K`, or 0 if none has one."""
    return max((int(name.partition("@")[2] or 0) for name in names), default=0)


def per_query(name: str, ranking: Ranking, qrels: Qrels) -> NDArray[np.float64]:
    """Return the measure `name` for each query in `qrels`, with 0 where `ranking` lacks it.

    A grade below 0 counts as 0. A query that has a score of NaN has no order, and gets NaN.
    """
    ir_measures = require("ir_measures", "measuring a ranking", "rerank")
    kind, _, cutoff = name.partition("@")
    measure = getattr(ir_measures, _IR_MEASURES_NAMES[kind])
    unordered = {query for query, scores in ranking.items() if any(map(isnan, scores.values()))}
    ranking = {query: scores for query, scores in ranking.items() if query not in unordered}
    # trec_eval sizes an array by a query's highest grade, and crashes if that is negative.
    qrels = {
        query: {document: max(grade, 0) for document, grade in grades.items()}
        for query, grades in qrels.items()
    }
    if kind == "mrr" and cutoff:  # trec_eval has no cut-off for this one.
        ranking = {
            query: dict(trec_order(scores)[: int(cutoff)]) for query, scores in ranking.items()
        }
    elif cutoff:
        measure = measure @ int(cutoff)
    results = ir_measures.pytrec_eval.iter_calc([measure], qrels, ranking)
    values = {result.query_id: result.value for result in results}
    values |= dict.fromkeys(unordered, np.nan)
    return np.array([values.get(query, 0.0) for query in qrels])


def paired_interval(differences: NDArray[np.float64]) -> tuple[float, float]:
    """Return the 95% confidence interval of the mean of per-query differences, by Student's t."""
    if len(differences) < 2:
        return -np.inf, np.inf
    stats = require("scipy.stats", "measuring a ranking", "rerank")
    margin = stats.t.ppf(0.975, len(differences) - 1) * stats.sem(differences)
    return differences.mean() - margin, differences.mean() + margin

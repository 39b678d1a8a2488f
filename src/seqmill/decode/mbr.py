"""Minimum-Bayes-risk choice: the candidate that is most like the others, by chrF."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

_ORDERS, _BETA = 6, 2


def by_consensus(texts: Sequence[str]) -> list[int]:
    """The candidates' numbers, in falling order of mean chrF against all of them."""
    return np.argsort(-pairwise_chrf(texts).mean(1), kind="stable").tolist() if texts else []


def pairwise_chrf(texts: Sequence[str]) -> NDArray[np.float64]:
    """sacreBLEU's sentence chrF, as `[output, reference]`; calling it for each pair is too slow."""
    texts = ["".join(text.split()) for text in texts]
    precision, recall, orders = np.zeros((3, len(texts), len(texts)))
    for order in range(1, _ORDERS + 1):
        matches = _matches(texts, order)
        sizes = matches.diagonal()
        precision += matches / sizes[:, None].clip(1)
        recall += matches / sizes.clip(1)
        orders += np.outer(sizes, sizes) > 0
    weighted = (_BETA**2 * precision + recall) * orders
    return 100 * (1 + _BETA**2) * precision * recall / weighted.clip(1e-30)


def _matches(texts: Sequence[str], order: int) -> NDArray[np.float64]:
    """With a column for each n-gram's first, second, ... use, clipped counts are dot products."""
    columns: dict[tuple[str, int], int] = {}
    held = []
    for text in texts:
        counts = Counter(text[start : start + order] for start in range(len(text) - order + 1))
        uses = ((gram, use) for gram, count in counts.items() for use in range(count))
        held.append([columns.setdefault(use, len(columns)) for use in uses])
    table = np.zeros((len(texts), len(columns)))
    for row, own in enumerate(held):
        table[row, own] = 1
    return table @ table.T

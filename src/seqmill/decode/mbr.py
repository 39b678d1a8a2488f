"""Minimum Bayes risk (MBR) decoding: prefer the candidate that is most like the others, by chrF."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

# These are sacreBLEU's defaults for chrF (Popović 2015).
_MAX_ORDER = 6  # The longest character n-grams have this length.
_BETA = 2  # Recall counts this many times as much as precision.


def rank_by_consensus(texts: Sequence[str]) -> list[int]:
    """Return the candidates' indices, in falling order of their mean chrF against all of them."""
    if not texts:
        return []
    return np.argsort(-pairwise_chrf(texts).mean(1), kind="stable").tolist()


def pairwise_chrf(texts: Sequence[str]) -> NDArray[np.float64]:
    """Return sacreBLEU's sentence chrF for every pair of texts, as `[hypothesis, reference]`.

    Calling sacreBLEU for each pair would be too slow.
    """
    texts = ["".join(text.split()) for text in texts]
    precision, recall, effective_orders = np.zeros((3, len(texts), len(texts)))
    for order in range(1, _MAX_ORDER + 1):
        matches = _count_matches(texts, order)
        ngram_counts = matches.diagonal()
        precision += matches / ngram_counts[:, None].clip(1)
        recall += matches / ngram_counts.clip(1)
        effective_orders += np.outer(ngram_counts, ngram_counts) > 0
    denominator = (_BETA**2 * precision + recall) * effective_orders
    return 100 * (1 + _BETA**2) * precision * recall / denominator.clip(1e-30)


def _count_matches(texts: Sequence[str], order: int) -> NDArray[np.float64]:
    """Return how many character n-grams of this order each pair of texts shares, with clipping.

    A table of zeros and ones has a row for each text, and a column for the first, second and each
    later occurrence of every n-gram. The clipped counts are then dot products of its rows.
    """
    column_of: dict[tuple[str, int], int] = {}
    columns_by_text = []
    for text in texts:
        counts = Counter(text[start : start + order] for start in range(len(text) - order + 1))
        occurrences = ((ngram, i) for ngram, count in counts.items() for i in range(count))
        columns_by_text.append([column_of.setdefault(key, len(column_of)) for key in occurrences])
    table = np.zeros((len(texts), len(column_of)))
    for row, columns in enumerate(columns_by_text):
        table[row, columns] = 1
    return table @ table.T

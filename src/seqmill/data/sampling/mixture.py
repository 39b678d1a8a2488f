"""Several corpora, each of which has a given share of the examples."""

from typing import NamedTuple, Self

import numpy as np

from seqmill.data.sequences import Ids


class Mixture(NamedTuple):
    firsts: Ids  # [corpora + 1]: corpus i has the examples firsts[i]:firsts[i + 1]
    slots: Ids  # [corpora]: how many it gives to an epoch, which has about as many as they all hold

    @classmethod
    def of(cls, counts: list[int], shares: list[float]) -> Self:
        slots = np.maximum(1, np.round(sum(counts) * np.array(shares))).astype(np.int64)
        return cls(np.cumsum([0, *counts]), slots)

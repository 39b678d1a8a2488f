"""A weighted mixture of corpora, in which each supplies a given share of the examples."""

from typing import NamedTuple, Self

import numpy as np

from seqmill.data.sequences import Ids


class Mixture(NamedTuple):
    """The examples that belong to each corpus, and how many of them an epoch draws."""

    bounds: Ids  # [corpora + 1]: corpus i has the examples bounds[i]:bounds[i + 1].
    slots: Ids  # [corpora]: an epoch draws slots[i] examples from corpus i.

    @classmethod
    def of(cls, counts: list[int], shares: list[float]) -> Self:
        """Build a mixture from each corpus's number of examples, and shares that sum to 1.

        An epoch draws about as many examples as all the corpora hold, and at least one from each.
        """
        slots = np.maximum(1, np.round(sum(counts) * np.array(shares))).astype(np.int64)
        return cls(np.cumsum([0, *counts]), slots)

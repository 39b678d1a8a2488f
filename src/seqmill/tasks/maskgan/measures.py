"""What validation makes of one sampled fill of each sequence."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Trial(NamedTuple):
    """The lists of numbers have one for each blank, and are empty without a discriminator."""

    text: list[int]
    filled: list[int]
    places: list[int]
    real: list[float]  # The reward of the true token.
    fake: list[float]  # That of the fill.
    returns: list[float]
    values: list[float]


def measure(trials: Sequence[Trial], discount: float) -> dict[str, float]:
    scores = {}
    for size in (1, 2):  # Of the n-grams that end in a fill.
        grams = [tuple(x.filled[n + 1 - size : n + 1]) for x in trials for n in x.places]
        scores[f"distinct{size}"] = len(set(grams)) / len(grams)
    if not trials[0].fake:
        return scores
    real, fake, returns, values = (np.concatenate([x[n] for x in trials]) for n in range(3, 7))
    # What a critic would say that knew only where the blanks are.
    gaps = (np.array(x.places) - np.array(x.places)[:, None] for x in trials)
    blind = fake.mean() * np.concatenate([np.triu(discount ** abs(x)).sum(1) for x in gaps])
    critic, blanks = (
        1 - np.square(returns - x).mean() / max(returns.var(), 1e-12) for x in (values, blind)
    )
    return scores | {
        "auc": auc(real, fake),
        "reward": float(fake.mean()),
        "critic_r2": float(critic),
        "blanks_r2": float(blanks),
    }


def auc(positives: np.ndarray, negatives: np.ndarray) -> float:
    """The chance that a positive has the higher score. A tie counts as a half."""
    ordered = np.sort(negatives)
    below = ordered.searchsorted(positives, "left") + ordered.searchsorted(positives, "right")
    return float(below.mean() / (2 * len(negatives)))

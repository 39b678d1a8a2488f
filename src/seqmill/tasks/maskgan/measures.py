"""The validation metrics of one sampled fill of each sequence."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
_MIN_VARIANCE = 1e-12  # This keeps R² finite where all the returns are equal.


class SampledFill(NamedTuple):
    """One sequence with its blanks filled, and what the other two networks made of that.

    The last four lists have a number for each blank, and are empty without a discriminator.
    """

    text: list[int]
    filled: list[int]
    positions: list[int]  # The position of each blank.
    real_rewards: Sequence[float] = ()  # The rewards that the true tokens would get.
    fake_rewards: Sequence[float] = ()  # The rewards of the fills.
    returns: Sequence[float] = ()
    values: Sequence[float] = ()  # The critic's estimates of the returns.


def measure_fills(fills: Sequence[SampledFill], discount: float) -> dict[str, float]:
    """Return how varied the fills are, and how well any discriminator and critic do on them."""
    metrics = {f"distinct{size}": _distinct_share(fills, size) for size in (1, 2)}
    if not fills[0].fake_rewards:
        return metrics
    real_rewards = np.concatenate([fill.real_rewards for fill in fills])
    fake_rewards = np.concatenate([fill.fake_rewards for fill in fills])
    returns = np.concatenate([fill.returns for fill in fills])
    values = np.concatenate([fill.values for fill in fills])
    # This is what a critic would estimate that knew only where the blanks are.
    blanks_ahead = [_discounted_blanks_ahead(fill.positions, discount) for fill in fills]
    blind_values = fake_rewards.mean() * np.concatenate(blanks_ahead)
    return metrics | {
        "auc": auc(real_rewards, fake_rewards),
        "reward": float(fake_rewards.mean()),
        "critic_r2": _r_squared(returns, values),
        "blanks_r2": _r_squared(returns, blind_values),
    }


def auc(positives: Floats, negatives: Floats) -> float:
    """Return the chance that a positive outscores a negative. A tie counts as a half."""
    ordered = np.sort(negatives)
    twice_below = ordered.searchsorted(positives, "left") + ordered.searchsorted(positives, "right")
    return float(twice_below.mean() / (2 * len(negatives)))


def _distinct_share(fills: Sequence[SampledFill], size: int) -> float:
    """Return the share that are distinct, among the n-grams of this size that end in a fill."""
    ngrams = [
        tuple(fill.filled[position + 1 - size : position + 1])
        for fill in fills
        for position in fill.positions
    ]
    return len(set(ngrams)) / len(ngrams)


def _discounted_blanks_ahead(positions: list[int], discount: float) -> Floats:
    """Return each blank's return in a sequence where every reward is 1."""
    distances = np.abs(np.array(positions) - np.array(positions)[:, None])
    return np.triu(discount**distances).sum(1)


def _r_squared(observed: Floats, predicted: Floats) -> float:
    """Return the share of the observations' variance that the predictions explain."""
    mean_squared_error = np.square(observed - predicted).mean()
    return float(1 - mean_squared_error / max(observed.var(), _MIN_VARIANCE))

"""Mask-Predict's search: fill every place at once, then mask the least sure and fill them again."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from seqmill.models.mask_predict import MASK

# From some canvases, `[rows, longest]`, and their numbers, to the log-probabilities
# `[masks, vocabulary]` of their masked places in order.
Fill = Callable[[Tensor, Tensor], Tensor]


class Refinement(NamedTuple):
    tokens: list[int]
    log_probs: list[float]  # Each as it was when its place was last filled.
    steps: int  # The passes that were made.
    history: list[list[int]]  # The empty canvas, and then each filled and each masked one.

    @property
    def score(self) -> float:
        return sum(self.log_probs) / len(self.log_probs)


def refine(fill: Fill, lengths: Tensor, passes: int, keep_history: bool) -> list[Refinement]:
    """One for each length. A canvas is finished once its share to mask again is under a token.

    A pass that changes nothing is no reason to stop, since the next is shown more.
    """
    real = torch.arange(int(lengths.max()), device=lengths.device) < lengths[:, None]
    canvas, log_probs = torch.where(real, MASK, 0), torch.zeros_like(real, dtype=torch.float32)
    alive = torch.arange(len(lengths), device=lengths.device)
    steps, stages = torch.zeros_like(lengths), [canvas.clone()] * keep_history
    for number in range(1, passes + 1):
        masked = canvas == MASK
        log_probs[masked], canvas[masked] = fill(canvas[alive], alive).max(1)
        steps[alive] = number
        stages += [canvas.clone()] * keep_history
        counts = lengths * (passes - number) // passes
        if not len(alive := counts.nonzero()[:, 0]):
            break
        ranks = log_probs.masked_fill(~real, torch.inf).argsort(dim=1, stable=True).argsort(1)
        canvas = canvas.masked_fill(ranks < counts[:, None], MASK)
        stages += [canvas.clone()] * keep_history
    rows = zip(canvas.tolist(), log_probs.tolist(), lengths.tolist(), steps.tolist(), strict=True)
    return [
        Refinement(ids[:size], own[:size], made, [x[n, :size].tolist() for x in stages[: 2 * made]])
        for n, (ids, own, size, made) in enumerate(rows)
    ]

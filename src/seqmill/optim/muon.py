"""Muon (Jordan et al. 2024): momentum, orthogonalised, for the matrices inside blocks.

`torch.optim.Muon` iterates in bf16, which is some 40 times slower on a CPU without it, and
magnifies rounding differences between hardware layouts. This one iterates in fp32.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

_A, _B, _C = 3.4445, -4.775, 2.0315
_ITERATIONS = 5
# Matrices of one shape are iterated together, up to this many elements at a time.
_CPU_STACK = 2**20
_ACCELERATOR_STACK = 2**26


def orthogonalise(matrices: Tensor) -> Tensor:
    """Move the singular values of each of `[count, rows, columns]` to near 1."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices
    x = x / torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp_min(1e-12)
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=_B, alpha=_C), x, beta=_A)
    return x.mT if tall else x


class Muon(torch.optim.Optimizer):
    """Its updates are scaled to the size of AdamW's, so that the two can share a rate."""

    def __init__(self, matrices: list[Any], momentum: float, weight_decay: float) -> None:
        super().__init__(matrices, {"lr": 0.0, "momentum": momentum, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for weight in group["params"]:
                by_shape[weight.shape].append(weight)
            for shape, weights in by_shape.items():
                budget = _CPU_STACK if weights[0].is_cpu else _ACCELERATOR_STACK
                count = max(1, budget // shape.numel())
                for start in range(0, len(weights), count):
                    self._update(weights[start : start + count], group)

    def _update(self, weights: list[Any], group: dict[str, Any]) -> None:
        lr, momentum = group["lr"], group["momentum"]
        directions = weights[0].new_empty(len(weights), *weights[0].shape)
        for weight, direction in zip(weights, directions, strict=True):
            state = self.state[weight]
            if not state:
                state["momentum"] = torch.zeros_like(weight)
            state["momentum"].lerp_(weight.grad, 1 - momentum)
            torch.lerp(weight.grad, state["momentum"], momentum, out=direction)
        size = lr * 0.2 * max(weights[0].shape) ** 0.5
        for weight, update in zip(weights, orthogonalise(directions), strict=True):
            weight.mul_(1 - lr * group["weight_decay"]).add_(update, alpha=-size)

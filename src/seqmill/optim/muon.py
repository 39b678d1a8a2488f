"""Muon (Jordan et al. 2024): momentum, orthogonalised, for the matrices inside blocks.

`torch.optim.Muon` iterates in bf16, which is some 40 times slower on a CPU without it, and
magnifies rounding differences between hardware layouts. This one does so only in a run that
multiplies in bf16 anyway. It iterates on whole matrices, and shares them out among processes that
would otherwise repeat the work.
"""

from collections import defaultdict
from typing import Protocol

import torch
from torch import Tensor

from seqmill.optim.polar import orthogonalise

# Matrices of one shape are iterated together, up to this many elements at a time.
_CPU_STACK = 2**20
_ACCELERATOR_STACK = 2**26
_MOST_STACKS_HELD = 8


class ReplicaGroup(Protocol):
    """The processes that make one and the same update."""

    @property
    def rank(self) -> int: ...

    @property
    def world_size(self) -> int: ...

    def broadcast(self, tensor: Tensor, source: int) -> Tensor: ...


class ParameterSharding:
    """How the tensors that an optimiser holds relate to whole parameters. Here, they are whole."""

    def shape(self, name: str, part: Tensor) -> tuple[int, ...]:
        return tuple(part.shape)

    def whole(self, name: str, part: Tensor) -> Tensor:
        return part

    def part(self, whole: Tensor) -> Tensor:
        return whole

    def total(self, value: Tensor) -> Tensor:
        """The sum, over a parameter's parts, of a value that comes from each."""
        return value


class Muon:
    """Its updates are scaled to the size of AdamW's, so that the two can share a rate."""

    def __init__(
        self,
        matrices: dict[str, Tensor],
        momentum: float,
        decay: float,
        team: ReplicaGroup,
        shards: ParameterSharding,
        bf16: bool = False,
    ) -> None:
        self._matrices, self._beta, self._decay = matrices, momentum, decay
        self._team, self._shards, self._bf16 = team, shards, bf16
        self.momenta = {name: torch.zeros_like(matrix) for name, matrix in matrices.items()}
        by_shape = defaultdict(list)
        for name, matrix in matrices.items():
            by_shape[shards.shape(name, matrix)].append(name)
        self._stacks: list[list[str]] = []
        for (rows, columns), names in sorted(by_shape.items(), key=lambda item: sorted(item[0])):
            budget = _CPU_STACK if matrices[names[0]].is_cpu else _ACCELERATOR_STACK
            count = -(-len(names) // max(1, budget // (rows * columns)))
            count = min(
                len(names), count + -count % team.world_size
            )  # An even share for each process.
            self._stacks += [names[start::count] for start in range(count)]

    @torch.no_grad()
    def step(self, rate: float) -> None:
        at_once = min(self._team.world_size, _MOST_STACKS_HELD)
        for start in range(0, len(self._stacks), at_once):
            stacks = self._stacks[start : start + at_once]
            updates = [torch.stack([self._direction(name) for name in names]) for names in stacks]
            if self._team.rank < len(updates):
                updates[self._team.rank] = orthogonalise(updates[self._team.rank], self._bf16)
            for worker, (names, update) in enumerate(zip(stacks, updates, strict=True)):
                size = rate * 0.2 * max(update.shape[1:]) ** 0.5
                for name, whole in zip(names, self._team.broadcast(update, worker), strict=True):
                    matrix = self._matrices[name].mul_(1 - rate * self._decay)
                    matrix.add_(self._shards.part(whole), alpha=-size)

    def _direction(self, name: str) -> Tensor:
        grad = self._matrices[name].grad
        assert grad is not None
        momentum = self.momenta[name].lerp_(grad, 1 - self._beta)
        return self._shards.whole(name, grad.lerp(momentum, self._beta))

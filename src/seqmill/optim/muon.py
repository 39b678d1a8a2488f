"""Muon (Jordan et al. 2024): orthogonalised momentum, for the matrices inside blocks.

`torch.optim.Muon` iterates in bf16, which is some 40 times slower on a CPU without it, and
magnifies rounding differences between hardware layouts. This one does so only in a run that
multiplies in bf16 anyway. It iterates on whole matrices, and shares them out among ranks that
would otherwise repeat the work.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from seqmill.optim.polar import orthogonalise
from seqmill.optim.scalars import Scalar, add_scaled

# Matrices of one shape are stacked and orthogonalised together, up to this many elements at a time.
_CPU_STACK = 2**20
_ACCELERATOR_STACK = 2**26
_MAX_STACKS_AT_ONCE = 8  # This bounds the memory that a step takes, however many ranks there are.
_ADAMW_RMS = 0.2  # AdamW's updates have about this root mean square (Liu et al. 2025).


class ReplicaGroup(Protocol):
    """The ranks that make one and the same update, and so can share its work."""

    @property
    def rank(self) -> int:
        """The number of this process within the group."""

    @property
    def world_size(self) -> int:
        """The number of processes in the group."""

    def broadcast(self, tensor: Tensor, source: int) -> Tensor:
        """Return, on every rank, the tensor that rank `source` passed."""


class ParameterSharding:
    """The relation between the tensors that an optimiser holds and the whole parameters.

    In this base class they are the same. A strategy that shards parameters overrides every method.
    """

    def shape(self, name: str, part: Tensor) -> tuple[int, ...]:
        """Return the whole shape of the parameter `name`, of which this rank holds `part`."""
        return tuple(part.shape)

    def whole(self, name: str, part: Tensor) -> Tensor:
        """Gather a tensor that is sharded like the parameter `name`, from each rank's `part`."""
        return part

    def part(self, whole: Tensor) -> Tensor:
        """Return this rank's shard of a whole tensor."""
        return whole

    def total(self, value: Tensor) -> Tensor:
        """Return the sum of `value` over the ranks that hold a parameter's shards."""
        return value


class Muon:
    """Muon, with its updates scaled to the size of AdamW's so that one learning rate suits both.

    With `bf16`, the matrix products of the orthogonalisation are in bf16.
    """

    def __init__(
        self,
        matrices: dict[str, Tensor],
        momentum: float,
        weight_decay: float,
        replicas: ReplicaGroup,
        sharding: ParameterSharding,
        bf16: bool = False,
    ) -> None:
        self._matrices = matrices
        self._momentum = momentum
        self._weight_decay = weight_decay
        self._replicas = replicas
        self._sharding = sharding
        self._bf16 = bf16
        self.momenta = {name: torch.zeros_like(matrix) for name, matrix in matrices.items()}
        self._stacks = _group_into_stacks(matrices, sharding, replicas.world_size)

    def jobs(self, lr: Scalar, taken: Scalar = 1.0) -> list[Callable[[], None]]:
        """Return the parts of a step, which update different matrices from their `.grad`.

        Every rank of the group must run them in order. A process on its own may run them at once.
        `taken` is 1, or 0 for a step that must change nothing, whose `lr` and gradients are 0 too.
        """
        share_of_gradient = taken * (1 - self._momentum)
        decay = 1 - lr * self._weight_decay
        at_once = min(self._replicas.world_size, _MAX_STACKS_AT_ONCE)
        return [
            partial(self._step, self._stacks[start : start + at_once], lr, share_of_gradient, decay)
            for start in range(0, len(self._stacks), at_once)
        ]

    @torch.no_grad()
    def _step(
        self, stacks: list[list[str]], lr: Scalar, share_of_gradient: Scalar, decay: Scalar
    ) -> None:
        """Update the matrices of some stacks, of which there is at most one for each rank."""
        rank = self._replicas.rank
        updates = [
            torch.stack([self._advance_momentum(name, share_of_gradient) for name in names])
            for names in stacks
        ]
        # Rank i orthogonalises stack i, and then sends it to the others.
        if rank < len(updates):
            updates[rank] = orthogonalise(updates[rank], self._bf16)
        for source, (names, update) in enumerate(zip(stacks, updates, strict=True)):
            step_size = -lr * _ADAMW_RMS * max(update.shape[1:]) ** 0.5
            orthogonal = self._replicas.broadcast(update, source)
            for name, direction in zip(names, orthogonal, strict=True):
                matrix = self._matrices[name].mul_(decay)
                add_scaled(matrix, self._sharding.part(direction), step_size)

    def _advance_momentum(self, name: str, share_of_gradient: Scalar) -> Tensor:
        """Fold a matrix's gradient into its momentum, and return the whole Nesterov direction."""
        grad = self._matrices[name].grad
        assert grad is not None
        momentum = self.momenta[name].lerp_(grad, share_of_gradient)
        return self._sharding.whole(name, grad.lerp(momentum, self._momentum))


def _group_into_stacks(
    matrices: dict[str, Tensor], sharding: ParameterSharding, world_size: int
) -> list[list[str]]:
    """Return the matrices' names in groups of one shape, each small enough to stack."""
    names_by_shape = defaultdict(list)
    for name, matrix in matrices.items():
        names_by_shape[sharding.shape(name, matrix)].append(name)
    stacks = []
    # The largest come first, so that lanes which share the work finish close together.
    for rows, columns in sorted(names_by_shape, key=sorted, reverse=True):
        names = names_by_shape[rows, columns]
        max_elements = _CPU_STACK if matrices[names[0]].is_cpu else _ACCELERATOR_STACK
        count = math.ceil(len(names) / max(1, max_elements // (rows * columns)))
        # A multiple of the world size gives each rank an even share.
        count = min(len(names), math.ceil(count / world_size) * world_size)
        stacks += [names[start::count] for start in range(count)]
    return stacks

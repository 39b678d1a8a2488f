"""Summing gradients over processes a bucket at a time, while the backward pass still runs."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch.distributed as dist
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from seqmill.parallel.gradients import GradientBuffer
from seqmill.parallel.group import ProcessGroup
from seqmill.utils.errors import TrainingError

_BUCKET_ELEMENTS = 2**22  # A bucket is closed once it has this many, which are 16 MiB.


class _Bucket(NamedTuple):
    """Neighbouring parameters, whose gradients one collective sums."""

    parameters: list[Tensor]
    span: slice  # Their place in the flat buffer.


class BucketReducer:
    """The all-reduce of a gradient buffer, in buckets that overlap the last backward pass.

    Every rank launches the same buckets in the same order, from the end of the buffer to its start,
    so that the sum does not depend on when they are launched. A bucket that the pass does not
    complete, because it failed or left a parameter unused, waits for `finish`, as do those after
    it. On CUDA neither method makes the host wait, so a CUDA graph can capture both.
    """

    def __init__(self, buffer: GradientBuffer, group: ProcessGroup) -> None:
        self._buffer = buffer
        self._group = group
        self._buckets = _make_buckets(buffer.parameters) if group.world_size > 1 else []
        self._hooks: list[RemovableHandle] = []
        self._awaited: list[set[Tensor]] = []  # Each bucket's parameters that are not yet complete.
        self._launched: list[dist.Work] = []

    def begin(self) -> None:
        """Launch each bucket as the next backward pass completes it. `finish` must follow."""
        self._awaited = [set(bucket.parameters) for bucket in self._buckets]
        self._hooks += [
            parameter.register_post_accumulate_grad_hook(partial(self._mark_complete, index))
            for index, bucket in enumerate(self._buckets)
            for parameter in bucket.parameters
        ]

    def finish(self) -> None:
        """Launch the remaining buckets, and wait until the buffer holds the sum of all ranks.

        Every process must call this, whether or not it called `begin` or its pass succeeded.
        """
        while self._hooks:
            self._hooks.pop().remove()
        try:
            while len(self._launched) < len(self._buckets):
                self._launch_next()
            for work in self._launched:
                work.wait()
        finally:
            self._launched = []  # A pass whose capture has failed is run again without a graph.

    def _mark_complete(self, index: int, parameter: Tensor) -> None:
        """Note that a parameter of bucket `index` has its gradient, and launch what is ready.

        Autograd adds up all the uses of a tied weight first, and so calls this once for it.
        """
        if index < len(self._launched):
            raise TrainingError(
                "a parameter got a second gradient in one backward pass, after its first was sent "
                "to the other processes; call torch's checkpoint with use_reentrant=False"
            )
        self._awaited[index].discard(parameter)
        while len(self._launched) < len(self._buckets) and not self._awaited[len(self._launched)]:
            self._launch_next()

    def _launch_next(self) -> None:
        """Start the all-reduce of the first bucket that has not been launched."""
        gradients = self._buffer.flat[self._buckets[len(self._launched)].span]
        self._launched.append(dist.all_reduce(gradients, group=self._group.handle, async_op=True))


def _make_buckets(parameters: Sequence[Tensor]) -> list[_Bucket]:
    """Group the parameters from last to first, which is roughly the order of a backward pass."""
    buckets = []
    members: list[Tensor] = []
    start = end = sum(parameter.numel() for parameter in parameters)
    for parameter in reversed(parameters):
        # A large embedding is complete last of all, and should not hold back its neighbours.
        if members and max(end - start, parameter.numel()) >= _BUCKET_ELEMENTS:
            buckets.append(_Bucket(members, slice(start, end)))
            members, end = [], start
        members.append(parameter)
        start -= parameter.numel()
    return [*buckets, _Bucket(members, slice(start, end))]

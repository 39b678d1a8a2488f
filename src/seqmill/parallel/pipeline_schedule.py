"""The order of a pipeline stage's passes, and the transfers between neighbouring stages.

Every stage works out the size of each transfer from its own copy of the batch. So nothing is
negotiated or padded, as it would be by `torch.distributed.pipelining`, whose shapes are fixed.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from seqmill.parallel.group import ProcessGroup, Transfer

Schedule = Literal["1f1b", "gpipe", "forward"]  # The last has no backward passes.
# A stage's forward pass maps a micro-batch's index and the flat activations that the stage receives
# to those that it sends. The first stage receives an empty vector, and the last returns its loss.
StageForward = Callable[[int, Tensor], Tensor]


class Pass(NamedTuple):
    """One forward or backward pass of a stage over a micro-batch."""

    micro_batch: int
    is_backward: bool
    source: int | None  # The stage whose result this pass needs, if any.
    destination: int | None  # The stage that needs this pass's result, if any.


@lru_cache(maxsize=64)
def plan_passes(schedule: Schedule, stage: int, stages: int, count: int) -> tuple[Pass, ...]:
    """Return the passes of a stage over `count` micro-batches, in order."""
    previous = stage - 1 if stage > 0 else None
    following = stage + 1 if stage + 1 < stages else None
    forward = [Pass(index, False, previous, following) for index in range(count)]
    if schedule == "forward":
        return tuple(forward)
    backward = [Pass(index, True, following, previous) for index in range(count)]
    # Under 1F1B, a stage runs only as far ahead as keeps the later stages busy.
    ahead = count if schedule == "gpipe" else min(count, stages - 1 - stage)
    alternating = [one for pair in zip(forward[ahead:], backward, strict=False) for one in pair]
    return (*forward[:ahead], *alternating, *backward[count - ahead :])


def run_passes(
    passes: Sequence[Pass],
    forward: StageForward,
    input_sizes: Sequence[int],
    group: ProcessGroup,
    device: torch.device,
) -> None:
    """Run a stage's passes, given how many elements it receives for each micro-batch.

    Every stage must call this, and its rank in `group` is its number. On a GPU, nothing here waits
    for the device.
    """
    is_training = any(one.is_backward for one in passes)
    link = _Link(group)
    in_flight: dict[int, tuple[Tensor, Tensor]] = {}  # These await their backward passes.

    def run_forward(index: int, source: int | None) -> Tensor:
        """Receive a micro-batch's activations, and return this stage's."""
        received = torch.empty(input_sizes[index], device=device)
        link.receive(received, source)
        output = forward(index, received.requires_grad_(is_training and source is not None))
        if is_training:
            in_flight[index] = received, output
        return output.detach()

    def run_backward(index: int, source: int | None) -> Tensor:
        """Receive the gradient of a micro-batch's output, and return that of its input."""
        received, output = in_flight.pop(index)
        gradient = torch.ones_like(output) if source is None else torch.empty_like(output)
        link.receive(gradient, source)
        if output.requires_grad:  # The first stage may be wholly frozen.
            output.backward(gradient)
        return torch.zeros_like(received) if received.grad is None else received.grad

    for one in passes:
        run = run_backward if one.is_backward else run_forward
        link.send(run(one.micro_batch, one.source), one.destination)
    link.finish()


class _Link:
    """A stage's transfers, in an order in which no two stages can wait for each other.

    NCCL makes a group's transfers one after another, and a send lasts until it is received. Under
    1F1B two neighbours send to each other at the same moment. So a send is held until the next
    receive, and if both are with one neighbour they are made together.
    """

    def __init__(self, group: ProcessGroup) -> None:
        self._group = group
        self._held: list[Transfer] = []
        self._wait_for_last_send: Callable[[], None] = lambda: None

    def send(self, tensor: Tensor, destination: int | None) -> None:
        """Hold a tensor for its destination, if it has one, until `receive` or `finish`."""
        if destination is not None:
            self._held = [Transfer(tensor, destination)]

    def receive(self, tensor: Tensor, source: int | None) -> None:
        """Start any send that is held, and then fill a tensor from its source, if it has one."""
        sends, self._held = self._held, []
        if sends and sends[0].peer != source:
            # One send may be under way during a pass. More would only pile up in memory.
            self._wait_for_last_send()
            self._wait_for_last_send = self._group.start_transfers(sends, [])
            sends = []
        if source is not None:
            self._group.start_transfers(sends, [Transfer(tensor, source)])()

    def finish(self) -> None:
        """Complete every send."""
        self._wait_for_last_send()
        if self._held:
            self._group.start_transfers(self._held, [])()

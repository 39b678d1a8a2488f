"""What the loop asks of a strategy."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from torch import Tensor, nn

from seqmill.tasks.base import Batch


class Strategy(Protocol):
    def backward(self, batches: Sequence[Batch], counts: Mapping[str, int]) -> dict[str, Tensor]:
        """Set the gradient to that of the task's objective, and give the task's sums.

        `counts` are those of the whole update. Nothing here waits for the device.
        """

    def gradient_norm(self) -> Tensor: ...

    def step(self, rate: float, scale: float) -> None:
        """Apply the gradient, multiplied by `scale`."""

    def whole_model(self) -> nn.Module:
        """The model with all its weights, for decoding and saving."""

    def optimiser_state(self) -> dict[str, Tensor]:
        """Whole tensors by name, whatever the strategy."""

    def restore_optimiser(self, state: dict[str, Tensor]) -> None: ...

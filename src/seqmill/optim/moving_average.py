"""An exponential moving average of the weights that one process holds."""

import torch
from torch import Tensor

_RAMP = 9  # Early on the decay is lower, so that the random start is soon forgotten.


class MovingAverage:
    def __init__(self, held: dict[str, Tensor], decay: float) -> None:
        self._held, self._decay = held, decay
        # The average; or after one `swap`, the trained weights.
        self.others = {name: value.detach().clone() for name, value in held.items()}

    @torch.no_grad()
    def update(self, number: int) -> None:
        """Take in the weights after update `number`, counted from 1."""
        decay = min(self._decay, number / (number + _RAMP))
        for name, value in self._held.items():
            self.others[name].lerp_(value, 1 - decay)

    @torch.no_grad()
    def swap(self) -> None:
        for name, value in self._held.items():
            kept = value.clone()
            value.copy_(self.others[name])
            self.others[name].copy_(kept)

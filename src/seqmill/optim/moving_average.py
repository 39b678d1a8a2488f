"""An exponential moving average (EMA) of the weights that one process holds."""

import torch
from torch import Tensor

# The decay is at most step / (step + _RAMP), so that the random initial weights are soon forgotten.
_RAMP = 9


class MovingAverage:
    """The EMA of some named weights, which can be swapped into the model and out again."""

    def __init__(self, weights: dict[str, Tensor], decay: float) -> None:
        self._weights = weights
        self._decay = decay
        # This is whichever the model does not hold: the average, or after a swap the trained ones.
        self.shadow = {name: weight.detach().clone() for name, weight in weights.items()}

    @torch.no_grad()
    def update(self, step: int) -> None:
        """Fold in the weights as they are after update `step`, counted from 1."""
        decay = min(self._decay, step / (step + _RAMP))
        for name, weight in self._weights.items():
            self.shadow[name].lerp_(weight, 1 - decay)

    @torch.no_grad()
    def swap(self) -> None:
        """Exchange the values of the model's weights and of `shadow`, in place."""
        for name, weight in self._weights.items():
            previous = weight.clone()
            weight.copy_(self.shadow[name])
            self.shadow[name].copy_(previous)

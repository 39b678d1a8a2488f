"""An exponential moving average (EMA) of the weights that one process holds."""

import torch
from torch import Tensor

from seqmill.optim.scalars import Scalar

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
    def update(self, step: Scalar, taken: Scalar = 1.0) -> None:
        """Fold in the weights as they are after update `step`, counted from 1, if it was taken."""
        ramp = step / (step + _RAMP)
        decay = ramp.clamp_max(self._decay) if isinstance(ramp, Tensor) else min(self._decay, ramp)
        share = taken * (1 - decay)
        for name, weight in self._weights.items():
            self.shadow[name].lerp_(weight, share)

    @torch.no_grad()
    def swap(self) -> None:
        """Exchange the values of the model's weights and of `shadow`, in place."""
        for name, weight in self._weights.items():
            previous = weight.clone()
            weight.copy_(self.shadow[name])
            self.shadow[name].copy_(previous)

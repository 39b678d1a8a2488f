"""The optimisers that BERT was pre-trained with: BERTAdam, and LAMB (You et al. 2020)."""

from collections.abc import Callable

import torch
from torch import Tensor

from seqmill.optim.rules import AdamW, State
from seqmill.optim.scalars import Scalar, add_scaled

# GluonNLP clamps a weight's norm to this range, in the form of LAMB that has no bias correction.
_WEIGHT_NORM_RANGE = (1e-3, 10.0)


class BertAdam(AdamW):
    """Adam with decoupled weight decay, and without bias correction."""

    def step(
        self,
        weights: list[Tensor],
        states: list[State],
        lr: Scalar,
        weight_decay: float,
        taken: Scalar,
    ) -> None:
        """Update the moments, and move each weight by its uncorrected Adam step and decay."""
        for weight, state in zip(weights, states, strict=True):
            self._update_moments(weight, state, taken)
            update = self._compute_direction(state).add_(weight, alpha=weight_decay)
            add_scaled(weight, self._rescale(weight, update), -lr)

    def _update_moments(self, weight: Tensor, state: State, taken: Scalar) -> None:
        """Fold the weight's gradient into the moving averages of it and of its square."""
        grad = weight.grad
        assert grad is not None
        beta1, beta2 = self._betas
        state["step"] += taken
        state["exp_avg"].lerp_(grad, taken * (1 - beta1))
        state["exp_avg_sq"].mul_(1 - taken * (1 - beta2)).addcmul_(grad, grad, value=1 - beta2)

    def _compute_direction(self, state: State) -> Tensor:
        """Return the update before weight decay and the learning rate, `m / (sqrt(v) + eps)`."""
        return state["exp_avg"] / state["exp_avg_sq"].sqrt().add_(self._eps)

    def _rescale(self, weight: Tensor, update: Tensor) -> Tensor:
        """Return the update as it is. LAMB overrides this to apply its trust ratio."""
        return update


class Lamb(BertAdam):
    """LAMB, which scales each tensor's Adam update to the norm of that tensor.

    `sum_over_shards` adds a value up over the ranks that hold a tensor's shards.
    """

    def __init__(
        self,
        betas: tuple[float, float],
        eps: float,
        bias_correction: bool,
        sum_over_shards: Callable[[Tensor], Tensor],
    ) -> None:
        super().__init__(betas, eps)
        self._bias_correction = bias_correction
        self._sum_over_shards = sum_over_shards

    def _compute_direction(self, state: State) -> Tensor:
        """Return BERTAdam's direction, or `m / sqrt(v + eps)` of the bias-corrected moments."""
        if not self._bias_correction:
            return super()._compute_direction(state)
        step = state["step"].to(state["exp_avg"]).clamp_min(1)  # The first may not be taken.
        correction1, correction2 = (1 - beta**step for beta in self._betas)
        inverse_root = (state["exp_avg_sq"] / correction2).add_(self._eps).rsqrt_()
        return (state["exp_avg"] / correction1).mul_(inverse_root)

    def _rescale(self, weight: Tensor, update: Tensor) -> Tensor:
        """Multiply the update in place by `norm(weight) / norm(update)`, unless either is zero."""
        squared_norms = torch.stack((weight.square().sum(), update.square().sum()))
        norms = self._sum_over_shards(squared_norms).sqrt()
        weight_norm, update_norm = norms
        if not self._bias_correction:
            weight_norm = weight_norm.clamp(*_WEIGHT_NORM_RANGE)
        return update.mul_(torch.where(norms.amin() > 0, weight_norm / update_norm, 1.0))

"""The optimisers that BERT was pre-trained with: BERTAdam, and LAMB (You et al. 2020)."""

from collections.abc import Callable

import torch
from torch import Tensor

from seqmill.optim.rules import AdamW, State

_WEIGHT_NORM_RANGE = 1e-3, 10.0  # GluonNLP's, where it does not correct the moments.


class BertAdam(AdamW):
    """Adam with decoupled decay, and without bias correction."""

    def step(self, weights: list[Tensor], states: list[State], rate: float, decay: float) -> None:
        for weight, state in zip(weights, states, strict=True):
            update = self._direction(self._moments(weight, state)).add_(weight, alpha=decay)
            weight.add_(self._scaled(weight, update), alpha=-rate)

    def _moments(self, weight: Tensor, state: State) -> State:
        grad, (first, second) = weight.grad, self._betas
        assert grad is not None
        state["step"] += 1
        state["exp_avg"].lerp_(grad, 1 - first)
        state["exp_avg_sq"].mul_(second).addcmul_(grad, grad, value=1 - second)
        return state

    def _direction(self, state: State) -> Tensor:
        return state["exp_avg"] / state["exp_avg_sq"].sqrt().add_(self._eps)

    def _scaled(self, weight: Tensor, update: Tensor) -> Tensor:
        return update


class Lamb(BertAdam):
    """Each tensor's update is scaled to that tensor's norm.

    `total` adds a value up over the processes that hold a tensor's parts.
    """

    def __init__(
        self,
        betas: tuple[float, float],
        eps: float,
        corrected: bool,
        total: Callable[[Tensor], Tensor],
    ) -> None:
        super().__init__(betas, eps)
        self._corrected, self._total = corrected, total

    def _direction(self, state: State) -> Tensor:
        if not self._corrected:
            return super()._direction(state)
        first, second = (1 - beta ** state["step"].to(state["exp_avg"]) for beta in self._betas)
        return (state["exp_avg"] / first).mul_(
            (state["exp_avg_sq"] / second).add_(self._eps).rsqrt_()
        )

    def _scaled(self, weight: Tensor, update: Tensor) -> Tensor:
        norms = self._total(torch.stack((weight.square().sum(), update.square().sum()))).sqrt()
        size = norms[0] if self._corrected else norms[0].clamp(*_WEIGHT_NORM_RANGE)
        return update.mul_(torch.where(norms.amin() > 0, size / norms[1], 1.0))

"""The element-wise optimisers AdamW, SGD and Adagrad.

PyTorch's functional forms serve, since its optimiser classes would import its compiler, which
doubles the time a run takes to start.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from seqmill.optim.scalars import Scalar, add_scaled

State = dict[str, Tensor]  # One weight's optimiser state, under the names that PyTorch uses.


class UpdateRule(ABC):
    """An optimiser's formula and hyperparameters. The caller keeps each weight's state."""

    @abstractmethod
    def initial_state(self, weight: Tensor) -> State:
        """Return a weight's optimiser state before its first update."""

    @abstractmethod
    def step(
        self,
        weights: list[Tensor],
        states: list[State],
        lr: Scalar,
        weight_decay: float,
        taken: Scalar,
    ) -> None:
        """Update the weights from their `.grad`, and their states, in place.

        `taken` is 1, or 0 for a step that must change nothing, whose `lr` and gradients are 0 too.
        """


class AdamW(UpdateRule):
    """Adam with decoupled weight decay (Loshchilov and Hutter 2019), by the fused kernel."""

    def __init__(self, betas: tuple[float, float], eps: float) -> None:
        self._betas = betas
        self._eps = eps

    def initial_state(self, weight: Tensor) -> State:
        """Return a step count and two moments, all zero."""
        return {
            "step": weight.new_zeros((), dtype=torch.float32),
            "exp_avg": torch.zeros_like(weight),
            "exp_avg_sq": torch.zeros_like(weight),
        }

    def step(
        self,
        weights: list[Tensor],
        states: list[State],
        lr: Scalar,
        weight_decay: float,
        taken: Scalar,
    ) -> None:
        """Update the weights and their moments in place, with PyTorch's fused AdamW."""
        adamw(
            params=weights,
            grads=_collect_grads(weights),
            exp_avgs=[state["exp_avg"] for state in states],
            exp_avg_sqs=[state["exp_avg_sq"] for state in states],
            max_exp_avg_sqs=[],
            state_steps=[state["step"] for state in states],
            fused=True,
            found_inf=1 - taken if isinstance(taken, Tensor) else None,
            amsgrad=False,
            beta1=self._betas[0],
            beta2=self._betas[1],
            lr=lr,
            weight_decay=weight_decay,
            eps=self._eps,
            maximize=False,
        )


class Sgd(UpdateRule):
    """SGD with plain or Nesterov momentum. Its weight decay is added to the gradient."""

    def __init__(self, momentum: float, nesterov: bool) -> None:
        self._momentum = momentum
        self._nesterov = nesterov

    def initial_state(self, weight: Tensor) -> State:
        """Return a momentum buffer of zeros."""
        return {"momentum_buffer": torch.zeros_like(weight)}

    def step(
        self,
        weights: list[Tensor],
        states: list[State],
        lr: Scalar,
        weight_decay: float,
        taken: Scalar,
    ) -> None:
        """Update the weights and their momentum buffers in place, with PyTorch's SGD."""
        sgd(
            weights,
            _collect_grads(weights),
            [state["momentum_buffer"] for state in states],
            fused=isinstance(taken, Tensor) or None,  # Only that kernel takes tensors here.
            found_inf=1 - taken if isinstance(taken, Tensor) else None,
            weight_decay=weight_decay,
            momentum=self._momentum,
            lr=cast(float, lr),
            dampening=0.0,
            nesterov=self._nesterov,
            maximize=False,
        )


class Adagrad(UpdateRule):
    """Adagrad, whose sums of squared gradients start at `accumulator`. It has no weight decay."""

    def __init__(self, accumulator: float) -> None:
        self._accumulator = accumulator

    def initial_state(self, weight: Tensor) -> State:
        """Return a sum of squared gradients that is filled with `accumulator`."""
        return {"sum": torch.full_like(weight, self._accumulator)}

    def step(
        self,
        weights: list[Tensor],
        states: list[State],
        lr: Scalar,
        weight_decay: float,
        taken: Scalar,
    ) -> None:
        """Update the weights and their sums in place by Adagrad, ignoring `weight_decay`."""
        for weight, grad, state in zip(weights, _collect_grads(weights), states, strict=True):
            add_scaled(weight, grad / state["sum"].addcmul_(grad, grad).sqrt(), -lr)


def _collect_grads(weights: Sequence[Tensor]) -> list[Tensor]:
    """Return the gradients of the weights, each of which must have one."""
    return [weight.grad for weight in weights if weight.grad is not None]

"""Optimisers of single elements, through PyTorch's functional forms.

Its optimiser classes would import its compiler, which doubles the time that a run takes to start.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim.adagrad import adagrad
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

State = dict[str, Tensor]


class UpdateRule(ABC):
    """How weights follow their `.grad`. It keeps no state, and is given each weight's."""

    @abstractmethod
    def start(self, weight: Tensor) -> State: ...

    @abstractmethod
    def step(self, weights: list[Tensor], states: list[State], rate: float, decay: float) -> None:
        """Change weights and states in place."""


class AdamW(UpdateRule):
    def __init__(self, betas: tuple[float, float], eps: float) -> None:
        self._betas, self._eps = betas, eps

    def start(self, weight: Tensor) -> State:
        moments = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
        return {"step": weight.new_zeros((), dtype=torch.float32)} | moments

    def step(self, weights: list[Tensor], states: list[State], rate: float, decay: float) -> None:
        first, second, steps = (_each(states, name) for name in ("exp_avg", "exp_avg_sq", "step"))
        adamw(
            weights,
            _grads(weights),
            first,
            second,
            [],
            steps,
            fused=True,
            amsgrad=False,
            beta1=self._betas[0],
            beta2=self._betas[1],
            lr=rate,
            weight_decay=decay,
            eps=self._eps,
            maximize=False,
        )


class Sgd(UpdateRule):
    def __init__(self, momentum: float, nesterov: bool) -> None:
        self._momentum, self._nesterov = momentum, nesterov

    def start(self, weight: Tensor) -> State:
        return {"momentum_buffer": torch.zeros_like(weight)}

    def step(self, weights: list[Tensor], states: list[State], rate: float, decay: float) -> None:
        sgd(
            weights,
            _grads(weights),
            [*_each(states, "momentum_buffer")],
            weight_decay=decay,
            momentum=self._momentum,
            lr=rate,
            dampening=0.0,
            nesterov=self._nesterov,
            maximize=False,
        )


class Adagrad(UpdateRule):
    """It has no weight decay."""

    def __init__(self, accumulator: float) -> None:
        self._accumulator = accumulator

    def start(self, weight: Tensor) -> State:
        return {"sum": torch.full_like(weight, self._accumulator)}

    def step(self, weights: list[Tensor], states: list[State], rate: float, decay: float) -> None:
        steps = [torch.zeros(()) for _ in weights]  # They would only serve to decay the rate.
        sums, grads = _each(states, "sum"), _grads(weights)
        adagrad(
            weights, grads, sums, steps, lr=rate, weight_decay=0, lr_decay=0, eps=0, maximize=False
        )


def _each(states: Sequence[State], name: str) -> list[Tensor]:
    return [state[name] for state in states]


def _grads(weights: Sequence[Tensor]) -> list[Tensor]:
    return [weight.grad for weight in weights if weight.grad is not None]

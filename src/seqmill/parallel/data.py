"""The `data` strategy: a whole copy of the model, with all its gradients in one buffer."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from seqmill.hardware import Hardware
from seqmill.optim.optimiser import Optimiser
from seqmill.recipe.schema import OptimSection
from seqmill.tasks.base import Batch, Task


class Replica:
    """A `Strategy`. A parameter that a batch does not use has a gradient of zero."""

    def __init__(
        self, task: Task, model: nn.Module, optim: OptimSection, hardware: Hardware
    ) -> None:
        self._task, self._hardware = task, hardware
        self._model = model.to(hardware.device)
        trained = [p for p in model.parameters() if p.requires_grad]
        sizes = [p.numel() for p in trained]
        self._buffer = torch.zeros(sum(sizes), device=hardware.device)
        self._grads = list(self._buffer.split(sizes))
        for parameter, grad in zip(trained, self._grads, strict=True):
            parameter.grad = grad.view_as(parameter)
        self._optimiser = Optimiser(model, optim)

    def backward(self, batches: Sequence[Batch], counts: Mapping[str, int]) -> dict[str, Tensor]:
        if not self._model.training:
            self._model.train()
        self._buffer.zero_()
        weights = {name: w / max(1, counts[name]) for name, w in self._task.objective.items()}
        totals: dict[str, Tensor] = {}
        for batch in batches:
            with self._hardware.autocast():
                sums = self._task.losses(self._model, self._hardware.send(batch.inputs))
            terms = [sums[name] * weight for name, weight in weights.items()]
            torch.autograd.backward(sum(terms[1:], terms[0]))
            for name, value in sums.items():
                totals[name] = value.detach().float() + totals.get(name, 0)
        return totals

    def gradient_norm(self) -> Tensor:
        return nn.utils.get_total_norm(self._grads)

    def step(self, rate: float, scale: float) -> None:
        if scale != 1:
            self._buffer.mul_(scale)
        self._optimiser.step(rate)

    def whole_model(self) -> nn.Module:
        return self._model

    def optimiser_state(self) -> dict[str, Tensor]:
        return self._optimiser.state()

    def restore_optimiser(self, state: dict[str, Tensor]) -> None:
        self._optimiser.restore(state)

"""The `local_sgd` strategy: each process steps alone, and parameters are averaged now and then.

Validation and the saved model use the average of the moment, without disturbing the processes'
own weights; so when a run saves or stops does not change what it learns.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from seqmill.core.task import Batch
from seqmill.parallel.data_parallel import DataParallel
from seqmill.parallel.group import ProcessGroup
from seqmill.parallel.strategy import StrategyArgs, Sums, scattered
from seqmill.utils.tensors import LazyFullTensor, Tensors


class LocalSgd(DataParallel):
    def __init__(self, args: StrategyArgs) -> None:
        super().__init__(args)
        self._peers = ProcessGroup()
        self._every = args.section.average_every

    def backward(self, batches: Sequence[Batch], counts: Mapping[str, int], scale: float) -> Sums:
        own = {name: sum(batch.counts[name] for batch in batches) for name in counts}
        return super().backward(batches, own, scale)

    def norm(self, parts: NDArray[np.float64]) -> float:
        return float(parts[self.group.rank])

    def step(self, number: int, rate: float, scale: float) -> None:
        super().step(number, rate, scale)
        if number % self._every == 0 and self.phase == len(self.phases) - 1:
            self._assign(self._mean(self._flat()))

    @contextmanager
    def evaluation(self) -> Iterator[nn.Module | None]:
        own = self._flat()
        self._assign(self._mean(own))
        try:
            with super().evaluation() as model:
                yield model
        finally:
            self._assign(own)

    def weights(self) -> Tensors:
        return self._means(super().weights())

    def optimiser_state(self) -> Tensors:
        return self._means(super().optimiser_state())

    def process_state(self) -> Tensors:
        kinds = {"weights": self._model.state_dict(), "optimiser": self._optimiser_tensors()}
        own = {
            f"{self.group.rank}/{kind}/{name}": value
            for kind, tensors in kinds.items()
            for name, value in tensors.items()
        }
        return scattered(own, self.group, self.hardware.device)

    def restore(self, optimiser: dict[str, Tensor], processes: dict[str, Tensor]) -> None:
        def own(kind: str) -> dict[str, Tensor]:
            prefix = f"{self.group.rank}/{kind}/"
            return {n.removeprefix(prefix): x for n, x in processes.items() if n.startswith(prefix)}

        if len({name.partition("/")[0] for name in processes}) == self.group.world_size:
            self._model.load_state_dict(own("weights"))
            optimiser = own("optimiser")
        super().restore(optimiser, {})

    def _flat(self) -> Tensor:
        return torch.cat([parameter.detach().flatten() for parameter in self._trained.values()])

    def _assign(self, flat: Tensor) -> None:
        parts = flat.split([parameter.numel() for parameter in self._trained.values()])
        for parameter, part in zip(self._trained.values(), parts, strict=True):
            parameter.detach().copy_(part.view_as(parameter))

    def _mean(self, tensor: Tensor) -> Tensor:
        return self.group.all_reduce(tensor.clone()).div_(self.group.world_size)

    def _means(self, tensors: Tensors) -> Tensors:
        return {
            name: LazyFullTensor(x.shape, x.dtype, partial(self._mean, x.fetch()))
            if x.dtype.is_floating_point
            else x
            for name, x in tensors.items()
        }

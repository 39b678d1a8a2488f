"""The `sharded` strategy: FSDP2. A process keeps some rows of each weight, gradient and moment.

Each block is gathered only while it runs. Everything else, tied embeddings included, is gathered
for the whole pass.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard

from seqmill.core.task import Batch, Task
from seqmill.optim.muon import ParameterSharding
from seqmill.optim.optimiser import trained_parameters
from seqmill.parallel.gradients import norm_of
from seqmill.parallel.group import ProcessGroup
from seqmill.parallel.strategy import Strategy, StrategyArgs, Sums, Weights
from seqmill.recipe.schema import OptimSection
from seqmill.utils.hardware import keep_freed_memory
from seqmill.utils.tensors import LazyFullTensor, Tensors

_LARGE_MODEL = 2**25


class _Root(nn.Module):
    """FSDP hooks into `forward`, while a task may call any method of its model."""

    def __init__(self, task: Task, model: nn.Module) -> None:
        super().__init__()
        self.task, self.model = task, model

    def forward(self, inputs: object) -> Sums:
        return self.task.losses(self.model, inputs)


class _Rows(ParameterSharding):
    def __init__(self, parameters: dict[str, Any], group: ProcessGroup) -> None:
        self._parameters, self._group = parameters, group

    def shape(self, name: str, part: Tensor) -> tuple[int, ...]:
        return tuple(self._parameters[name].shape)

    def whole(self, name: str, part: Tensor) -> Tensor:
        like = self._parameters[name]
        return DTensor.from_local(
            part, like.device_mesh, [Shard(0)], shape=like.shape, stride=like.stride()
        ).full_tensor()

    def part(self, whole: Tensor) -> Tensor:
        rows = -(-len(whole) // self._group.world_size)
        return whole[self._group.rank * rows :][:rows]

    def total(self, value: Tensor) -> Tensor:
        return self._group.all_reduce(value)


class Sharded(Strategy):
    is_model_parallel = True

    def __init__(self, args: StrategyArgs) -> None:
        super().__init__(args)
        if sum(p.numel() for p in args.model.parameters()) > _LARGE_MODEL:
            # Gathering and freeing its blocks would fragment the heap by more than sharding saves.
            keep_freed_memory(2**20)
        mesh = DeviceMesh.from_group(args.group.handle, args.hardware.device.type)
        self._root: Any = _Root(args.task, args.model)
        blocks = [part.block for part in args.task.parts(args.model) if part.block is not None]
        for module in [*blocks, self._root]:
            unit = fully_shard(module, mesh=mesh)
            # The loss is already divided by the whole update's count, so sum; do not average.
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)
        # While a module runs, FSDP swaps these for gathered ones.
        self._sharded: dict[str, Any] = dict(args.model.named_parameters(remove_duplicate=False))
        self._rows = _Rows(self._sharded, args.group)

    def prepare(self, section: OptimSection) -> None:
        self._own = {name: self._local(name) for name in trained_parameters(self._model)}
        self._optimisers = [self._optimiser(self._own, section, self.group, self._rows)]

    def reduce(self) -> Tensor:
        grads = []
        for name, own in self._own.items():
            grad = self._sharded[name].grad
            own.data = self._local(name)  # FSDP may move its rows when it first runs.
            own.grad = torch.zeros_like(own) if grad is None else grad.to_local()
            grads.append(own.grad)
        return norm_of(grads)

    def weights(self) -> Tensors:
        return {
            name: self._gathered(name, self._local(name))
            if name in self._sharded
            else LazyFullTensor.of(x)
            for name, x in self._model.state_dict().items()
        }

    def gradients(self) -> Tensors:
        return {n: self._gathered(n, x.grad) for n, x in self._own.items() if x.grad is not None}

    def optimiser_state(self) -> Tensors:
        return {
            name: self._gathered(name.rpartition("/")[0], x) if x.ndim else LazyFullTensor.of(x)
            for name, x in self._optimiser_tensors().items()
        }

    def _zero_gradients(self) -> None:
        for name, own in self._own.items():
            own.grad = self._sharded[name].grad = None

    _release_gradients = _zero_gradients

    def _losses(self, inputs: object) -> Sums:
        return self._root(inputs)

    def _run(self, batches: Sequence[Batch], weights: Weights | None) -> Sums:
        sums = super()._run(batches, weights)
        self._root.reshard()  # Without a backward pass, it stays gathered.
        return sums

    def _local(self, name: str) -> Tensor:
        return self._sharded[name].detach().to_local()

    def _gathered(self, name: str, part: Tensor) -> LazyFullTensor:
        return LazyFullTensor(
            self._rows.shape(name, part), part.dtype, partial(self._rows.whole, name, part)
        )

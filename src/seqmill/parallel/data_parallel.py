"""The `data` strategy: every process has the whole model, and their gradients are summed."""

from torch import Tensor

from seqmill.optim.optimiser import trained_parameters
from seqmill.parallel.gradients import GradientBuffer, norm_of
from seqmill.parallel.group import ProcessGroup
from seqmill.parallel.strategy import Strategy, StrategyArgs
from seqmill.recipe.schema import OptimSection
from seqmill.utils.tensors import LazyFullTensor, Tensors


class DataParallel(Strategy):
    def __init__(self, args: StrategyArgs) -> None:
        super().__init__(args)
        self._model.to(args.hardware.device)
        self._trained = trained_parameters(self._model)
        self._peers: ProcessGroup = (
            args.group
        )  # The processes that make the same update as this one.

    def prepare(self, section: OptimSection) -> None:
        self._held = [trained_parameters(self._model, phase.module) for phase in self.phases]
        self._buffers = [GradientBuffer(list(own.values())) for own in self._held]
        self._optimisers = [self._optimiser(own, section, self._peers) for own in self._held]

    @property
    def _buffer(self) -> GradientBuffer:
        return self._buffers[self.phase]

    def reduce(self) -> Tensor:
        self._peers.all_reduce(self._buffer.flat)
        return norm_of([self._buffer.slice_for(self._peers.rank, self._peers.world_size)])

    def weights(self) -> Tensors:
        return {name: LazyFullTensor.of(value) for name, value in self._model.state_dict().items()}

    def gradients(self) -> Tensors:
        held = self._held[self.phase]
        return {name: LazyFullTensor.of(p.grad) for name, p in held.items() if p.grad is not None}

    def optimiser_state(self) -> Tensors:
        return {name: LazyFullTensor.of(value) for name, value in self._optimiser_tensors().items()}

    def _zero_gradients(self) -> None:
        self._buffer.flat.zero_()

"""The `data` strategy: every process has the whole model, and their gradients are summed."""

from torch import Tensor

from seqmill.optim.optimiser import Optimiser, trained_parameters
from seqmill.parallel.gradients import GradientBuffer, norm_of
from seqmill.parallel.group import Group
from seqmill.parallel.strategy import Kit, Strategy
from seqmill.recipe.schema import OptimSection
from seqmill.tensors import Tensors, Whole


class Data(Strategy):
    def __init__(self, kit: Kit) -> None:
        super().__init__(kit)
        self._model.to(kit.hardware.device)
        self._trained = trained_parameters(self._model)
        self._peers: Group = kit.group  # The processes that make the same update as this one.

    def prepare(self, section: OptimSection) -> None:
        self._buffer = GradientBuffer(list(self._trained.values()))
        self._optimiser = Optimiser(self._model, self._trained, section, self._peers)

    def reduce(self) -> Tensor:
        self._peers.sum(self._buffer.flat)
        return norm_of([self._buffer.slice_for(self._peers.rank, self._peers.size)])

    def weights(self) -> Tensors:
        return {name: Whole.of(value) for name, value in self._model.state_dict().items()}

    def gradients(self) -> Tensors:
        return {name: Whole.of(p.grad) for name, p in self._trained.items() if p.grad is not None}

    def optimiser_state(self) -> Tensors:
        return {name: Whole.of(value) for name, value in self._optimiser.state().items()}

    def _zero_gradients(self) -> None:
        self._buffer.flat.zero_()

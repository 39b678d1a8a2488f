"""What the loop asks of a strategy, and what all strategies share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from seqmill.core.building import build_model
from seqmill.core.task import Batch, Task
from seqmill.data.sampling.batch_sampler import shard_across_ranks
from seqmill.data.sequences import Ids
from seqmill.optim.muon import ParameterSharding
from seqmill.optim.optimiser import Optimiser, trained_parameters
from seqmill.parallel.group import ProcessGroup
from seqmill.parallel.streams import StreamStates
from seqmill.recipe.schema import OptimSection, ParallelSection
from seqmill.utils.hardware import Hardware
from seqmill.utils.stopwatch import doing
from seqmill.utils.tensors import LazyFullTensor, Tensors

Sums = dict[str, Tensor]
Weights = Mapping[str, float]  # What each of a task's sums is multiplied by in the objective.


@dataclass(frozen=True)
class StrategyArgs:
    """What a strategy is made from."""

    task: Task
    model: nn.Module  # Whole, on the CPU, and the same in every process.
    hardware: Hardware
    group: ProcessGroup
    section: ParallelSection
    # For measuring: a typical micro-batch, and then ever smaller ones.
    samples: Callable[[], Iterable[Batch]] = tuple
    streams: int = 0


class Strategy(ABC):
    """How the processes of a group share a model and the work on it.

    Unless it says otherwise, a method is collective. State crosses this interface as whole tensors
    named after the model's parameters, so a checkpoint does not depend on who wrote it.
    """

    # Whether the model is divided, so that its passes involve other processes. None can then redo
    # a pass alone, and all must make equally many.
    is_model_parallel: ClassVar[bool] = False
    split: list[int] | None = None  # The parts in each pipeline stage.
    _optimisers: list[Optimiser]  # One for each phase.

    def __init__(self, args: StrategyArgs) -> None:
        self.task, self.hardware, self.group = args.task, args.hardware, args.group
        self._model = args.model
        # Which share of each batch is this process's, and whether it is the one to report on it.
        self._share, self._shares, self.reports = args.group.rank, args.group.world_size, True
        self._least_passes = 1
        # A phase whose parameters are all frozen is left out.
        self.phases = [x for x in args.task.phases() if trained_parameters(args.model, x.module)]
        self.phase = 0  # Which of them `backward`, `reduce`, `gradients` and `step` are about.
        self.streams = StreamStates(
            args.streams, args.task.stream_width, args.group, args.hardware.device
        )

    @abstractmethod
    def prepare(self, section: OptimSection) -> None:
        """Make room for gradients, and an optimiser. Evaluation needs neither."""

    def local_micro_batches(
        self, ids: Ids, costs: NDArray[np.integer], micro_tokens: int
    ) -> list[Ids]:
        """This process's micro-batches, of which some may be empty. Not collective."""
        shares = shard_across_ranks(ids, costs, self._shares, micro_tokens, self._least_passes)
        own = shares[self._share]
        if self.is_model_parallel:
            own += [ids[:0]] * (max(self._least_passes, *map(len, shares)) - len(own))
        return own

    def backward(self, batches: Sequence[Batch], counts: Mapping[str, int], scale: float) -> Sums:
        """Set this process's part of `scale` times the objective's gradient, and give its sums.

        `counts` are those of the whole update. Nothing here waits for the device.
        """
        if not self._model.training:
            self._model.train()
        self._zero_gradients()
        self.streams.begin()
        objective = self.phases[self.phase].objective
        return self._run(batches, {n: w * scale / max(1, counts[n]) for n, w in objective.items()})

    def evaluate(self, batches: Sequence[Batch]) -> Sums:
        """This process's sums. Only for use inside `evaluation`."""
        with torch.no_grad():
            return self._run(batches, None)

    @abstractmethod
    def reduce(self) -> Tensor:
        """Combine the processes' gradients. Give the norm of the part that this one answers for."""

    def norm(self, parts: NDArray[np.float64]) -> float:
        """The norm to clip by, from every process's result of `reduce`. Not collective."""
        return math.hypot(*parts)

    def step(self, number: int, rate: float, scale: float) -> None:
        """Make update `number` with the gradient multiplied by `scale`."""
        optimiser = self._optimisers[self.phase]
        optimiser.step(rate * self.phases[self.phase].rate, scale)
        optimiser.average(number)
        self.streams.advance()

    @contextmanager
    def with_ema_weights(self) -> Iterator[None]:
        """Meanwhile the model holds the weights that are validated and saved. Not collective."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    @contextmanager
    def evaluation(self) -> Iterator[nn.Module | None]:
        """Turn dropout off, and give each process a whole model.

        Outputs of uneven length would deadlock a divided one, so that is gathered for a task that
        decodes. Any other gets None in its place.
        """
        self._model.eval()
        if not self.is_model_parallel:
            yield self._model
        elif not self.task.decodes:
            yield None
        else:
            self._release_gradients()
            model = build_model(self.task, seed=0).to(self.hardware.device).eval()
            state = model.state_dict()
            for name, tensor in self.weights().items():
                state[name].copy_(tensor.fetch())
            yield model

    @abstractmethod
    def weights(self) -> Tensors: ...

    @abstractmethod
    def gradients(self) -> Tensors:
        """As `reduce` left them."""

    @abstractmethod
    def optimiser_state(self) -> Tensors: ...

    def process_state(self) -> Tensors:
        """What only the same layout can resume from. Most strategies have none."""
        return {}

    def restore(self, optimiser: dict[str, Tensor], processes: dict[str, Tensor]) -> None:
        """Take up `optimiser_state` and `process_state` from a checkpoint. Not collective."""
        for own in self._optimisers:
            own.restore(optimiser)
        self._swap()  # It was saved while `published`.

    def _optimiser(
        self,
        held: dict[str, Tensor],
        section: OptimSection,
        team: ProcessGroup,
        rows: ParameterSharding | None = None,
    ) -> Optimiser:
        return Optimiser(self._model, held, section, team, rows, self.hardware.precision == "bf16")

    def _swap(self) -> None:
        for optimiser in self._optimisers:
            optimiser.swap()

    def _optimiser_tensors(self) -> dict[str, Tensor]:
        return {name: x for own in self._optimisers for name, x in own.state().items()}

    @abstractmethod
    def _zero_gradients(self) -> None: ...

    def _release_gradients(self) -> None:  # noqa: B027
        """Free their memory until the next `_zero_gradients`."""

    def _losses(self, inputs: object) -> Sums:
        losses = self.phases[self.phase].losses if self._model.training else self.task.losses
        return losses(self._model, inputs)

    def _run(self, batches: Sequence[Batch], weights: Weights | None) -> Sums:
        """Pass each batch forward, and with `weights` backward."""
        totals: Sums = {}
        for batch in batches:
            inputs, streams = self.hardware.to_device((batch.inputs, batch.streams))
            with doing("forward"), self.hardware.autocast():
                if streams is None:
                    sums = self._losses(inputs)
                else:
                    sums, states = self.task.carry(
                        self._model, inputs, self.streams.states[streams]
                    )
                    self.streams.reach(streams, states)
            loss = account(batch, sums, weights or {}, totals)
            if weights is not None:
                torch.autograd.backward(loss)
        return totals


def account(batch: Batch, sums: Sums, weights: Weights, totals: Sums) -> Tensor:
    """Add a batch's sums to the totals, and give its loss. A filler adds nothing to either."""
    real = bool(batch.counts)
    for name in (name for name in batch.counts if name in sums):
        totals[name] = sums[name].detach().float() + totals.get(name, 0)
    zero = torch.zeros((), device=next(iter(sums.values())).device)
    return sum((sums[name] * (weight * real) for name, weight in weights.items()), zero)


def scattered(held: Mapping[str, Tensor], group: ProcessGroup, device: torch.device) -> Tensors:
    """Tensors of which each is whole on some process, from those that this one holds."""

    def fetch(name: str, holder: int, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if holder == group.rank:
            return group.broadcast(held[name].detach().to(device).contiguous(), holder)
        return group.broadcast(torch.empty(shape, dtype=dtype, device=device), holder)

    own = {name: (x.shape, str(x.dtype).removeprefix("torch.")) for name, x in held.items()}
    tensors = {}
    for holder, described in reversed(list(enumerate(group.all_gather_json(own)))):
        for name, (shape, dtype) in described.items():
            kind = (tuple(shape), getattr(torch, dtype))
            tensors[name] = LazyFullTensor(*kind, partial(fetch, name, holder, *kind))
    return dict(sorted(tensors.items()))

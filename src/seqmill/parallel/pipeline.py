"""The `pipeline` strategy: each process runs consecutive parts of the model.

Every update ends with a flush, so its gradient is that of plain accumulation. With more processes
than stages, several pipelines share each batch. Every stage reads its pipeline's examples itself;
only activations travel.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

from seqmill.core.task import Batch, PipelineLayer
from seqmill.optim.optimiser import trained_parameters
from seqmill.parallel.balance import measure, partition
from seqmill.parallel.gradients import GradientBuffer, norm_of
from seqmill.parallel.group import ProcessGroup
from seqmill.parallel.strategy import Strategy, StrategyArgs, Sums, Weights, account, scattered
from seqmill.recipe.schema import OptimSection
from seqmill.utils.stopwatch import doing
from seqmill.utils.tensors import Tensors

_PASSES_PER_STAGE = 2  # With fewer micro-batches than this, stages would mostly wait.


class _Stage(nn.Module):
    def __init__(self, run: Callable[[Tensor, int], Tensor]) -> None:
        super().__init__()
        self._run = run

    def forward(self, received: Tensor, index: Tensor) -> Tensor:
        return self._run(received, int(index))


class Pipeline(Strategy):
    is_model_parallel = True

    def __init__(self, args: StrategyArgs) -> None:
        super().__init__(args)
        group, parts = args.group, args.task.parts(args.model)
        self._stages = args.section.stage_count(group.world_size)
        self._share, self._stage = divmod(group.rank, self._stages)
        self._shares = group.world_size // self._stages
        self.reports = self._stage == self._stages - 1
        self._least_passes = _PASSES_PER_STAGE * self._stages
        self._schedule = {"1f1b": Schedule1F1B, "gpipe": ScheduleGPipe}[args.section.schedule]

        def balanced() -> list[int]:
            return partition(measure(parts, args.samples(), args.hardware), self._stages)

        self.split = args.section.split or group.run_on_main(balanced)
        stages = [parts[a:b] for a, b in pairwise(accumulate(self.split, initial=0))]
        self._parts = stages[self._stage]
        self._next = None if self.reports else stages[self._stage + 1][0]
        self._holders = _holders(args.model, stages)
        for name, parameter in args.model.named_parameters():
            if self._stage not in self._holders[name]:
                parameter.data = parameter.new_empty(0)
        args.model.to(args.hardware.device)

        lines = [group.subgroup(self._ranks(range(self._stages), [n])) for n in range(self._shares)]
        self._line = _only(lines)
        # A weight that several stages use is summed over all of them, and stepped by each.
        kinds = sorted({*self._holders.values(), *((n,) for n in range(self._stages))})
        self._teams = {k: group.subgroup(self._ranks(k, range(self._shares))) for k in kinds}

    def prepare(self, section: OptimSection) -> None:
        trained = trained_parameters(self._model)
        self._own = {n: p for n, p in trained.items() if self._stage in self._holders[n]}
        by_holders = defaultdict(list)
        for name, parameter in self._own.items():
            by_holders[self._holders[name]].append(parameter)
        self._buffers = [
            (GradientBuffer(parameters), _only([self._teams[holders]]))
            for holders, parameters in sorted(by_holders.items())
        ]
        team = _only([self._teams[self._stage,]])
        self._optimisers = [self._optimiser(self._own, section, team)]

    def reduce(self) -> Tensor:
        for buffer, team in self._buffers:
            team.all_reduce(buffer.flat)
        parts = [buffer.slice_for(team.rank, team.world_size) for buffer, team in self._buffers]
        return norm_of(parts).to(self.hardware.device)

    def weights(self) -> Tensors:
        state = self._model.state_dict()
        return self._scattered({name: value for name, value in state.items() if value.numel()})

    def gradients(self) -> Tensors:
        return self._scattered({n: p.grad for n, p in self._own.items() if p.grad is not None})

    def optimiser_state(self) -> Tensors:
        return self._scattered(self._optimiser_tensors())

    def _zero_gradients(self) -> None:
        for buffer, _ in self._buffers:
            buffer.flat.zero_()

    def _release_gradients(self) -> None:
        for buffer, _ in self._buffers:
            buffer.release()

    def _run(self, batches: Sequence[Batch], weights: Weights | None) -> Sums:
        """Stages exchange tensors of one size: these batches' largest carry, flattened."""
        device, count, totals = self.hardware.device, len(batches), Sums()
        inputs = [self.hardware.to_device(batch.inputs) for batch in batches]
        size_in, size_out = (
            max(sum(map(math.prod, part.shapes(x))) for x in inputs) if part else 0
            for part in (self._parts[0], self._next)
        )

        def run(received: Tensor, index: int) -> Tensor:
            shapes = self._parts[0].shapes(inputs[index])
            sizes = [math.prod(shape) for shape in shapes]
            pieces = received.split([*sizes, len(received) - sum(sizes)])
            carry = tuple(x.view(shape) for x, shape in zip(pieces, shapes, strict=False))
            with doing("forward"), self.hardware.autocast():
                for part in self._parts:
                    result = part.run(carry, inputs[index])
                    if isinstance(result, dict):
                        return account(batches[index], result, weights or {}, totals)[None]
                    carry = result
            filler = torch.zeros(size_out - sum(x.numel() for x in carry), device=device)
            filler.requires_grad_(training)  # The first stages may be wholly frozen.
            return torch.cat([*(x.flatten() for x in carry), filler])

        training = weights is not None
        stage = PipelineStage(
            _Stage(run),
            self._stage,
            self._stages,
            device,
            torch.empty(size_in or 1, device="meta", requires_grad=training and size_in > 0),
            torch.empty(size_out or 1, device="meta", requires_grad=training),
            group=self._line.handle,
        )
        loss = (lambda output, _: output.sum()) if training else None
        kind = self._schedule if training else ScheduleGPipe
        unused = torch.zeros(count, device=device)
        kind(stage, count, loss, scale_grads=False).step(
            *[unused][: self._stage == 0],
            index=torch.arange(count),
            target=unused if training else None,
            return_outputs=False,
        )
        return totals

    def _ranks(self, stages: Sequence[int], shares: Sequence[int]) -> list[int]:
        return [share * self._stages + stage for share in shares for stage in stages]

    def _scattered(self, held: dict[str, Tensor]) -> Tensors:
        return scattered(held, self._line, self.hardware.device)


def _holders(model: nn.Module, stages: list[list[PipelineLayer]]) -> dict[str, tuple[int, ...]]:
    """The stages that use each parameter. The first keeps any that none uses."""
    used = [{p for part in parts for m in part.modules for p in m.parameters()} for parts in stages]
    return {
        name: tuple(stage for stage, held in enumerate(used) if parameter in held) or (0,)
        for name, parameter in model.named_parameters()
    }


def _only(groups: list[ProcessGroup | None]) -> ProcessGroup:
    """The one that this process belongs to."""
    (group,) = filter(None, groups)
    return group

"""An update of fixed shapes that decides everything on the device, so that a GPU can replay it.

The host only copies in each micro-batch and a few numbers. The device clips the gradient, and
finds out whether it is finite. If it is not, the device halts: that update and all later ones
change nothing, until the host has read their records and dealt with the first.
"""

from array import array
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from seqmill.core.examples import Batch
from seqmill.nn.batch import PackedBatch
from seqmill.nn.filled import is_filled
from seqmill.parallel.data_parallel import DataParallel
from seqmill.parallel.gradients import l2_norm
from seqmill.utils import graphs
from seqmill.utils.hardware import tensors_in


class Record(NamedTuple):
    """What the device found in one update, over all processes."""

    taken: bool  # Whether the weights were stepped.
    norm: float  # The gradient's norm before clipping, without the loss scale.
    sums: dict[str, float]


class DeviceUpdate:
    """The buffers and the graphs of updates whose micro-batches have one capacity.

    An update is `begin`, then `accumulate` for each micro-batch but the last, then `finish_passes`
    and `step`. Every process must call those last two, which have collectives.
    """

    def __init__(
        self, strategy: DataParallel, model: nn.Module, template: Batch, clip: float
    ) -> None:
        """Allocate buffers like `template`, which is a filled micro-batch."""
        self._strategy = strategy
        self._model = model
        self._clip = clip
        self._phase = strategy.phases[0]
        self._names = sorted(template.counts)
        self._gradient = strategy.buffers[0].flat
        zeros = partial(torch.zeros, device=strategy.hardware.device)
        self._inputs = strategy.hardware.to_device(template.inputs, copy=True)
        # The update's number, its learning rate, the loss scale, and the weight of each loss term.
        self._numbers = zeros(3 + len(self._phase.objective))
        self._sums = zeros(len(self._names))
        self._taken = zeros(()) + 1  # This stays 0 once the device has halted.
        self._record = zeros(2 + len(self._names))

        def all_agree(verdict: bool) -> bool:
            """Return whether every process has this verdict."""
            return bool(strategy.group.all_gather_floats([verdict]).all())

        recorder = graphs.new_recorder(strategy.hardware.device)
        self._earlier_pass = self._last_pass = graphs.Graph(self._run_pass, recorder)
        if strategy.group.world_size > 1:
            self._last_pass = graphs.Graph(self._run_pass_and_reduce, recorder, all_agree)
        self._step = graphs.Graph(self._clip_and_step, recorder, all_agree)

    def begin(self, number: int, lr: float, loss_scale: float, counts: Mapping[str, int]) -> None:
        """Start update `number`. `counts` are those of the whole update, over all processes."""
        weights = self._strategy.loss_weights(0, counts, loss_scale).values()
        numbers = torch.frombuffer(
            array("f", [number, lr, loss_scale, *weights]), dtype=torch.float32
        )
        self._numbers.copy_(self._strategy.hardware.pin_memory(numbers), non_blocking=True)
        if not self._model.training:
            self._model.train()
        self._gradient.zero_()
        self._sums.zero_()

    def accumulate(self, inputs: PackedBatch) -> None:
        """Add one micro-batch's gradient and sums. One that is not filled runs without a graph."""
        if is_filled(inputs):
            self._load(inputs)
            self._earlier_pass()
        else:
            self._run_pass(self._strategy.hardware.to_device(inputs))

    def finish_passes(self, inputs: PackedBatch) -> None:
        """Add a last, filled micro-batch, and sum the gradient over the processes meanwhile."""
        self._load(inputs)
        self._last_pass()

    def step(self, has_failed: bool) -> Tensor:
        """Step unless the device halts, as it does on every process if one's passes have failed.

        Returns the update's record, on the device, for `read`.
        """
        if has_failed:
            self._sums.fill_(torch.nan)
        self._step()
        return self._record.clone()

    def read(self, records: list[Tensor]) -> list[Record]:
        """Wait for the device, and return what some updates found."""
        return [
            Record(bool(taken), norm, dict(zip(self._names, sums, strict=True)))
            for taken, norm, *sums in torch.stack(records).tolist()
        ]

    def release(self) -> None:
        """Free the graphs. NCCL cannot close while one that holds its collectives exists."""
        for graph in (self._earlier_pass, self._last_pass, self._step):
            graph.release()

    def _load(self, inputs: PackedBatch) -> None:
        """Copy a filled micro-batch to where the graphs read it."""
        for buffer, values in zip(tensors_in(self._inputs), tensors_in(inputs), strict=True):
            buffer.copy_(values, non_blocking=True)

    def _run_pass(self, inputs: PackedBatch | None = None) -> None:
        """Run forward and backward, on the loaded micro-batch unless given another."""
        with self._strategy.hardware.autocast():
            sums = self._phase.losses(self._model, self._inputs if inputs is None else inputs)
        self._sums += torch.stack([sums[name].detach().float() for name in self._names])
        terms = torch.stack([sums[name] for name in self._phase.objective])
        (terms * self._numbers[3:]).sum().backward()

    def _run_pass_and_reduce(self) -> None:
        """Run the loaded micro-batch. The reduction is completed even if that fails."""
        reducer = self._strategy.reducers[0]
        reducer.begin()
        try:
            self._run_pass()
        finally:
            reducer.finish()

    def _clip_and_step(self) -> None:
        """Clip the gradient and step, or halt if it or any sum is not finite."""
        group = self._strategy.group
        number, lr, loss_scale = self._numbers[:3]
        slice_norm = l2_norm([self._strategy.buffers[0].local_slice(group)])
        totals = group.all_reduce(torch.cat((slice_norm.square()[None], self._sums)))
        self._taken *= totals.isfinite().all()
        norm = totals[0].sqrt() / loss_scale
        clip_factor = (self._clip / norm).clamp_max(1) if self._clip else 1.0
        self._gradient.mul_(self._taken * clip_factor / loss_scale).nan_to_num_(0, 0, 0)
        optimiser = self._strategy.optimisers[0]
        optimiser.step(lr * self._phase.lr_factor, self._taken)
        optimiser.average(number, self._taken)
        self._record.copy_(torch.cat((torch.stack((self._taken, norm)), totals[1:])))

"""The forward and backward time of a model's pipeline layers, and of the sub-layers in them.

Sub-layers are timed where they stand, in a real pass over a real micro-batch, so that each has its
true masks and lengths. No `.grad` is touched.
"""

import statistics
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from seqmill.core.examples import Batch
from seqmill.nn.blocks import Block
from seqmill.nn.layered import Activations, PipelineLayer
from seqmill.utils.hardware import Hardware, is_out_of_memory, tensors_in
from seqmill.utils.stopwatch import Stopwatch

# This name stands for whatever a layer does outside its sub-layers.
OUTSIDE_SUBLAYERS = ""


class PassTimes(NamedTuple):
    """The time of a forward and of a backward pass, in milliseconds."""

    forward: float
    backward: float


class Timing(NamedTuple):
    """The times of all of a model's layers on one micro-batch."""

    micro_batch_index: int  # The micro-batches before this one did not fit in memory.
    layers: dict[str, dict[str, PassTimes]]  # By layer, and then by sub-layer in order of use.

    @property
    def costs(self) -> list[float]:
        """The total milliseconds of each layer, forward and backward."""
        return [sum(map(sum, sublayers.values())) for sublayers in self.layers.values()]


def time_layers(
    layers: Sequence[PipelineLayer], micro_batches: Iterable[Batch], hardware: Hardware, passes: int
) -> Timing | None:
    """Time the layers on the first micro-batch that fits in memory, or return None if none does.

    Each time is the median of `passes` passes, after one to warm up.
    """
    for index, micro_batch in enumerate(micro_batches):
        try:
            return Timing(index, _time_micro_batch(layers, micro_batch, hardware, passes))
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
    return None


def _time_micro_batch(
    layers: Sequence[PipelineLayer], micro_batch: Batch, hardware: Hardware, passes: int
) -> dict[str, dict[str, PassTimes]]:
    """Time the layers in turn, with only one on the device at a time."""
    inputs = hardware.to_device(micro_batch.inputs)
    activations: Activations = ()
    times = {}
    for layer in layers:
        for module in layer.modules:
            module.to(hardware.device)
        weights = [p for module in layer.modules for p in module.parameters()]
        leaves = [x for x in (*activations, *weights) if x.requires_grad]
        readings = []
        for _ in range(1 + passes):
            timer = _SublayerTimer(Stopwatch(hardware.device))
            with timer.timing_forward(_find_sublayers(layer)), hardware.autocast():
                outputs = tensors_in(layer.run(activations, inputs))
            timer.time_backward(outputs, leaves)
            readings.append(timer.stopwatch.milliseconds())
        times[layer.name] = _median_times(readings[1:])
        activations = tuple(x.detach().requires_grad_(x.is_floating_point()) for x in outputs)
        for module in layer.modules:
            module.cpu()
    return times


def _median_times(readings: list[dict[tuple[str, str], float]]) -> dict[str, PassTimes]:
    """Return each sub-layer's median times, from readings keyed by sub-layer and direction."""
    medians = {key: statistics.median(reading[key] for reading in readings) for key in readings[-1]}
    return {
        name: PassTimes(medians.get((name, "forward"), 0), medians.get((name, "backward"), 0))
        for name, _ in medians
    }


def _find_sublayers(layer: PipelineLayer) -> dict[str, nn.Module]:
    """Return the modules to time in a layer's block: embeddings, and members of module lists."""

    def search(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
        """Yield the named embeddings and list members under a module, without entering them."""
        for name, child in module.named_children():
            is_list_member = _is_container(module) and not _is_container(child)
            if is_list_member or isinstance(child, nn.Embedding):
                yield prefix + name, child
            else:
                yield from search(child, f"{prefix}{name}.")

    return {} if layer.block is None else dict(search(layer.block, ""))


def _is_container(module: nn.Module) -> bool:
    """Return whether a module only lists other modules."""
    return isinstance(module, nn.ModuleList | nn.ModuleDict | Block)


class _SublayerTimer:
    """A timer that charges each sub-layer for its forward pass and the autograd nodes it made."""

    def __init__(self, stopwatch: Stopwatch) -> None:
        self.stopwatch = stopwatch
        self._node_owners: dict[Any, str] = {}

    @contextmanager
    def timing_forward(self, sublayers: dict[str, nn.Module]) -> Iterator[None]:
        """Time the forward pass that runs inside this context, by hooks on the sub-layers."""
        with ExitStack() as hooks:
            for name, module in sublayers.items():
                hooks.enter_context(module.register_forward_pre_hook(partial(self._enter, name)))
                hooks.enter_context(module.register_forward_hook(partial(self._leave, name)))
            with self.stopwatch.charging((OUTSIDE_SUBLAYERS, "forward")):
                yield

    def time_backward(self, outputs: list[Tensor], leaves: list[Tensor]) -> None:
        """Differentiate `outputs` by `leaves`, charging each node to the sub-layer that made it."""
        self._claim_nodes(outputs, OUTSIDE_SUBLAYERS)
        for node, name in self._node_owners.items():
            node.register_prehook(lambda _, name=name: self.stopwatch.switch((name, "backward")))
        self._node_owners.clear()
        differentiable = [x for x in outputs if x.requires_grad]
        if differentiable:
            output_grads = [torch.ones_like(x) for x in differentiable]
            with self.stopwatch.charging(None):
                torch.autograd.grad(differentiable, leaves, output_grads, allow_unused=True)

    def _enter(self, name: str, _module: nn.Module, inputs: object) -> None:
        """Start charging a sub-layer, just before its forward pass."""
        self._claim_nodes(inputs, OUTSIDE_SUBLAYERS)
        self.stopwatch.switch((name, "forward"))

    def _leave(self, name: str, _module: nn.Module, _inputs: object, outputs: object) -> None:
        """Stop charging a sub-layer, just after its forward pass."""
        self._claim_nodes(outputs, name)
        self.stopwatch.switch((OUTSIDE_SUBLAYERS, "forward"))

    def _claim_nodes(self, tensors: object, owner: str) -> None:
        """Give `owner` the autograd nodes that lead to a nest of tensors and have no owner yet."""
        self.stopwatch.switch(None)
        nodes = [x.grad_fn for x in tensors_in(tensors)]
        while nodes:
            node = nodes.pop()
            # A node with nothing before it belongs to a weight, and outlives the pass.
            if node is not None and node not in self._node_owners and node.next_functions:
                self._node_owners[node] = owner
                nodes += [earlier for earlier, _ in node.next_functions]

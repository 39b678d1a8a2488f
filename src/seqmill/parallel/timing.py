"""The forward and backward time of a model's parts, and of the layers in them.

Layers are timed where they stand, in a real pass over a real batch, so that each has its true masks
and lengths. No `.grad` is touched.
"""

import statistics
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from seqmill.core.task import Activations, Batch, PipelineLayer
from seqmill.utils.hardware import Hardware, is_out_of_memory, tensors_in
from seqmill.utils.stopwatch import Stopwatch

REST = ""  # Stands for whatever a part does outside its layers.


class Times(NamedTuple):
    """In milliseconds."""

    forward: float
    backward: float


class Timing(NamedTuple):
    tries: int  # How many batches did not fit before this one.
    parts: dict[str, dict[str, Times]]  # By part, and then by layer in the order of their use.

    @property
    def costs(self) -> list[float]:
        return [sum(map(sum, layers.values())) for layers in self.parts.values()]


def time_parts(
    parts: Sequence[PipelineLayer], batches: Iterable[Batch], hardware: Hardware, passes: int
) -> Timing | None:
    """Medians over some passes, after one to warm up, on the first batch that fits in memory."""
    for tries, batch in enumerate(batches):
        try:
            return Timing(tries, dict(_each_part(parts, batch, hardware, passes)))
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
    return None


def _each_part(
    parts: Sequence[PipelineLayer], batch: Batch, hardware: Hardware, passes: int
) -> Iterator[tuple[str, dict[str, Times]]]:
    """Only one is on the device at a time."""
    inputs = hardware.to_device(batch.inputs)
    carry: Activations = ()
    for part in parts:
        weights = [p for module in part.modules for p in module.to(hardware.device).parameters()]
        wanted, readings = [x for x in (*carry, *weights) if x.requires_grad], []
        for _ in range(1 + passes):
            clerk = _Clerk(Stopwatch(hardware.device))
            with clerk.forward(_layers(part)), hardware.autocast():
                outputs = tensors_in(part.run(carry, inputs))
            clerk.backward(outputs, wanted)
            readings.append(clerk.watch.milliseconds())
        medians = {key: statistics.median(x[key] for x in readings[1:]) for key in readings[-1]}
        names = dict.fromkeys(name for name, _ in medians)
        yield part.name, {x: Times(*(medians.get((x, y), 0) for y in Times._fields)) for x in names}
        carry = tuple(x.detach().requires_grad_(x.is_floating_point()) for x in outputs)
        for module in part.modules:
            module.cpu()


def _layers(part: PipelineLayer) -> dict[str, nn.Module]:
    """A block's sub-layers; or in a whole model, its embeddings and the members of its lists."""

    def within(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
        listed = isinstance(module, nn.ModuleList | nn.ModuleDict)
        for name, child in module.named_children():
            is_list = isinstance(child, nn.ModuleList | nn.ModuleDict)
            if (listed and not is_list) or isinstance(child, nn.Embedding):
                yield prefix + name, child
            else:
                yield from within(child, f"{prefix}{name}.")

    return {} if part.block is None else dict(within(part.block, ""))


class _Clerk:
    """Charges each layer for its forward pass, and for the steps of the graph that it made."""

    def __init__(self, watch: Stopwatch) -> None:
        self.watch, self._owners = watch, dict[Any, str]()

    @contextmanager
    def forward(self, layers: dict[str, nn.Module]) -> Iterator[None]:
        with ExitStack() as hooks:
            for name, layer in layers.items():
                hooks.enter_context(layer.register_forward_pre_hook(partial(self._enter, name)))
                hooks.enter_context(layer.register_forward_hook(partial(self._leave, name)))
            with self.watch.charging((REST, "forward")):
                yield

    def backward(self, outputs: list[Tensor], wanted: list[Tensor]) -> None:
        self._claim(outputs, REST)
        for node, name in self._owners.items():
            node.register_prehook(lambda _, name=name: self.watch.switch((name, "backward")))
        self._owners.clear()
        if ends := [x for x in outputs if x.requires_grad]:
            seeds = [*map(torch.ones_like, ends)]
            with self.watch.charging(None):
                torch.autograd.grad(ends, wanted, seeds, allow_unused=True)

    def _enter(self, name: str, _: nn.Module, inputs: Any) -> None:
        self._claim(inputs, REST)
        self.watch.switch((name, "forward"))

    def _leave(self, name: str, _: nn.Module, __: Any, outputs: Any) -> None:
        self._claim(outputs, name)
        self.watch.switch((REST, "forward"))

    def _claim(self, values: Any, name: str) -> None:
        """Those steps that lead to the values and have no owner yet."""
        self.watch.switch(None)
        nodes = [x.grad_fn for x in tensors_in(values)]
        while nodes:
            node = nodes.pop()
            # A step with nothing before it is a weight's own, and outlives the pass.
            if node is not None and node not in self._owners and node.next_functions:
                self._owners[node] = name
                nodes += [before for before, _ in node.next_functions]

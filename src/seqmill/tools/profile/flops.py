"""How much arithmetic a device can do, and how much some code asks of it."""

import statistics
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from seqmill.nn import products
from seqmill.utils.hardware import Hardware
from seqmill.utils.lanes import inline_lanes
from seqmill.utils.stopwatch import Stopwatch

# The square matrices that are multiplied have this many rows.
_SIDE_ON_CPU = 2048
_SIDE_ON_ACCELERATOR = 8192


def matmul_rate(hardware: Hardware, seconds: float = 1.0) -> float:
    """Measure the FLOP/s of a large square matrix product in the hardware's precision.

    It is that of the faster of PyTorch's plain product and, on a CPU, a linear layer's route with
    each thread on rows of its own. Each is the median over about `seconds`.
    """
    side = _SIDE_ON_CPU if hardware.device.type == "cpu" else _SIDE_ON_ACCELERATOR
    left, right, out = torch.randn(3, side, side, device=hardware.device).to(hardware.dtype)
    weight = torch.nn.Parameter(right, requires_grad=False)
    routes: list[Callable[[], object]] = [partial(torch.mm, left, right, out=out)]
    if left.is_cpu:
        multiply = partial(products.multiply, weight=weight)
        routes.append(partial(hardware.infer_each, multiply, left.chunk(torch.get_num_threads())))
    with products.constant_weights([torch.nn.ParameterList([weight])]):
        fastest = min(_median_seconds(route, hardware.device, seconds) for route in routes)
    return 2 * side**3 / fastest


def _median_seconds(work: Callable[[], object], device: torch.device, seconds: float) -> float:
    """Return the median time of some work over about `seconds`, after one call to warm up."""

    def time_once() -> float:
        """Return the seconds that one call takes."""
        stopwatch = Stopwatch(device)
        with stopwatch.charging("work"):
            work()
        return stopwatch.milliseconds()["work"] / 1000

    time_once()
    readings = [time_once()]
    while sum(readings) < seconds:
        readings.append(time_once())
    return statistics.median(readings)


@contextmanager
def counting_flops(device: torch.device) -> Iterator[FlopCounterMode]:
    """Yield PyTorch's counter of the products and convolutions that run inside this context."""

    def product(_bias: Any, left: torch.Size, right: torch.Size, *_: Any, **__: Any) -> int:
        """Return the FLOPs of a matrix product, from its operands' shapes."""
        return 2 * left.numel() * right[1]

    # The counter has no formula for the CPU's fused attention, but sees the plain form's products.
    attention = sdpa_kernel(SDPBackend.MATH) if device.type == "cpu" else nullcontext()
    formulas = {torch.ops.aten.addmm_: product}
    counter = FlopCounterMode(display=False, custom_mapping=formulas)
    with attention, inline_lanes(), products.plain_products(), counter:
        yield counter

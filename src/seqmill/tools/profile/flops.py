"""How much arithmetic a device can do, and how much some code asks of it."""

import statistics
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from seqmill.utils.hardware import Hardware
from seqmill.utils.stopwatch import Stopwatch

# The square matrices that are multiplied have this many rows.
_SIDE_ON_CPU = 2048
_SIDE_ON_ACCELERATOR = 8192


def matmul_rate(hardware: Hardware, seconds: float = 1.0) -> float:
    """Measure the FLOP/s of a large square matrix product in the hardware's precision.

    The result is the median over about `seconds`, after one product to warm up.
    """
    side = _SIDE_ON_CPU if hardware.device.type == "cpu" else _SIDE_ON_ACCELERATOR
    left, right, out = torch.randn(3, side, side, device=hardware.device).to(hardware.dtype)

    def time_product() -> float:
        """Return the seconds that one matrix product takes."""
        stopwatch = Stopwatch(hardware.device)
        with stopwatch.charging("product"):
            torch.mm(left, right, out=out)
        return stopwatch.milliseconds()["product"] / 1000

    time_product()
    readings = [time_product()]
    while sum(readings) < seconds:
        readings.append(time_product())
    return 2 * side**3 / statistics.median(readings)


@contextmanager
def counting_flops(device: torch.device) -> Iterator[FlopCounterMode]:
    """Yield PyTorch's counter of the products and convolutions that run inside this context."""

    def product(_bias: Any, left: torch.Size, right: torch.Size, *_: Any, **__: Any) -> int:
        """Return the FLOPs of a matrix product, from its operands' shapes."""
        return 2 * left.numel() * right[1]

    # The counter has no formula for the CPU's fused attention, but sees the plain form's products.
    attention = sdpa_kernel(SDPBackend.MATH) if device.type == "cpu" else nullcontext()
    formulas = {torch.ops.aten.addmm_: product}
    with attention, FlopCounterMode(display=False, custom_mapping=formulas) as counter:
        yield counter

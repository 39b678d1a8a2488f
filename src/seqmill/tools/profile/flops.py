"""How much arithmetic a device can do, and how much some code asks of it."""

import statistics
from typing import Any

import torch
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


def flop_counter() -> FlopCounterMode:
    """Return PyTorch's counter of products and convolutions, with the CPU kernels that it lacks."""

    # The counter passes these formulas the shapes of an operator's tensors.
    def product(_bias: Any, left: torch.Size, right: torch.Size, *_: Any, **__: Any) -> int:
        """Return the FLOPs of a matrix product, from its operands' shapes."""
        return 2 * left.numel() * right[1]

    def attention(queries: torch.Size, keys: torch.Size, *_: Any, **__: Any) -> int:
        """Return the FLOPs of attention's forward pass, from the queries' and keys' shapes."""
        return 4 * queries.numel() * keys[-2]

    def attention_backward(
        _grad: Any, queries: torch.Size, keys: torch.Size, *_: Any, **__: Any
    ) -> int:
        """Return the FLOPs of attention's backward pass, which are twice the forward's."""
        return 2 * attention(queries, keys)

    aten = torch.ops.aten
    formulas = {
        aten.addmm_: product,
        aten._scaled_dot_product_flash_attention_for_cpu: attention,
        aten._scaled_dot_product_flash_attention_for_cpu_backward: attention_backward,
    }
    return FlopCounterMode(display=False, custom_mapping=formulas)

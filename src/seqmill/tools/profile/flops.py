"""How much arithmetic a device can do, and how much some code asks of it."""

import statistics
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from seqmill.utils.hardware import Hardware
from seqmill.utils.stopwatch import Stopwatch

_SIDE_ON_CPU, _SIDE = 2048, 8192


def matmul_rate(hardware: Hardware, seconds: float = 1.0) -> float:
    """FLOP/s of a large square product in its precision: the median over about that long."""
    side = _SIDE_ON_CPU if hardware.device.type == "cpu" else _SIDE
    first, second, out = torch.randn(3, side, side, device=hardware.device).to(hardware.dtype)
    readings: list[float] = []
    while len(readings) < 2 or sum(readings[1:]) < seconds:
        watch = Stopwatch(hardware.device)
        with watch.charging("product"):
            torch.mm(first, second, out=out)
        readings.append(watch.milliseconds()["product"] / 1000)
    return 2 * side**3 / statistics.median(readings[1:])


def flop_counter() -> FlopCounterMode:
    """PyTorch's, which counts products and convolutions; and those that it lacks on a CPU."""

    def product(_: Any, left: Any, right: Any, *__: Any, **___: Any) -> int:
        return 2 * left.numel() * right[1]

    def attention(queries: Any, keys: Any, *_: Any, **__: Any) -> int:
        return 4 * queries.numel() * keys[-2]

    def attention_backward(_: Any, queries: Any, keys: Any, *__: Any, **___: Any) -> int:
        return 2 * attention(queries, keys)

    aten = torch.ops.aten
    further = {
        aten.addmm_: product,
        aten._scaled_dot_product_flash_attention_for_cpu: attention,
        aten._scaled_dot_product_flash_attention_for_cpu_backward: attention_backward,
    }
    return FlopCounterMode(display=False, custom_mapping=further)

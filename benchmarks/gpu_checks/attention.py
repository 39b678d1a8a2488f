"""The checks of the attention kernels, against the padded attention that the CPU computes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gpu_checks import tolerances
from gpu_checks.bench import Bench, require, test_helper
from gpu_checks.gate import require_fast_paths
from seqmill.nn.ranged.attention import ranged_attention, why_unsuited
from seqmill.nn.ranged.inputs import ROW_MULTIPLE, Inputs

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# Each kind of attention is tried on many short sequences, on a few long ones, and on none.
_BATCHES = {"cuda": [(60, 30), (3, 700), (0, 1)], "cpu": [(6, 12), (0, 1)]}


def compare_kernels(bench: Bench, precision: str, widths: Sequence[int]) -> None:
    """Compare results and gradients, with and without dropout, and repeat them bit for bit."""
    cases = test_helper("ranged_cases")
    dtype = _DTYPES[precision]
    batches = _BATCHES[bench.machine.device]
    shapes = [
        (width, dropout, *batch) for width in widths for dropout in (0, 1) for batch in batches
    ]
    for kind in ("self", "causal", "cross"):
        for seed, shape in enumerate(shapes):
            _require_kernel(bench, dtype, shape[0])
            inputs, grad = cases.make_case(seed, kind, dtype, *shape, multiple=ROW_MULTIPLE)
            name = f"{kind} attention of width {shape[0]}{' with dropout' if shape[1] else ''}"
            on_device = cases.converted(inputs, device=bench.machine.device)
            first, *repeats = (
                cases.result_and_grads(ranged_attention, on_device, grad.to(bench.machine.device))
                for _ in range(3)
            )
            in_fp32 = cases.converted(inputs, torch.float32)
            expected = cases.result_and_grads(ranged_attention, in_fp32, grad)
            _compare(bench, name, inputs, first, expected, precision)
            is_same = all(all(map(torch.equal, first, again)) for again in repeats)
            require(is_same, f"{name} does not repeat bit for bit")
    bench.note = "the same bits each time"


def reach_beyond_32_bits(bench: Bench) -> None:
    """Give every sequence of a batch of over 2**31 values the same, and compare the two ends."""
    cases = test_helper("ranged_cases")
    device = bench.machine.device
    _require_kernel(bench, torch.bfloat16, 64)
    if device == "cuda" and bench.machine.gigabytes < 40:
        bench.note = "no such batch fits on this GPU"
        return
    length, heads = ROW_MULTIPLE, 16
    sequences = 2 if device == "cpu" else 2**31 // (length * 3 * heads * 64) + 2
    one = torch.randn(length, 3, heads, 64, device=device).bfloat16()
    own = one.repeat(sequences, 1, 1, 1).requires_grad_()
    ranges = cases.ranges_of([length] * sequences, [length] * sequences, len(own)).to(device)
    out = ranged_attention(own, None, ranges, ranges, True)
    (grad,) = torch.autograd.grad(out, own, out.detach())
    for name, x in (("result", out.detach()), ("gradient", grad)):
        first, last = x[:length].float().cpu(), x[-length:].float().cpu()
        require(first.any(), f"the {name} is zero")
        bench.compare(f"the last sequence's {name}", last, first, tolerances.EXACT)


def _require_kernel(bench: Bench, dtype: torch.dtype, width: int) -> None:
    """Skip the row on an old card, and fail it if anything else keeps the kernel from running."""
    require_fast_paths(bench)
    reason = why_unsuited(torch.device(bench.machine.device), dtype, width)
    require(reason is None, str(reason))


def _compare(
    bench: Bench,
    name: str,
    inputs: Inputs,
    tensors: list[Tensor],
    expected: list[Tensor],
    precision: str,
) -> None:
    """Compare a result and its gradients, and require exact zeros in their filler."""
    parts = ["result", "gradient", "memory's gradient"]
    sides = [inputs.key_ranges, inputs.key_ranges, inputs.query_ranges]
    for part, x, wanted, (starts, ends) in zip(parts, tensors, expected, sides, strict=False):
        values = x.float().cpu()
        bench.compare(f"{part} of {name}", values, wanted, tolerances.ATTENTION[precision])
        require(not values[starts == ends].any(), f"the {part} of {name} is not zero in filler")

"""Ranged attention on a GPU: the tiles of the Triton kernels, and their launches."""

from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from seqmill.nn.ranged import kernels
from seqmill.nn.ranged.inputs import ROW_MULTIPLE, Inputs


class Tiling(NamedTuple):
    """How a kernel divides its work. The last two fields are options of Triton's."""

    tile: int  # A program owns this many rows, which must divide `ROW_MULTIPLE`.
    step: int  # It reads this many rows of the other side at a time.
    num_warps: int
    num_stages: int  # This many steps' loads are in flight, each with its own shared memory.


def choose_tiling(dtype: torch.dtype, padded_width: int, has_dropout: bool) -> Tiling:
    """Return a tiling that fits the registers and the shared memory of every card from Ampere on.

    The tiling sets the order of summing, so it depends on neither the card nor any timing.
    `benchmarks/kernel_resources.py` compiles each case and prints what it takes.
    """
    if dtype == torch.float32:  # Without tensor cores, the operands of a product lie in registers.
        return Tiling(32, 16, 4, 1) if padded_width <= 64 else Tiling(16, 16, 8, 1)
    if padded_width <= 64:
        return Tiling(64, 32 if has_dropout else 64, 4, 2)
    return Tiling(64, 32, 4, 2) if padded_width <= 128 else Tiling(32, 16, 8, 2)


def why_triton_fails() -> str | None:
    """Return why Triton cannot drive the GPU, or None. It compiles a C module on first use."""
    try:
        triton.runtime.driver.active.get_current_target()
    except Exception as error:  # The compiler, Python's headers or libcuda may be missing.
        reason = str(error).partition("\n")[0]
        return f"Triton cannot start ({reason})"
    return None


def forward(inputs: Inputs, out: Tensor, log_sums: Tensor) -> None:
    """Write the result into `out`, and the log-normalisers into `log_sums`."""
    qkv = _split([x.contiguous() for x in inputs.differentiable])
    _launch(kernels.forward, len(out), inputs, qkv, out, log_sums)


def backward(
    inputs: Inputs, out: Tensor, log_sums: Tensor, grad: Tensor, grads: list[Tensor]
) -> None:
    """Write the inputs' gradients into `grads`, given the result's."""
    qkv = _split([x.contiguous() for x in inputs.differentiable])
    out, log_sums, grad = out.contiguous(), log_sums.contiguous(), grad.contiguous()
    grad_q, grad_k, grad_v = _split(grads)
    deltas = torch.empty_like(log_sums)
    _launch(kernels.backward_queries, len(out), inputs, qkv, out, grad, grad_q, log_sums, deltas)
    keys = len(grad_k)
    others = (grad, grad_k, grad_v, log_sums, deltas, inputs.query_ranges.contiguous(), keys)
    _launch(kernels.backward_keys, keys, inputs, qkv, *others)


def _split(fused: list[Tensor]) -> tuple[Tensor, ...]:
    """Return views of the queries, keys and values in `[own]` or `[own, memory]`."""
    return fused[0].unbind(1) if len(fused) == 1 else (fused[0], *fused[1].unbind(1))


def _launch(kernel: Any, rows: int, inputs: Inputs, qkv: tuple[Tensor, ...], *others: Any) -> None:
    """Run a kernel over this many rows, with `others` between the arguments that all three take."""
    q, k, v = qkv
    queries, heads, width = q.shape
    if queries % ROW_MULTIPLE or len(k) % ROW_MULTIPLE:
        raise ValueError(f"{queries} queries and {len(k)} keys are not multiples of {ROW_MULTIPLE}")
    offsets, pool = inputs.dropout_offsets, inputs.dropout_pool
    padded_width = max(16, triton.next_power_of_2(width))  # Triton's products need both.
    tiling = choose_tiling(q.dtype, padded_width, has_dropout=pool is not None)
    with torch.cuda.device_of(q):
        kernel[(rows // tiling.tile * heads,)](
            q,
            k,
            v,
            *others,
            key_ranges_ptr=inputs.key_ranges.contiguous(),
            offsets_ptr=None if offsets is None else offsets.contiguous(),
            pool_ptr=None if pool is None else pool.contiguous(),
            queries=queries,
            heads=heads,
            width=width,
            padded_width=padded_width,
            q_stride=q.stride(0),
            kv_stride=k.stride(0),
            causal=int(inputs.causal),
            **tiling._asdict(),
        )

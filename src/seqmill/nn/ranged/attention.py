"""The operator `ranged_attention`, in which each token carries the range of tokens that it sees.

The operator is opaque to `torch.compile`, and reads nothing from a GPU, so a CUDA graph can hold
it. No tensor's shape tells how many sequences a batch has, or how long they are.

No kernel in PyTorch 2.13 will serve instead, so a GPU runs our own:

- `varlen_attn` (FlashAttention) takes one bound for each sequence, and the longest length as a
  number. Its backward pass repeats only under the global `use_deterministic_algorithms`, and it
  has neither fp32 nor dropout.
- cuDNN's attention takes the same bounds, and its backward pass does not repeat.
- `flex_attention` has fixed shapes, but is fused only under `torch.compile`. It needs a block mask
  built for each batch, and has no hook after the softmax, where dropout applies.
"""

from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from seqmill.nn.ranged import padded
from seqmill.nn.ranged.inputs import Inputs

_WIDEST_HEAD = 256


def ranged_attention(
    own: Tensor,
    memory: Tensor | None,
    key_ranges: Tensor,
    query_ranges: Tensor,
    causal: bool,
    dropout_offsets: Tensor | None = None,
    dropout_pool: Tensor | None = None,
) -> Tensor:
    """Attend within each sequence, and return `[queries, heads, head_width]`.

    `inputs.Inputs` describes the arguments. Filler gives zeros, and neither gets nor causes any
    gradient. The result and the gradients repeat bit for bit.
    """
    out, _ = _forward(own, memory, key_ranges, query_ranges, causal, dropout_offsets, dropout_pool)
    return out


def why_unsuited(device: torch.device, dtype: torch.dtype, head_width: int) -> str | None:
    """Return a clause that says why `ranged_attention` cannot run so, or None if it can."""
    if device.type == "cpu":
        return None
    if device.type != "cuda" or torch.version.hip is not None:
        return "the attention kernel needs an NVIDIA GPU"
    if torch.cuda.get_device_capability(device) < (8, 0):
        return "the attention kernel needs an Ampere GPU or a later one"
    if dtype not in (torch.bfloat16, torch.float16, torch.float32):
        return f"the attention kernel does not take {dtype}"
    if head_width > _WIDEST_HEAD:
        return f"the attention kernel takes heads of at most {_WIDEST_HEAD} dimensions"
    if find_spec("triton") is None:
        return "Triton is not installed"
    from seqmill.nn.ranged import launch

    return launch.why_triton_fails()


@torch.library.custom_op("seqmill::ranged_attention", mutates_args=())
def _forward(
    own: Tensor,
    memory: Tensor | None,
    key_ranges: Tensor,
    query_ranges: Tensor,
    causal: bool,
    dropout_offsets: Tensor | None,
    dropout_pool: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Return the result, and the `[heads, queries]` log-normalisers that a GPU's backward needs."""
    inputs = Inputs(own, memory, key_ranges, query_ranges, causal, dropout_offsets, dropout_pool)
    out, log_sums = inputs.empty_outputs()
    if own.is_cpu:
        padded.forward(inputs, out)
        log_sums.zero_()
    else:
        from seqmill.nn.ranged import launch  # Only a GPU needs Triton.

        launch.forward(inputs, out, log_sums)
    return out, log_sums


@torch.library.custom_op("seqmill::ranged_attention_backward", mutates_args=())
def _backward(
    grad: Tensor,
    out: Tensor,
    log_sums: Tensor,
    own: Tensor,
    memory: Tensor | None,
    key_ranges: Tensor,
    query_ranges: Tensor,
    causal: bool,
    dropout_offsets: Tensor | None,
    dropout_pool: Tensor | None,
) -> list[Tensor]:
    """Return the gradient of `own`, and then that of `memory` if there is one."""
    inputs = Inputs(own, memory, key_ranges, query_ranges, causal, dropout_offsets, dropout_pool)
    grads = inputs.empty_grads()
    if own.is_cpu:
        padded.backward(inputs, grad, grads)
    else:
        from seqmill.nn.ranged import launch

        launch.backward(inputs, out, log_sums, grad, grads)
    return grads


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    """Keep the inputs and the outputs. The attention weights are computed again in backward."""
    own, memory, key_ranges, query_ranges, ctx.causal, offsets, pool = inputs
    ctx.save_for_backward(*output, own, memory, key_ranges, query_ranges, offsets, pool)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad: Tensor, _: Tensor | None) -> tuple[Tensor | None, ...]:
    """Return a gradient, or None, for each argument of the operator."""
    *tensors, offsets, pool = ctx.saved_tensors
    grads = _backward(grad, *tensors, ctx.causal, offsets, pool)
    return (*grads, *[None] * (len(Inputs._fields) - len(grads)))


_forward.register_fake(lambda *args: Inputs(*args).empty_outputs())
_backward.register_fake(lambda grad, out, log_sums, *args: Inputs(*args).empty_grads())
_forward.register_autograd(_differentiate, setup_context=_save_for_backward)

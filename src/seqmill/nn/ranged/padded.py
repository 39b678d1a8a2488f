"""Ranged attention on a CPU, which can read the ranges and pad the sequences as usual.

Like the GPU's kernels, both passes ignore autocast, so they find the same weights.
"""

import numpy as np
import torch
from torch import Tensor

from seqmill.nn.layout import Layout
from seqmill.nn.packed import attend
from seqmill.nn.ranged.inputs import Inputs


def forward(inputs: Inputs, out: Tensor) -> None:
    """Write the result into `out`."""
    layouts = _read_layouts(inputs)
    if layouts is None:
        out.zero_()
        return
    with torch.autocast("cpu", enabled=False):
        _copy_and_fill(out, _attend(inputs, _real_rows(inputs, layouts), layouts))


def backward(inputs: Inputs, grad: Tensor, grads: list[Tensor]) -> None:
    """Repeat the forward pass under autograd, and write the inputs' gradients into `grads`."""
    layouts = _read_layouts(inputs)
    if layouts is None:
        for whole in grads:
            whole.zero_()
        return
    # An operator runs with autograd switched off, and `enable_grad` alone does not undo that.
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False):
        leaves = [x.detach().requires_grad_() for x in _real_rows(inputs, layouts)]
        out = _attend(inputs, leaves, layouts)
        real_grads = torch.autograd.grad(out, leaves, grad[: len(out)])
    for whole, real in zip(grads, real_grads, strict=True):
        _copy_and_fill(whole, real)


def _read_layouts(inputs: Inputs) -> tuple[Layout, Layout] | None:
    """Return the layouts of the real queries and of the real keys, or None if all is filler."""
    starts, ends = inputs.key_ranges.numpy()
    _, firsts, lengths = np.unique(starts[starts < ends], return_index=True, return_counts=True)
    if len(lengths) == 0:
        return None
    layout = Layout.of(lengths)
    return layout, layout if inputs.memory is None else Layout.of(ends[firsts] - starts[firsts])


def _real_rows(inputs: Inputs, layouts: tuple[Layout, Layout]) -> list[Tensor]:
    """Return the differentiable tensors without their filler."""
    pairs = zip(inputs.differentiable, layouts, strict=False)
    return [x[: len(layout.positions)] for x, layout in pairs]


def _attend(inputs: Inputs, real_rows: list[Tensor], layouts: tuple[Layout, Layout]) -> Tensor:
    """Return the result for the real queries."""
    layout, key_layout = layouts
    masks = None
    if inputs.dropout_offsets is not None and inputs.dropout_pool is not None:
        offsets = inputs.dropout_offsets[: len(layout.positions)]
        windows = inputs.dropout_pool.unfold(0, key_layout.longest, 1)
        masks = windows.index_select(0, offsets.flatten()).unflatten(0, offsets.shape)
    kv = None if inputs.memory is None else real_rows[1]
    return attend(real_rows[0], kv, layouts, inputs.causal, masks)


def _copy_and_fill(whole: Tensor, real: Tensor) -> None:
    """Copy the real rows to the start of `whole`, and set the rest to zero."""
    whole[: len(real)] = real
    whole[len(real) :] = 0

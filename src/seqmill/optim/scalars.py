"""The numbers that vary from step to step, which a CUDA graph must hold in tensors."""

from torch import Tensor

Scalar = float | Tensor  # A tensor has no dimensions, and lies on the weights' device.


def add_scaled(target: Tensor, source: Tensor, factor: Scalar) -> None:
    """Add `factor * source` to `target` in one pass, without reading `factor` to the host."""
    if isinstance(factor, Tensor):
        target.addcmul_(source, factor)
    else:
        target.add_(source, alpha=factor)

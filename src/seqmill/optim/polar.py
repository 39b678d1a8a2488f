"""Moving a matrix's singular values to near 1, with matrix products alone.

Each step maps a singular value x to ax + bx^3 + cx^5, and is the closest such map to 1 over the
range that the step before it leaves (Amsel et al. 2025, "The Polar Express").
"""

import torch
from torch import Tensor

# Together they take all of 0.012 to 1 into 0.77 to 1.23.
_STEPS = ((7.2994, -20.1711, 14.4541), (3.7736, -3.1752, 0.7093), (2.5442, -1.8514, 0.4259))
_MARGIN = 1.03  # Beyond its range a step soon explodes, and bf16's rounding could get there.
_TINY = 1e-30


def orthogonalise(matrices: Tensor, bf16: bool = False) -> Tensor:
    """Of `[count, rows, columns]`. With `bf16`, the products are in that."""
    exact, dtype, matrices = not bf16, matrices.dtype, matrices.bfloat16() if bf16 else matrices
    tall = matrices.shape[1] > matrices.shape[2]
    # A step multiplies by a polynomial of the small Gram matrix. For an oblong it is cheaper to
    # collect those factors, and to follow the Gram matrix instead of making it anew. That
    # squares the range of the values, which bf16 cannot afford.
    oblong = exact and max(matrices.shape[1:]) > 1.5 * min(matrices.shape[1:])

    def gram_of(x: Tensor) -> Tensor:
        return x.mT @ x if tall else x @ x.mT

    def times(factor: Tensor, x: Tensor) -> Tensor:
        return x @ factor if tall else factor @ x

    gram = gram_of(matrices)
    size = gram.diagonal(dim1=1, dim2=2).sum(1).clamp_min(_TINY)[:, None, None]
    square = gram.div_(size) @ gram
    # The eighth root of the sum of eighth powers is barely over the largest singular value.
    top = torch.linalg.matrix_norm(square, keepdim=True).sqrt().clamp_min(1 / gram.shape[1])
    top *= 1 if exact else _MARGIN
    factor = _polynomial(gram.div_(top), square.div_(top * top), *_STEPS[0])
    pending = factor * (size * top).rsqrt()
    for step in _STEPS[1:]:
        gram = factor @ gram @ factor if oblong else gram_of(matrices := times(pending, matrices))
        if not exact:
            gram /= _MARGIN
        factor = _polynomial(gram, gram @ gram, *step)
        pending = factor @ pending if oblong else factor
    return times(pending.mT if tall else pending, matrices).to(dtype)


def _polynomial(gram: Tensor, square: Tensor, a: float, b: float, c: float) -> Tensor:
    """It takes the place of `square`."""
    square.mul_(c).add_(gram, alpha=b).diagonal(dim1=1, dim2=2).add_(a)
    return square

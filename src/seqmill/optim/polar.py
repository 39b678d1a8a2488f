"""Orthogonalising a matrix: moving its singular values to near 1, with matrix products alone.

Each step maps a singular value x to ax + bx^3 + cx^5, and is the closest such map to 1 over the
range that the step before it leaves (Amsel et al. 2025, "The Polar Express"). For a wide matrix X
with the Gram matrix G = X X^T, that is to multiply X by the "factor" aI + bG + cG^2.
"""

import torch
from torch import Tensor

from seqmill.nn.products import multiply_each

# These are a, b and c for each step. Together they take all of 0.012 to 1 into 0.77 to 1.23.
_STEPS = (
    (7.2994, -20.1711, 14.4541),
    (3.7736, -3.1752, 0.7093),
    (2.5442, -1.8514, 0.4259),
)
_MARGIN = 1.03  # Beyond its range a step soon explodes, and bf16's rounding could get there.
_TINY = 1e-30  # This keeps a matrix of zeros from being divided by zero.


def orthogonalise(matrices: Tensor, bf16: bool = False) -> Tensor:
    """Return `[count, rows, columns]` matrices with their singular values moved to near 1.

    With `bf16`, the products are in bf16, though the result has the dtype of the input.
    """
    dtype = matrices.dtype
    if bf16:
        matrices = matrices.bfloat16()
    is_tall = matrices.shape[1] > matrices.shape[2]
    # For a matrix that is far from square, it is cheaper to multiply the small factors together,
    # and to update the Gram matrix instead of making it anew. That squares the range of the
    # values, which bf16 cannot afford.
    defer_factors = not bf16 and max(matrices.shape[1:]) > 1.5 * min(matrices.shape[1:])

    def gram_of(x: Tensor) -> Tensor:
        """Return the smaller of each matrix's two Gram matrices."""
        return multiply_each(x.mT, x) if is_tall else multiply_each(x, x.mT)

    def apply_factor(factor: Tensor, x: Tensor) -> Tensor:
        """Multiply each matrix by a square factor on its shorter side."""
        return multiply_each(x, factor) if is_tall else multiply_each(factor, x)

    # The first step also scales the largest singular value down to at most 1.
    gram = gram_of(matrices)
    trace = gram.diagonal(dim1=1, dim2=2).sum(1).clamp_min(_TINY)[:, None, None]
    square = multiply_each(gram.div_(trace), gram)
    # The eighth root of the sum of eighth powers is barely over the largest singular value.
    bound = torch.linalg.matrix_norm(square, keepdim=True).sqrt().clamp_min(1 / gram.shape[1])
    if bf16:
        bound *= _MARGIN
    factor = _compute_factor(gram.div_(bound), square.div_(bound * bound), *_STEPS[0])
    pending = factor * (trace * bound).rsqrt()  # `matrices` has yet to be multiplied by this.

    for coefficients in _STEPS[1:]:
        if defer_factors:
            gram = multiply_each(multiply_each(factor, gram), factor)
        else:
            matrices = apply_factor(pending, matrices)
            gram = gram_of(matrices)
        if bf16:
            gram /= _MARGIN
        factor = _compute_factor(gram, multiply_each(gram, gram), *coefficients)
        pending = multiply_each(factor, pending) if defer_factors else factor
    return apply_factor(pending.mT if is_tall else pending, matrices).to(dtype)


def _compute_factor(gram: Tensor, square: Tensor, a: float, b: float, c: float) -> Tensor:
    """Return `a * I + b * gram + c * square`, which overwrites `square`."""
    square.mul_(c).add_(gram, alpha=b).diagonal(dim1=1, dim2=2).add_(a)
    return square

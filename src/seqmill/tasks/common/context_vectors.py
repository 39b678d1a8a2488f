"""Token vectors from counting alone, in which tokens with like neighbours are alike.

They are a truncated SVD of each token's positive pointwise mutual information (PPMI) with its left
and right neighbours (Levy et al. 2015). Only tokens that occur take part, and every table of two
tokens is sparse, so time and memory follow the length of the text and not the vocabulary.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from seqmill.data.sequences import Ids

_MOST_RANK = 256  # Further directions are mostly noise, and the work grows with their square.
_POWER_ITERATIONS = 2
_CONTEXT_WEIGHT = 3.0  # The length of a token's context vector, beside random noise of length 1.
_CONTEXT_SMOOTHING = 0.75  # Without this power of their counts, rare neighbours would dominate.


class SparseRows:
    """A sparse matrix that multiplies dense ones, adding each row's terms in a fixed order."""

    def __init__(self, rows: Ids, columns: Ids, values: NDArray[np.floating], height: int) -> None:
        """Take the row, the column and the value of each entry, in any order."""
        order = np.argsort(rows, kind="stable")
        self._columns = torch.from_numpy(columns[order])
        self._values = torch.from_numpy(values[order].astype(np.float32))
        self._starts = torch.from_numpy(rows[order].searchsorted(np.arange(height)))

    def __matmul__(self, dense: Tensor) -> Tensor:
        """Return the `[height, width]` product with a `[columns, width]` matrix."""
        return functional.embedding_bag(
            self._columns,
            dense.contiguous(),
            self._starts,
            mode="sum",
            per_sample_weights=self._values,
        )


def first_embeddings(
    text: NDArray[np.integer], size: int, width: int, generator: torch.Generator
) -> Tensor:
    """Return `context_vectors` with some noise, so that every token has its own unit vector."""
    noise = functional.normalize(torch.randn(size, width, generator=generator))
    vectors = context_vectors(text, size, width, generator)
    return functional.normalize(noise + _CONTEXT_WEIGHT * vectors)


def context_vectors(
    text: NDArray[np.integer], size: int, width: int, generator: torch.Generator
) -> Tensor:
    """Return `[size, width]`: a unit vector for each token, or zeros if `text` says nothing of it.

    `text` is a run of token ids below `size`.
    """
    is_seen = np.bincount(text, minlength=size) > 0
    seen = int(is_seen.sum())
    rows, columns, values = _ppmi((is_seen.cumsum() - 1)[text], seen)
    matrix = SparseRows(rows, columns, values, seen)
    transposed = SparseRows(columns, rows, values, 2 * seen)

    # This is subspace iteration (Halko et al. 2011).
    rank = min(width, _MOST_RANK, seen - 1)
    basis = torch.randn(seen, rank + 1, generator=generator)
    for _ in range(_POWER_ITERATIONS):
        basis = torch.linalg.qr(matrix @ (transposed @ basis)).Q
    squares, axes = torch.linalg.eigh(basis.T @ (matrix @ (transposed @ basis)))
    # The largest direction, which comes last, is the one that all tokens share.
    vectors = (basis @ axes * squares.clamp_min(0) ** 0.25)[:, :-1]
    vectors[np.bincount(rows, minlength=seen) == 0] = 0

    # A rotation gives every feature, and so every attention head, a share of each direction.
    rotation = torch.linalg.qr(torch.randn(width, rank, generator=generator)).Q
    table = torch.zeros(size, width)
    table[torch.from_numpy(is_seen)] = functional.normalize(vectors @ rotation.T)
    return table


def _ppmi(text: Ids, size: int) -> tuple[Ids, Ids, NDArray[np.floating]]:
    """Return the rows, columns and values of a `[size, 2 * size]` matrix whose rows have length 1.

    Its first `size` columns are for the next token, and the others for the previous one.
    """
    bigrams, counts = np.unique(text[:-1] * size + text[1:], return_counts=True)
    left, right = np.divmod(bigrams, size)
    rows, columns = np.concatenate((left, right)), np.concatenate((right, size + left))
    counts = np.tile(counts, 2)
    smoothed = np.bincount(columns, counts) ** _CONTEXT_SMOOTHING
    values = np.log(counts / np.bincount(rows, counts)[rows] * smoothed.sum() / smoothed[columns])
    rows, columns, values = rows[values > 0], columns[values > 0], values[values > 0]
    return rows, columns, values / np.sqrt(np.bincount(rows, values**2))[rows]

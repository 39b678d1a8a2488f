"""The arguments of ranged attention, and the shapes of what it returns."""

from typing import NamedTuple

import torch
from torch import Tensor

ROW_MULTIPLE = 64  # On a GPU, the numbers of queries and of keys are multiples of this.


class Inputs(NamedTuple):
    """One call of ranged attention.

    Sequences lie back to back from row 0, and none is empty. The rows after them are filler, with
    the empty range `(n, n)`, where n is the other side's number of real rows. For sequences of 2
    and 3 tokens that attend to themselves, with one row of filler, both tables of ranges are:

        [[0, 0, 2, 2, 2, 5],
         [2, 2, 5, 5, 5, 5]]
    """

    own: Tensor  # [queries, 3, heads, head_width], or with a memory [queries, heads, head_width]
    memory: Tensor | None  # [keys, 2, heads, head_width]: the keys and values of cross-attention
    key_ranges: Tensor  # [2, queries], int32: where the keys of a query's sequence start and end
    query_ranges: Tensor  # [2, keys], int32: where the queries of a key's sequence start and end
    causal: bool  # If this is true, a query of self-attention sees no key after itself.
    # Dropout multiplies the weight of key j of the query's sequence by `pool[offset + j]`.
    dropout_offsets: Tensor | None  # [queries, heads], int64
    dropout_pool: Tensor | None  # [draws], float32

    @property
    def differentiable(self) -> list[Tensor]:
        """The tensors that get a gradient: `own`, and then `memory` if there is one."""
        return [self.own] if self.memory is None else [self.own, self.memory]

    def empty_outputs(self) -> tuple[Tensor, Tensor]:
        """Allocate the result, and a log-normaliser for each query, as `[heads, queries]`."""
        queries, *_, heads, width = self.own.shape
        out = self.own.new_empty(queries, heads, width)
        return out, out.new_empty(heads, queries, dtype=torch.float32)

    def empty_grads(self) -> list[Tensor]:
        """Allocate a contiguous gradient for each differentiable tensor."""
        return [x.new_empty(x.shape) for x in self.differentiable]

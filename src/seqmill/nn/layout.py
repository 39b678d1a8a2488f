"""Where the sequences of a packed batch begin and end, and how to pad and unpad it."""

from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from seqmill.utils import rng

# A group's longest sequence is at most this many times its shortest, and this many tokens more.
_MOST_RATIO = 1.25
_MOST_EXTRA_TOKENS = 16


class Layout(NamedTuple):
    """The description of `[tokens, ...]` tensors that hold several sequences back to back.

    "The grid" is the same batch once padded to `[sequences, longest]`, and a "cell" is one place in
    it. For sequences of 2 and 3 tokens:

        bounds         [0, 2, 5]
        positions      [0, 1, 0, 1, 2]
        real           [[True, True, False], [True, True, True]]
        cell_of_token  [0, 1, 3, 4, 5]
        token_of_cell  [0, 1, 1, 2, 3, 4]

    A layout is built on the host, so that using it on a GPU never waits for a number from the GPU.
    """

    bounds: Tensor  # [sequences + 1], int32: FlashAttention's `cu_seqlens`
    positions: Tensor  # [tokens]: each token's position in its sequence
    longest: int  # The longest sequence has this many tokens.
    lengths: bytes  # The sequences' lengths as int64, which stay on the host and can be hashed.
    real: Tensor  # [sequences, longest]: true for a token, and false for padding
    cell_of_token: Tensor  # [tokens]: each token's index in the flattened grid
    token_of_cell: Tensor  # [sequences * longest]: padding repeats its sequence's last token
    dropout_keys: Tensor | None  # [tokens], int64: each token's random key; None turns dropout off
    segments: Tensor | None = None  # [tokens]: 1 in the second text of a pair, and else 0

    @classmethod
    def of(cls, lengths: NDArray[np.integer], sequence_keys: rng.Keys | None = None) -> Self:
        """Return the layout of non-empty sequences of these lengths.

        `sequence_keys` has a random key for each sequence. Without it, there is no dropout.
        """
        lengths = lengths.astype(np.int64)
        bounds = np.concatenate(([0], np.cumsum(lengths)))
        longest = int(lengths.max())
        real = np.arange(longest) < lengths[:, None]
        sequences, positions = (np.ascontiguousarray(axis) for axis in np.nonzero(real))
        token_of_cell = bounds[:-1, None] + np.minimum(np.arange(longest), lengths[:, None] - 1)
        dropout_keys = None
        if sequence_keys is not None:
            token_keys = rng.mix(sequence_keys[sequences], positions)
            dropout_keys = torch.from_numpy(token_keys.view(np.int64))
        return cls(
            bounds=torch.from_numpy(bounds.astype(np.int32)),
            positions=torch.from_numpy(positions),
            longest=longest,
            lengths=lengths.tobytes(),
            real=torch.from_numpy(real),
            cell_of_token=torch.from_numpy(sequences * longest + positions),
            token_of_cell=torch.from_numpy(token_of_cell.ravel()),
            dropout_keys=dropout_keys,
        )

    def pad(self, packed: Tensor) -> Tensor:
        """Pad `[tokens, *heads, width]` to `[*heads, sequences, longest, width]`.

        The padding holds copies of real tokens and passes no gradient back, so the caller must
        mask it.
        """
        heads = packed.shape[1:-1]
        width = packed.shape[-1]
        maps = self.packed_rows(heads.numel()), self.padded_rows(heads.numel())
        rows = _Pad.apply(packed.reshape(-1, width), *maps)
        return rows.view(*heads, -1, self.longest, width)

    def unpad(self, padded: Tensor) -> Tensor:
        """Pack `[*heads, sequences, longest, width]` as `[tokens, *heads, width]`."""
        heads = padded.shape[:-3]
        width = padded.shape[-1]
        rows = _Unpad.apply(padded.reshape(-1, width), self.padded_rows(heads.numel()))
        return rows.view(-1, *heads, width)

    def grid(self, values: Tensor) -> Tensor:
        """Pad `[tokens, ...]` to `[sequences, longest, ...]`, by repeating each last token."""
        return values[self.token_of_cell].unflatten(0, self.real.shape)

    def key_mask(self) -> Tensor | None:
        """Return a `[sequences, 1, longest]` mask, false at padding, or None if there is none."""
        has_padding = len(self.cell_of_token) != len(self.token_of_cell)
        return self.real[:, None] if has_padding else None

    def packed_rows(self, heads: int) -> Tensor:
        """Return the packed row of each padded row.

        A row is one head of one token. Packed rows go token by token, and padded ones head by head.
        """
        head = torch.arange(heads, device=self.real.device)
        return head[:, None].add(self.token_of_cell, alpha=heads).flatten()

    def padded_rows(self, heads: int) -> Tensor:
        """Return the padded row of each packed row. `packed_rows` says what a row is."""
        head = torch.arange(heads, device=self.real.device)
        return self.cell_of_token[:, None].add(head, alpha=len(self.token_of_cell)).flatten()


def length_groups(lengths: NDArray[np.integer]) -> list[slice]:
    """Divide rising lengths into a few spans, within each of which padding wastes little."""
    groups = []
    start = 0
    while start < len(lengths):
        end = int(lengths.searchsorted(lengths[start] * _MOST_RATIO + _MOST_EXTRA_TOKENS, "right"))
        groups.append(slice(start, end))
        start = end
    return groups


class _Pad(torch.autograd.Function):
    """A gather whose backward is a gather too, since no gradient reaches the padding."""

    @staticmethod
    def forward(ctx: Any, packed: Tensor, packed_rows: Tensor, padded_rows: Tensor) -> Tensor:
        """Gather packed rows into their padded places."""
        ctx.save_for_backward(padded_rows)
        return packed.index_select(0, packed_rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        """Gather the gradients of the real tokens, and drop those of the padding."""
        (padded_rows,) = ctx.saved_tensors
        return grad.index_select(0, padded_rows), None, None


class _Unpad(torch.autograd.Function):
    """A gather of distinct rows, whose backward can therefore copy instead of adding."""

    @staticmethod
    def forward(ctx: Any, padded: Tensor, padded_rows: Tensor) -> Tensor:
        """Gather the rows of the real tokens from a padded tensor."""
        ctx.save_for_backward(padded_rows)
        ctx.shape = padded.shape
        return padded.index_select(0, padded_rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        """Copy the gradients to their padded rows, leaving zeros in the padding."""
        (padded_rows,) = ctx.saved_tensors
        return grad.new_zeros(ctx.shape).index_copy_(0, padded_rows, grad), None

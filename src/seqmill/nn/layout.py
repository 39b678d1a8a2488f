"""Where the sequences of a packed batch begin and end."""

from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from seqmill.utils import rng


class Layout(NamedTuple):
    """Describes `[tokens, ...]` tensors that hold several sequences back to back.

    It is built on the host, so that using it on a device never needs a number from that device.
    """

    bounds: Tensor  # [sequences + 1], int32: sequence i is bounds[i]:bounds[i + 1]
    positions: Tensor  # [tokens]: each token's place in its sequence
    longest: int
    real: Tensor  # [sequences, longest]: which cells of the padded grid hold a token
    cell_of_token: Tensor  # [tokens]: index into the flattened grid
    token_of_cell: Tensor  # [sequences * longest]: padding repeats its sequence's last token
    dropout_keys: Tensor | None  # [tokens], int64: each token's dropout key; None turns dropout off
    segments: Tensor | None = None  # [tokens]: 1 in the second text of a pair

    @classmethod
    def of(cls, lengths: NDArray[np.integer], sequence_keys: rng.Keys | None = None) -> Self:
        """The layout of non-empty sequences, with one random key each if dropout is wanted."""
        lengths = lengths.astype(np.int64)
        bounds = np.concatenate(([0], np.cumsum(lengths)))
        longest = int(lengths.max())
        real = np.arange(longest) < lengths[:, None]
        sequences, positions = (np.ascontiguousarray(axis) for axis in np.nonzero(real))
        token_of_cell = bounds[:-1, None] + np.minimum(np.arange(longest), lengths[:, None] - 1)
        dropout_keys = None
        if sequence_keys is not None:
            dropout_keys = torch.from_numpy(
                rng.mix(sequence_keys[sequences], positions).view(np.int64)
            )
        return cls(
            bounds=torch.from_numpy(bounds.astype(np.int32)),
            positions=torch.from_numpy(positions),
            longest=longest,
            real=torch.from_numpy(real),
            cell_of_token=torch.from_numpy(sequences * longest + positions),
            token_of_cell=torch.from_numpy(token_of_cell.ravel()),
            dropout_keys=dropout_keys,
        )

    def pad(self, packed: Tensor) -> Tensor:
        """`[tokens, *heads, width]` to `[*heads, sequences, longest, width]`.

        What is made of the result must not depend on its padding.
        """
        heads, width = packed.shape[1:-1], packed.shape[-1]
        rows = _Pad.apply(packed.reshape(-1, width), *self._rows(heads.numel()))
        return rows.view(*heads, -1, self.longest, width)

    def unpad(self, padded: Tensor) -> Tensor:
        """The inverse of `pad`."""
        heads, width = padded.shape[:-3], padded.shape[-1]
        rows = _Unpad.apply(padded.reshape(-1, width), self._rows(heads.numel())[1])
        return rows.view(-1, *heads, width)

    def grid(self, values: Tensor) -> Tensor:
        """`[tokens, ...]` to `[sequences, longest, ...]`, for code that knows only padding."""
        return values[self.token_of_cell].unflatten(0, self.real.shape)

    def key_mask(self) -> Tensor | None:
        """`[sequences, 1, longest]`, true where attention may look; None if everywhere."""
        ragged = len(self.cell_of_token) != len(self.token_of_cell)
        return self.real[:, None] if ragged else None

    def _rows(self, heads: int) -> tuple[Tensor, Tensor]:
        """For each padded row its packed row, and the reverse."""
        head = torch.arange(heads, device=self.real.device)
        return (
            (self.token_of_cell * heads + head[:, None]).flatten(),
            (self.cell_of_token[:, None] + head * len(self.token_of_cell)).flatten(),
        )


class _Pad(torch.autograd.Function):
    """A gather whose backward is a gather too, since no gradient reaches the padding."""

    @staticmethod
    def forward(ctx: Any, packed: Tensor, packed_rows: Tensor, padded_rows: Tensor) -> Tensor:
        ctx.save_for_backward(padded_rows)
        return packed.index_select(0, packed_rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad.index_select(0, *ctx.saved_tensors), None, None


class _Unpad(torch.autograd.Function):
    """A gather of distinct rows, whose backward need not add."""

    @staticmethod
    def forward(ctx: Any, padded: Tensor, padded_rows: Tensor) -> Tensor:
        ctx.save_for_backward(padded_rows)
        ctx.shape = padded.shape
        return padded.index_select(0, padded_rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (padded_rows,) = ctx.saved_tensors
        return grad.new_zeros(ctx.shape).index_copy_(0, padded_rows, grad), None

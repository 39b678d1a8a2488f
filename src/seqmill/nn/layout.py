"""Where the sequences of a packed batch begin and end."""

from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from seqmill import keys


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
    noise: Tensor | None  # [tokens], int64: each token's dropout key; None turns dropout off

    @classmethod
    def of(cls, lengths: NDArray[np.integer], sequence_keys: keys.Keys | None = None) -> Self:
        """The layout of non-empty sequences, with one random key each if dropout is wanted."""
        lengths = lengths.astype(np.int64)
        bounds = np.concatenate(([0], np.cumsum(lengths)))
        longest = int(lengths.max())
        real = np.arange(longest) < lengths[:, None]
        sequences, positions = (np.ascontiguousarray(axis) for axis in np.nonzero(real))
        token_of_cell = bounds[:-1, None] + np.minimum(np.arange(longest), lengths[:, None] - 1)
        noise = None
        if sequence_keys is not None:
            noise = torch.from_numpy(keys.mix(sequence_keys[sequences], positions).view(np.int64))
        return cls(
            bounds=torch.from_numpy(bounds.astype(np.int32)),
            positions=torch.from_numpy(positions),
            longest=longest,
            real=torch.from_numpy(real),
            cell_of_token=torch.from_numpy(sequences * longest + positions),
            token_of_cell=torch.from_numpy(token_of_cell.ravel()),
            noise=noise,
        )

    @property
    def ragged(self) -> bool:
        return len(self.cell_of_token) != len(self.token_of_cell)

    def pad(self, packed: Tensor) -> Tensor:
        """`[tokens, ...]` to `[sequences, longest, ...]`. The result must not depend on padding."""
        if self.ragged:
            packed = _Pad.apply(packed, self.token_of_cell, self.cell_of_token)
        return packed.unflatten(0, (-1, self.longest))

    def unpad(self, padded: Tensor) -> Tensor:
        """`[sequences, longest, ...]` to `[tokens, ...]`."""
        cells = padded.flatten(0, 1)
        return cells.index_select(0, self.cell_of_token) if self.ragged else cells

    def key_mask(self) -> Tensor | None:
        """`[sequences, 1, 1, longest]`, true where attention may look; None if everywhere."""
        return self.real[:, None, None, :] if self.ragged else None


class _Pad(torch.autograd.Function):
    """A gather whose backward is a gather too, since no gradient reaches the padding."""

    @staticmethod
    def forward(ctx: Any, packed: Tensor, token_of_cell: Tensor, cell_of_token: Tensor) -> Tensor:
        ctx.save_for_backward(cell_of_token)
        return packed.index_select(0, token_of_cell)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad.index_select(0, *ctx.saved_tensors), None, None

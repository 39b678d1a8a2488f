"""Position encodings: sinusoids to add to the embeddings, and rotations to apply in attention."""

import math
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from seqmill.utils.numbers import (
    Magnitude,
    MagnitudeOrZero,
    Rows,
)

SinusoidStyle = Literal["fairseq", "marian"]


class Sinusoids(nn.Module):
    """Sinusoidal position encodings (Vaswani et al. 2017), with all sines before all cosines.

    fairseq and M2M100 number the first token 2, and their last frequency is 1 / 10,000. Marian
    numbers it 0, and stops one step short of that frequency.
    """

    frequencies: Tensor

    def __init__(self, width: int, style: SinusoidStyle = "fairseq") -> None:
        super().__init__()
        half = width // 2
        self.odd = width % 2  # An odd width ends with a column of zeros.
        self.first = 2 if style == "fairseq" else 0
        steps = max(1, half - 1) if style == "fairseq" else half
        frequencies = torch.exp(torch.arange(half) * -(math.log(10000) / steps))
        self.register_buffer("frequencies", frequencies, persistent=False)

    def forward(self, positions: Tensor) -> Tensor:
        """Return the `[tokens, width]` encodings of `[tokens]` positions, which count from 0."""
        angles = (positions + self.first)[:, None] * self.frequencies
        return nn.functional.pad(torch.cat((angles.sin(), angles.cos()), 1), (0, self.odd))


class RopeScaling(NamedTuple):
    """Llama 3's RoPE scaling, which lengthens the context by slowing the slow rotations further.

    Rotations that turn under `low` times within the original context of `length` tokens are slowed
    by `factor`. Those that turn over `high` times are left alone, and the others are interpolated.
    """

    factor: Magnitude
    low: MagnitudeOrZero
    high: Magnitude
    length: Rows


class Rotary(nn.Module):
    """Rotary position embeddings (RoPE; Su et al. 2021).

    As in Llama, feature i is rotated together with feature i + head_width / 2.
    """

    frequencies: Tensor

    def __init__(
        self, head_width: int, base: float = 1e4, stretch: RopeScaling | None = None
    ) -> None:
        super().__init__()
        frequencies = 1 / base ** (torch.arange(0, head_width, 2) / head_width)
        if stretch is not None:
            turns = frequencies * (stretch.length / math.tau)
            unscaled_share = ((turns - stretch.low) / (stretch.high - stretch.low)).clamp(0, 1)
            frequencies = torch.lerp(frequencies / stretch.factor, frequencies, unscaled_share)
        self.register_buffer("frequencies", frequencies, persistent=False)

    def angles(self, positions: Tensor) -> Tensor:
        """Return the `[tokens, head_width / 2]` angles of `[tokens]` positions."""
        return positions[:, None] * self.frequencies

    def forward(self, qkv: Tensor, positions: Tensor) -> Tensor:
        """Rotate the queries and keys of `[tokens, 3, heads, head_width]`, but not the values."""
        angles = self.angles(positions)[:, None, None]  # [tokens, 1, 1, head_width / 2]
        cos, sin = angles.cos(), angles.sin()
        first, second = qkv[:, :2].chunk(2, -1)
        rotated = torch.cat((first * cos - second * sin, second * cos + first * sin), -1)
        return torch.cat((rotated.to(qkv.dtype), qkv[:, 2:]), 1)

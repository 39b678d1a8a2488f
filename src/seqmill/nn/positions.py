"""Position signals: added to the embeddings (sinusoidal, learned) or applied in attention."""

import math
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

SinusoidStyle = Literal["fairseq", "marian"]


class Sinusoids(nn.Module):
    """All sines and then all cosines.

    fairseq and M2M100 number the first token 2, and their last frequency is 1 / 10,000. Marian
    numbers it 0, and stops one step short of that frequency.
    """

    frequencies: Tensor

    def __init__(self, width: int, style: SinusoidStyle = "fairseq") -> None:
        super().__init__()
        half, self.odd = divmod(width, 2)
        self.first, steps = (2, max(1, half - 1)) if style == "fairseq" else (0, half)
        frequencies = torch.exp(torch.arange(half) * -(math.log(10000) / steps))
        self.register_buffer("frequencies", frequencies, persistent=False)

    def forward(self, positions: Tensor) -> Tensor:
        angles = (positions + self.first)[:, None] * self.frequencies
        return nn.functional.pad(torch.cat((angles.sin(), angles.cos()), 1), (0, self.odd))


class Stretch(NamedTuple):
    """Llama 3's longer context: slow rotations are made slower by a factor.

    It applies in full to those that turn under `low` times within `length` tokens, and not at all
    to those that turn over `high` times.
    """

    factor: float
    low: float
    high: float
    length: int


class Rotary(nn.Module):
    """Rotates feature i with feature i + head_width / 2 (Su et al. 2021, in Llama's layout)."""

    frequencies: Tensor

    def __init__(self, head_width: int, base: float = 1e4, stretch: Stretch | None = None) -> None:
        super().__init__()
        frequencies = 1 / base ** (torch.arange(0, head_width, 2) / head_width)
        if stretch is not None:
            turns = frequencies * (stretch.length / math.tau)
            kept = ((turns - stretch.low) / (stretch.high - stretch.low)).clamp(0, 1)
            frequencies = torch.lerp(frequencies / stretch.factor, frequencies, kept)
        self.register_buffer("frequencies", frequencies, persistent=False)

    def forward(self, qkv: Tensor, positions: Tensor) -> Tensor:
        """Rotate the queries and keys of `[tokens, 3, heads, head_width]`."""
        angles = positions[:, None, None, None] * self.frequencies
        cos, sin = angles.cos(), angles.sin()
        first, second = qkv[:, :2].chunk(2, -1)
        turned = torch.cat((first * cos - second * sin, second * cos + first * sin), -1)
        return torch.cat((turned.to(qkv.dtype), qkv[:, 2:]), 1)

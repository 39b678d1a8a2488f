"""Position signals: added to the embeddings (sinusoidal, learned) or applied in attention."""

import math

import torch
from torch import Tensor, nn

# fairseq and M2M100 number the first token 2, and exported models must agree with them.
_FIRST_POSITION = 2


class Sinusoids(nn.Module):
    """All sines and then all cosines, with fairseq's frequencies."""

    frequencies: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        half = width // 2
        self.odd = width % 2
        frequencies = torch.exp(torch.arange(half) * -(math.log(10000) / max(1, half - 1)))
        self.register_buffer("frequencies", frequencies, persistent=False)

    def forward(self, positions: Tensor) -> Tensor:
        angles = (positions + _FIRST_POSITION)[:, None] * self.frequencies
        return nn.functional.pad(torch.cat((angles.sin(), angles.cos()), 1), (0, self.odd))


class Rotary(nn.Module):
    """Rotates feature i with feature i + head_width / 2 (Su et al. 2021, in Llama's layout)."""

    frequencies: Tensor

    def __init__(self, head_width: int) -> None:
        super().__init__()
        frequencies = 10000 ** -(torch.arange(0, head_width, 2) / head_width)
        self.register_buffer("frequencies", frequencies, persistent=False)

    def forward(self, qkv: Tensor, positions: Tensor) -> Tensor:
        """Rotate the queries and keys of `[tokens, 3, heads, head_width]`."""
        angles = positions[:, None, None, None] * self.frequencies
        cos, sin = angles.cos(), angles.sin()
        first, second = qkv[:, :2].chunk(2, -1)
        turned = torch.cat((first * cos - second * sin, second * cos + first * sin), -1)
        return torch.cat((turned.to(qkv.dtype), qkv[:, 2:]), 1)

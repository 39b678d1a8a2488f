"""Giving a table of learnt positions a start for the positions that it has not been trained on."""

import math

import torch
from torch import Tensor


def is_position_table(name: str) -> bool:
    """Return whether the parameter with this dotted name is a table of learnt positions."""
    return name.split(".")[-2:] == ["positions", "weight"]


def extend_positions(trained: Tensor, length: int) -> Tensor:
    """Return `length` rows that begin with the `[positions, width]` trained ones.

    Each further stretch is the trained rows with random phases in their spectrum along the
    positions. That keeps the mean product of any two features at each distance, so attention still
    finds a token's neighbours. Plain copies would too, but it would also find each copy's.
    """
    # The first and the last position have learnt about the special tokens that stand there.
    inner = trained[1:-1] if len(trained) > 2 else trained
    spectrum = torch.fft.rfft(inner.float(), dim=0)
    generator = torch.Generator().manual_seed(0)
    stretches = [trained]
    for _ in range(math.ceil((length - len(trained)) / len(inner))):
        turns = torch.rand(len(spectrum), 1, generator=generator)
        turns[0] = 0  # The rows' mean stays as it is.
        phases = torch.exp(1j * math.tau * turns).to(spectrum.device)
        stretches.append(torch.fft.irfft(spectrum * phases, n=len(inner), dim=0))
    return torch.cat(stretches)[:length]

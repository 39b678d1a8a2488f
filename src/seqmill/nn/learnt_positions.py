"""Giving a table of learnt positions a start for the positions that it has not been trained on."""

import torch
from torch import Tensor


def is_position_table(name: str) -> bool:
    """Return whether the parameter with this dotted name is a table of learnt positions."""
    return name.split(".")[-2:] == ["positions", "weight"]


def repeat_positions(table: Tensor, trained: int, length: int) -> Tensor:
    """Return `length` rows that repeat the first `trained` of a `[positions, width]` table.

    Neighbours then look like neighbours at nearly every position (Beltagy et al. 2020).
    """
    return table[torch.arange(length, device=table.device) % trained]

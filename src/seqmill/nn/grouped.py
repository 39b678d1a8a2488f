"""Packed batches whose sequences differ widely in length, as queries and documents do."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from seqmill.nn.attention import SelfAttention
from seqmill.nn.layout import Layout
from seqmill.nn.packed import PackedAttention, has_varlen_kernel


def split_by_group(packed: Tensor, groups: Sequence[Layout]) -> list[tuple[Tensor, Layout]]:
    """Return each group's part of a `[tokens, ...]` tensor, with that group's layout."""
    parts = packed.split([len(group.positions) for group in groups])
    return list(zip(parts, groups, strict=True))


@dataclass(frozen=True)
class GroupedAttention(PackedAttention):
    """A `PackedAttention` that pads each group of consecutive sequences only to its own longest.

    A CPU does so for any batch. A GPU gains by it only where lengths differ this widely.
    """

    groups: Sequence[Layout] = ()

    def attend_self(self, layer: SelfAttention, qkv: Tensor) -> Tensor:
        """Attend within each sequence. `qkv` is `[tokens, 3, heads, head_width]`."""
        needs_padding = not has_varlen_kernel(qkv) or layer.dropout.active(self.dropout_keys)
        if len(self.groups) < 2 or not needs_padding:
            return super().attend_self(layer, qkv)
        parts = split_by_group(qkv, self.groups)
        return torch.cat([PackedAttention(group).attend_self(layer, x) for x, group in parts])

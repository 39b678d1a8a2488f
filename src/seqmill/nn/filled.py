"""Fixed shapes: a packed batch that is filled up to a capacity, whatever sequences it holds.

Filler tokens come after the real ones. They attend to nothing, nothing attends to them, and they
have no targets, so they add nothing to any sum or gradient. The sequences' bounds are given for
each token, so no shape depends on how many there are.
"""

from typing import NamedTuple, Self, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from seqmill.nn.attention import CrossAttention, SelfAttention
from seqmill.nn.batch import PackedBatch, PackedSequences
from seqmill.nn.compiling import Compiler
from seqmill.nn.dropout import Dropout
from seqmill.nn.layout import Layout
from seqmill.nn.loss import NO_TARGET
from seqmill.nn.packed import EncoderOutput, PackedAttention
from seqmill.nn.ranged.attention import ranged_attention


class Capacity(NamedTuple):
    """The length of each kind of tensor in a batch. It is 0 for a kind that the batch lacks."""

    tokens: int
    source: int
    targets: int  # This counts only targets that `rows` picks out. Otherwise every token has one.
    labels: int

    @classmethod
    def of(cls, batch: PackedBatch) -> Self:
        """Return the least capacity that holds a batch."""
        assert batch.targets is not None
        return cls(
            len(batch.tokens),
            0 if batch.source is None else len(batch.source.tokens),
            0 if batch.rows is None else len(batch.targets),
            0 if batch.labels is None else len(batch.labels),
        )

    def holds(self, batch: PackedBatch) -> bool:
        """Return whether a batch can be filled up to this capacity."""
        return all(needed <= room for needed, room in zip(self.of(batch), self, strict=True))


class FilledLayout(NamedTuple):
    """What stands for a `Layout` in a filled batch."""

    positions: Tensor
    dropout_keys: Tensor | None
    segments: Tensor | None
    # Both are [2, tokens], int32. They give each token the start and the end of its sequence, and
    # of that sequence's counterpart in the other stack, if there is one. Filler's ranges are empty.
    ranges: Tensor
    ranges_across: Tensor | None
    compiler: Compiler | None  # Without one, the model runs uncompiled.


def fill(batch: PackedBatch, capacity: Capacity, compiler: Compiler | None = None) -> PackedBatch:
    """Return a batch of training inputs, filled up to a capacity that holds it."""
    assert batch.targets is not None
    source = None
    if batch.source is not None:
        source = PackedSequences(
            _extend(batch.source.tokens, capacity.source),
            _fill_layout(batch.source.layout, batch.layout, capacity.source, compiler),
        )
    rows = None
    if batch.rows is not None:
        of_targets, of_labels = batch.rows.tensor_split([len(batch.targets)])
        rows = _extend(of_targets, capacity.targets)
        if batch.labels is not None:
            rows = torch.cat((rows, _extend(of_labels, capacity.labels)))
    source_layout = None if batch.source is None else batch.source.layout
    targets = capacity.tokens if rows is None else capacity.targets
    return batch._replace(
        tokens=_extend(batch.tokens, capacity.tokens),
        layout=_fill_layout(batch.layout, source_layout, capacity.tokens, compiler),
        source=source,
        rows=rows,
        targets=_extend(batch.targets, targets, NO_TARGET),
        labels=None if batch.labels is None else _extend(batch.labels, capacity.labels, NO_TARGET),
    )


def is_filled(batch: PackedBatch) -> bool:
    """Return whether a batch has been filled up to a capacity."""
    return isinstance(batch.layout, FilledLayout)


def without_targets(batch: PackedBatch) -> PackedBatch:
    """Return a batch of the same shapes, all of whose sums and gradients are zero."""
    targets, labels = (
        None if values is None else torch.full_like(values, NO_TARGET)
        for values in (batch.targets, batch.labels)
    )
    return batch._replace(targets=targets, labels=labels)


def _fill_layout(
    layout: Layout, other: Layout | None, size: int, compiler: Compiler | None
) -> Layout:
    """Return a layout for `size` tokens. `other` is that of the other stack, if there is one."""
    bounds = layout.bounds.numpy()
    lengths = np.diff(bounds)
    filled = FilledLayout(
        _extend(layout.positions, size),
        None if layout.dropout_keys is None else _extend(layout.dropout_keys, size),
        None if layout.segments is None else _extend(layout.segments, size),
        _ranges(bounds, lengths, size),
        None if other is None else _ranges(other.bounds.numpy(), lengths, size),
        compiler,
    )
    # Only models that reach a layout through `attention_over` are given a filled batch.
    return cast(Layout, filled)


def _ranges(bounds: NDArray[np.int32], lengths: NDArray[np.int32], size: int) -> Tensor:
    """Return each sequence's start and end, once for each of its `lengths`, as `[2, size]`."""
    ranges = np.full((2, size), bounds[-1], np.int32)
    ranges[:, : lengths.sum()] = np.stack((bounds[:-1], bounds[1:])).repeat(lengths, 1)
    return torch.from_numpy(ranges)


def _extend(values: Tensor, size: int, filler: int = 0) -> Tensor:
    """Return a vector with `filler` appended, up to `size` values."""
    return torch.nn.functional.pad(values, (0, size - len(values)), value=filler)


class FilledAttention(NamedTuple):
    """The `AttentionContext` of a filled batch."""

    layout: FilledLayout
    memory: Tensor | None  # The encoder's final states, with the next field from their layout.
    memory_ranges: Tensor | None
    positions: Tensor
    segments: Tensor | None
    dropout_keys: Tensor | None
    compiler: Compiler | None

    def attend_self(self, layer: SelfAttention, qkv: Tensor) -> Tensor:
        """Attend within each sequence. `qkv` is `[tokens, 3, heads, head_width]`."""
        ranges = self.layout.ranges
        masks = self._masks(layer.dropout, layer.heads)
        return ranged_attention(qkv, None, ranges, ranges, layer.causal, *masks)

    def attend_memory(self, layer: CrossAttention, queries: Tensor) -> Tensor:
        """Attend from `[tokens, heads, head_width]` queries to the encoder output."""
        key_ranges, query_ranges = self.layout.ranges_across, self.memory_ranges
        assert self.memory is not None and key_ranges is not None and query_ranges is not None
        masks = self._masks(layer.dropout, layer.heads)
        kv = layer.project(self.memory)
        return ranged_attention(queries, kv, key_ranges, query_ranges, False, *masks)

    def _masks(self, dropout: Dropout, heads: int) -> tuple[Tensor | None, Tensor | None]:
        """Return the offsets and the pool of attention dropout's masks, or None for each."""
        keys = self.dropout_keys
        if keys is None or not dropout.active(keys):
            return None, None
        return dropout.head_offsets(keys, heads), dropout.pool(keys.device)


def attention_over(
    layout: Layout | FilledLayout, memory: EncoderOutput | None = None
) -> PackedAttention | FilledAttention:
    """Return the context in which a stack reads whole sequences, filled or not."""
    if not isinstance(layout, FilledLayout):
        return PackedAttention(layout, memory)
    return FilledAttention(
        layout,
        None if memory is None else memory.states,
        None if memory is None else cast(FilledLayout, memory.layout).ranges_across,
        layout.positions,
        layout.segments,
        layout.dropout_keys,
        layout.compiler,
    )

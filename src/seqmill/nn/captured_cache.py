"""A KV cache whose steps have few shapes and lie in a `Workspace`, so that a GPU replays them.

Sentences and slots are rounded up. The mask hides the spare slots, and the spare rows are computed
from whatever the buffers hold and then ignored, since no row reads another.
"""

from collections.abc import Hashable

import torch
from torch import Tensor, nn

from seqmill.nn.cached_attention import CachedAttention
from seqmill.nn.kv_cache import KVCache
from seqmill.nn.packed import EncoderOutput
from seqmill.nn.workspace import Room, Workspace

_MIN_SLOTS = 32
_MIN_WINDOW = 128  # A step attends to at least this many slots, if the cache has them.
_MAX_COARSE_ROWS = 32  # Up to here, spare sentences cost a GPU next to nothing.
# Capturing takes as long as several steps, so a shape is first run plainly this many times.
_PLAIN_RUNS = 2


def new_cache(decoder: nn.Module, memory: EncoderOutput | None, room: Room | None) -> KVCache:
    """Return an empty KV cache for a decoder, whose steps are captured if it has a workspace."""
    slots, workspace = room or Room()
    if workspace is None:
        return KVCache(decoder, memory, slots)
    return CapturedKVCache(decoder, memory, slots, workspace)


class _Step:
    """The decoder's step for one shape, which replaces the token vectors in `states` in place."""

    def __init__(
        self, decoder: nn.Module, states: Tensor, context: CachedAttention, workspace: Workspace
    ) -> None:
        self.states = states
        self.context = context
        device = states.device.type
        dtype, is_mixed = torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)

        def work() -> None:
            """Run the decoder. Autocast's cached weights would be freed while the graph lived."""
            with torch.inference_mode(), torch.autocast(device, dtype, is_mixed, False):
                states.copy_(context.run(decoder, states))

        self._work = work
        self._graph = workspace.graph(work)
        self._runs = 0

    def __call__(self) -> None:
        """Take the step, from a graph if this shape is in frequent use."""
        self._runs += 1
        # A capture makes tensors for the random generator, which a later one may change.
        with torch.inference_mode(False):
            (self._graph if self._runs > _PLAIN_RUNS else self._work)()


class CapturedKVCache(KVCache):
    """A `KVCache` for inference mode, which is valid until another is made in its workspace."""

    def __init__(
        self, decoder: nn.Module, memory: EncoderOutput | None, slots: int, workspace: Workspace
    ) -> None:
        self._workspace = workspace
        super().__init__(decoder, memory, slots)

    def _allocate(self, name: Hashable, rows: int, heads: int, slots: int, width: int) -> Tensor:
        """Return a view of the workspace's buffer, cleared since a mask cannot hide a NaN."""
        shape = (_round_up_rows(rows), 2, heads, _power_of_two(max(slots, _MIN_SLOTS)), width)
        return self._workspace.buffer(name, self.dtype, *shape).zero_()

    def _decode(self, vectors: Tensor, positions: Tensor, mask: Tensor) -> Tensor:
        """Copy a step's inputs to the buffers of its rounded shape, and run it there."""
        sentences, beam, slots = mask.shape
        step = self._step_for(vectors, _round_up_rows(sentences), beam)
        context = step.context
        step.states[: len(vectors)] = vectors
        context.positions[: len(vectors)] = positions
        assert isinstance(context.new_slots, Tensor)
        torch.arange(slots - beam, slots, out=context.new_slots)
        _widen(mask, context.self_mask[:, 0])
        if context.memory_mask is not None and self._memory_mask is not None:
            _widen(self._memory_mask, context.memory_mask[:, 0, 0])
        step()
        return step.states[: len(vectors)]

    def _step_for(self, vectors: Tensor, rows: int, beam: int) -> _Step:
        """Return the workspace's step for this many sentences, and make it if it is new."""
        workspace = self._workspace
        capacity = self._self_kv[self._layers[0]].shape[3]
        window = min(capacity, _power_of_two(max(self._used_slots, _MIN_WINDOW)))
        source = next((kv.shape[3] for kv in self._memory_kv.values()), 0)
        key = (rows, beam, window, capacity, source, self.dtype, vectors.dtype)
        if key not in workspace.steps:
            buffer = workspace.buffer
            context = CachedAttention(
                buffer("positions", torch.long, rows * beam),
                buffer("new slots", torch.long, beam),
                {layer: kv[:rows] for layer, kv in self._self_kv.items()},
                buffer("self mask", self.dtype, rows, 1, beam, window),
                {layer: kv[:rows] for layer, kv in self._memory_kv.items()},
                buffer("memory mask", self.dtype, rows, 1, 1, source) if source else None,
            )
            states = buffer("states", vectors.dtype, rows * beam, vectors.shape[1])
            workspace.steps[key] = _Step(self._decoder, states, context, workspace)
        return workspace.steps[key]


def _widen(mask: Tensor, buffer: Tensor) -> None:
    """Copy a mask to the first rows of a buffer, and hide the slots that it has beyond those."""
    rows = buffer[: len(mask)].fill_(-torch.inf)
    rows[..., : mask.shape[-1]] = mask


def _power_of_two(count: int) -> int:
    """Return the least power of two that is at least `count`."""
    return 1 << (count - 1).bit_length()


def _round_up_rows(sentences: int) -> int:
    """Round up to a power of two, or in a large batch to three quarters of one if that will do."""
    rows = _power_of_two(sentences)
    return rows * 3 // 4 if _MAX_COARSE_ROWS < sentences <= rows * 3 // 4 else rows

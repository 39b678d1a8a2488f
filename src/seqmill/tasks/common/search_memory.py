"""How large a search's batches and KV caches are, and what a predictor keeps between searches.

The sizes follow from the model and from all of a GPU's memory, and not from what happens to be
free, so that the same lines are batched alike at any time.
"""

from collections.abc import Sequence, Sized
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from seqmill.data.sampling.batch_sampler import batch_bounds
from seqmill.decode.constraints import Constraints
from seqmill.decode.options import GenerationOptions
from seqmill.models.transformer import Transformer
from seqmill.nn.workspace import Room, Workspace
from seqmill.utils import graphs
from seqmill.utils.hardware import Hardware

_BATCH_TOKENS = 8192
_BATCH_HYPOTHESES = 2048  # With a wide beam, a batch has fewer lines.
# Much of a small model's step is Python, so a CPU gives it more lines, within these limits.
_CPU_MOST_LINES = 128
_CPU_BYTES = 2**28
_BATCHES_PER_THREAD = 3  # With fewer, threads would stand idle while the last batch ends.
_GPU_HYPOTHESES = 4096  # These keep any GPU busy, and more would only mix lengths.
_MAX_RESERVED_STEPS = 256  # A longer limit is seldom reached, so the cache grows if it is.
_LOGIT_COPIES = 4  # A step holds about this many fp32 tensors over the vocabulary at once.
_SORTED_LOGIT_COPIES = 12  # Sampling from a nucleus sorts them, with their indices.


def length_sorted_batches(sources: Sequence[Sized], options: GenerationOptions) -> list[list[int]]:
    """Group the numbers of the non-empty sources into batches of like length, slowest first."""
    order = _by_length(sources)
    lines = min(options.batch_size, max(1, _BATCH_HYPOTHESES // options.candidates))
    bounds = batch_bounds(np.array([len(sources[n]) for n in order]), _BATCH_TOKENS, lines)
    return [order[start:end] for start, end in pairwise(bounds)][::-1]


class SearchMemory:
    """The use that the searches of one model, or of an ensemble, make of the device's memory."""

    def __init__(self, models: Sequence[Any], hardware: Hardware) -> None:
        self.hardware = hardware
        self._models = models
        captures = graphs.is_proven(hardware.device)
        self._workspaces = [Workspace(hardware.device) if captures else None for _ in models]

    def batches(self, sources: Sequence[Sized], constraints: Constraints) -> list[list[int]]:
        """Group the numbers of the non-empty sources into batches of like length, slowest first.

        They are as large as suits the device, if the models' needs can be worked out.
        """
        options = constraints.options
        order = _by_length(sources)[::-1]
        is_known = {isinstance(model, Transformer) for model in self._models} == {True}
        if is_known and len(order) > 1 and self.hardware.device.type == "cuda":
            return self._gpu_batches(sources, order, constraints)
        if is_known and order and not options.is_given("batch_size"):
            middle = order[len(order) // 2]
            size = self._line_bytes(len(sources[middle]), _slots(constraints, [middle]), options)
            for_each_thread = len(order) // (_BATCHES_PER_THREAD * torch.get_num_threads())
            lines = min(_CPU_MOST_LINES, _CPU_BYTES // size, for_each_thread)
            options = options.model_copy(update={"batch_size": max(lines, options.batch_size)})
        return length_sorted_batches(sources, options)

    def rooms(self, constraints: Constraints) -> list[Room]:
        """Return each model's room for the search of one batch."""
        slots = _slots(constraints, range(len(constraints.limits)))
        return [Room(slots, workspace) for workspace in self._workspaces]

    def release(self) -> None:
        """Free all that is kept between searches."""
        for workspace in filter(None, self._workspaces):
            workspace.release()

    def _gpu_batches(
        self, sources: Sequence[Sized], order: list[int], constraints: Constraints
    ) -> list[list[int]]:
        """Cut the numbers of sources, longest first, into batches that suit the GPU's memory."""
        options = constraints.options
        most_lines = max(1, _GPU_HYPOTHESES // options.candidates)
        if options.is_given("batch_size"):
            most_lines = options.batch_size
        # Most of the memory is left to a run's gradients, optimiser and activations.
        weights = sum(weight.nbytes for model in self._models for weight in model.parameters())
        total = int(self.hardware.total_bytes())
        budget = max(total - 4 * weights, (total - weights) // 2) // 4
        batches = []
        while order:
            slots = _slots(constraints, order[:most_lines])
            size = self._line_bytes(len(sources[order[0]]), slots, options)
            lines = max(1, min(most_lines, budget // size))
            batches.append(order[:lines])
            order = order[lines:]
        return batches

    def _line_bytes(self, length: int, slots: int, options: GenerationOptions) -> int:
        """Return about the most memory that one line takes, with a source or prompt this long."""
        return sum(self._bytes_in(model, length, slots, options) for model in self._models)

    def _bytes_in(
        self, model: Transformer, length: int, slots: int, options: GenerationOptions
    ) -> int:
        """Return one model's part of `_line_bytes`."""
        config = model.config
        heads = config.self_attention
        slot_width = heads.keys * heads.width
        has_memory = config.encoder_layers > 0 or model.reads_memory
        entries = slots * slot_width + length * (config.width if has_memory else slot_width)
        # There are keys and values, and rounding up their slots may double them.
        cache = 4 * config.decoder_layers * entries * self.hardware.dtype.itemsize
        if options.sample:  # Unlike a beam's hypotheses, samples share nothing.
            cache *= options.candidates
        copies = _SORTED_LOGIT_COPIES if options.sample else _LOGIT_COPIES
        logits = 4 * copies * options.candidates * config.vocab_size
        activations = 4 * (length + options.candidates) * (8 * config.width + 2 * config.ffn)
        return cache + logits + activations


def _by_length(sources: Sequence[Sized]) -> list[int]:
    """Return the numbers of the non-empty sources, shortest first."""
    return sorted(
        (n for n in range(len(sources)) if len(sources[n])), key=lambda n: len(sources[n])
    )


def _slots(constraints: Constraints, sentences: Sequence[int]) -> int:
    """Return the slots of a KV cache to reserve for the output of each of these sentences."""
    options = constraints.options
    steps = min(_MAX_RESERVED_STEPS, max(constraints.most_steps(n) for n in sentences))
    return steps if options.sample else 1 + (steps - 1) * options.beam

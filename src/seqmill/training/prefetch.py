"""Building this process's micro-batches on a thread, one update ahead of the model.

A batch holds the examples of one update, over all processes. A `LocalBatch` is one process's share
of it, divided into micro-batches for gradient accumulation.
"""

from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import torch

from seqmill.core.examples import Batch, Examples
from seqmill.data.sequences import Ids
from seqmill.parallel.strategy import Strategy
from seqmill.training.fixed_shapes.capacity import FixedShapes, Shapes, filled
from seqmill.training.stages import Stages
from seqmill.utils import rng


class LocalBatch(NamedTuple):
    """One process's share of a batch, as micro-batches on the host."""

    batch_ids: Ids  # The examples of the whole batch, over all processes.
    micro_batch_ids: list[Ids]  # The examples of each of this process's micro-batches.
    micro_batches: list[Batch]  # The tensors of each of them.
    # What this process adds to each of the task's counts, sorted by name. Of a pipeline's stages,
    # only the last adds anything.
    counts: dict[str, int]
    shapes: Shapes | None = None  # What the micro-batches are filled up to, if anything.


def make_local_batch(
    strategy: Strategy,
    examples: Examples,
    batch_ids: Ids,
    key: int | None,
    micro_tokens: int,
    shapes: Shapes | None = None,
) -> LocalBatch:
    """Build this process's micro-batches for the batch of examples `batch_ids`.

    `key` seeds whatever is random about the examples, and is None in evaluation. An empty
    micro-batch becomes a filler: the shortest example, with nothing counted.
    """
    parts = shapes.parts if shapes else 1
    micro_batch_ids = strategy.local_micro_batch_ids(batch_ids, examples.costs, micro_tokens, parts)
    micro_batches = [examples.batch(ids, key) for ids in micro_batch_ids if len(ids)]
    shortest = examples.batch(batch_ids[[examples.costs[batch_ids].argmin()]], key)

    # The names come from the shortest example, since this process may have no examples at all.
    counts = dict.fromkeys(sorted(shortest.counts), 0)
    if strategy.reports_metrics:
        for name in counts:
            counts[name] = sum(micro_batch.counts[name] for micro_batch in micro_batches)

    filler = Batch(shortest.inputs, {})
    micro_batches += [filler] * (len(micro_batch_ids) - len(micro_batches))
    if shapes is not None:
        # The processes of a divided model must make equally many passes.
        rebuild = None if strategy.is_model_parallel else partial(examples.batch, key=key)
        pairs = zip(micro_batch_ids, micro_batches, strict=True)
        pieces = [piece for pair in pairs for piece in filled(*pair, shapes, rebuild)]
        micro_batch_ids = [ids for ids, _ in pieces]
        micro_batches = [micro_batch for _, micro_batch in pieces]
    micro_batches = strategy.hardware.pin_memory(micro_batches)
    return LocalBatch(batch_ids, micro_batch_ids, micro_batches, counts, shapes)


class Prefetcher:
    """A source of local batches, which builds the next one while the model works on this one."""

    def __init__(
        self, stages: Stages, seed: int, strategy: Strategy, shapes: FixedShapes | None
    ) -> None:
        self._shapes = shapes
        self.stages = stages
        self.examples = stages.examples
        self._seed = seed
        self._strategy = strategy
        self._executor = ThreadPoolExecutor(1, "seqmill-prefetch")
        # The futures are keyed by the arguments of `get`.
        self._futures: dict[tuple[int, int], Future[LocalBatch]] = {}

    def get(self, batch_number: int, micro_tokens: int) -> LocalBatch:
        """Return this process's share of a batch, in micro-batches of up to `micro_tokens`.

        Any batch may be asked for; the one after the last is merely quickest.
        """
        current = (batch_number, micro_tokens)
        following = (batch_number + 1, micro_tokens)
        self._futures = {
            request: self._futures.get(request) or self._executor.submit(self._build, *request)
            for request in (current, following)
        }
        return self._futures[current].result()

    def close(self) -> None:
        """Stop the background thread, dropping any batch that it has not begun."""
        self._executor.shutdown(cancel_futures=True)

    def _build(self, batch_number: int, micro_tokens: int) -> LocalBatch:
        """Build one local batch. This runs on the background thread."""
        key = rng.key(self._seed, "batch", batch_number)
        batch_ids = self.stages.batch(batch_number)
        shapes = self._shapes.of_batch(batch_number, micro_tokens) if self._shapes else None
        local_batch = make_local_batch(
            self._strategy, self.examples, batch_ids, key, micro_tokens, shapes
        )
        return _assign_streams(local_batch) if self.stages.streams else local_batch


def _assign_streams(local_batch: LocalBatch) -> LocalBatch:
    """Give each example its stream for truncated BPTT, which is its place in the whole batch."""
    stream_of = {example: stream for stream, example in enumerate(local_batch.batch_ids.tolist())}
    pairs = zip(local_batch.micro_batch_ids, local_batch.micro_batches, strict=True)
    micro_batches = []
    for ids, micro_batch in pairs:
        streams = torch.tensor([stream_of[example] for example in ids.tolist()])
        micro_batches.append(micro_batch._replace(streams=streams))
    return local_batch._replace(micro_batches=micro_batches)

"""Turning this process's share of the plan into tensors, on a thread, one update ahead."""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import torch

from seqmill.core.task import Batch, Examples
from seqmill.data.sequences import Ids
from seqmill.parallel.strategy import Strategy
from seqmill.training.stages import Stages
from seqmill.utils import rng


class LocalBatch(NamedTuple):
    ids: Ids  # The examples of all the processes.
    micro_batch_ids: list[Ids]  # This process's, by micro-batch.
    batches: list[Batch]  # One for each piece.
    counts: dict[str, int]  # Of those that this process reports on, in name order.


def local_batch(
    strategy: Strategy, examples: Examples, ids: Ids, key: int | None, micro_tokens: int
) -> LocalBatch:
    """An empty micro-batch becomes a filler: the shortest example, with nothing counted."""
    micro_batch_ids = strategy.local_micro_batches(ids, examples.costs, micro_tokens)
    batches = [examples.batch(piece, key) for piece in micro_batch_ids if len(piece)]
    spare = examples.batch(ids[[examples.costs[ids].argmin()]], key)
    counts = {
        name: sum(batch.counts[name] for batch in batches) * strategy.reports
        for name in sorted(spare.counts)
    }
    batches += [Batch(spare.inputs, {})] * (len(micro_batch_ids) - len(batches))
    return LocalBatch(ids, micro_batch_ids, strategy.hardware.pin_memory(batches), counts)


class Prefetcher:
    def __init__(self, stages: Stages, seed: int, strategy: Strategy) -> None:
        self.stages, self.examples = stages, stages.examples
        self._seed, self._strategy = seed, strategy
        self._thread = ThreadPoolExecutor(1, "seqmill-feed")
        self._ahead: dict[tuple[int, int], Future[LocalBatch]] = {}

    def get(self, number: int, micro_tokens: int) -> LocalBatch:
        """The data of a batch. Any number may be asked for; the next one is merely quickest."""
        wanted, following = (number, micro_tokens), (number + 1, micro_tokens)
        self._ahead = {
            request: self._ahead.get(request) or self._thread.submit(self._prepare, *request)
            for request in (wanted, following)
        }
        return self._ahead[wanted].result()

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _prepare(self, number: int, micro_tokens: int) -> LocalBatch:
        key = rng.key(self._seed, "batch", number)
        work = local_batch(
            self._strategy, self.examples, self.stages.batch(number), key, micro_tokens
        )
        return _in_streams(work) if self.stages.streams else work


def _in_streams(work: LocalBatch) -> LocalBatch:
    """An example's lane is its place in the whole batch."""
    stream_of = {index: stream for stream, index in enumerate(work.ids.tolist())}
    batches = [
        batch._replace(streams=torch.tensor([stream_of[index] for index in piece.tolist()]))
        for piece, batch in zip(work.micro_batch_ids, work.batches, strict=True)
    ]
    return work._replace(batches=batches)

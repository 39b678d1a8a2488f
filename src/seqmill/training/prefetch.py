"""Turning this process's share of the plan into tensors, on a thread, one update ahead."""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import torch

from seqmill.core.task import Batch, Examples
from seqmill.data.sequences import Ids
from seqmill.parallel.strategy import Strategy
from seqmill.training.stages import Course
from seqmill.utils import rng


class Work(NamedTuple):
    ids: Ids  # The examples of all the processes.
    pieces: list[Ids]  # This process's, by micro-batch.
    batches: list[Batch]  # One for each piece.
    counts: dict[str, int]  # Of those that this process reports on, in name order.


def share_of(
    strategy: Strategy, examples: Examples, ids: Ids, key: int | None, micro_tokens: int
) -> Work:
    """An empty micro-batch becomes a filler: the shortest example, with nothing counted."""
    pieces = strategy.deal(ids, examples.costs, micro_tokens)
    batches = [examples.batch(piece, key) for piece in pieces if len(piece)]
    spare = examples.batch(ids[[examples.costs[ids].argmin()]], key)
    counts = {
        name: sum(batch.counts[name] for batch in batches) * strategy.reports
        for name in sorted(spare.counts)
    }
    batches += [Batch(spare.inputs, {})] * (len(pieces) - len(batches))
    return Work(ids, pieces, strategy.hardware.stage(batches), counts)


class Feed:
    def __init__(self, course: Course, seed: int, strategy: Strategy) -> None:
        self.course, self.examples = course, course.examples
        self._seed, self._strategy = seed, strategy
        self._thread = ThreadPoolExecutor(1, "seqmill-feed")
        self._ahead: dict[tuple[int, int], Future[Work]] = {}

    def get(self, number: int, micro_tokens: int) -> Work:
        """The data of a batch. Any number may be asked for; the next one is merely quickest."""
        wanted, following = (number, micro_tokens), (number + 1, micro_tokens)
        self._ahead = {
            request: self._ahead.get(request) or self._thread.submit(self._prepare, *request)
            for request in (wanted, following)
        }
        return self._ahead[wanted].result()

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _prepare(self, number: int, micro_tokens: int) -> Work:
        key = rng.key(self._seed, "batch", number)
        work = share_of(self._strategy, self.examples, self.course.batch(number), key, micro_tokens)
        return _in_lanes(work) if self.course.lanes else work


def _in_lanes(work: Work) -> Work:
    """An example's lane is its place in the whole batch."""
    lane_of = {index: lane for lane, index in enumerate(work.ids.tolist())}
    batches = [
        batch._replace(lanes=torch.tensor([lane_of[index] for index in piece.tolist()]))
        for piece, batch in zip(work.pieces, work.batches, strict=True)
    ]
    return work._replace(batches=batches)

"""Turning the plan into tensors on a background thread, one update ahead."""

from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from seqmill import keys
from seqmill.data.plan import Plan, split
from seqmill.data.sequences import Ids
from seqmill.hardware import Hardware
from seqmill.tasks.base import Batch, Examples


class Work(NamedTuple):
    """The data of one update."""

    pieces: list[Ids]
    batches: list[Batch]  # One for each piece.
    counts: dict[str, int]
    tokens: int


class Feed:
    def __init__(self, examples: Examples, plan: Plan, seed: int, hardware: Hardware) -> None:
        self.examples, self._plan, self._seed, self._hardware = examples, plan, seed, hardware
        self._thread = ThreadPoolExecutor(1, "seqmill-feed")
        self._ahead: dict[tuple[int, int], Future[Work]] = {}

    def get(self, number: int, micro_tokens: int) -> Work:
        """The data of a batch. Any number may be asked for; the next one is merely quickest."""
        wanted, following = (number, micro_tokens), (number + 1, micro_tokens)
        future = self._ahead.get(wanted) or self._thread.submit(self._prepare, *wanted)
        self._ahead = {following: self._thread.submit(self._prepare, *following)}
        return future.result()

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _prepare(self, number: int, micro_tokens: int) -> Work:
        ids = self._plan.batch(number)
        key = keys.key(self._seed, "batch", number)
        pieces = split(ids, self.examples.costs, micro_tokens)
        batches = [self._hardware.stage(self.examples.batch(piece, key)) for piece in pieces]
        counts: Counter[str] = Counter()
        for batch in batches:
            counts.update(batch.counts)
        return Work(pieces, batches, dict(counts), int(self.examples.sizes[ids].sum()))

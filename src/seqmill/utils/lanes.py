"""Lanes: threads that each run whole jobs, with few of PyTorch's intra-op threads or only one.

Intra-op threads meet at the end of every operator, and spin while they wait. So if another program
holds up one, all stand still. Lanes meet only when the jobs run out. No result depends on which
lane ran a job, or when.
"""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import Context, ContextVar, copy_context
from typing import TypeVar

import torch

from seqmill.utils.hardware import keeping_threads, set_threads

T = TypeVar("T")
U = TypeVar("U")
_IS_INLINE: ContextVar[bool] = ContextVar("inline", default=False)


@contextmanager
def inline_lanes() -> Iterator[None]:
    """Have the calling thread do the lanes' work, with the same results, inside this context.

    PyTorch's profiler and its FLOP counter see only the thread that started them.
    """
    token = _IS_INLINE.set(True)
    try:
        yield
    finally:
        _IS_INLINE.reset(token)


class Lanes:
    """A pool of `count` lanes with `threads` intra-op threads each.

    A job does not inherit the caller's `no_grad` or autocast. No method returns or raises while a
    job is still running.
    """

    def __init__(self, count: int, threads: int) -> None:
        self.count = count
        self.threads = threads
        self._pool = _start_pool(count, threads)
        self._manager = _start_pool(1, threads)

    def call(self, function: Callable[[], T]) -> T:
        """Return `function()`, run with the intra-op threads of a lane. It may call `run`."""
        if _IS_INLINE.get():
            with self._narrowed():
                return function()
        return _results([self._manager.submit(copy_context().run, function)])[0]

    def run(self, jobs: Sequence[Callable[[], None]]) -> None:
        """Run independent jobs, each on the first lane that is free."""
        if _IS_INLINE.get():
            with self._narrowed():
                for job in jobs:
                    job()
        else:
            _results(map(self._pool.submit, jobs))

    def fold(
        self, compute: Callable[[T], U], consume: Callable[[U], None], items: Sequence[T]
    ) -> None:
        """Call `consume(compute(item))` for each item, computing at once and consuming in order.

        A lane holds its result until its turn comes, so at most `count` results exist at a time.
        After an error or an interruption, no further item is begun.
        """
        if _IS_INLINE.get():
            with self._narrowed():
                for item in items:
                    consume(compute(item))
            return
        turns = [threading.Event() for _ in range(len(items) + 1)]
        turns[0].set()
        abandoned = threading.Event()

        def take_turn(index: int) -> None:
            """Compute one item, and consume its result after those of all earlier items."""
            try:
                if not abandoned.is_set():
                    result = compute(items[index])
                    turns[index].wait()
                    if not abandoned.is_set():
                        consume(result)
            except BaseException:
                abandoned.set()
                raise
            finally:
                turns[index + 1].set()

        # Items that are `count` apart never overlap, so those can report to the caller's stopwatch.
        contexts = [Context() if i % self.count else copy_context() for i in range(len(items))]
        _results(
            (self._pool.submit(context.run, take_turn, i) for i, context in enumerate(contexts)),
            on_interruption=abandoned.set,
        )

    def close(self) -> None:
        """End the lanes' threads now, and not only when this object is collected."""
        self._manager.shutdown()
        self._pool.shutdown()

    @contextmanager
    def _narrowed(self) -> Iterator[None]:
        """Give the calling thread the intra-op threads of one lane, on which rounding depends."""
        with keeping_threads():
            torch.set_num_threads(self.threads)
            yield


def _start_pool(workers: int, threads: int) -> ThreadPoolExecutor:
    """Return a pool whose workers have all started, each with this many intra-op threads."""
    pool = ThreadPoolExecutor(workers, "seqmill-lane", set_threads, (threads,))
    all_started = threading.Barrier(workers)
    with keeping_threads():  # A worker's setting also becomes the default for later threads.
        _results((pool.submit(all_started.wait) for _ in range(workers)), all_started.abort)
    return pool


def _results(
    submissions: Iterable[Future[T]], on_interruption: Callable[[], None] = lambda: None
) -> list[T]:
    """Wait for all the futures, even after a signal, and return their results or raise an error.

    `submissions` should be lazy, since a signal may come while the first jobs are already running.
    """
    futures: list[Future[T]] = []
    try:
        try:
            futures.extend(submissions)
            _wait_for(futures)
        except BaseException:
            on_interruption()
            _wait_for(futures)
            raise
        return list(map(Future.result, futures))
    finally:
        # A failed future and this frame refer to each other, which would keep the job's tensors.
        futures.clear()


def _wait_for(futures: list[Future[T]]) -> None:
    """Wait for the futures. A signal could leave `concurrent.futures.wait` holding locks."""
    for future in futures:
        future.exception()

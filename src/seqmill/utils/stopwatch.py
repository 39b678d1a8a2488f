"""Charging time to named activities, without making the host wait for a GPU meanwhile."""

import time
from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import pairwise
from typing import Any

import torch


class Stopwatch:
    """At any moment, one activity is charged, or with None nothing is."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._marks = device, list[tuple[Hashable, Any]]()
        self.activity: Hashable = None

    def switch(self, activity: Hashable) -> None:
        if activity != self.activity:
            self.activity = activity
            self._marks.append((activity, self._now()))

    @contextmanager
    def charging(self, activity: Hashable) -> Iterator[None]:
        before = self.activity
        self.switch(activity)
        try:
            yield
        finally:
            self.switch(before)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Meanwhile, it is the one that `doing` charges."""
        token = _RUNNING.set(self)
        try:
            yield
        finally:
            _RUNNING.reset(token)

    def milliseconds(self) -> dict[Any, float]:
        """Of each activity, in the order in which they began."""
        if on_cuda := self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        totals: dict[Any, float] = defaultdict(float)
        for (activity, start), (_, end) in pairwise(self._marks):
            if activity is not None:
                totals[activity] += start.elapsed_time(end) if on_cuda else 1000 * (end - start)
        return dict(totals)

    def _now(self) -> Any:
        if self._device.type == "cuda":
            event = torch.cuda.Event(enable_timing=True)
            event.record(torch.cuda.current_stream(self._device))
            return event
        if self._device.type == "mps":
            torch.mps.synchronize()
        return time.perf_counter()


_RUNNING = ContextVar[Stopwatch | None]("stopwatch", default=None)


@contextmanager
def doing(activity: str) -> Iterator[None]:
    """Name a stretch of an update, for a trace or a stopwatch if one is running."""
    with torch.profiler.record_function(activity):
        if (watch := _RUNNING.get()) is None:
            yield
        else:
            with watch.charging(activity):
                yield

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
    """A timer that charges each moment to one activity, or to none while `activity` is None."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._switches: list[tuple[Hashable, Any]] = []  # Each has an activity and when it began.
        self.activity: Hashable = None

    def switch(self, activity: Hashable) -> None:
        """Charge the time from now on to `activity`."""
        if activity != self.activity:
            self.activity = activity
            self._switches.append((activity, self._take_timestamp()))

    @contextmanager
    def charging(self, activity: Hashable) -> Iterator[None]:
        """Charge the time inside this context to `activity`, and then return to the one before."""
        previous = self.activity
        self.switch(activity)
        try:
            yield
        finally:
            self.switch(previous)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Make this the stopwatch that `profile_section` charges, inside this context."""
        token = _RUNNING.set(self)
        try:
            yield
        finally:
            _RUNNING.reset(token)

    def milliseconds(self) -> dict[Any, float]:
        """Wait for the device, and return each activity's total time, in order of first use."""
        on_cuda = self._device.type == "cuda"
        if on_cuda:
            torch.cuda.synchronize(self._device)
        totals: dict[Any, float] = defaultdict(float)
        for (activity, start), (_, end) in pairwise(self._switches):
            if activity is not None:
                totals[activity] += start.elapsed_time(end) if on_cuda else 1000 * (end - start)
        return dict(totals)

    def _take_timestamp(self) -> torch.cuda.Event | float:
        """Return an event queued on the CUDA stream, or on other devices the time in seconds."""
        if self._device.type == "cuda":
            event = torch.cuda.Event(enable_timing=True)
            event.record(torch.cuda.current_stream(self._device))
            return event
        if self._device.type == "mps":
            torch.mps.synchronize()
        return time.perf_counter()


_RUNNING: ContextVar[Stopwatch | None] = ContextVar("stopwatch", default=None)


@contextmanager
def profile_section(activity: str) -> Iterator[None]:
    """Name a part of an update for PyTorch's profiler, and for the running stopwatch if any."""
    with torch.profiler.record_function(activity):
        stopwatch = _RUNNING.get()
        if stopwatch is None:
            yield
        else:
            with stopwatch.charging(activity):
                yield

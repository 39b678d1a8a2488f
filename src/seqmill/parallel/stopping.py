"""Requests to save and stop: a signal, the end of `train.minutes`, or the caller's wish."""

import signal
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any, Self

from seqmill.parallel.group import ProcessGroup

_STOP_SIGNALS = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)
]


class Interrupted(Exception):  # noqa: N818
    """An exception that abandons work which will be redone on resuming."""


class StopRequest:
    """A context in which SIGINT, SIGTERM and SIGUSR1 only request a stop.

    A second Ctrl-C acts at once. `deadline`, a value of `time.time()`, requests a stop too, as does
    `is_wanted` by returning true. The methods are collective, so all processes act on a request
    that any one has received.
    """

    def __init__(
        self,
        group: ProcessGroup,
        deadline: float | None = None,
        is_wanted: Callable[[], bool] = lambda: False,
    ) -> None:
        self._group = group
        self._deadline = deadline
        self._is_wanted = is_wanted
        self._previous_handlers: dict[int, Any] = {}
        self._interrupts = 0
        self.signal = 0  # The number of the signal that requested a stop, or 0.

    def __enter__(self) -> Self:
        """Install the signal handlers, which only the main thread may do."""
        if threading.current_thread() is threading.main_thread():
            # A signal that is ignored, or handled outside Python, is left alone.
            self._previous_handlers = {
                number: signal.signal(number, self._handle_signal)
                for number in _STOP_SIGNALS
                if signal.getsignal(number) not in (signal.SIG_IGN, None)
            }
        return self

    def __exit__(self, *_: object) -> None:
        """Put the previous signal handlers back."""
        for number, handler in self._previous_handlers.items():
            signal.signal(number, handler)

    def requested(self) -> bool:
        """Return whether any process has been signalled, is past the deadline or wants to stop."""
        signalled, late = self._gather_requests()
        return signalled or late

    def raise_if_signalled(self) -> None:
        """Raise `Interrupted` if any process has been signalled. The deadline does not count."""
        signalled, _ = self._gather_requests()
        if signalled:
            raise Interrupted

    def _gather_requests(self) -> tuple[bool, bool]:
        """Return whether any process was signalled and whether any is late, and share `signal`."""
        late = self._is_wanted() or (self._deadline is not None and time.time() >= self._deadline)
        gathered = self._group.all_gather_named({"signal": self.signal, "late": late})
        number = int(gathered["signal"].max())
        if number:
            self.signal = number
        return bool(number), bool(gathered["late"].any())

    def _handle_signal(self, number: int, _frame: FrameType | None) -> None:
        """Record a request to stop, or raise `KeyboardInterrupt` after a second Ctrl-C."""
        if number == signal.SIGINT:
            self._interrupts += 1
        if self._interrupts > 1:
            raise KeyboardInterrupt
        self.signal = number

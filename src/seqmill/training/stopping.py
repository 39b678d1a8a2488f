"""Requests to save and stop: a signal, or the end of `train.minutes`."""

import signal
import threading
import time
from types import FrameType
from typing import Any, Self

_SIGNALS = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)
]


class Interrupted(Exception):  # noqa: N818
    """Abandons work that will be redone on resuming."""


class Stop:
    """While entered, turns signals into a request. A second Ctrl-C acts at once."""

    def __init__(self, minutes: float | None) -> None:
        self._deadline = None if minutes is None else time.monotonic() + 60 * minutes
        self._previous: dict[int, Any] = {}
        self.signal: int | None = None

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            heard = [n for n in _SIGNALS if signal.getsignal(n) not in (signal.SIG_IGN, None)]
            self._previous = {number: signal.signal(number, self._note) for number in heard}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    @property
    def requested(self) -> bool:
        late = self._deadline is not None and time.monotonic() >= self._deadline
        return late or self.signal is not None

    def raise_if_signalled(self) -> None:
        if self.signal is not None:
            raise Interrupted

    def pass_on(self) -> None:
        """Once all is saved, let the signal do what it would have done."""
        if self.signal is not None:
            signal.raise_signal(self.signal)

    def _note(self, number: int, _: FrameType | None) -> None:
        if self.signal == number == signal.SIGINT:
            raise KeyboardInterrupt
        self.signal = number

"""Requests to save and stop: a signal, or the end of `train.minutes`."""

import signal
import threading
import time
from types import FrameType
from typing import Any, Self

from seqmill.parallel.group import ProcessGroup

_SIGNALS = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)
]


class Interrupted(Exception):  # noqa: N818
    """Abandons work that will be redone on resuming."""


class Stop:
    """While entered, turns signals into a request. A second Ctrl-C acts at once.

    Its questions are collective: what one process has heard, all act on.
    """

    def __init__(self, group: ProcessGroup, deadline: float | None = None) -> None:
        self._group, self._deadline = group, deadline
        self._previous: dict[int, Any] = {}
        self._interrupts = 0
        self.signal = 0

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            heard = [n for n in _SIGNALS if signal.getsignal(n) not in (signal.SIG_IGN, None)]
            self._previous = {number: signal.signal(number, self._note) for number in heard}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def requested(self) -> bool:
        return any(self._agree())

    def raise_if_signalled(self) -> None:
        if self._agree()[0]:
            raise Interrupted

    def _agree(self) -> tuple[int, bool]:
        late = self._deadline is not None and time.time() >= self._deadline
        number, late = self._group.all_gather_floats([self.signal, late]).max(0)
        if number:
            self.signal = int(number)
        return int(number), bool(late)

    def _note(self, number: int, _: FrameType | None) -> None:
        self._interrupts += number == signal.SIGINT
        if self._interrupts > 1:
            raise KeyboardInterrupt
        self.signal = number

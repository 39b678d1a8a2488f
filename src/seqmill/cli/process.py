"""What every command does alike: refusing a repeated option, and tidying up on a signal."""

import signal
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from typer.core import TyperCommand, TyperOption

from seqmill.utils.errors import InputError
from seqmill.utils.escaping import as_message

_ENDING_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


class StrictCommand(TyperCommand):
    """A command that refuses an option given twice, of which typer would keep only the last."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Parse the arguments, and escape those that a usage error repeats."""
        try:
            self._refuse_repeats(ctx, args)
            return super().parse_args(ctx, args)
        except Exception as error:
            # The class of such an error is click's or typer's own, according to typer's version.
            if isinstance(message := vars(error).get("message"), str):
                vars(error)["message"] = as_message(message)
            raise

    def _refuse_repeats(self, ctx: Any, args: list[str]) -> None:
        """Raise if an option that takes a single value is given twice."""
        _, _, occurrences = self.make_parser(ctx).parse_args(list(args))
        for option, count in Counter(occurrences).items():
            if count > 1 and isinstance(option, TyperOption) and not option.multiple:
                names = " or ".join([*option.opts, *option.secondary_opts])
                raise InputError(f"{names} is given {count} times; give it once")


class _Terminated(BaseException):
    """The exception that unwinds the stack when a signal asks the process to end."""


@contextmanager
def unwinding_on_signals() -> Iterator[None]:
    """Let SIGTERM and SIGHUP end the process only once its temporary files have been removed."""
    # A signal that is ignored, as under nohup, stays ignored.
    numbers = [number for number in _ENDING_SIGNALS if signal.getsignal(number) == signal.SIG_DFL]
    received: list[int] = []

    def restore_defaults() -> None:
        """Let the signals end the process at once again."""
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)

    def unwind(number: int, _frame: FrameType | None) -> None:
        """Note the signal, and raise in the main thread."""
        received.append(number)
        restore_defaults()
        raise _Terminated

    for number in numbers:
        signal.signal(number, unwind)
    try:
        yield
    finally:
        restore_defaults()
        if received:
            signal.raise_signal(received[0])

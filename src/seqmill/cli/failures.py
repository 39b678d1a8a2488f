"""Reporting the input lines that a model could not answer, once the others have been written."""

from typing import Any

from seqmill.core.results import Result
from seqmill.utils.errors import InputError
from seqmill.utils.messages import counted

_LINES_NAMED = 5


class Failures:
    """A count of the results that hold an error, with the first few errors."""

    def __init__(self, input_name: str) -> None:
        self._input_name = input_name
        self._messages: list[str] = []
        self._count = 0

    def add(self, result: Result[Any]) -> None:
        """Count a result if it holds an error."""
        if result.error is not None:
            self._count += 1
            if len(self._messages) < _LINES_NAMED:
                self._messages.append(f"{self._input_name}:{result.line}: {result.error}")

    def raise_if_any(self, consequence: str | None = None) -> None:
        """Raise one `InputError` that names the lines which failed, and then any consequence."""
        ending = f"; {consequence}" if consequence else ""
        if self._count == 1:
            raise InputError(self._messages[0] + ending)
        if self._count:
            heading = f"{counted(self._count, 'line')} could not be answered, beginning with these:"
            raise InputError("\n  ".join([heading, *self._messages]) + ending)

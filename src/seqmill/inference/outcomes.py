"""Counting what befell the lines of one job, so that each kind of trouble gets one message."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

from seqmill.core.results import Embedded, Hypothesis, Result
from seqmill.utils.messages import counted, first_few, log

_LINES_NAMED = 3


class Outcomes:
    """The number of lines that have each note or that reached the length limit, and the first."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._first_lines: dict[str, list[str]] = defaultdict(list)

    def add(self, results: Iterable[Result[Any]]) -> None:
        """Count the best output of each result."""
        for result in results:
            best = result.outputs[0] if result.outputs else None
            notes = list(best.notes) if isinstance(best, Hypothesis) else []
            if result.finish_reason == "length":
                notes.append("reached the length limit")
            if isinstance(best, Embedded) and best.is_cut:
                notes.append("had a text that was cut to the model's limit, as in its training")
            for note in notes:
                self._counts[note] += 1
                if self._counts[note] <= _LINES_NAMED:
                    self._first_lines[note].append(str(result.line))

    def log(self) -> None:
        """Warn once of each note, with the number of its lines and the first few."""
        for note, count in self._counts.items():
            lines = first_few(self._first_lines[note], count)
            log.warning(f"{counted(count, 'line')} {note} (line{'s' * (count > 1)} {lines})")

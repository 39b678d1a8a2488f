"""Following `metrics.jsonl` as it grows, and gathering each update's rows into one step."""

import json
from typing import IO, Any

from seqmill.training.logs.trackers.files import SampleTable, Step, TrackerFolder, read

_BYTES_AT_ONCE = 2**17


class StepReader:
    """A reader of whole steps. A step is whole once a later one has a row.

    W&B takes a step only once, so its training row has to wait for any validation row.
    """

    def __init__(self, metrics: IO[bytes], folder: TrackerFolder) -> None:
        self._metrics = metrics
        self._folder = folder
        self._unfinished_line = b""
        self.last: Step | None = None  # This is the step that may yet get more rows.

    def read(self) -> list[Step] | None:
        """Return the steps that the next part of the file makes whole, or None at its end."""
        chunk = self._metrics.read(_BYTES_AT_ONCE)
        if not chunk:
            return None
        *lines, self._unfinished_line = (self._unfinished_line + chunk).split(b"\n")
        steps = []
        for line in lines:
            match _parsed(line):
                case {"split": str(split), "step": int(number), **figures}:
                    if self.last and self.last.number != number:
                        steps.append(self.last)
                        self.last = None
                    self._add(split, number, figures)
        return steps

    def _add(self, split: str, number: int, figures: dict[Any, Any]) -> None:
        """Add a row's finite figures to the last step, and a validation's samples too."""
        step = self.last or Step(number, {})
        for name, value in figures.items():
            if isinstance(value, int | float):
                # MLflow's files could not have `train/grad_norm` both as a metric and as a group.
                step.metrics[name if name.startswith("grad_norm/") else f"{split}/{name}"] = value
        if split == "valid":
            step = step._replace(samples=read(self._folder.samples(number), SampleTable))
        self.last = step


def _parsed(line: bytes) -> object:
    """Return the JSON value of a line, or None if it is damaged."""
    try:
        return json.loads(line)
    except ValueError:
        return None

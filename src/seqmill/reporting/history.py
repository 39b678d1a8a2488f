"""The rows of `metrics.jsonl` that a report is drawn from, in bounded time and memory."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

MetricsRow = dict[str, float]  # The finite numbers of one row of `metrics.jsonl`.

_MAX_ROWS = 1000  # A chart has far fewer points.
_LAST_VALIDATIONS = 20  # The page lists these one by one.
_TOTALS = {"seconds", "tokens", "examples", "updates", "skipped", "overflows"}
_POSITIONS = {"step", "epoch", "minutes"}
_LARGEST = 1e100  # No figure of a run comes near, and sums of such figures stay finite.


class MetricsHistory:
    """A summary of a growing metrics file, each of whose lines is read only once.

    In a long run, neighbouring training rows are merged, and validation rows are thinned out.
    """

    def __init__(self) -> None:
        self._bytes_read = 0
        self._training_seconds = 0.0
        self._train: list[tuple[int, MetricsRow]] = []  # Each says how many rows it merges.
        self._rows_in_one = 1
        self._valid: list[tuple[int, MetricsRow]] = []  # Each has its number among all of them.
        self._valid_count = 0
        self._valid_stride = 1

    @property
    def train(self) -> list[MetricsRow]:
        """The training rows, each with the `minutes` of training up to it."""
        return [row for _, row in self._train]

    @property
    def valid(self) -> list[MetricsRow]:
        """The validation rows, among which are the first, the best and the last few."""
        return [row for _, row in self._valid]

    def catch_up(self, path: Path, best_step: int | None) -> None:
        """Take in the rows that the file has gained, and keep the validation of `best_step`."""
        if not path.is_file():
            return
        with path.open("rb") as file:
            file.seek(self._bytes_read)
            for row in json_objects(self._whole_lines(file)):
                numbers = {
                    name: value
                    for name, value in row.items()
                    if isinstance(value, int | float) and abs(value) < _LARGEST
                }
                if "step" not in numbers:
                    continue
                if row.get("split") == "train":
                    self._training_seconds += numbers.get("seconds", 0)
                    self._add_training_row(numbers | {"minutes": self._training_seconds / 60})
                elif row.get("split") == "valid":
                    numbers["minutes"] = self._training_seconds / 60
                    self._add_validation_row(numbers, best_step)

    def _whole_lines(self, lines: Iterable[bytes]) -> Iterator[bytes]:
        """Yield and count the lines that have their end, which a live run's last may not yet."""
        for line in lines:
            if line.endswith(b"\n"):
                self._bytes_read += len(line)
                yield line

    def _add_training_row(self, row: MetricsRow) -> None:
        """Add a row or merge it into the last, and halve the number of rows if they are many."""
        if len(self._train) == _MAX_ROWS and self._train[-1][0] == self._rows_in_one:
            self._train = list(map(_merged, self._train[::2], self._train[1::2]))
            self._rows_in_one *= 2
        if self._train and self._train[-1][0] < self._rows_in_one:
            self._train[-1] = _merged(self._train[-1], (1, row))
        else:
            self._train.append((1, row))

    def _add_validation_row(self, row: MetricsRow, best_step: int | None) -> None:
        """Add a row, and keep only evenly spaced ones of the older rows if they are many."""
        self._valid.append((self._valid_count, row))
        self._valid_count += 1
        if len(self._valid) > _MAX_ROWS:
            while self._valid_count > self._valid_stride * _MAX_ROWS // 2:
                self._valid_stride *= 2
            self._valid = [
                (number, kept)
                for number, kept in self._valid
                if number % self._valid_stride == 0
                or number >= self._valid_count - _LAST_VALIDATIONS
                or kept["step"] == best_step
            ]


def json_objects(lines: Iterable[bytes]) -> Iterator[dict[str, Any]]:
    """Yield the object on each line of a JSON Lines file, and skip any line that is damaged."""
    for line in lines:
        try:
            row = json.loads(line)
        except (ValueError, RecursionError):
            continue
        if isinstance(row, dict):
            yield row


def _merged(
    first: tuple[int, MetricsRow], second: tuple[int, MetricsRow]
) -> tuple[int, MetricsRow]:
    """Return one row for two, given how many each merges: sums, means, and the later position."""
    (first_count, earlier), (second_count, later) = first, second
    count = first_count + second_count
    row = earlier | later
    for name in (earlier.keys() & later.keys()) - _POSITIONS:
        if name in _TOTALS:
            row[name] = earlier[name] + later[name]
        else:
            row[name] = (first_count * earlier[name] + second_count * later[name]) / count
    return count, row

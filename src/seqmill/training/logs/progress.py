"""A run's progress on the console: live on a terminal or in a notebook, and otherwise as lines."""

import logging
import math
import sys
import time
from collections.abc import Iterable, Mapping
from datetime import timedelta

from rich.columns import Columns
from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from seqmill.training.logs.caller import Caller
from seqmill.training.logs.rows import Row, task_metrics
from seqmill.utils.messages import log
from seqmill.utils.notebook import progress_bars

_MAX_COLUMNS = 100
_REFRESHES_PER_SECOND = 2
_MAX_SECONDS_SHOWN = 10**13  # A `timedelta` holds little more.
_GAP = "  "  # This separates figures, and indents a continuation line.
_METRIC_LABELS = {"bleu": "BLEU", "chrf": "chrF"}
_FIRST_LINE_FIGURES = ("loss", "lr", "grad norm")
# Plain lines leave these to metrics.jsonl, which keeps most tasks to two lines a row.
_LIVE_ONLY_FIGURES = ("tokens/update", "examples/update", "clipped")


class ProgressDisplay:
    """The training figures and the time left, for a command that begins after `first_step`."""

    def __init__(self, first_step: int, total_steps: int, caller: Caller) -> None:
        self._caller = caller
        self._first_step = first_step
        self._total_steps = total_steps
        self._started_at = time.monotonic()
        self._live: Live | None = None
        self._unshown: Row | None = None  # This row came too soon for the notebook to show it.
        self._shown_at = -math.inf

    def start(self) -> None:
        """Start the clock, and the live display if stderr is a terminal."""
        self._started_at = time.monotonic()
        if self._caller.wants_progress:
            return
        if sys.stderr is None or sys.stderr.closed or not sys.stderr.isatty():
            return
        console = Console(file=sys.stderr, markup=False, emoji=False)
        if not console.is_dumb_terminal and log.isEnabledFor(logging.INFO):
            self._live = Live(
                console=console, refresh_per_second=_REFRESHES_PER_SECOND, redirect_stdout=False
            )
            self._live.start()

    def refresh(self, row: Row) -> None:
        """Show a training row in the live display, if there is one."""
        if self._caller.wants_progress and log.isEnabledFor(logging.INFO):
            self._unshown = row
            if time.monotonic() - self._shown_at >= 1 / _REFRESHES_PER_SECOND:
                self._show_in_notebook()
        if self._live is None:
            return
        bar = ProgressBar(self._total_steps, row["step"], width=24)
        heading = Table.grid(padding=(0, 2))
        heading.add_row(self._position(row), bar, self._time_left(row))
        figures = _training_figures(row)
        cells = [Text.assemble((f"{name} ", "dim"), value) for name, value in figures.items()]
        self._live.update(Group(heading, Columns(cells, padding=(0, 3))))

    def print_row(self, row: Row) -> None:
        """Print a training row as plain lines, unless the live display shows it."""
        if self._live is not None or self._caller.wants_progress:
            return
        figures = {name: f"{name} {value}" for name, value in _training_figures(row).items()}
        first_line = [figures.pop(name) for name in _FIRST_LINE_FIGURES if name in figures]
        others = [text for name, text in figures.items() if name not in _LIVE_ONLY_FIGURES]
        heading = _wrap(self._position(row) + _GAP, [*first_line, self._time_left(row)])
        log.info(f"{heading}\n{_wrap(_GAP, others)}")

    def stop(self) -> None:
        """Give the terminal back, leaving the last figures on it or in the notebook."""
        self._show_in_notebook()
        if self._live is not None:
            self._live.stop()
            self._live = None

    def _show_in_notebook(self) -> None:
        """Show the newest row in the notebook, as a bar and as text, unless it is shown already."""
        row, self._unshown = self._unshown, None
        if row is None:
            return
        self._shown_at = time.monotonic()
        figures = [f"{name} {value}" for name, value in _training_figures(row).items()]
        text = f"{self._position(row)}{_GAP}{self._time_left(row)}\n{_wrap('', figures)}"
        self._caller.show_progress(progress_bars([(row["step"], self._total_steps, text)]))

    def _position(self, row: Row) -> str:
        """Return text such as `update 20/1,800  epoch 0.09`."""
        return f"update {row['step']:,}/{self._total_steps:,}{_GAP}epoch {row['epoch']:.2f}"

    def _time_left(self, row: Row) -> str:
        """Return text such as `0:12:30 left`, going by this command's mean time for an update."""
        updates_made = max(1, row["step"] - self._first_step)
        seconds_per_update = (time.monotonic() - self._started_at) / updates_made
        seconds_left = round(seconds_per_update * (self._total_steps - row["step"]))
        return f"{timedelta(seconds=min(seconds_left, _MAX_SECONDS_SHOWN))} left"


def validation_lines(row: Row, is_best: bool) -> str:
    """Return a validation row as text, in lines that fit the console."""
    figures = _metric_texts(task_metrics(row))
    if is_best:
        figures.append("(best so far)")
    return _wrap(f"Validation at update {row['step']:,}: ", figures)


def format_metrics(metrics: Mapping[str, float], heading: str = "") -> str:
    """Return a heading and then some metrics, in lines that fit the console."""
    return _wrap(heading, _metric_texts(metrics))


def _metric_texts(metrics: Mapping[str, float]) -> list[str]:
    """Return text such as `BLEU 33.41` for each metric."""
    return [f"{_METRIC_LABELS.get(name, name)} {value:.4g}" for name, value in metrics.items()]


def _training_figures(row: Row) -> dict[str, str]:
    """Return the formatted figures of a training row by label, with the task's metrics first."""
    figures = {name: f"{value:.4g}" for name, value in task_metrics(row).items()}
    figures |= {
        "lr": f"{row['lr']:.2e}",
        "grad norm": f"{row['grad_norm']:.3g}",
        "clipped": f"{row['clipped']:.0%}",
        "tokens/s": f"{row['tokens'] / row['seconds']:,.0f}",
        "tokens/update": f"{row['tokens'] / row['updates']:,.0f}",
        "examples/update": f"{row['examples'] / row['updates']:,.0f}",
    }
    if row["memory_mb"] is not None:
        figures["memory"] = f"{row['memory_mb']:,.0f} MB"
    return figures


def _wrap(heading: str, figures: Iterable[str]) -> str:
    """Join figures after a heading, going on to an indented line when one would not fit."""
    lines = [heading]
    for index, figure in enumerate(figures):
        addition = _GAP + figure if index else figure
        if len(lines[-1]) + len(addition) <= _MAX_COLUMNS:
            lines[-1] += addition
        else:
            lines.append(_GAP + figure)
    return "\n".join(lines)

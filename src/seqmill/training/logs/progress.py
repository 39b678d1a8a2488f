"""Progress for people: a live display on a terminal, and plain lines anywhere else."""

import logging
import sys
import time
from datetime import timedelta

from rich.columns import Columns
from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from seqmill.training.logs.metrics import Row
from seqmill.utils.messages import log

_LABELS = {"bleu": "BLEU", "chrf": "chrF"}
_BOOKKEEPING = ("split", "step", "epoch", "seconds")


class ProgressDisplay:
    def __init__(self, first_step: int, total_steps: int) -> None:
        self._first_step, self._total_steps = first_step, total_steps
        self._started = time.monotonic()
        self._live: Live | None = None
        console = Console(file=sys.stderr)
        if sys.stderr.isatty() and not console.is_dumb_terminal and log.isEnabledFor(logging.INFO):
            self._live = Live(console=console, refresh_per_second=2, redirect_stdout=False)
            self._live.start()

    def training(self, row: Row, own: dict[str, float], logged: bool) -> None:
        """Show the figures of the updates since the last logged row. `own` are the task's."""
        place = f"update {row['step']:,}/{self._total_steps:,}  epoch {row['epoch']:.2f}"
        figures, left = _figures(row, own), f"{self._time_left(row['step'])} left"
        if self._live is not None:
            top = Table.grid(padding=(0, 2))
            top.add_row(place, ProgressBar(self._total_steps, row["step"], width=24), left)
            cells = [Text.assemble((f"{name} ", "dim"), value) for name, value in figures.items()]
            self._live.update(Group(top, Columns(cells, padding=(0, 3))))
        elif logged:
            log.info("  ".join([place, *(" ".join(item) for item in figures.items()), left]))

    def validation(self, row: Row, best: bool) -> None:
        scores = {name: value for name, value in row.items() if name not in _BOOKKEEPING}
        mark = "  (best so far)" if best else ""
        log.info(f"Validation at update {row['step']:,}: {format_metrics(scores)}{mark}")

    def close(self) -> None:
        if self._live is not None:
            self._live.stop()

    def _time_left(self, step: int) -> timedelta:
        pace = (time.monotonic() - self._started) / max(1, step - self._first_step)
        return timedelta(seconds=round(pace * (self._total_steps - step)))


def format_metrics(metrics: dict[str, float]) -> str:
    return "  ".join(f"{_LABELS.get(name, name)} {value:.4g}" for name, value in metrics.items())


def _figures(row: Row, own: dict[str, float]) -> dict[str, str]:
    figures = {name: f"{value:.4g}" for name, value in own.items()}
    figures |= {
        "tokens/s": f"{row['tokens'] / row['seconds']:,.0f}",
        "tokens/update": f"{row['tokens'] / row['updates']:,.0f}",
        "examples/update": f"{row['examples'] / row['updates']:,.0f}",
        "rate": f"{row['lr']:.2e}",
        "norm": f"{row['grad_norm']:.2f}",
        "clipped": f"{row['clipped']:.0%}",
    }
    if row["memory_mb"] is not None:
        figures["memory"] = f"{row['memory_mb']:,.0f} MB"
    return figures

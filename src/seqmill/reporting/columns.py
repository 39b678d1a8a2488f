"""The choice of a ranked table's columns, for people and for CSV."""

import math
from collections.abc import Sequence
from datetime import timedelta

from seqmill.reporting.curves import label_metric, list_task_metrics
from seqmill.reporting.rows import Row
from seqmill.reporting.tables import Column
from seqmill.utils.escaping import shortened

_MOST_METRICS = 3  # CSV has them all.
_LOSSES = ("loss", "nll", "perplexity")
_CELL_CHARACTERS = 200
_MAX_SECONDS_SHOWN = 10**13  # A `timedelta` holds little more.


def readable_columns(rows: Sequence[Row], with_names: bool = True) -> list[Column]:
    """Return the columns that people read, without those that would say nothing.

    Unless `with_names`, the runs are named only if their settings do not tell the rows apart.
    """
    columns = []
    if len({row.group for row in rows} - {None}) > 1:
        columns.append(Column("Group", [_whole(row.group) for row in rows], True))
    if any(row.rank for row in rows):
        columns.append(Column("Rank", [_whole(row.rank) for row in rows], True))
    for key in rows[0].settings:
        columns.append(Column(key, [_cut(row.settings[key]) for row in rows]))
    has_seeds = any(len(row.runs) > 1 for row in rows)
    if has_seeds:
        columns.append(Column("Seeds", [str(len(row.runs)) for row in rows], True))
    columns += [_metric_column(rows, metric) for metric in _main_metrics(rows)]
    columns.append(Column("Best update", [_whole(row.best_update) for row in rows], True))
    columns.append(Column("Time", [_duration(row.seconds) for row in rows], True))
    is_ambiguous = len({tuple(row.settings.values()) for row in rows}) < len(rows)
    if with_names or is_ambiguous or not rows[0].settings:
        columns.append(Column("Best run" if has_seeds else "Run", [row.names[0] for row in rows]))
    if any(row.group is None for row in rows):
        columns.append(Column("State", [_cut(row.state) for row in rows]))
    return columns


def exact_columns(rows: Sequence[Row]) -> list[Column]:
    """Return the columns that programs read: every metric, unrounded, with its spread beside it."""
    metrics = dict.fromkeys([*_main_metrics(rows), *(name for row in rows for name in row.scores)])
    records = []
    for row in rows:
        record: dict[str, object] = {"group": row.group, "rank": row.rank, **row.settings}
        record["seeds"] = len(row.runs)
        means, spreads = row.means, row.spreads
        for name in metrics:
            record |= {name: means.get(name), f"{name}_std": spreads.get(name)}
        record |= {"best_update": row.best_update, "updates": row.updates, "seconds": row.seconds}
        records.append(record | {"runs": "; ".join(row.names), "state": row.state})
    return [Column(name, [_exact(record[name]) for record in records]) for name in records[0]]


def decimals_of(rows: Sequence[Row], metric: str) -> int:
    """Return the decimals that give a metric four digits, going by the first row that has it."""
    first = next(abs(row.means[metric]) for row in rows if metric in row.scores)
    return 4 if first < 1 else max(0, 3 - math.floor(math.log10(first)))


def _main_metrics(rows: Sequence[Row]) -> list[str]:
    """Return the metrics that rank the rows, and a few other scores, but no other loss."""
    ranking = list(dict.fromkeys(row.metric for row in rows if row.metric in row.scores))
    others = [
        name
        for name in list_task_metrics([row.means for row in rows])
        if name not in ranking and not name.endswith(_LOSSES)
    ]
    return ranking + others[: max(0, _MOST_METRICS - len(ranking))]


def _metric_column(rows: Sequence[Row], metric: str) -> Column:
    """Return a metric's means and spreads, with those that win their group in bold."""
    decimals = decimals_of(rows, metric)
    cells = []
    for row in rows:
        figures = [each[metric] for each in (row.means, row.spreads) if metric in each]
        cells.append(
            " ± ".join(f"{x:.{decimals}f}" if abs(x) < 1e9 else f"{x:.3g}" for x in figures)
        )
    winners = [n for n, row in enumerate(rows) if row.rank == 1 and row.metric == metric]
    return Column(label_metric(metric), cells, True, winners)


def _whole(value: float | None) -> str:
    """Return a number rounded to a whole one, or nothing for None."""
    return "" if value is None else f"{value:,.0f}"


def _exact(value: object) -> str:
    """Return a value in full, and a whole number without a point."""
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
        return str(int(value))
    return "" if value is None else str(value)


def _duration(seconds: float) -> str:
    """Return a time such as `0:12:30`, or nothing if there is none."""
    return str(timedelta(seconds=round(min(seconds, _MAX_SECONDS_SHOWN)))) if seconds > 0 else ""


def _cut(text: str) -> str:
    """Return a text without its middle, if it would make a table far too wide."""
    return shortened(text, _CELL_CHARACTERS)

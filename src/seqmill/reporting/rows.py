"""Gathering runs into the rows of a ranked table: one for each setting, over its seeds."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev

from seqmill.reporting.comparability import why_incomparable, why_unranked
from seqmill.reporting.entries import Entry
from seqmill.reporting.paths import ShortNames
from seqmill.reporting.summary import as_typed, is_free

_NEVER_SHOWN = ("out", "data.cache")
Seeds = list[Entry]  # Runs that differ only in their seed, the best first if they are ranked.


@dataclass(frozen=True)
class Row:
    """One setting of a ranked table with the figures of its seeds, or one run that has no rank."""

    rank: int | None  # The place in its group, from 1, or None if it has no score or no rival.
    group: int | None  # Only the rows of one group can be compared. An unranked run has none.
    settings: dict[str, str]  # The values of the keys that differ between the rows.
    runs: tuple[Path, ...]  # The folders of its runs, the best first.
    names: tuple[str, ...]  # The shortest endings that tell those folders from the table's others.
    metric: str  # The name of the metric that ranks it.
    scores: dict[str, tuple[float, ...]]  # Each metric's value for each run's best model.
    best_update: float | None  # This and the next two are means over the runs.
    updates: float
    seconds: float
    state: str  # "finished", or why it has no rank.

    @property
    def means(self) -> dict[str, float]:
        """Each metric's mean over the seeds."""
        return {name: fmean(values) for name, values in self.scores.items()}

    @property
    def spreads(self) -> dict[str, float]:
        """Each metric's sample standard deviation over the seeds, of which that needs two."""
        return {name: stdev(values) for name, values in self.scores.items() if len(values) > 1}


def gather_groups(entries: Sequence[Entry]) -> list[list[Seeds]]:
    """Return the groups of runs that can be ranked together, largest first, each from the best."""
    groups: list[list[Entry]] = []
    for entry in entries:
        if why_unranked(entry) is None:
            comparable = (x for x in groups if why_incomparable(entry.run, x[0].run) is None)
            if group := next(comparable, None):
                group.append(entry)
            else:
                groups.append([entry])
    groups.sort(key=len, reverse=True)
    return [sorted(_gather_seeds(group), key=_mean_cost) for group in groups]


def make_rows(groups: list[list[Seeds]], entries: Sequence[Entry]) -> list[Row]:
    """Return the rows of the ranked `groups`, and then one for each entry that has no rank."""
    places: list[tuple[int | None, int | None, Seeds]] = []
    for number, group in enumerate(groups, 1):
        costs = [_mean_cost(seeds) for seeds in group]
        for seeds, cost in zip(group, costs, strict=True):
            places.append((costs.index(cost) + 1 if len(group) > 1 else None, number, seeds))
    places += [(None, None, [entry]) for entry in entries if why_unranked(entry)]
    keys = _keys_that_differ([seeds for _, _, seeds in places])
    run_names = ShortNames(str(entry.path.resolve()) for entry in entries)
    file_names = ShortNames(value for entry in entries for value in entry.run.settings.values())

    def make_row(rank: int | None, group: int | None, seeds: Seeds) -> Row:
        """Return the row of one setting, with no absolute path in its texts."""
        runs = [entry.run for entry in seeds]
        best_steps = [run.best_step for run in runs if run.best_step is not None]
        return Row(
            rank=rank,
            group=group,
            settings={as_typed(key): file_names.of(runs[0].settings.get(key, "")) for key in keys},
            runs=tuple(entry.path for entry in seeds),
            names=tuple(run_names.of(str(entry.path.resolve())) for entry in seeds),
            metric=runs[0].metric,
            scores={
                name: tuple(run.metrics[name] for run in runs)
                for name in runs[0].metrics
                if all(name in run.metrics for run in runs)
            },
            best_update=fmean(best_steps) if best_steps else None,
            updates=fmean(run.step for run in runs),
            seconds=fmean(run.seconds for run in runs),
            state=file_names.in_message(why_unranked(seeds[0]) or "finished"),
        )

    return [make_row(*place) for place in places]


def _cost(entry: Entry) -> float:
    """Return a ranked run's score, with the sign that makes a lower one better."""
    run = entry.run
    assert run.conditions is not None
    return -run.metrics[run.metric] if run.conditions.higher_is_better else run.metrics[run.metric]


def _mean_cost(seeds: Seeds) -> float:
    """Return the mean cost of a setting's runs."""
    return fmean(map(_cost, seeds))


def _gather_seeds(group: list[Entry]) -> list[Seeds]:
    """Divide comparable runs by their training data and by the settings that anyone chose.

    A value that was chosen for a run may depend on its seed, as the length of an epoch does. A
    free key counts only where a sweep varies it. A run that repeats a seed is no further sample
    of it, and so gets a row of its own.
    """
    varied = {key for entry in group for key in entry.varied}
    chosen = {
        key
        for entry in group
        for key in entry.run.settings
        if entry.run.is_given(key) and not is_free(key, entry.run.settings.get("task", ""))
    }
    keys = sorted((varied | chosen) - {"seed"})
    rows: dict[object, Seeds] = {}
    repeats: Counter[object] = Counter()
    for entry in group:
        assert entry.run.conditions is not None
        settings = entry.run.settings
        setting = (entry.run.conditions.data.get("data.train"), *map(settings.get, keys))
        repeats[setting, settings.get("seed")] += 1
        rows.setdefault((setting, repeats[setting, settings.get("seed")]), []).append(entry)
    return [sorted(seeds, key=_cost) for seeds in rows.values()]


def _keys_that_differ(rows: list[Seeds]) -> list[str]:
    """Return the keys that a user set and that differ between rows, but never within one.

    A key whose values were all chosen for the runs follows from the others, and is left out.
    """
    entries = [entry for seeds in rows for entry in seeds]
    varied = [key for entry in entries for key in entry.varied]
    given = [key for entry in entries for key in entry.run.settings if entry.run.is_given(key)]
    keys = []
    for key in dict.fromkeys(varied + given):
        # A run that has not begun has no value yet for a key that is left open.
        values = [
            {entry.run.settings.get(key) for entry in seeds}
            for seeds in rows
            if key in seeds[0].run.settings or seeds[0].run.conditions is not None
        ]
        is_uniform = all(len(row_values) == 1 for row_values in values)
        if key not in _NEVER_SHOWN and is_uniform and len(set().union(*values)) > 1:
            keys.append(key)
    return keys

"""Matching a grid's points to the runs that its sweep has already, and adding runs for the rest.

A run is known by its settings and never by its name. So `1e-3` finds the run of `0.001`, and a key
that is varied for the first time finds the runs that had one of its values all along.
"""

from collections.abc import Sequence
from pathlib import Path

from seqmill.reporting.summary import Texts, as_typed, is_free, summarise
from seqmill.reporting.sweep_folder import LENGTH_KEYS, SweepRecord, SweptRun, has_weights
from seqmill.tools.sweep.grid import Point
from seqmill.tools.sweep.names import folder_names
from seqmill.utils.errors import InputError
from seqmill.utils.escaping import shown


def place_points(points: Sequence[Point], record: SweepRecord, out: Path) -> dict[str, Point]:
    """Return the points by the names of their runs, and bring the record in line with them.

    It raises if a key that no command has varied differs from what the runs so far had.
    """
    record.varied = list(dict.fromkeys([*record.varied, *(k for p in points for k in p.varied)]))
    # A run that has saved nothing binds no setting, and is added again if it is still wanted.
    record.runs = {name: run for name, run in record.runs.items() if has_weights(out / name)}
    resolved = {name: _resolved_settings(run, out / name) for name, run in record.runs.items()}
    for name, run in record.runs.items():
        _check_fixed_keys(points, run, resolved[name], record.varied, out)

    names: dict[int, str] = {}
    unclaimed = dict(record.runs)
    # A value that was chosen for a run counts only if no point asks for it to be chosen.
    for counts_chosen_values in (False, True):
        for index, point in enumerate(points):
            for name, run in unclaimed.items() if index not in names else ():
                had = resolved[name] if counts_chosen_values else {}
                if _is_at(point, run.settings, had, record.varied):
                    names[index] = name
                    del unclaimed[name]
                    break

    values = [{key: point.values.get(key, "null") for key in record.varied} for point in points]
    names |= folder_names(values, record.runs, [n for n in range(len(points)) if n not in names])
    for index, point in enumerate(points):
        name = names[index]
        run = record.runs.setdefault(name, SweptRun(settings=point.given))
        for key in LENGTH_KEYS if name in resolved else ():
            if _is_raised(key, point, run.settings, resolved[name]):
                run.settings[key], run.result = point.given[key], None
    return {names[index]: point for index, point in enumerate(points)}


def _resolved_settings(run: SweptRun, path: Path) -> Texts:
    """Return every value that a run had at its sweep's length."""
    return (run.result or summarise(path)).settings


def _is_at(point: Point, given: Texts, resolved: Texts, varied: list[str]) -> bool:
    """Return whether a run, with the values that it was given and chose, has a point's values."""
    return all(_agrees(key, point, given, resolved) for key in varied)


def _agrees(key: str, point: Point, given: Texts, resolved: Texts) -> bool:
    """Return whether a run has the value that a point asks for, or leaves it open as that does."""
    if key in given:
        return given[key] == point.values.get(key)
    return key not in point.given or point.given[key] == resolved.get(key)


def _check_fixed_keys(
    points: Sequence[Point], run: SweptRun, resolved: Texts, varied: list[str], out: Path
) -> None:
    """Raise unless some point has a run's value, or a greater length, for each key not varied."""
    changes: list[str] = []
    for point in points:
        changes = [
            key
            for key in run.settings | point.given
            if key not in varied
            and not is_free(key, point.given["task"])
            and not _agrees(key, point, run.settings, resolved)
            and not _is_raised(key, point, run.settings, resolved)
        ]
        if not changes:
            return
    described = [
        f"{as_typed(key)} was {shown((resolved | run.settings).get(key, 'unset'))} and is now "
        f"{shown(point.given.get(key, 'unset'))}"
        for key in changes
    ]
    raise InputError(
        f"out={out} holds a sweep with other settings: {'; '.join(described)}. Choose a new out, "
        f"or to add runs with another value, give it as --vary {as_typed(changes[0])}=..."
    )


def _is_raised(key: str, point: Point, given: Texts, resolved: Texts) -> bool:
    """Return whether a key is a length, which the point sets higher than a run had it."""
    if key not in LENGTH_KEYS or key not in point.given:
        return False
    return int(point.given[key]) > int(given.get(key) or resolved.get(key) or 0)

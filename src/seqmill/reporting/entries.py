"""Finding the runs that some paths name, and what a ranked table is to say of each."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from seqmill.core.run_folder import RunFolder
from seqmill.reporting.contents import has_begun
from seqmill.reporting.summary import RunSummary, summarise
from seqmill.reporting.sweep_folder import SweepFolder, SweepRecord, SweptRun, has_weights
from seqmill.utils.errors import InputError
from seqmill.utils.files import names_in, user_path


@dataclass(frozen=True)
class Entry:
    """One run in a ranked table. A sweep's run that was trained for longer has two entries."""

    path: Path
    run: RunSummary
    varied: Sequence[str] = ()  # These are the keys that the run's sweep varies.
    is_lengthened: bool = False  # Whether this is the run as it stands after its sweep's length.


def find_entries(paths: Sequence[Path]) -> list[Entry]:
    """Return the entries of some runs, and of all the runs in any sweep or other folder of runs."""
    record_in = cache(lambda folder: SweepFolder(folder).read())
    found: dict[Path, Path] = {}
    for path in map(user_path, paths):
        for run in _runs_at(path, record_in(path.resolve()), record_in(path.resolve().parent)):
            found.setdefault(run.resolve(), run)
    if not found:
        raise InputError("there is no run to report on; name a run's folder, or a sweep's")
    entries: list[Entry] = []
    for resolved, path in found.items():
        record = record_in(resolved.parent)
        if swept := record.runs.get(resolved.name):
            entries += _swept_entries(path, swept, record.varied)
        else:
            entries.append(Entry(path, summarise(path)))
    return entries


def _runs_at(path: Path, own_record: SweepRecord, parents_record: SweepRecord) -> list[Path]:
    """Return the runs that one path names, given the records in it and beside it."""
    if has_begun(path) or path.name in parents_record.runs:
        return [path]
    sweep = SweepFolder(path.parent)
    if sweep.is_marked() and path in (sweep.record, sweep.cache, sweep.logs, sweep.report):
        return []  # The shell lists these among the runs, for `DIR/*`.
    names = [name for name, swept in own_record.runs.items() if swept.result is None]
    if path.is_dir() and not RunFolder(path).is_marked():
        names = [name for name in names_in(path) if has_begun(path / name)] + names
    if not names:
        raise InputError(f"{path} is not the folder of a run that has begun, and holds none")
    in_order = [name for name in own_record.runs if name in names] + names
    return [path / name for name in dict.fromkeys(in_order)]


def _swept_entries(path: Path, swept: SweptRun, varied: list[str]) -> Iterator[Entry]:
    """Yield a sweep's run at the sweep's length, and also as it stands if it has gone further."""
    if has_begun(path):
        run = summarise(path)
    else:
        state = "under way" if RunFolder(path).is_in_use() else "not started"
        run = RunSummary(state=state, settings=swept.settings)
    if has_weights(path) and swept.was_lengthened(run):
        if swept.result is not None:
            yield Entry(path, swept.result, varied)
        yield Entry(path, run, varied, is_lengthened=True)
        return
    if not swept.is_done(run) and run.state != "under way":
        if swept.failure is not None:
            run = run.model_copy(update={"state": "failed", "reason": swept.failure})
        elif run.state == "finished":  # The whole sweep has been raised, and this run not yet.
            run = run.model_copy(update={"state": "stopped"})
    yield Entry(path, run, varied)

"""`seqmill.sweep`: a grid of runs, from its values to its ranked table."""

import signal
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from seqmill.data.from_python import Tables, with_tables
from seqmill.parallel.ranks import find_rank_info
from seqmill.recipe.sources import RecipeSource
from seqmill.reporting.command import report
from seqmill.reporting.ranking import Ranking
from seqmill.reporting.sweep_folder import SweepFolder, SweepRecord, has_weights
from seqmill.tools.sweep import processes
from seqmill.tools.sweep.folder import claim_sweep
from seqmill.tools.sweep.grid import make_points
from seqmill.tools.sweep.matching import place_points
from seqmill.tools.sweep.planning import Job, plan_jobs, saying_things_once
from seqmill.tools.sweep.progress import SweepProgress
from seqmill.tools.sweep.sharing import share_machine
from seqmill.training.setup.request import merge_settings
from seqmill.utils.errors import InputError
from seqmill.utils.messages import counted, log
from seqmill.utils.numbers import Processes, checked_number


@dataclass(frozen=True, repr=False)
class Sweep(Ranking):
    """The ranked table of every run in a sweep's folder, and how one command's grid fared."""

    path: Path  # The sweep's folder.
    runs: tuple[Path, ...]  # The folders of the grid's runs, with the last key changing fastest.
    failed: dict[Path, str]  # The reason why each of those failed, by its folder.


def sweep(
    recipe: RecipeSource = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    vary: Mapping[str, Iterable[Any]],
    jobs: int | None = None,
    data: Tables | None = None,
) -> Sweep:
    """Train a run for each combination of the values in `vary`, and return their ranked table.

    `recipe`, `overrides` and `data` are as for `train`, but `out` is the folder of all the runs.
    `jobs` of them train at once. Calling it again resumes the sweep, and adds any new values. It
    raises `InputError` before any run trains; a run that fails later is in the result's `failed`.
    """
    at_once = None if jobs is None else checked_number("jobs", Processes, jobs)
    if find_rank_info() is not None:
        raise InputError(
            "a sweep starts its own processes, so start it once, and not in every task of "
            "torchrun, mpirun or srun"
        )
    settings = merge_settings(recipe, overrides)
    if settings.get("out") is None:
        raise InputError("out is missing; name a folder for the sweep's runs, as in out=runs/lr")
    stop_signal = 0
    with ExitStack() as stack:
        points = make_points(stack.enter_context(with_tables(settings, data)), vary)
        folder = stack.enter_context(claim_sweep(points[0].request.out))
        record = folder.read()
        placed = place_points(points, record, folder.path)
        log.info(f"Checking the sweep's {counted(len(points), 'run')}")
        with saying_things_once() as said:
            planned = plan_jobs(placed, record, folder)
        if len(planned) < len(points):
            log.info(f"Done already: {len(points) - len(planned):,} of {len(points):,}")
        if planned:
            stop_signal = _run(planned, at_once, folder, record, said)
        else:
            folder.write(record)
        ranking = report(folder.path, folder.report)
        log.info(f"The sweep's report is {folder.report}")
    if stop_signal:
        log.info("Saved and stopped; the same command resumes the sweep")
        signal.raise_signal(stop_signal)  # The signal may now do what it would have done.
    runs = tuple(folder.path / name for name in placed)
    failures = {job.request.out: record.runs[job.name].failure for job in planned}
    failed = {path: reason for path, reason in failures.items() if reason is not None}
    return Sweep(ranking.rows, ranking.notes, folder.path, runs, failed)


def _run(
    jobs: Sequence[Job],
    at_once: int | None,
    folder: SweepFolder,
    record: SweepRecord,
    said: set[str],
) -> int:
    """Train the jobs, and return the number of any signal that stopped them, or 0."""
    is_apart = processes.can_start_processes(jobs)
    # A sweep that has saved no weights yet is free to choose again.
    has_saved = any(has_weights(folder.path / name) for name in record.runs)
    threads = record.threads if has_saved else None
    sharing = share_machine(jobs, at_once if is_apart else 1, threads)
    record.threads = sharing.threads
    folder.write(record)
    log.info(
        f"Training {sharing.at_once:,} at a time, each as `seqmill train` would with "
        f"OMP_NUM_THREADS={sharing.threads}"
        + (f"\n  Their messages are in {folder.logs}" if is_apart else "")
    )
    with SweepProgress(folder, record, jobs, said) as progress:
        if is_apart:
            return processes.run_in_processes(jobs, sharing, folder, progress)
        processes.run_here(jobs, sharing, progress)
    return 0

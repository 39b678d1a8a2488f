"""Studying a recipe's data, and timing a few of its updates."""

import tempfile
import time
from contextlib import closing
from datetime import timedelta
from typing import Any

from seqmill.parallel.cluster import RankInfo
from seqmill.recipe.sources import Settings
from seqmill.report.contents import Statistics
from seqmill.tools.check.alignment import misalignments
from seqmill.tools.check.repeats import repeats_in
from seqmill.tools.dry_run import Payload, dry_run, make_update, preparing
from seqmill.training.logs.statistics import statistics_of
from seqmill.training.setup.prepare import PreparedRun, TrainContext, start
from seqmill.utils.messages import counted, log

_SECONDS, _MOST_UPDATES = 4, 20


def check(settings: Settings) -> str | None:
    """The findings, as text. None for all but the first of an outside launcher's processes."""
    with tempfile.TemporaryDirectory(prefix="seqmill-check-") as folder:
        return dry_run(work, settings | {"out": settings.get("out") or folder})


def work(payload: Payload, rank_info: RankInfo | None) -> str | None:
    """What each process does."""
    with preparing(payload, rank_info, _study) as (prepared, group, text):
        log.info("Timing a few updates")
        context = start(prepared, group)
        seconds, steps = _seconds_an_update(context), context.stages.total_steps
        where = f"{group.world_size} processes, each " * (group.world_size > 1) + str(
            context.hardware
        )
        estimate = (
            f"The run would train {context.parameters:,} parameters for {counted(steps, 'update')}, in "
            f"about {timedelta(seconds=round(seconds * steps))} on {where}, without validation."
        )
        return f"{text}\n\n{estimate}" if group.is_main else None


def _study(prepared: PreparedRun) -> str:
    stage_run = prepared.stages.stage_runs[0]
    statistics = statistics_of(stage_run)
    problems = statistics.notes
    if train := stage_run.train.store:
        sets = {
            f"valid {name}".strip(): examples.store
            for name, (examples, _) in stage_run.valid.items()
            if examples.store
        }
        problems += repeats_in(train, sets, getattr(stage_run.recipe.data, "deduplicate", True))
        for name, store in ({"train": train} | sets).items():
            problems += misalignments(name, store)
    found = "\n".join(f"- {problem}" for problem in problems)
    nothing = "Nothing is unknown, left out, cut, repeated or shared, and nothing seems misaligned."
    return "\n\n".join(filter(None, (_table(statistics), found or (train and nothing))))  # type: ignore[arg-type]


def _table(statistics: Statistics) -> str:
    rows: list[list[Any]] = [
        ["", "examples", "tokens", "share", "shortest", "median", "95%", "longest"]
    ]
    for own in statistics.corpora:
        share = "" if own.share is None else f"{own.share:.1%}"
        counts = [f"{x:,}" for x in (own.examples, own.tokens, *own.lengths)]
        rows.append([f"{own.split} {own.name}", *counts[:2], share, *counts[2:]])
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(
        name.ljust(first) + "".join(x.rjust(n + 2) for x, n in zip(cells, widths, strict=True))
        for name, *cells in rows
    )


def _seconds_an_update(context: TrainContext) -> float:
    """The mean of the later half, since the first ones warm up. Collective."""
    spent = list[float]()
    with closing(context.prefetcher()) as prefetcher:
        while len(spent) < 2 or (sum(spent) < _SECONDS and len(spent) < _MOST_UPDATES):
            started = time.perf_counter()
            make_update(context, prefetcher)
            spent.append(
                float(
                    context.strategy.group.all_gather_floats([time.perf_counter() - started]).max()
                )
            )
    later = spent[len(spent) // 2 :]
    return sum(later) / len(later)

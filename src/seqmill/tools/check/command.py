"""Describing a recipe's data, and timing a few of its updates to estimate the whole run."""

import time
from contextlib import closing
from datetime import timedelta

from rich.text import Text

from seqmill.parallel.ranks import RankInfo
from seqmill.recipe.sources import Settings
from seqmill.reporting.contents import Statistics
from seqmill.tools.check.alignment import find_misalignments
from seqmill.tools.check.garbled import find_garbled
from seqmill.tools.check.repeats import find_repeats
from seqmill.tools.dry_run import Payload, dry_run, preparing_dry_run
from seqmill.training.logs.statistics import statistics_of
from seqmill.training.setup.idle import refuse_idle_settings
from seqmill.training.setup.prepare import PreparedRun, TrainContext, start
from seqmill.training.stages import StageRun
from seqmill.training.updater import Updater
from seqmill.utils.files import scratch_folder
from seqmill.utils.messages import counted, log

# Timing stops at the first of these limits, once two updates have been made.
_MOST_SECONDS = 4
_MOST_UPDATES = 20


def check(settings: Settings) -> str | None:
    """Return a report on a recipe's data and on how long its run would take.

    Under an outside launcher such as torchrun, all but the main process get None.
    """
    with scratch_folder("seqmill-check-") as folder:
        return dry_run(check_on_rank, settings | {"out": settings.get("out") or str(folder)})


def check_on_rank(payload: Payload, rank_info: RankInfo | None) -> str | None:
    """Do one process's share of `check`. Only the main process returns the report."""
    with preparing_dry_run(payload, rank_info, _inspect) as (prepared, group, description):
        log.info("Timing a few updates")
        context = start(prepared, group)
        steps = context.stages.total_steps
        duration = timedelta(seconds=round(_measure_seconds_per_update(context) * steps))
        if not group.is_main:
            return None
        hardware = str(context.hardware)
        if group.world_size > 1:
            hardware = f"{group.world_size} processes, each {hardware}"
        return (
            f"{description}\n\nThe run would train {context.parameters:,} parameters for "
            f"{counted(steps, 'update')}, in about {duration} on {hardware}, "
            "not counting validation."
        )


def _inspect(prepared: PreparedRun) -> str:
    """Refuse the settings that `train` would refuse, and otherwise describe the data."""
    refuse_idle_settings(prepared)
    return _describe_data(prepared)


def _describe_data(prepared: PreparedRun) -> str:
    """Describe the data of the first stage, and of each later one that trains on other examples."""
    stage_runs = prepared.stages.stage_runs
    if len(stage_runs) == 1:
        return _describe_stage(stage_runs[0])
    first_stages: dict[str, int] = {}  # By the description of their data.
    for number, stage_run in enumerate(stage_runs, 1):
        first_stages.setdefault(_describe_stage(stage_run), number)
    return "\n\n".join(f"Stage {number}\n{text}" for text, number in first_stages.items())


def _describe_stage(stage_run: StageRun) -> str:
    """Return a table of a stage's corpora, and a list of their problems."""
    statistics = statistics_of(stage_run)
    problems = list(statistics.notes)
    train = stage_run.train.store
    if train:
        valid_sets = {
            f"valid {name}".strip(): examples.store
            for name, (examples, _) in stage_run.valid.items()
            if examples.store
        }
        deduplicated = getattr(stage_run.recipe.data, "deduplicate", True)
        problems += find_repeats(train, deduplicated)
        for split, store in ({"train": train} | valid_sets).items():
            problems += find_misalignments(split, store)
            problems += find_garbled(split, store.corpus)

    paragraphs = [_format_table(statistics)]
    if problems:
        paragraphs.append("\n".join(f"- {problem}" for problem in problems))
    elif train:
        paragraphs.append(
            "Nothing is unknown, left out, cut, repeated or shared, and nothing seems misaligned."
        )
    return "\n\n".join(paragraphs)


def _format_table(statistics: Statistics) -> str:
    """Format a table with a row for each corpus: its size, its share and its examples' lengths."""
    rows = [["", "examples", "tokens", "share", "shortest", "median", "95%", "longest"]]
    for corpus in statistics.corpora:
        name = f"{corpus.split} {corpus.name}"
        share = "" if corpus.share is None else f"{corpus.share:.1%}"
        lengths = [f"{length:,}" for length in corpus.lengths]
        rows.append([name, f"{corpus.examples:,}", f"{corpus.tokens:,}", share, *lengths])
    name_width, *widths = (
        max(Text(cell).cell_len for cell in column) for column in zip(*rows, strict=True)
    )
    lines = []
    for name, *cells in rows:
        padded = [cell.rjust(width + 2) for cell, width in zip(cells, widths, strict=True)]
        lines.append(name + " " * (name_width - Text(name).cell_len) + "".join(padded))
    return "\n".join(lines)


def _measure_seconds_per_update(context: TrainContext) -> float:
    """Time a few updates, and return the mean of the later half, after warming up.

    Every process must call this.
    """
    seconds: list[float] = []
    least = 4 if context.shapes else 2  # The first two may be compiled and captured.
    with closing(Updater(context)) as updater:
        while len(seconds) < least or (
            sum(seconds) < _MOST_SECONDS and len(seconds) < _MOST_UPDATES
        ):
            started = time.perf_counter()
            context.state.step = 0  # The schedule may be shorter than this.
            updater.advance()
            elapsed = time.perf_counter() - started
            # All processes take the slowest one's time, so that they stop together.
            seconds.append(float(context.strategy.group.all_gather_floats([elapsed]).max()))
    later_half = seconds[len(seconds) // 2 :]
    return sum(later_half) / len(later_half)

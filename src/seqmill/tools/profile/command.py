"""A recipe's first updates, under a stopwatch."""

import tempfile
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import torch

from seqmill.core.run_folder import RunFolder
from seqmill.core.task import Carry, Part, Phase
from seqmill.parallel.balance import partition
from seqmill.parallel.cluster import Seat
from seqmill.parallel.timing import time_parts
from seqmill.recipe.sources import Settings
from seqmill.tools.dry_run import Order, make_update, prepared, rehearse
from seqmill.tools.profile.findings import ACTIVITIES, Layers, Profile, Updates, by_place
from seqmill.tools.profile.flops import flop_counter, matmul_rate
from seqmill.tools.profile.synthetic import with_synthetic_data
from seqmill.training.logs.tracing import traced
from seqmill.training.setup.prepare import Blueprint, Job, start
from seqmill.training.setup.request import without_validation
from seqmill.training.state import Interval
from seqmill.training.update import find_gradient
from seqmill.utils.errors import TrainingError
from seqmill.utils.files import staged, write_json
from seqmill.utils.messages import log, quiet
from seqmill.utils.stopwatch import Stopwatch

_WARM_UP, _USUAL_STAGES = 2, (2, 4)


def profile(settings: Settings, updates: int, synthetic: str | None = None) -> Profile | None:
    """None for all but the first of the processes of an outside launcher."""
    settings = without_validation(settings)
    with tempfile.TemporaryDirectory(prefix="seqmill-profile-") as folder:
        if synthetic is not None:
            settings = with_synthetic_data(settings, synthetic, _WARM_UP + updates, Path(folder))
            settings = without_validation(settings) | {"data.cache": folder}
        found = rehearse(work, settings, updates=updates)
    return found and Profile.model_validate(found)


def work(order: Order, seat: Seat | None) -> dict[str, Any] | None:
    """What each process does."""

    def study(blueprint: Blueprint) -> dict[str, Any]:
        log.info("Timing the layers")
        return _time_layers(blueprint, order["updates"]).model_dump()

    with prepared(order, seat, study) as (blueprint, group, timed):
        layers = Layers.model_validate(timed)
        folder = RunFolder(Path(str(blueprint.recipe.out)).expanduser())
        section = blueprint.recipe.parallel
        if not section.split and (split := layers.splits.get(section.stage_count(group.size))):
            blueprint.state.split = split
        log.info("Timing whole updates")
        job = start(blueprint, group)
        found = Profile(
            hardware=str(job.hardware),
            processes=group.size,
            parameters=job.parameters,
            layers=layers,
            updates=_time_updates(job, order["updates"], folder.profile_trace),
        )
        if not group.leads:
            return None
        for name, content in (("time", by_place(layers)), ("profile", found.model_dump())):
            with staged(folder.path / f"{name}.json") as draft:
                write_json(draft, content, indent=4)
        log.info(
            f"The figures are in {folder.path / 'time.json'} and {folder.path / 'profile.json'}"
        )
        return found.model_dump()


def _time_layers(blueprint: Blueprint, passes: int) -> Layers:
    task, model = blueprint.task, blueprint.model.train()
    divided = task.parts(model)
    # A model that has no parts is one part, in each phase.
    parts = divided or [
        Part(x.module or "model", [model], partial(_whole, blueprint, x), lambda _: [], model)
        for x in task.phases()
    ]
    timing = time_parts(parts, blueprint.samples(), blueprint.hardware, passes)
    if timing is None:
        raise TrainingError("not even one example fits in memory; lower data.max_length")
    ids = blueprint.sample_ids()[timing.tries]
    own = blueprint.recipe.parallel.stage_count(blueprint.identity.processes)
    counts = sorted(n for n in {own, *_USUAL_STAGES} if 1 < n <= len(divided))
    return Layers(
        examples=len(ids),
        tokens=int(blueprint.course.examples.sizes[ids].sum()),
        parts={
            part: {name: times._asdict() for name, times in layers.items()}
            for part, layers in timing.parts.items()
        },
        splits={stages: partition(timing.costs, stages) for stages in counts},
    )


def _whole(blueprint: Blueprint, phase: Phase, _: Carry, inputs: Any) -> dict[str, torch.Tensor]:
    task, model = blueprint.task, blueprint.model
    if not blueprint.course.lanes:
        return phase.losses(model, inputs)
    shape = len(blueprint.sample_ids()[0]), task.lane_width
    return task.carry(model, inputs, torch.zeros(shape, device=blueprint.hardware.device))[0]


def _time_updates(job: Job, count: int, trace: Path) -> Updates:
    """Arithmetic is counted afterwards, on the same batches, since counting it is slow."""
    state, strategy, watch = job.state, job.strategy, Stopwatch(job.hardware.device)
    with closing(job.feed()) as feed:

        def make(updates: int) -> None:
            for _ in range(updates):
                make_update(job, feed)

        make(_WARM_UP)
        state.interval, first = Interval(), state.batches
        with watch.running(), watch.charging("other"):
            make(count)
        tokens, memory = state.interval.tokens, job.hardware.peak_megabytes()
        rate = matmul_rate(job.hardware)
        with traced(trace, strategy.group):
            make(1)
        with flop_counter() as counter, quiet():
            for state.batches in range(first, first + count):
                for strategy.phase in range(len(strategy.phases)):  # noqa: B020
                    find_gradient(state, feed, strategy)
    spent = watch.milliseconds()
    own = [counter.get_total_flops(), rate, memory or 0, *(spent.get(x, 0) for x in ACTIVITIES)]
    table = strategy.group.collect(own)
    return Updates(
        count=count,
        tokens=tokens / count,
        milliseconds=dict(zip(ACTIVITIES, table[:, 3:].mean(0) / count, strict=True)),
        flop=table[:, 0].sum() / count,
        matmul_flop_per_second=table[:, 1].sum(),
        memory_mb=table[:, 2].max() or None,
    )

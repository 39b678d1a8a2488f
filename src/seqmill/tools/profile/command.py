"""A recipe's first updates, under a stopwatch."""

import tempfile
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import torch

from seqmill.core.run_folder import RunFolder
from seqmill.core.task import Activations, Phase, PipelineLayer
from seqmill.parallel.balance import partition
from seqmill.parallel.cluster import RankInfo
from seqmill.parallel.timing import time_layers
from seqmill.recipe.sources import Settings
from seqmill.tools.dry_run import Payload, dry_run, make_update, preparing
from seqmill.tools.profile.findings import ACTIVITIES, Layers, Profile, Updates, by_place
from seqmill.tools.profile.flops import flop_counter, matmul_rate
from seqmill.tools.profile.synthetic import with_synthetic_data
from seqmill.training.logs.tracing import traced
from seqmill.training.setup.prepare import PreparedRun, TrainContext, start
from seqmill.training.setup.request import without_validation
from seqmill.training.state import LogWindow
from seqmill.training.update import find_gradient
from seqmill.utils.errors import TrainingError
from seqmill.utils.files import atomic_write, write_json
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
        found = dry_run(work, settings, updates=updates)
    return found and Profile.model_validate(found)


def work(payload: Payload, rank_info: RankInfo | None) -> dict[str, Any] | None:
    """What each process does."""

    def study(prepared: PreparedRun) -> dict[str, Any]:
        log.info("Timing the layers")
        return _time_layers(prepared, payload["updates"]).model_dump()

    with preparing(payload, rank_info, study) as (prepared, group, timed):
        layers = Layers.model_validate(timed)
        folder = RunFolder(Path(str(prepared.recipe.out)).expanduser())
        section = prepared.recipe.parallel
        if not section.split and (
            split := layers.splits.get(section.stage_count(group.world_size))
        ):
            prepared.state.split = split
        log.info("Timing whole updates")
        context = start(prepared, group)
        found = Profile(
            hardware=str(context.hardware),
            processes=group.world_size,
            parameters=context.parameters,
            layers=layers,
            updates=_time_updates(context, payload["updates"], folder.profile_trace),
        )
        if not group.is_main:
            return None
        for name, content in (("time", by_place(layers)), ("profile", found.model_dump())):
            with atomic_write(folder.path / f"{name}.json") as tmp_path:
                write_json(tmp_path, content, indent=4)
        log.info(
            f"The figures are in {folder.path / 'time.json'} and {folder.path / 'profile.json'}"
        )
        return found.model_dump()


def _time_layers(prepared: PreparedRun, passes: int) -> Layers:
    task, model = prepared.task, prepared.model.train()
    divided = task.parts(model)
    # A model that has no parts is one part, in each phase.
    parts = divided or [
        PipelineLayer(
            x.module or "model", [model], partial(_whole, prepared, x), lambda _: [], model
        )
        for x in task.phases()
    ]
    timing = time_layers(parts, prepared.samples(), prepared.hardware, passes)
    if timing is None:
        raise TrainingError("not even one example fits in memory; lower data.max_length")
    ids = prepared.sample_ids()[timing.micro_batch_index]
    own = prepared.recipe.parallel.stage_count(prepared.identity.processes)
    counts = sorted(n for n in {own, *_USUAL_STAGES} if 1 < n <= len(divided))
    return Layers(
        examples=len(ids),
        tokens=int(prepared.stages.examples.sizes[ids].sum()),
        parts={
            part: {name: times._asdict() for name, times in layers.items()}
            for part, layers in timing.layers.items()
        },
        splits={stages: partition(timing.costs, stages) for stages in counts},
    )


def _whole(
    prepared: PreparedRun, phase: Phase, _: Activations, inputs: Any
) -> dict[str, torch.Tensor]:
    task, model = prepared.task, prepared.model
    if not prepared.stages.streams:
        return phase.losses(model, inputs)
    shape = len(prepared.sample_ids()[0]), task.stream_width
    return task.carry(model, inputs, torch.zeros(shape, device=prepared.hardware.device))[0]


def _time_updates(context: TrainContext, count: int, trace: Path) -> Updates:
    """Arithmetic is counted afterwards, on the same batches, since counting it is slow."""
    state, strategy, watch = context.state, context.strategy, Stopwatch(context.hardware.device)
    with closing(context.prefetcher()) as prefetcher:

        def make(updates: int) -> None:
            for _ in range(updates):
                make_update(context, prefetcher)

        make(_WARM_UP)
        state.interval, first = LogWindow(), state.batches
        with watch.running(), watch.charging("other"):
            make(count)
        tokens, memory = state.interval.tokens, context.hardware.peak_megabytes()
        rate = matmul_rate(context.hardware)
        with traced(trace, strategy.group):
            make(1)
        with flop_counter() as counter, quiet():
            for state.batches in range(first, first + count):
                for phase in range(len(strategy.phases)):
                    find_gradient(state, prefetcher, strategy, phase)
    spent = watch.milliseconds()
    own = [counter.get_total_flops(), rate, memory or 0, *(spent.get(x, 0) for x in ACTIVITIES)]
    table = strategy.group.all_gather_floats(own)
    return Updates(
        count=count,
        tokens=tokens / count,
        milliseconds=dict(zip(ACTIVITIES, table[:, 3:].mean(0) / count, strict=True)),
        flop=table[:, 0].sum() / count,
        matmul_flop_per_second=table[:, 1].sum(),
        memory_mb=table[:, 2].max() or None,
    )

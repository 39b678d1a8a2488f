"""Timing a recipe's layers on one micro-batch, and then its first whole updates."""

from collections.abc import Mapping
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import torch

from seqmill.core.run_folder import RunFolder
from seqmill.core.task import Phase, Sums
from seqmill.data.from_python import Tables, with_tables
from seqmill.nn.layered import Activations, PipelineLayer
from seqmill.nn.products import constant_weights
from seqmill.parallel.balance import partition
from seqmill.parallel.layers import layers_with_losses, why_indivisible
from seqmill.parallel.ranks import RankInfo
from seqmill.parallel.timing import time_layers
from seqmill.recipe.sources import RecipeSource
from seqmill.tools.dry_run import Payload, dry_run, make_update, preparing_dry_run
from seqmill.tools.profile.findings import (
    ACTIVITIES,
    LayerProfile,
    Profile,
    UpdateProfile,
    times_by_position,
)
from seqmill.tools.profile.flops import counting_flops, matmul_rate
from seqmill.tools.profile.synthetic import with_synthetic_data
from seqmill.training.logs.tracing import traced
from seqmill.training.prefetch import Prefetcher
from seqmill.training.setup.prepare import PreparedRun, TrainContext, start
from seqmill.training.setup.request import merge_settings, without_validation
from seqmill.training.state import LogWindow
from seqmill.training.update import compute_gradient
from seqmill.utils.errors import InputError, TrainingError
from seqmill.utils.files import atomic_write, scratch_folder, user_path, write_json
from seqmill.utils.messages import log, quiet
from seqmill.utils.numbers import Updates, checked_number
from seqmill.utils.stopwatch import Stopwatch

_WARM_UP_UPDATES = 2
_USUAL_STAGE_COUNTS = (2, 4)  # Pipeline splits are suggested for these, and for the recipe's count.


def profile(
    recipe: RecipeSource = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    data: Tables | None = None,
    updates: int = 5,
    synthetic: str | None = None,
) -> Profile | None:
    """Time a recipe's layers and `updates` whole updates, and write the figures to its `out`.

    `recipe`, `overrides` and `data` are as for `train`. `synthetic` is the shape of made-up data to
    use instead, such as `64x32`. Under an outside launcher such as torchrun, all but the main
    process get None.
    """
    updates = checked_number("updates", Updates, updates)
    if data and synthetic is not None:
        raise InputError("synthetic makes its data up; pass it or data, not both")
    with (
        with_tables(merge_settings(recipe, overrides), data) as settings,
        scratch_folder("seqmill-profile-") as folder,
    ):
        settings = without_validation(settings)
        if synthetic is not None:
            batches = _WARM_UP_UPDATES + updates
            settings = with_synthetic_data(settings, str(synthetic), batches, folder)
            settings = without_validation(settings) | {"data.cache": str(folder)}
        result = dry_run(profile_on_rank, settings, updates=updates)
    return None if result is None else Profile.model_validate(result)


def profile_on_rank(payload: Payload, rank_info: RankInfo | None) -> dict[str, Any] | None:
    """Do one process's share of `profile`. Only the main process returns the profile, as JSON."""

    def inspect(prepared: PreparedRun) -> dict[str, Any]:
        """Time the prepared model's layers, and return the profile as a dictionary."""
        log.info("Timing the layers")
        return _profile_layers(prepared, payload["updates"]).model_dump()

    with preparing_dry_run(payload, rank_info, inspect) as (prepared, group, layers_json):
        layers = LayerProfile.model_validate(layers_json)
        folder = RunFolder(user_path(str(prepared.recipe.out)))
        section = prepared.recipe.parallel
        stages = section.stage_count(group.world_size)
        if not section.split and stages in layers.splits:
            prepared.state.split = layers.splits[stages]  # A pipeline need not measure again.
        log.info("Timing whole updates")
        context = start(prepared, group)
        result = Profile(
            hardware=str(context.hardware),
            processes=group.world_size,
            parameters=context.parameters,
            layers=layers,
            updates=_profile_updates(context, payload["updates"], folder.profile_trace),
        )
        if not group.is_main:
            return None
        _write_profile(result, folder.path)
        return result.model_dump()


def _write_profile(result: Profile, folder: Path) -> None:
    """Write `time.json` and `profile.json` in a folder."""
    time_file = folder / "time.json"
    profile_file = folder / "profile.json"
    with atomic_write(time_file) as tmp_path:
        write_json(tmp_path, times_by_position(result.layers), indent=4)
    with atomic_write(profile_file) as tmp_path:
        write_json(tmp_path, result.model_dump(), indent=4)
    log.info(f"The figures are in {time_file} and {profile_file}")


def _profile_layers(prepared: PreparedRun, passes: int) -> LayerProfile:
    """Time each layer over `passes` passes of a typical micro-batch, and find pipeline splits."""
    model = prepared.model.train()
    phases = prepared.task.phases(prepared.recipe)
    pipeline_layers = []
    if why_indivisible(model, phases) is None:
        pipeline_layers = layers_with_losses(model, phases[0].losses)
    layers = pipeline_layers or _whole_model_as_layers(prepared, phases)
    with constant_weights([model]):
        timing = time_layers(layers, prepared.samples(), prepared.hardware, passes)
    if timing is None:
        raise TrainingError("not even one example fits in memory; lower data.max_length")
    ids = prepared.sample_ids()[timing.micro_batch_index]
    recipe_stages = prepared.recipe.parallel.stage_count(prepared.identity.processes)
    return LayerProfile(
        examples=len(ids),
        tokens=int(prepared.stages.examples.sizes[ids].sum()),
        parts={
            layer: {name: times._asdict() for name, times in sublayers.items()}
            for layer, sublayers in timing.layers.items()
        },
        splits={
            stages: partition(timing.costs, stages)
            for stages in sorted({recipe_stages, *_USUAL_STAGE_COUNTS})
            if 1 < stages <= len(pipeline_layers)
        },
    )


def _whole_model_as_layers(prepared: PreparedRun, phases: list[Phase]) -> list[PipelineLayer]:
    """Return one layer for each phase, for timing a model that has no pipeline layers."""
    model = prepared.model

    def run(phase: Phase, _activations: Activations, inputs: Any) -> Sums:
        """Return a phase's sums for the whole model, starting any recurrent state at zero."""
        if phase.recurrence is None:
            return phase.losses(model, inputs)
        streams = len(prepared.sample_ids()[0])
        states = torch.zeros(streams, phase.recurrence.width, device=prepared.hardware.device)
        sums, _next_states = phase.recurrence.losses(model, inputs, states)
        return sums

    return [
        PipelineLayer(phase.module or "model", [model], partial(run, phase), lambda _: [], model)
        for phase in phases
    ]


def _profile_updates(context: TrainContext, count: int, trace_file: Path) -> UpdateProfile:
    """Time `count` updates after warming up, and write a trace of one more.

    Every process must call this.
    """
    state = context.state
    group = context.strategy.group
    stopwatch = Stopwatch(context.hardware.device)
    with closing(context.prefetcher()) as prefetcher:
        for _ in range(_WARM_UP_UPDATES):
            make_update(context, prefetcher)
        state.interval = LogWindow()
        timed_batches = range(state.batches, state.batches + count)
        with stopwatch.running(), stopwatch.charging("other"):
            for _ in timed_batches:
                make_update(context, prefetcher)
        tokens = state.interval.tokens
        figures = {"memory_mb": context.hardware.peak_megabytes() or 0.0}
        figures["matmul_flop_per_second"] = matmul_rate(context.hardware)
        with traced(trace_file, group):
            make_update(context, prefetcher)
        # Counting is slow, so it is done afterwards, on the same batches.
        figures["flop"] = _count_flop(context, prefetcher, timed_batches)
    milliseconds = stopwatch.milliseconds()
    figures |= {activity: milliseconds.get(activity, 0.0) for activity in ACTIVITIES}
    per_rank = group.all_gather_named(figures)
    return UpdateProfile(
        count=count,
        tokens=tokens / count,
        milliseconds={activity: per_rank[activity].mean() / count for activity in ACTIVITIES},
        flop=per_rank["flop"].sum() / count,
        matmul_flop_per_second=per_rank["matmul_flop_per_second"].sum(),
        memory_mb=per_rank["memory_mb"].max() or None,
    )


def _count_flop(context: TrainContext, prefetcher: Prefetcher, batch_numbers: range) -> int:
    """Count this process's floating-point operations in the passes over some batches."""
    with counting_flops(context.strategy.hardware.device) as counter, quiet():
        for batch_number in batch_numbers:
            context.state.batches = batch_number
            for phase in range(len(context.strategy.phases)):
                compute_gradient(context.state, prefetcher, context.strategy, phase)
    return counter.get_total_flops()

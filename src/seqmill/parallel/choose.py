"""From `parallel.strategy` to a strategy, or to the reason why it cannot be used."""

import importlib

from torch import nn

from seqmill.core.task import Phase
from seqmill.nn.layered import pipeline_layers_of
from seqmill.parallel.layers import why_indivisible
from seqmill.parallel.strategy import Strategy
from seqmill.recipe.schema import ParallelSection
from seqmill.utils.errors import InputError
from seqmill.utils.hardware import Hardware

# Imported on use, since FSDP and pipelining are slow to import.
_CLASSES = {
    "data": ("data_parallel", "DataParallel"),
    "sharded": ("sharded", "Sharded"),
    "pipeline": ("pipeline", "Pipeline"),
    "local_sgd": ("local_sgd", "LocalSgd"),
}


def strategy_type(section: ParallelSection, processes: int) -> type[Strategy]:
    """With one process or one stage there is nothing to divide, whatever was asked for."""
    name = section.strategy
    if processes == 1 or (name == "pipeline" and section.stage_count(processes) == 1):
        name = "data"
    module, class_name = _CLASSES[name]
    return getattr(importlib.import_module(f"seqmill.parallel.{module}"), class_name)


def check_layout(
    section: ParallelSection,
    processes: int,
    phases: list[Phase],
    model: nn.Module,
    hardware: Hardware,
) -> float:
    """Refuse a layout that this model cannot run in, or give the share of it in each process.

    The model may be on the meta device.
    """
    divided = strategy_type(section, processes).is_model_parallel
    parts = pipeline_layers_of(model)
    obstacle = why_indivisible(model, phases)
    if divided and obstacle:
        raise InputError(
            f"parallel.strategy={section.strategy} needs a model that can be divided into "
            f"consecutive layers, and {obstacle}; use data or local_sgd"
        )
    copies = 1 if not divided else 1 / processes
    if divided and section.strategy == "pipeline":
        stages, names = section.stage_count(processes), ", ".join(part.name for part in parts)
        copies = 1 / stages
        if processes % stages:
            raise InputError(f"{processes} processes cannot form pipelines of {stages} stages")
        if stages > len(parts) or sum(section.split or [len(parts)]) != len(parts):
            key = (
                "parallel.split must add up to"
                if section.split
                else "parallel.pipeline_stages is at most"
            )
            raise InputError(f"{key} {len(parts)}, the number of the model's parts: {names}")
    parameters = sum(p.numel() for p in model.parameters())
    trained = sum(p.numel() for p in model.parameters() if p.requires_grad)
    # Each has a weight in fp32, and a trained one also has a gradient and at least one moment.
    needed = (4 * parameters + 8 * trained) * copies
    if needed > hardware.total_bytes():
        raise InputError(
            f"a model of {parameters:,} parameters needs at least {needed / 1e9:,.0f} GB of memory "
            f"and {hardware.device} has {hardware.total_bytes() / 1e9:,.0f}; choose a smaller "
            "shape, or divide it among more processes with parallel.strategy=sharded"
        )
    return copies


def idle_keys(section: ParallelSection, processes: int) -> list[str]:
    """The keys that are set, and that this layout has no use for."""
    used = {"Pipeline": {"pipeline_stages", "split", "schedule"}, "LocalSgd": {"average_every"}}
    ignored = {"processes", "timeout", "restarts", *["strategy"] * (processes > 1)}
    ignored |= used.get(strategy_type(section, processes).__name__, set())
    return [f"parallel.{key}" for key in section.model_dump(exclude_defaults=True, exclude=ignored)]

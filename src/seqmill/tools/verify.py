"""`seqmill verify`: one recipe under several layouts, and through a kill.

A short run leaves a checkpoint after each update. Every layout then computes the next loss and
gradient from each checkpoint, so that rounding never builds up from one update to the next.
"""

import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from seqmill.core.model_folder import WEIGHTS
from seqmill.parallel.cluster import RankInfo, find_rank_info
from seqmill.parallel.launch import launch
from seqmill.recipe.section import nest
from seqmill.recipe.sources import Settings, merged, to_yaml
from seqmill.training.checkpoints import read_checkpoint
from seqmill.training.run import session, train
from seqmill.training.setup.prepare import PreparedRun, TrainContext, prepare, start
from seqmill.training.setup.request import Request, read_request, users_settings, without_validation
from seqmill.training.update import find_gradient
from seqmill.utils.errors import InputError, TrainingError
from seqmill.utils.messages import counted, log, quiet
from seqmill.utils.tensors import LazyFullTensor, Tensors, write_tensors

# Rounding alone gives about 1e-7 in fp32. But if it carries one of n ReLU inputs across zero, the
# gradient moves by about 1 / sqrt(n), which is several 1e-4 for a small model's update.
_LIMITS = {"fp32": 2e-3, "bf16": 5e-2, "fp16": 2e-2}


@dataclass(frozen=True)
class Finding:
    """The largest differences from the reference, as shares of its size."""

    layout: str
    loss: float | None = None
    gradient: float | None = None
    weights: float | None = None
    limit: float = 0.0
    reference: bool = False
    skipped: str | None = None  # Why, if it could not be tried.

    @property
    def passed(self) -> bool:
        return all(
            x <= self.limit for x in (self.loss, self.gradient, self.weights) if x is not None
        )


def verify(settings: Settings, updates: int) -> list[Finding]:
    if find_rank_info() is not None:
        raise InputError("verify starts its own processes; run it without torchrun, mpirun or srun")
    with tempfile.TemporaryDirectory(prefix="seqmill-verify-") as name:
        folder = Path(name)
        settings = merged(settings, {"out": str(folder / "unbroken")})
        # The first update is left out, as blocks that start at zero hide most of its gradient.
        short = {"train.steps": updates + 1, "train.epochs": None, "train.minutes": None}
        short |= {"checkpoint.every": 1, "checkpoint.keep": updates + 1, "log.every": 1}
        settings = without_validation(merged(settings, short | {"log.tensorboard": False}))
        settings["data.cache"] = settings.get("data.cache") or str(folder / "cache")
        if stages := read_request(settings).given.get("stages"):
            steps = [max(1, updates + 2 - len(stages)), *[1] * updates]
            settings = merged(
                settings,
                {"stages": [x | {"steps": n} for x, n in zip(stages, steps, strict=False)]},
            )
        request = read_request(settings)
        settings = users_settings(request)

        log.info("Making %s in the recipe's own layout", counted(updates + 1, "update"))
        with quiet():
            train(settings)
            last = read_checkpoint(request.out / f"checkpoints/step-{updates + 1}")
            prepared = prepare(request, folder, last)
        findings = list(_compare_layouts(settings, request, prepared, folder, updates))
        return [*findings, _kill_and_resume(settings, prepared, folder)]


def _layouts(request: Request, prepared: PreparedRun) -> dict[str, Settings]:
    """By name, in order of process count. The first is the reference."""

    def layout(processes: int, strategy: str = "data", stages: int | None = None) -> Settings:
        values = {
            "processes": processes,
            "strategy": strategy,
            "pipeline_stages": stages,
            "split": None,
        }
        return {f"parallel.{key}": value for key, value in values.items()}

    tokens = int(prepared.stages.examples.costs[prepared.stages.batch(1)].sum())
    small = max(1, min(tokens, prepared.state.micro_tokens) // 3)
    layouts = {
        "1 process": layout(1),
        f"1 process, micro-batches of {small}": layout(1) | {"train.micro_tokens": small},
        "2 processes, data": layout(2),
        "2 processes, sharded": layout(2, "sharded"),
        "2 processes, pipeline": layout(2, "pipeline"),
        "3 processes, data": layout(3),
        "3 processes, pipeline": layout(3, "pipeline"),
        "4 processes, 2 pipelines": layout(4, "pipeline", 2),
    }
    if request.processes > 1 and request.recipe.parallel.strategy != "local_sgd":
        own = f"{request.processes} processes, as in the recipe"
        layouts[own] = {"parallel.processes": request.processes}
    return dict(sorted(layouts.items(), key=lambda item: item[1]["parallel.processes"]))


def _compare_layouts(
    settings: Settings, request: Request, prepared: PreparedRun, folder: Path, updates: int
) -> Iterator[Finding]:
    layouts, limit = _layouts(request, prepared), _LIMITS[prepared.hardware.precision]
    reference = None
    for processes, alike in groupby(layouts, lambda name: layouts[name]["parallel.processes"]):
        names = list(alike)
        if request.hardware.device.type != "cpu" and processes > max(1, torch.cuda.device_count()):
            yield from (Finding(name, skipped="too few GPUs") for name in names)
            continue
        log.info("Comparing on %s", "1 process" if processes == 1 else f"{processes} processes")
        each = [settings | layouts[name] for name in names]
        payload = {"layouts": each, "folder": str(folder), "updates": updates}
        with quiet():
            results = probe(payload, None) if processes == 1 else launch(probe, payload, processes)
        for name, result in zip(names, results, strict=True):
            if isinstance(result, str):
                yield Finding(name, skipped=result)
            elif reference is None:
                reference = result
                yield Finding(name, reference=True)
            else:
                pairs = zip(result["losses"], reference["losses"], strict=True)
                loss = _worst([abs(ours - theirs) / (abs(theirs) or 1) for ours, theirs in pairs])
                yield Finding(name, loss, _worst(result["gradients"]), limit=limit)


def probe(payload: dict[str, Any], rank_info: RankInfo | None) -> list[Any]:
    """For each layout, its losses and its gradients' differences; or why it cannot run."""
    folder, results = Path(payload["folder"]), list[Any]()
    with session(read_request(payload["layouts"][0], rank_info), rank_info) as group:
        for settings in payload["layouts"]:
            request, losses, gradients = read_request(settings, rank_info), [], []
            try:
                for step in range(1, payload["updates"] + 1):
                    checkpoint = read_checkpoint(request.out / f"checkpoints/step-{step}")
                    context = start(prepare(request, folder, checkpoint), group)
                    loss, difference = _probe_update(context, folder / f"gradient-{step}")
                    losses.append(loss)
                    gradients.append(difference)
                results.append({"losses": losses, "gradients": gradients})
            except InputError as error:
                results.append(str(error))
    return results


def _probe_update(context: TrainContext, reference: Path) -> tuple[float, float]:
    """Every phase, from the same weights. The first layout to come here sets the reference."""
    strategy, loss, differences = context.strategy, 0.0, []
    for index, phase in enumerate(strategy.phases):
        with closing(context.prefetcher()) as prefetcher:
            found = find_gradient(context.state, prefetcher, strategy, index)
        gradients = {
            name: LazyFullTensor(
                x.shape, x.dtype, lambda x=x, scale=found.loss_scale: x.fetch() / scale
            )  # type: ignore[misc]
            for name, x in strategy.gradients(index).items()
        }
        if not (path := reference.with_suffix(f".{index}")).exists():
            write_tensors(path, gradients)
        terms = phase.objective.items()
        loss += sum(abs(w * found.sums[name]) / max(1, found.counts[name]) for name, w in terms)
        differences.append(_difference(gradients, path))
    return loss, _worst(differences)


def _kill_and_resume(settings: Settings, prepared: PreparedRun, folder: Path) -> Finding:
    log.info("Killing a run and resuming it")
    assert prepared.checkpoint is not None
    unbroken, out = prepared.checkpoint.path, folder / "killed"
    settings = settings | {"out": str(out), "parallel.split": prepared.checkpoint.state.split}
    (folder / "killed.yaml").write_text(to_yaml(nest(settings)), "utf-8")
    command = [sys.executable, "-P", "-m", "seqmill", "train", str(folder / "killed.yaml")]
    paths = {"PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen(command, stderr=subprocess.PIPE, env=os.environ | paths) as child:
        assert child.stderr is not None
        said = []
        for line in child.stderr:
            if line.startswith(b"update 2/"):
                child.kill()
                break
            said.append(line.decode(errors="replace"))
        else:
            raise TrainingError(f"the run that was to be killed failed: {''.join(said[-3:])}")
        child.stderr.read()  # Until the last worker has gone too.
    with quiet():
        train(settings)
    resumed = load_file(out / "checkpoints" / unbroken.name / WEIGHTS)
    difference = _difference(
        {n: LazyFullTensor.of(x) for n, x in resumed.items()}, unbroken / WEIGHTS
    )
    # Only a CPU promises the same bits.
    exact = prepared.hardware.device.type == "cpu"
    limit = 0.0 if exact else _LIMITS[prepared.hardware.precision]
    return Finding("killed and resumed", weights=difference, limit=limit)


def _difference(tensors: Tensors, reference: Path) -> float:
    expected = load_file(reference)
    if tensors.keys() != expected.keys():
        return math.inf
    error = size = 0.0
    for name, value in sorted(expected.items()):
        error += float((tensors[name].fetch().cpu().double() - value).square().sum())
        size += float(value.double().square().sum())
    return math.sqrt(error / (size or 1))


def _worst(values: list[float]) -> float:
    return max(math.inf if math.isnan(value) else value for value in values)


def table(findings: list[Finding]) -> str:
    width = max(len(finding.layout) for finding in findings)
    lines = [
        "The largest differences, relative to the reference or to the unbroken run:\n",
        f"{'':<{width}}"
        + "".join(f"{name:>10}" for name in ("loss", "gradient", "weights", "limit")),
    ]
    for finding in findings:
        values = (finding.loss, finding.gradient, finding.weights, finding.limit)
        cells = "".join(f"{'' if x is None else f'{x:.1e}' if x else '0':>10}" for x in values)
        verdict = f"{cells}  {'ok' if finding.passed else 'TOO LARGE'}"
        if finding.reference or finding.skipped:
            verdict = "  the reference" if finding.reference else f"  not tried: {finding.skipped}"
        lines.append(f"{finding.layout:<{width}}{verdict}")
    return "\n".join(lines)

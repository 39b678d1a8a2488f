"""`seqmill.train`: one run, from its settings to its folder."""

import errno
import json
import signal
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from seqmill.core.run_folder import RunFolder, claim
from seqmill.parallel.cluster import RankInfo, find_rank_info, joined, share_cores
from seqmill.parallel.group import ProcessGroup
from seqmill.parallel.launch import launch
from seqmill.parallel.stopping import Stop
from seqmill.recipe.sources import Source
from seqmill.training.checkpoints import Checkpoints, read_checkpoint
from seqmill.training.logs.announce import announce, conclude
from seqmill.training.loop import Loop
from seqmill.training.setup.agreement import agree
from seqmill.training.setup.prepare import PreparedRun, TrainContext, prepare, start
from seqmill.training.setup.request import Request, merge_settings, read_request, users_settings
from seqmill.training.update import MemoryRestart
from seqmill.utils.errors import InputError, TrainingError
from seqmill.utils.hardware import is_out_of_memory, keep_freed_memory, release_freed_memory
from seqmill.utils.messages import quiet


@dataclass(frozen=True)
class Run:
    """Where a run stands when `train` returns."""

    path: Path
    step: int  # Updates made.
    finished: bool  # False if `train.minutes` stopped it.
    metrics: dict[str, float]  # The validation of the best model; empty if there was none.


def train(recipe: Source = None, overrides: Mapping[str, Any] | None = None) -> Run:
    """Train a model, or resume training it.

    `recipe` is a YAML file or a mapping, and `overrides` are laid over it. Mappings may be nested
    or use dotted keys. Raises `InputError`, before the first update, if anything cannot be used.
    """
    rank_info = find_rank_info()
    request = read_request(merge_settings(recipe, overrides), rank_info)
    minutes = request.recipe.train.minutes
    payload = {
        "settings": users_settings(request),
        "deadline": minutes and time.time() + 60 * minutes,
    }
    if rank_info is not None or request.processes == 1:
        outcome = work(payload, rank_info)
    else:
        folder = RunFolder(request.out)

        def progress() -> object:
            return Checkpoints(folder.checkpoints).all()[-1:], folder.micro_token_limits()

        outcome = launch(
            work, payload, request.processes, request.recipe.parallel.restarts, progress
        )
    if number := outcome.pop("signal"):
        signal.raise_signal(number)  # All is saved, so let it do what it would have done.
    return Run(request.out, **outcome)


def work(payload: dict[str, Any], rank_info: RankInfo | None) -> dict[str, Any]:
    """What each process of a run does."""
    request = read_request(payload["settings"], rank_info)
    with (
        explaining_shortages(request.out),
        session(request, rank_info) as group,
        ExitStack() as held,
    ):
        folder = RunFolder(request.out)
        checkpoints = Checkpoints(folder.checkpoints)
        context = _begin(request, group, folder, checkpoints, held)
        loop, stop = Loop(context, folder, checkpoints), Stop(group, payload["deadline"])
        if checkpoints.newest is not None:
            checkpoints.drop_damaged()
            loop.after_save(checkpoints.newest)
        if not loop.due.finished():
            announce(context, folder.path)
            release_freed_memory()  # Learning a vocabulary alone leaves half a gigabyte.
            with stop:
                _run(loop, stop)
        elif not folder.report.exists():
            loop.report_logger.report(at_once=True)
        conclude(loop)
    outcome = {"step": context.state.step, "finished": loop.due.finished(), "signal": stop.signal}
    return outcome | {"metrics": context.state.best.metrics}


def _run(loop: Loop, stop: Stop) -> None:
    context, report_logger = loop.context, loop.report_logger
    try:
        report_logger.begin()
        loop.run(stop)
    except MemoryRestart as shortage:
        loop.folder.limit_micro_tokens(_layout(context), shortage.micro_tokens)
        report_logger.note("memory", str(shortage))
        raise
    except TrainingError as error:
        with suppress(OSError):
            report_logger.note("failed", f"Failed: {error}")
            report_logger.report(at_once=True)
        raise

    def end() -> None:
        kind = "finished" if loop.due.finished() else "stopped"
        report_logger.note(kind, kind.capitalize())
        report_logger.report(at_once=True)

    context.strategy.group.run_on_main(end)  # Nobody leaves before the last save is whole.


@contextmanager
def session(request: Request, rank_info: RankInfo | None) -> Iterator[ProcessGroup]:
    """Join the other processes. Only the leader speaks."""
    keep_freed_memory()
    # Setting the count also fixes how BLAS divides its work, which must not change after a search.
    torch.set_num_threads(torch.get_num_threads())
    if rank_info is not None:
        share_cores(rank_info)
    device, seconds = request.hardware.device, request.recipe.parallel.timeout
    with joined(rank_info, device, seconds) as group, quiet(not group.is_main):
        yield group


@contextmanager
def explaining_shortages(out: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise TrainingError(
            f"out={out}: {error.strerror}; make room, and the same command resumes the run"
        ) from error
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, TrainingError) or not is_out_of_memory(error):
            raise
        raise TrainingError(
            "memory ran out outside an update's passes; lower train.micro_tokens or valid.beam, "
            "or divide the model with parallel.strategy=sharded"
        ) from error


def _begin(
    request: Request,
    group: ProcessGroup,
    folder: RunFolder,
    checkpoints: Checkpoints,
    held: ExitStack,
) -> TrainContext:
    """The leader claims the folder and prepares the data; the others then find it ready."""
    prepared_runs: list[PreparedRun] = []

    def go_first() -> tuple[str | None, dict[str, int]]:
        held.enter_context(claim(folder.path))
        checkpoints.find_newest()
        if checkpoints.newest is None and folder.model.exists():
            raise InputError(
                f"out={folder.path} holds a trained model but no checkpoint to resume from; "
                f"choose a new out, and to start from that model add model.init={folder.path}"
            )
        prepared_runs.append(prepare(request, folder.cache, checkpoints.newest))
        newest = checkpoints.newest
        return newest.path.name if newest else None, folder.micro_token_limits()

    newest, limits = group.run_on_main(go_first)
    with group.sync_errors():
        if not group.is_main:
            if not folder.is_marked():
                raise InputError(f"out={folder.path} must be on storage that every machine shares")
            checkpoints.newest = read_checkpoint(folder.checkpoints / newest) if newest else None
            prepared_runs.append(prepare(request, folder.cache, checkpoints.newest))
    (prepared,), state = prepared_runs, prepared_runs[0].state
    state.micro_tokens = min(state.micro_tokens, limits.get(_layout(prepared), 2**62))
    agree(prepared, group)
    return start(prepared, group)


def _layout(context: PreparedRun) -> str:
    """What decides how much memory a micro-batch has."""
    recipe, where = context.recipe, context.identity
    parallel = recipe.parallel.model_dump(
        include={"strategy", "pipeline_stages", "split", "schedule"}
    )
    size = recipe.train.micro_tokens
    return json.dumps([where.device_type, where.processes, size, *parallel.values()])

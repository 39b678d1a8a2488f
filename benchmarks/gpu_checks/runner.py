"""Running rows side by side, each in a process of its own, and printing the table.

This process imports torch but never touches CUDA. So a fork of it starts in milliseconds, has a
CUDA context of its own, and cannot spoil another row's.
"""

import faulthandler
import gc
import importlib
import importlib.util
import json
import multiprocessing
import os
import platform
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

import torch

import seqmill
from gpu_checks.bench import Bench, CheckError, Machine, Row, SkipError, require
from gpu_checks.toy_data import write_data

# Importing these takes seconds, which every row would otherwise spend again.
_SLOW_IMPORTS = ("torch._dynamo", "sacrebleu", "typer")


class CannotStartError(Exception):
    """The error for arguments or a machine with which no row can run."""


class Outcome(NamedTuple):
    """How a row ended."""

    status: str  # `ok`, `FAILED` or `skipped`.
    detail: str


def select(rows: Sequence[Row], names: Sequence[str], device: str) -> list[Row]:
    """Return the rows that have one of these names or begin with it and a hyphen; or else all."""

    def matches(row: Row, name: str) -> bool:
        return row.name == name or row.name.startswith(f"{name}-")

    for name in names:
        if not any(matches(row, name) for row in rows):
            raise CannotStartError(f"there is no row {name}; --list prints their names")
    if names:
        return [row for row in rows if any(matches(row, name) for name in names)]
    return [
        row._replace(check=_skip_as_slow) if row.slow_on_cpu and device == "cpu" else row
        for row in rows
    ]


def _skip_as_slow(*_: object) -> None:
    """Stand in for the check of a row that is too slow for the self-test."""
    raise SkipError("it takes minutes on a CPU; name it to run it")


def run(rows: Sequence[Row], device: str, log_path: Path, jobs: int, timeout: float) -> bool:
    """Run the rows, print a line as each ends, write the log, and return whether none failed."""
    started = time.monotonic()
    try:
        log_path.parent.mkdir(parents=True, exist_ok=True)
        log = log_path.open("w", encoding="utf-8")
    except OSError as error:
        raise CannotStartError(f"--out {log_path} cannot be written: {error.strerror}") from error

    def say(line: str) -> None:
        print(line, flush=True)
        print(line, file=log, flush=True)

    # Unlike the default action, this unwinds, and so ends the rows that are running.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    _preload()
    with log, tempfile.TemporaryDirectory(prefix="seqmill-gpu-") as scratch:
        machine = _find_machine(device, Path(scratch), timeout)
        say(f"seqmill {seqmill.__version__} in {Path(seqmill.__file__).parent}")
        say(f"{machine.description}, torch {torch.__version__}, Python {platform.python_version()}")
        say(f"{'row':<27}{'result':<8}{'seconds':>7}  the difference that is nearest its limit")
        statuses = {}
        with closing(_run_side_by_side(rows, machine, Path(scratch), jobs, timeout)) as finished:
            for job, outcome in finished:
                log.write(f"\n===== {job.name}\n{job.output()}\n")
                say(f"{job.name:<27}{outcome.status:<8}{job.seconds():>7.1f}  {outcome.detail}")
                statuses[job.name] = outcome.status
        counts = Counter(statuses.values())
        say(
            f"\n{counts['ok']} passed, {counts['FAILED']} failed and {counts['skipped']} skipped "
            f"in {time.monotonic() - started:.0f} s; the log is {log_path}"
        )
        if counts["FAILED"]:
            say("Failed: " + " ".join(name for name in statuses if statuses[name] == "FAILED"))
    return not counts["FAILED"]


def _preload() -> None:
    """Import what most rows need, so that they inherit it."""
    for name in seqmill.__all__:
        getattr(seqmill, name)
    for module in _SLOW_IMPORTS:
        with suppress(ImportError):
            importlib.import_module(module)
    gc.freeze()  # Otherwise each row's garbage collector would walk, and so copy, all of torch.


def _find_machine(device: str, scratch: Path, timeout: float) -> Machine:
    """Try the device in a fork or, if an import has made CUDA unusable there, in a new process."""
    if device == "cpu":
        return Machine(device, "The CPU against itself", 0, True, "fork")
    for start_method in ("fork", "spawn"):
        unknown = Machine(device, "", 0, False, start_method)
        probe = Row(f"probe-{start_method}", _describe_gpu)
        job = _Job(probe, unknown, scratch)
        try:
            while (outcome := job.poll(timeout)) is None:
                time.sleep(0.05)
        finally:
            job.kill()
        if outcome.status == "ok":
            return Machine(*json.loads(outcome.detail))
    raise CannotStartError(f"CUDA cannot be used ({outcome.detail}); --device cpu tests the script")


def _describe_gpu(bench: Bench) -> None:
    """Compute something on the GPU, and leave the `Machine` in the note, as JSON."""
    require(torch.ones(2, device="cuda").sum().item() == 2, "the GPU cannot add")
    gpus = torch.cuda.device_count()
    machine = bench.machine._replace(
        description=f"{gpus} x {torch.cuda.get_device_name()} against the CPU",
        gpus=gpus,
        has_bf16=torch.cuda.get_device_capability() >= (8, 0),
    )
    bench.note = json.dumps(machine)


class _Job:
    """A row's process, which leads a process group that holds whatever the row starts."""

    def __init__(self, row: Row, machine: Machine, scratch: Path) -> None:
        self.name = row.name
        self._folder = scratch / "rows" / row.name
        self._folder.mkdir(parents=True)
        bench = Bench(machine, self._folder, scratch)
        context = multiprocessing.get_context(machine.start_method)
        self._process = context.Process(target=_be_row, args=(row, bench))
        self._started = time.monotonic()
        self._process.start()

    def seconds(self) -> float:
        """Return the time since the row started."""
        return time.monotonic() - self._started

    def output(self) -> str:
        """Return all that the row and its commands have printed."""
        path = self._folder / "output.txt"
        return path.read_text("utf-8", "replace") if path.exists() else ""

    def poll(self, timeout: float) -> Outcome | None:
        """Return how the row ended, or None if it is running and has time left."""
        status = self._process.exitcode
        if status is None:
            if self.seconds() < timeout:
                return None
            self._signal(signal.SIGUSR2)  # This prints where each thread is, for the log.
            self._process.join(0.5)
            return Outcome("FAILED", f"it did not end within {timeout:g} seconds")
        if status < 0:
            return Outcome("FAILED", f"its process was killed: {signal.strsignal(-status)}")
        path = self._folder / "outcome.json"
        if status > 0 or not path.exists():
            return Outcome("FAILED", f"its process exited early, with status {status}")
        return Outcome(*json.loads(path.read_text("utf-8")))

    def kill(self) -> None:
        """End the row's process and any that it left behind."""
        self._signal(signal.SIGKILL)
        self._process.kill()  # It may not have made its group yet.
        self._process.join(5)  # One that is stuck in the GPU's driver must not hold up the table.

    def _signal(self, number: int) -> None:
        """Send a signal to the row's process group, if that still exists."""
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)


def _run_side_by_side(
    rows: Sequence[Row], machine: Machine, scratch: Path, jobs: int, timeout: float
) -> Iterator[tuple[_Job, Outcome]]:
    """Keep up to `jobs` rows running, and yield each as it ends."""
    write_data(scratch)
    waiting = list(rows)
    running: list[_Job] = []
    try:
        while waiting or running:
            while waiting and len(running) < jobs:
                running.append(_Job(waiting.pop(0), machine, scratch))
            time.sleep(0.02)
            for job in list(running):
                if outcome := job.poll(timeout):
                    job.kill()
                    running.remove(job)
                    yield job, outcome
    finally:
        for job in running:
            job.kill()


def _be_row(row: Row, bench: Bench) -> None:
    """Run a row in the process that was started for it, and leave its outcome in its folder."""
    os.setsid()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    output = os.open(bench.folder / "output.txt", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, sys.stdout.fileno())
    os.dup2(output, sys.stderr.fileno())
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR2)
    outcome = _check(row, bench)
    (bench.folder / "outcome.json").write_text(json.dumps(outcome), "utf-8")
    sys.stdout.flush()
    os._exit(0)  # An orderly exit could hang on a thread or on a spoilt CUDA context.


def _check(row: Row, bench: Bench) -> Outcome:
    """Run a row's check, and judge what it raised and what it recorded."""
    missing = [module for module in row.needs if importlib.util.find_spec(module) is None]
    if missing:
        return Outcome("skipped", f"{' and '.join(missing)} is not installed")
    try:
        row.check(bench, *row.arguments)
        require(bench.comparisons or bench.note, "it compared nothing")
    except SkipError as error:
        return Outcome("skipped", str(error))
    except Exception as error:
        traceback.print_exc()
        message = str(error) if isinstance(error, CheckError) else repr(error)
        return Outcome("FAILED", message[:200])
    if not bench.comparisons:
        return Outcome("ok", bench.note)
    worst = max(bench.comparisons, key=lambda item: (item.share_of_limit, item.limit > 0))
    detail = f"{worst}; {bench.note}" if bench.note else str(worst)
    return Outcome("ok" if worst.share_of_limit <= 1 else "FAILED", detail)

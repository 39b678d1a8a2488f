"""Running rows, each in a process of its own, and printing the table.

This process imports torch but never touches CUDA. So a fork of it starts in milliseconds, has a
CUDA context of its own, and cannot spoil another row's. The checks run side by side, and then the
timed rows one at a time.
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
from seqmill.utils import graphs

# Importing these takes seconds, which every row would otherwise spend again.
_SLOW_IMPORTS = ("torch._dynamo", "sacrebleu", "typer")
_LEAST_SECONDS = 15  # No timed row is started with less time left.


class CannotStartError(Exception):
    """The error for arguments or a machine with which no row can run."""


class Outcome(NamedTuple):
    """How a row ended."""

    status: str  # `ok`, `FAILED` or `skipped`.
    detail: str


class Limits(NamedTuple):
    """How much of the machine and of the user's time the rows may take."""

    jobs: int  # This many checks run at once.
    timeout: float  # A check fails after this many seconds.
    seconds: float  # No timed row goes on after this many seconds from the start.


def select(rows: Sequence[Row], names: Sequence[str], device: str) -> list[Row]:
    """Return the rows that have one of these names or begin with it and a hyphen; or else all."""

    def matches(row: Row, name: str) -> bool:
        return row.name == name or row.name.startswith(f"{name}-")

    for name in names:
        if not any(matches(row, name) for row in rows):
            raise CannotStartError(f"there is no row {name}; --list prints their names")
    if names:
        return [row for row in rows if any(matches(row, name) for name in names)]
    as_slow = {"check": _skip, "arguments": ["it takes minutes on a CPU; name it to run it"]}
    return [row._replace(**as_slow) if row.slow_on_cpu and device == "cpu" else row for row in rows]


def _skip(_: Bench, reason: str) -> None:
    """Stand in for the check of a row that is not to run."""
    raise SkipError(reason)


def run(
    rows: Sequence[Row],
    device: str,
    log_path: Path,
    limits: Limits,
    multi30k: Path | None,
    is_complete: bool,
) -> bool:
    """Run the rows, print a line as each ends, write the log, and return whether none failed.

    Only a run that `is_complete`, with no row left out, can prove the fast paths.
    """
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
        for name in ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"):
            os.environ[name] = str(Path(scratch, name))  # Every pass starts from nothing.
        machine = _find_machine(device, Path(scratch), limits.timeout)
        machine = machine._replace(multi30k=multi30k and str(multi30k.resolve()))
        say(f"seqmill {seqmill.__version__} in {Path(seqmill.__file__).parent}")
        say(f"{machine.description}, torch {torch.__version__}, Python {platform.python_version()}")
        say(f"{'row':<28}{'result':<8}{'seconds':>7}  the difference nearest its limit, or times")
        statuses = {}
        with closing(_run_all(rows, machine, Path(scratch), limits, started)) as finished:
            for job, outcome in finished:
                log.write(f"\n===== {job.name}\n{job.output()}\n")
                say(f"{job.name:<28}{outcome.status:<8}{job.seconds():>7.1f}  {outcome.detail}")
                statuses[job.name] = outcome.status
        counts = Counter(statuses.values())
        say(
            f"\n{counts['ok']} passed, {counts['FAILED']} failed and {counts['skipped']} skipped "
            f"in {time.monotonic() - started:.0f} s; the log is {log_path}"
        )
        if counts["FAILED"]:
            say("Failed: " + " ".join(name for name in statuses if statuses[name] == "FAILED"))
        if is_complete and device == "cuda":
            say(verdict(rows, statuses, machine))
    return not counts["FAILED"]


def verdict(rows: Sequence[Row], statuses: dict[str, str], machine: Machine) -> str:
    """Say whether a complete run has proved the fast paths. A rival's timing has no say in that."""
    wanting = [
        row.name
        for row in rows
        if (statuses[row.name] == "FAILED" and (row.is_fast or not row.budget))
        or (statuses[row.name] == "skipped" and row.is_fast and not row.budget)
    ]
    if wanting:
        return f"The fast paths are not proved on this GPU, for want of: {' '.join(wanting)}"
    return (
        f"The fast paths are proved on this GPU, so you may set {graphs.TRUST_VARIABLE}=1 for "
        f"`auto` to take them.\nTo make that the default, add {tuple(machine.capability)} to "
        "PROVEN_CAPABILITIES in src/seqmill/utils/graphs.py."
    )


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
        gigabytes=torch.cuda.get_device_properties(0).total_memory / 1e9,
        capability=torch.cuda.get_device_capability(),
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


def _run_all(
    rows: Sequence[Row], machine: Machine, scratch: Path, limits: Limits, started: float
) -> Iterator[tuple[_Job, Outcome]]:
    """Run the checks, and then the timed rows that there is time for, yielding each as it ends."""
    write_data(scratch)
    checks = [row for row in rows if not row.budget]
    yield from _run_side_by_side(checks, machine, scratch, limits.jobs, limits.timeout)
    out_of_time = "the time ran out; name the row, or raise --minutes"
    for row in (row for row in rows if row.budget):
        left = started + limits.seconds - time.monotonic()
        if left < _LEAST_SECONDS:
            row = row._replace(check=_skip, arguments=[out_of_time])
        timeout = min(row.budget, max(left, _LEAST_SECONDS))
        with closing(_run_side_by_side([row], machine, scratch, 1, timeout)) as finished:
            for job, outcome in finished:
                is_cut_short = outcome.status == "FAILED" and job.seconds() >= left
                yield job, Outcome("skipped", out_of_time) if is_cut_short else outcome


def _run_side_by_side(
    rows: Sequence[Row], machine: Machine, scratch: Path, jobs: int, timeout: float
) -> Iterator[tuple[_Job, Outcome]]:
    """Keep up to `jobs` rows running, and yield each as it ends."""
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
    graphs.PROVEN_CAPABILITIES = frozenset()  # Only `gate.taking` opens the gate.
    if row.budget and bench.machine.device == "cuda":
        _take_whole_machine()
    outcome = _check(row, bench)
    (bench.folder / "outcome.json").write_text(json.dumps(outcome), "utf-8")
    sys.stdout.flush()
    os._exit(0)  # An orderly exit could hang on a thread or on a spoilt CUDA context.


def _take_whole_machine() -> None:
    """Give a timed row every core, as a user's program has, and only the first GPU."""
    for name in ("OMP_NUM_THREADS", "TOKENIZERS_PARALLELISM", "TORCHINDUCTOR_COMPILE_THREADS"):
        del os.environ[name]
    torch.set_num_threads(
        len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    )
    # The Trainer would spread its batches over all of them.
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0")
    os.environ["CUDA_VISIBLE_DEVICES"] = visible.partition(",")[0]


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
    except (Exception, SystemExit) as error:  # The benchmarks' helpers exit with a message.
        traceback.print_exc()
        message = str(error) if isinstance(error, CheckError) else repr(error)
        return Outcome("FAILED", message[:200])
    if not bench.comparisons:
        return Outcome("ok", bench.note)
    worst = max(bench.comparisons, key=lambda item: (item.share_of_limit, item.limit > 0))
    detail = f"{worst}; {bench.note}" if bench.note else str(worst)
    return Outcome("ok" if worst.share_of_limit <= 1 else "FAILED", detail)

"""What a row works with: seqmill's commands, a scratch folder, and a record of comparisons."""

import fcntl
import importlib
import json
import math
import runpy
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

from gpu_checks.toy_data import LEARNING, VARIANTS, Settings

CHECKOUT = Path(__file__).resolve().parents[2]
ON_CPU = {"train.device": "cpu", "train.precision": "fp32"}


class CheckError(Exception):
    """The error that ends a row as failed."""


class SkipError(Exception):
    """The error that ends a row as skipped, because it cannot run on this machine."""


class Machine(NamedTuple):
    """The device under test, as a child process found it. The parent must not touch CUDA."""

    device: str
    description: str
    gpus: int
    has_bf16: bool
    start_method: str  # How `multiprocessing` can start a process that uses the device.
    gigabytes: float = 0  # The memory of the first GPU.
    capability: Sequence[int] = ()  # Its compute capability.
    multi30k: str | None = None  # The folder of that corpus, if there is one.

    @property
    def precisions(self) -> list[str]:
        """The precisions that the device has."""
        return ["fp32", "bf16", "fp16"] if self.has_bf16 else ["fp32", "fp16"]

    @property
    def half_precision(self) -> str:
        """The half precision that seqmill chooses on such a GPU."""
        return self.precisions[1]


class Comparison(NamedTuple):
    """One relative difference from the expected result, with the most that is allowed."""

    name: str
    difference: float
    limit: float

    @property
    def share_of_limit(self) -> float:
        """The difference as a multiple of its limit; above 1 is a failure."""
        if self.difference == 0:
            return 0.0
        return self.difference / self.limit if self.limit else math.inf

    def __str__(self) -> str:
        return f"{self.difference:7.1e} of {self.limit:5.0e}  {self.name}"


@dataclass
class Bench:
    """The workplace of one row, in that row's own process."""

    machine: Machine
    folder: Path  # The row's own.
    shared: Path  # The toy data, and the CPU runs that several rows compare with.
    comparisons: list[Comparison] = field(default_factory=list)
    note: str = ""  # A remark for the table.

    def compare(self, name: str, values: Any, expected: Any, limit: float) -> None:
        """Record the largest error in an array of numbers, relative to the largest expected one."""
        values = np.asarray(values, dtype=np.float64)
        expected = np.asarray(expected, dtype=np.float64)
        require(expected.size > 0, f"{name}: there is nothing to compare")
        require(values.shape == expected.shape, f"{name}: {values.shape}, not {expected.shape}")
        error = np.abs(values - expected).max()
        self.record(name, float(error / (np.abs(expected).max() or 1)), limit)

    def record(self, name: str, difference: float, limit: float) -> None:
        """Record a difference. The row goes on, and fails at its end if one is over its limit."""
        comparison = Comparison(name, math.inf if math.isnan(difference) else difference, limit)
        print(comparison, flush=True)
        self.comparisons.append(comparison)

    def recipe(self, variant: str) -> Settings:
        """Return the settings of a variant's short run, with the paths of the toy data."""
        settings: Settings = {"data.cache": self.shared / "cache"}
        if start := VARIANTS[variant].starts_from:
            settings["model.init"] = self.cpu_run(start)
        return settings | {
            key: self.shared / value if isinstance(value, Path) else value
            for key, value in VARIANTS[variant].settings.items()
        }

    def on_device(self, precision: str = "fp32") -> Settings:
        """Return the settings that put a run on the device.

        The small micro-batches exercise gradient accumulation. They also change the order of
        summing, so that a CPU that stands in for the GPU has some rounding to show.
        """
        return {
            "train.device": self.machine.device,
            "train.precision": precision,
            "train.micro_tokens": 128,
        }

    def train(self, name: str, settings: Settings, recipe_file: Path | None = None) -> Path:
        """Run `seqmill train` into a folder of this row's, and return the folder."""
        out = self.folder / name
        files = [recipe_file] if recipe_file else []
        with expecting_use_of(settings["train.device"]):
            seqmill("train", *files, *as_arguments(settings | {"out": out}))
        return out

    def cpu_run(self, variant: str) -> Path:
        """Return a variant's short run on the CPU in fp32."""
        return self._shared_run(variant, self.recipe(variant))

    def learnt_model(self, variant: str) -> Path:
        """Return a run on the CPU that is long enough to have learnt the toy data."""
        return self._shared_run(f"{variant}-learnt", self.recipe(variant) | LEARNING)

    def _shared_run(self, name: str, settings: Settings) -> Path:
        """Train on the CPU, unless another row has done or is doing so, and return the folder."""
        settings = settings | ON_CPU
        return self.once(name, lambda out: seqmill("train", *as_arguments(settings | {"out": out})))

    def once(self, name: str, make: Callable[[Path], object]) -> Path:
        """Return a shared folder, which `make` fills unless another row has done or is doing so."""
        out = self.shared / name
        done = self.shared / f"{name}.done"
        with open(self.shared / f"{name}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not done.exists():
                make(out)
                done.touch()
        return out

    def infer(self, *arguments: object) -> str:
        """Run a command that takes `--device` on the device, and return its standard output."""
        with expecting_use_of(self.machine.device):
            return seqmill(*arguments, "--device", self.machine.device)


class Row(NamedTuple):
    """One line of the table. `check` fails by raising, or by recording too large a difference."""

    name: str
    check: Callable[..., None]  # It is called with a `Bench` and then `arguments`.
    arguments: Sequence[Any] = ()
    needs: Sequence[str] = ()  # The optional modules without which it is skipped.
    slow_on_cpu: bool = False  # With `--device cpu`, it runs only if it is named.
    is_fast: bool = False  # It checks a path that the gate holds back, so a proof needs it.
    budget: float = 0  # A timed row runs alone, for at most this many seconds.


def require(condition: object, message: str) -> None:
    """Fail the row with this message unless the condition holds."""
    if not condition:
        raise CheckError(message)


def as_arguments(settings: Settings) -> list[str]:
    """Return settings as the `KEY=VALUE` arguments of a command."""
    return [f"{key}={value}" for key, value in settings.items()]


def seqmill(*arguments: object, status: int = 0) -> str:
    """Run a command, require this exit status, and return its standard output.

    It runs in this process, since importing torch takes longer than most of these commands do.
    """
    sys.argv = ["seqmill", *map(str, arguments)]
    print("$", *sys.argv, flush=True)
    exit_status: object = 0
    with tempfile.TemporaryFile("w+", encoding="utf-8") as file:
        try:
            with redirect_stdout(file):
                runpy.run_module("seqmill", run_name="__main__")
        except SystemExit as leaving:
            exit_status = leaving.code or 0
        file.seek(0)
        output = file.read()
    print(output if len(output) < 2000 else f"{output[:500]} [...]", flush=True)
    require(exit_status == status, f"seqmill {arguments[0]} exited with {exit_status}")
    return output


@contextmanager
def expecting_use_of(device: str) -> Iterator[None]:
    """Fail if the device is a GPU and nothing inside allocates on it: the CPU would agree."""

    def allocations() -> int:
        return torch.cuda.memory_stats().get("allocation.all.allocated", 0)

    if device == "cpu":
        yield
        return
    before = allocations()
    yield
    require(allocations() > before, "the command did not use the GPU")


def json_lines(text: str) -> list[dict[str, Any]]:
    """Return the objects of a text in JSON Lines."""
    return [json.loads(line) for line in text.splitlines()]


def logged(run: Path, name: str, split: str = "train") -> list[float]:
    """Return one figure from each of a run's training or validation rows that has it."""
    rows = json_lines((run / "metrics.jsonl").read_text("utf-8"))
    return [row[name] for row in rows if row["split"] == split and name in row]


def fixture(path: str) -> Path:
    """Return a path in the checkout's tests, or skip the row if the tests were left behind."""
    if not (CHECKOUT / "tests").is_dir():
        raise SkipError(f"there is no {CHECKOUT / 'tests'}")
    return CHECKOUT / "tests" / path


def test_helper(name: str) -> ModuleType:
    """Import one of the helper modules of the checkout's tests."""
    folder = str(fixture(""))
    if folder not in sys.path:
        sys.path.append(folder)
    return importlib.import_module(name)

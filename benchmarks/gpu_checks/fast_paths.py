"""The checks of fixed shapes, CUDA graphs and compiling, against the plain path.

`path` is `fixed` or `compiled`, as in `gate.PATHS`.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from unittest import mock

import torch

from gpu_checks import tolerances, training
from gpu_checks.bench import ON_CPU, Bench, json_lines, logged, require
from gpu_checks.gate import PATHS, taking
from gpu_checks.inference import compare_records
from gpu_checks.toy_data import LEARNING, UPDATES, Settings
from gpu_checks.training import ONE_UPDATE, compare_runs
from seqmill.nn.batch import PackedBatch
from seqmill.tasks.seq2seq.task import Seq2Seq
from seqmill.training import update
from seqmill.training.fixed_shapes.device_update import DeviceUpdate

# Nothing is due between the rows of the log, so the host queues several updates at a time.
STRETCHES = {"log.every": 3}


def _train(bench: Bench, name: str, recipe: Settings, path: str, precision: str) -> Path:
    """Train on the device by a fast path, which must not fall back."""
    with taking(bench, path):
        return bench.train(name, recipe | bench.on_device(precision) | PATHS[path])


def train_and_resume(bench: Bench, path: str, variant: str, precisions: Sequence[str]) -> None:
    """Compare a run with the CPU's, and make it again, with stops, to the same bits.

    A resumed run's first update is not replayed, so this also compares a graph with its work.
    """
    recipe = bench.recipe(variant) | STRETCHES | {"train.steps": UPDATES, "checkpoint.keep": 1}
    expected = bench.train("expected", recipe | ON_CPU)
    for precision in precisions:
        run = _train(bench, precision, recipe, path, precision)
        compare_runs(bench, run, expected, variant, precision)
        settings = recipe | bench.on_device(precision) | PATHS[path]
        with taking(bench, path):
            stopped = bench.train(f"{precision}-resumed", settings | ONE_UPDATE)
            require(not logged(stopped, "loss"), "it did not stop before its first row")
            resumed = bench.train(f"{precision}-resumed", settings)
        for name in ("model", "optimiser"):
            ours, unbroken = (
                next(folder.glob(f"checkpoints/step-*/{name}.safetensors")).read_bytes()
                for folder in (resumed, run)
            )
            require(ours == unbroken, f"in {precision}, the resumed {name} has other bits")
    bench.note = "resumed bit for bit"


def train_with(bench: Bench, options: Settings) -> None:
    """Replay the updates of a translation model with these options, such as another optimiser."""
    recipe = bench.recipe("seq2seq") | STRETCHES | options
    run = _train(bench, "run", recipe, "fixed", "fp32")
    compare_runs(bench, run, bench.train("expected", recipe | ON_CPU), "seq2seq", "fp32")


def learn(bench: Bench) -> None:
    """Learn the toy task while validating, so that captured searches meet changing weights."""
    settings = bench.recipe("seq2seq") | LEARNING | PATHS["fixed"] | {"valid.every": 50}
    with taking(bench, "fixed"):
        run = bench.train("run", settings | {"train.device": bench.machine.device})
    chrf = logged(run, "chrf", "valid")[-1]
    expected = logged(bench.learnt_model("seq2seq"), "chrf", "valid")[-1]
    bench.compare("chrF", chrf, expected, tolerances.METRIC)


def skip_a_gradient(bench: Bench, path: str) -> None:
    """Make one batch's loss NaN in the middle of the run, and lose only that batch."""
    recipe = bench.recipe("seq2seq") | STRETCHES
    keys = []

    def note_key(inputs: PackedBatch, loss: torch.Tensor) -> torch.Tensor:
        keys.append(int(inputs.layout.dropout_keys[0]))
        return loss

    def poison(inputs: PackedBatch, loss: torch.Tensor) -> torch.Tensor:
        is_bad = (inputs.layout.dropout_keys == keys[len(keys) // 2]).any()
        return loss * torch.where(is_bad, torch.nan, 1)  # A replay does this too.

    with _changing_the_loss(note_key):
        bench.train("clean", recipe | ON_CPU)
    with _changing_the_loss(poison):
        expected = bench.train("expected", recipe | ON_CPU)
        run = _train(bench, "run", recipe, path, "bf16")
    require(sum(logged(expected, "skipped")) == 1, "the CPU did not skip one batch")
    bench.compare("skipped", logged(run, "skipped"), logged(expected, "skipped"), tolerances.EXACT)
    compare_runs(bench, run, expected, "seq2seq", "bf16")


def _changing_the_loss(
    change: Callable[[PackedBatch, torch.Tensor], torch.Tensor],
) -> AbstractContextManager[object]:
    """Return a context in which a translation model's training loss passes through `change`."""
    losses = Seq2Seq.losses

    def changed(task: Seq2Seq, model: torch.nn.Module, inputs: PackedBatch) -> dict:
        sums = losses(task, model, inputs)
        return sums | {"loss": change(inputs, sums["loss"])} if model.training else sums

    return mock.patch.object(Seq2Seq, "losses", changed)


def overflow_in_fp16(bench: Bench, path: str) -> None:
    """Double fp16's loss scale after every update until it overflows, and learn the same."""
    recipe = bench.recipe("seq2seq") | STRETCHES | {"train.steps": 12}
    with mock.patch.object(update, "SCALE_GROWTH_STEPS", 1):
        run = _train(bench, "run", recipe, path, "fp16")
    require(sum(logged(run, "overflows")) > 0, "the gradient never overflowed")
    compare_runs(bench, run, bench.train("expected", recipe | ON_CPU), "seq2seq", "fp16")


def recover_from_out_of_memory(bench: Bench, path: str) -> None:
    """Ask for a capacity that cannot fit, and get the run that small micro-batches give.

    Each new capture has a stream with cuBLAS workspaces of its own, so a GPU needs a wide margin.
    One copy of the feed-forward layer's activations then takes 1 GB.
    """
    recipe = bench.recipe("long") | training.TOO_LARGE | bench.on_device() | {"train.steps": 4}
    if bench.machine.device == "cuda":
        recipe |= {"model.ffn": 32768, "model.activation": "relu"}
    expected = bench.train("expected", recipe | PATHS["plain"])
    with training.shortage(bench, margin=1.5e9), taking(bench, path, is_short_of_memory=True):
        run = bench.train("run", recipe | PATHS[path] | {"train.micro_tokens": 8192})
    compare_runs(bench, run, expected, "long", "fp32")


def never_wait(bench: Bench, path: str, variants: Sequence[str]) -> None:
    """Once the graphs are captured, let the host wait for the device only to read the records."""
    begin, read = DeviceUpdate.begin, DeviceUpdate.read
    guarded = []

    def forbid_waiting(is_forbidden: bool) -> None:
        if bench.machine.device == "cuda":
            torch.cuda.set_sync_debug_mode("error" if is_forbidden else "default")

    def guarded_begin(self: DeviceUpdate, number: int, *arguments: object) -> None:
        if number > 3:
            guarded.append(number)
            forbid_waiting(True)
        begin(self, number, *arguments)

    def unguarded_read(self: DeviceUpdate, records: list[torch.Tensor]) -> object:
        forbid_waiting(False)
        return read(self, records)

    with mock.patch.multiple(DeviceUpdate, begin=guarded_begin, read=unguarded_read):
        for variant in variants:
            _train(bench, variant, bench.recipe(variant) | STRETCHES, path, "bf16")
    expected = len(variants) * (UPDATES - 3)
    require(len(guarded) == expected, f"{len(guarded)} updates were watched, not {expected}")
    is_watched = bench.machine.device == "cuda"
    bench.note = f"no wait in {expected} updates" if is_watched else "a CPU has no waits to find"


def search(
    bench: Bench, variants: Sequence[str], inputs: str, options: str, precisions: Sequence[str]
) -> None:
    """Generate on the device with captured steps, and without. Several models are an ensemble."""
    command = ["generate", *map(bench.learnt_model, variants), "--input", bench.shared / inputs]
    command += [*options.split(), "--format", "jsonl"]
    for precision in precisions:
        records = {}
        for path in ("plain", "fixed"):
            with taking(bench, path):
                records[path] = json_lines(bench.infer(*command, "--precision", precision))
        compare_records(bench, records["fixed"], records["plain"], variants[0], precision)

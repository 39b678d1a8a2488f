"""What the benchmarks share: their arguments, running seqmill's commands, and reading its logs."""

import argparse
import contextlib
import io
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import yaml

SEQMILL = [sys.executable, "-m", "seqmill"]


def make_parser(description, corpus=None):
    """Return a parser for a script with this docstring.

    With `corpus`, the first argument is the folder of data sets, and `data` is that corpus in it.
    """

    def corpus_in(folder):
        path = Path(folder, corpus)
        if not path.is_dir():
            raise argparse.ArgumentTypeError(f"there is no {path}")
        return path

    parser = argparse.ArgumentParser(description=description.partition("\n")[0])
    if corpus:
        parser.add_argument("data", type=corpus_in, help=f"Read {corpus}/ in this folder.")
    return parser


def add_device(parser):
    """Add the `--device` option to a parser."""
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], default="cpu", help="Measure on this device."
    )


def add_rounds(parser):
    """Add the `--rounds` option to a parser."""
    parser.add_argument(
        "--rounds", type=int, default=3, help="Measure each contender this many times, in turn."
    )


def median_and_range(values, form="{:.2f}x"):
    """Return a text such as `1.20x (from 1.10x to 1.25x)`."""
    median = form.format(statistics.median(values))
    return f"{median} (from {form.format(min(values))} to {form.format(max(values))})"


def format_metrics(metrics):
    """Return named figures as one line."""
    return "  ".join(f"{name} {value:.4g}" for name, value in metrics.items())


def read_lines(path):
    """Return the lines of a UTF-8 file, in which only a line feed ends a line."""
    return path.read_text("utf-8").removesuffix("\n").split("\n")


def in_new_process(function, *arguments):
    """Call a function in a new process, so that no contender inherits another's memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def quiet():
    """Return a context in which seqmill's messages are discarded."""
    return contextlib.redirect_stderr(io.StringIO())


def update_clock(end_times):
    """Return a callback for transformers' Trainer that appends the time after each update."""
    import torch
    from transformers import TrainerCallback

    class Clock(TrainerCallback):
        def on_step_end(self, *_, **__):
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            end_times.append(time.perf_counter())

    return Clock()


def read_recipe(path, arguments=()):
    """Return a recipe file's settings by dotted key, with `KEY=VALUE` arguments laid over them."""

    def flatten(mapping, prefix):
        for key, value in mapping.items():
            if isinstance(value, dict):
                yield from flatten(value, f"{prefix}{key}.")
            else:
                yield prefix + key, value

    settings = dict(flatten(yaml.safe_load(Path(path).read_text("utf-8")), ""))
    for argument in arguments:
        key, equals, value = argument.partition("=")
        if not equals:
            sys.exit(f"{argument} is not of the form KEY=VALUE")
        settings = {name: old for name, old in settings.items() if not name.startswith(f"{key}.")}
        settings[key] = None if value == "null" else value
    return settings


def translation_settings(data, folder):
    """Return the settings of Multi30k in fp32 on the CPU. Runs in `folder` share their tokens."""
    return {
        "task": "seq2seq",
        "data.train.source": data / "train.en",
        "data.train.target": data / "train.de",
        "data.cache": Path(folder, "cache"),
        "data.hold_out": 0,
        "train.device": "cpu",
        "train.precision": "fp32",
        "log.every": 1,
    }


def parallel_settings(processes, strategy="data"):
    """Return the settings that share a run among local processes."""
    return {"parallel.processes": processes, "parallel.strategy": strategy}


def timed_lines(command, environment=None):
    """Run a command, and return each line that it prints with the seconds since its launch."""
    environment = dict(environment or os.environ, PYTHONUNBUFFERED="1")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "encoding": "utf-8"}
    started = time.perf_counter()
    with subprocess.Popen(command, env=environment, **pipes) as child:
        lines = [(time.perf_counter() - started, line.rstrip("\n")) for line in child.stdout]
    if child.returncode:
        sys.exit("\n".join(line for _, line in lines[-30:]))
    return lines


class Checkout:
    """A copy of seqmill, which runs its commands in this interpreter from its own source."""

    def __init__(self, root):
        self.root = root.resolve()
        source = self.root / "src"
        self.environment = os.environ | {"PYTHONPATH": str(source)}
        # An installed seqmill that took precedence would be measured against itself.
        program = "import seqmill; print(seqmill.__file__)"
        imported = subprocess.run(
            [sys.executable, "-P", "-c", program],
            env=self.environment,
            capture_output=True,
            text=True,
        )
        if not Path(imported.stdout.strip()).is_relative_to(source):
            sys.exit(f"seqmill cannot be imported from {source}")

    def run(self, *arguments):
        """Run one of seqmill's commands, and return all that it prints."""
        command = [sys.executable, "-P", "-m", "seqmill", *map(str, arguments)]
        return "\n".join(line for _, line in timed_lines(command, self.environment))


def with_random_start(settings, checkout):
    """Return settings under which the checkout in this folder draws its first weights at random.

    Versions that have no other start do not know `model.start`.
    """
    plain = {key: value for key, value in settings.items() if not key.startswith("model.start")}
    knows_key = "`model.start`" in Path(checkout, "docs/keys.md").read_text("utf-8")
    return plain | {"model.start": "random"} if knows_key else plain


def recipe_command(settings, name="train"):
    """Return the command line of `seqmill train`, or of another command that takes settings."""
    return [*SEQMILL, name, *(f"{key}={value}" for key, value in settings.items())]


def train(settings):
    """Run `seqmill train` to its end, and return the training rows of its metrics.jsonl."""
    result = subprocess.run(recipe_command(settings), capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)
    return training_rows(settings["out"])


def training_rows(run):
    """Return the training rows that a run has written in full so far."""
    file = Path(run, "metrics.jsonl")
    lines = file.read_text().split("\n")[:-1] if file.exists() else []
    return [row for row in map(json.loads, lines) if row["split"] == "train"]


def tokens_per_second(rows):
    """Return the speed of training over some rows of a run's metrics.jsonl."""
    return sum(row["tokens"] for row in rows) / sum(row["seconds"] for row in rows)

"""What the benchmarks that drive the `seqmill train` command share."""

import argparse
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path


def parser_for(description, corpus="multi30k"):
    def within(folder):
        if not (path := Path(folder, corpus)).is_dir():
            raise argparse.ArgumentTypeError(f"there is no {path}")
        return path

    parser = argparse.ArgumentParser(description=description.partition("\n")[0])
    parser.add_argument("data", type=within, help=f"the folder that holds {corpus}/")
    return parser


def add_device(parser):
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")


def spread(values, form="{:.2f}x"):
    middle, low, high = (form.format(f(values)) for f in (statistics.median, min, max))
    return f"{middle} (from {low} to {high})"


def apart(function, *arguments):
    """Call a function in a new process, so that no contender inherits another's memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def clock(ends):
    """A callback for transformers' Trainer, which adds to `ends` the time after each update."""
    import torch
    from transformers import TrainerCallback

    class Clock(TrainerCallback):
        def on_step_end(self, *_, **__):
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            ends.append(time.perf_counter())

    return Clock()


def translation(data, folder):
    """Multi30k English to German in fp32 on the CPU, tokenised once for the runs in a folder."""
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


def timed_lines(command, environment=None):
    """Run a command, and give each line that it prints with the seconds since its launch."""
    environment, started = (
        dict(environment or os.environ, PYTHONUNBUFFERED="1"),
        time.perf_counter(),
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "encoding": "utf-8"}
    with subprocess.Popen(command, env=environment, **pipes) as child:
        lines = [(time.perf_counter() - started, line.rstrip("\n")) for line in child.stdout]
    if child.returncode:
        sys.exit("\n".join(line for _, line in lines[-30:]))
    return lines


def layout(processes, strategy="data"):
    return {"parallel.processes": processes, "parallel.strategy": strategy}


def command(settings):
    return [sys.executable, "-m", "seqmill", "train", *(f"{k}={v}" for k, v in settings.items())]


def train(settings):
    """Run to the end, and give the training rows."""
    result = subprocess.run(command(settings), capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)
    return training_rows(settings["out"])


def training_rows(run):
    """The rows that are complete so far."""
    file = Path(run, "metrics.jsonl")
    lines = file.read_text().split("\n")[:-1] if file.exists() else []
    return [row for row in map(json.loads, lines) if row["split"] == "train"]

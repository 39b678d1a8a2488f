"""Speed and memory of each strategy on two one-thread processes. Linux only.

    python benchmarks/scaling.py DATA [--rounds 3] [--updates 8] [--only speed|memory]

Speed is on the workload of training.py, against one one-thread process in the same round. Memory
is each process's peak resident set while a model of 100 million parameters starts, makes three
updates with the default optimiser, and is saved.
"""

import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from harness import (
    add_rounds,
    make_parser,
    parallel_settings,
    recipe_command,
    tokens_per_second,
    train,
    translation_settings,
)
from workloads import REFERENCE, WARM_UP

STRATEGIES = ["data", "sharded", "pipeline", "local_sgd"]
LARGE = {"model.layers": 6, "model.width": 768, "model.heads": 12, "model.ffn": 2816}


def training_speed(settings):
    """Train, and return the target tokens a second after the first updates."""
    return tokens_per_second(train(settings)[WARM_UP:])


def measure_speed(recipe, folder, arguments):
    """Print each strategy's speed on two processes, as a multiple of one process's."""
    recipe = recipe | REFERENCE.settings | {"train.steps": WARM_UP + arguments.updates}
    ratios = {name: [] for name in STRATEGIES}
    for number in range(1, arguments.rounds + 1):
        alone = training_speed(recipe | {"out": f"{folder}/alone-{number}"})
        print(f"Round {number}: one process, {alone:,.0f} target tokens/s", flush=True)
        for name in STRATEGIES:
            together = training_speed(
                recipe | parallel_settings(2, name) | {"out": f"{folder}/{name}-{number}"}
            )
            ratios[name].append(together / alone)
    for name, values in ratios.items():
        target = "; the target is at least 1.8x" if name == "data" else ""
        print(
            f"2 x {name}: {statistics.median(values):.2f}x one process "
            f"(from {min(values):.2f}x to {max(values):.2f}x{target})",
            flush=True,
        )


def peak_memory(settings):
    """Train, and return each worker's peak memory in MB, and the command's messages."""
    peaks = {}
    with tempfile.TemporaryFile("w+") as log:
        child = subprocess.Popen(recipe_command(settings), stderr=log)
        while child.poll() is None:
            with suppress(OSError, psutil.Error):
                for worker in psutil.Process(child.pid).children():
                    status = Path(f"/proc/{worker.pid}/status").read_text()
                    if match := re.search(r"VmHWM:\s*(\d+) kB", status):
                        peaks[worker.pid] = int(match[1]) * 1024 / 1e6
            time.sleep(0.05)
        log.seek(0)
        messages = log.read()
    if child.returncode:
        sys.exit(messages)
    return [peaks[pid] for pid in sorted(peaks)], messages


def measure_memory(recipe, folder):
    """Print each strategy's peak memory for a large model, beside that of `data`."""
    recipe = recipe | LARGE | {"train.steps": 3, "train.batch_tokens": 1024}
    for name in STRATEGIES:
        peaks, messages = peak_memory(
            recipe | parallel_settings(2, name) | {"out": f"{folder}/large-{name}"}
        )
        if name == "data":
            replica = max(peaks)
            parameters = re.search("[0-9,]+ parameters", messages)[0]
            print(f"Peak memory of each process, with {parameters}")
        target = " (the target is at most 75%)" if name in ("sharded", "pipeline") else ""
        sizes = " and ".join(f"{peak:,.0f}" for peak in peaks)
        print(f"2 x {name}: {sizes} MB, {max(peaks) / replica:.0%} of data{target}", flush=True)


def main():
    """Measure speed and then memory, or only one of them."""
    parser = make_parser(__doc__, "multi30k")
    add_rounds(parser)
    parser.add_argument(
        "--updates", type=int, default=8, help="Time this many updates in each turn."
    )
    parser.add_argument("--only", choices=["speed", "memory"], help="Measure only this.")
    arguments = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    if arguments.only != "memory":
        with tempfile.TemporaryDirectory() as folder:
            measure_speed(translation_settings(arguments.data, folder), folder, arguments)
    if arguments.only != "speed":
        with tempfile.TemporaryDirectory() as folder:
            measure_memory(translation_settings(arguments.data, folder), folder)


if __name__ == "__main__":
    main()

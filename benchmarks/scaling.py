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
from runs import command, layout, parser_for, train, translation
from workloads import REFERENCE, WARM_UP

STRATEGIES = ["data", "sharded", "pipeline", "local_sgd"]
LARGE = {"model.layers": 6, "model.width": 768, "model.heads": 12, "model.ffn": 2816}


def rate(settings):
    rows = train(settings)[WARM_UP:]
    return sum(row["tokens"] for row in rows) / sum(row["seconds"] for row in rows)


def speed(recipe, folder, arguments):
    recipe = recipe | REFERENCE.settings | {"train.steps": WARM_UP + arguments.updates}
    ratios = {name: [] for name in STRATEGIES}
    for number in range(1, arguments.rounds + 1):
        alone = rate(recipe | {"out": f"{folder}/alone-{number}"})
        print(f"Round {number}: one process, {alone:,.0f} target tokens/s", flush=True)
        for name in STRATEGIES:
            together = rate(recipe | layout(2, name) | {"out": f"{folder}/{name}-{number}"})
            ratios[name].append(together / alone)
    for name, values in ratios.items():
        target = "; the target is at least 1.8x" * (name == "data")
        print(
            f"2 x {name}: {statistics.median(values):.2f}x one process "
            f"(from {min(values):.2f}x to {max(values):.2f}x{target})",
            flush=True,
        )


def peaks(settings):
    """Each worker's peak in MB, and what the command said."""
    found = {}
    with tempfile.TemporaryFile("w+") as log:
        child = subprocess.Popen(command(settings), stderr=log)
        while child.poll() is None:
            with suppress(OSError, psutil.Error):
                for worker in psutil.Process(child.pid).children():
                    status = Path(f"/proc/{worker.pid}/status").read_text()
                    if match := re.search(r"VmHWM:\s*(\d+) kB", status):
                        found[worker.pid] = int(match[1]) * 1024 / 1e6
            time.sleep(0.05)
        log.seek(0)
        said = log.read()
    if child.returncode:
        sys.exit(said)
    return [found[pid] for pid in sorted(found)], said


def memory(recipe, folder, _):
    recipe = recipe | LARGE | {"train.steps": 3, "train.batch_tokens": 1024}
    for name in STRATEGIES:
        found, said = peaks(recipe | layout(2, name) | {"out": f"{folder}/large-{name}"})
        if name == "data":
            replica = max(found)
            print(f"Peak memory of each process, with {re.search('[0-9,]+ parameters', said)[0]}")
        target = " (the target is at most 75%)" * (name in ("sharded", "pipeline"))
        sizes = " and ".join(f"{peak:,.0f}" for peak in found)
        print(f"2 x {name}: {sizes} MB, {max(found) / replica:.0%} of data{target}", flush=True)


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--updates", type=int, default=8, help="timed updates in each turn")
    parser.add_argument("--only", choices=["speed", "memory"])
    arguments = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    for part in (speed, memory):
        if arguments.only in (None, part.__name__):
            with tempfile.TemporaryDirectory() as folder:
                part(translation(arguments.data, folder), folder, arguments)


if __name__ == "__main__":
    main()

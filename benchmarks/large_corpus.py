"""Preparation time, private memory and the time to resume, from one to ten million pairs.

    python benchmarks/large_corpus.py DATA [--millions 1 10]

The pairs are Multi30k's, each with its own number. The model is the tiny preset, and its memory
is watched through two validations, with their checkpoints and reports. To resume late without
days of training, a checkpoint's count of batches drawn is moved near the epoch's end.
"""

import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import cycle, islice
from pathlib import Path

import psutil
from harness import make_parser, recipe_command, translation_settings

UPDATES = 90
VALIDATE_EVERY = 40


def write_corpus(data, folder, count):
    """Write this many distinct pairs: Multi30k's again and again, each with its number."""
    for side in ("en", "de"):
        lines = (data / f"train.{side}").read_bytes().splitlines()
        with (folder / f"train.{side}").open("wb") as file:
            repeated = islice(cycle(lines), count)
            file.writelines(b"%s %d\n" % (line, number) for number, line in enumerate(repeated))


def private_megabytes(process, watching):
    """Wait for a process to end; return its peak private memory while `watching` was set."""
    peak = 0
    with suppress(psutil.NoSuchProcess):
        while process.status() != psutil.STATUS_ZOMBIE:
            if watching.is_set():
                memory = process.memory_info()
                peak = max(peak, memory.rss - memory.shared)
            time.sleep(0.01)
    return peak / 1e6


def watch(settings, updates):
    """Train until this many updates have been logged, and stop the run.

    Return the seconds until its data was ready, the seconds until its first update, and its peak
    private memory in MB from then on.
    """
    started = time.perf_counter()
    first_seen = {}  # For the first word of a message, the seconds until it first came.
    messages = []
    training = threading.Event()
    with (
        subprocess.Popen(recipe_command(settings), stderr=subprocess.PIPE, text=True) as child,
        ThreadPoolExecutor(1) as pool,
    ):
        peak = pool.submit(private_megabytes, psutil.Process(child.pid), training)
        for line in child.stderr:
            word = line.partition(" ")[0]
            first_seen.setdefault(word, time.perf_counter() - started)
            messages.append(line)
            if word == "update":
                training.set()
                updates -= 1
                if updates == 0:
                    child.terminate()
    if "update" not in first_seen:
        sys.exit("".join(messages))
    return first_seen["Data:"], first_seen["update"], peak.result()


def move_late(run):
    """Rewrite a run's only checkpoint as if 97% of its epoch's batches had been drawn."""
    from seqmill.utils.files import fingerprint, read_json, write_json

    (path,) = run.glob("checkpoints/*/checkpoint.json")
    index = read_json(path)
    index["state"]["batches"] = int(0.97 * index["identity"]["total_steps"])
    del index["checksum"]
    write_json(path, index | {"checksum": fingerprint(index)})


def main():
    """Print the times and the memory for each size of corpus."""
    parser = make_parser(__doc__, "multi30k")
    parser.add_argument(
        "--millions", type=float, nargs="+", default=[1, 10], help="Try these millions of pairs."
    )
    arguments = parser.parse_args()
    for millions in arguments.millions:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            write_corpus(arguments.data, folder, round(millions * 1e6))
            settings = translation_settings(folder, folder) | {
                "out": folder / "run",
                "model.preset": "tiny",
            }
            settings |= {"train.epochs": 1, "checkpoint.keep": 1, "train.batch_tokens": 4096}
            settings |= {"valid.every": VALIDATE_EVERY}
            del settings["train.precision"], settings["data.hold_out"]
            ready, _, peak = watch(settings, UPDATES)
            early = watch(settings, 1)[1]
            move_late(folder / "run")
            late = watch(settings, 1)[1]
        print(
            f"{millions:g} million pairs: ready in {ready:.0f} s ({ready / millions:.0f} s a "
            f"million); {peak:.0f} MB private in training; resumes in {early:.1f} s early and "
            f"{late:.1f} s late",
            flush=True,
        )


if __name__ == "__main__":
    main()

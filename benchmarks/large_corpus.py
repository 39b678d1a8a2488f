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
from runs import command, parser_for, translation

UPDATES, VALIDATE_EVERY = 90, 40


def write_corpus(data, folder, count):
    for side in ("en", "de"):
        lines = (data / f"train.{side}").read_bytes().splitlines()
        with (folder / f"train.{side}").open("wb") as file:
            file.writelines(b"%s %d\n" % (x, n) for n, x in enumerate(islice(cycle(lines), count)))


def private_megabytes(process, wanted):
    """The most that it has in any hundredth of a second while `wanted` is set, until it ends."""
    peak = 0
    with suppress(psutil.NoSuchProcess):
        while process.status() != psutil.STATUS_ZOMBIE:
            memory = process.memory_info()
            peak = max(peak, (memory.rss - memory.shared) * wanted.is_set())
            time.sleep(0.01)
    return peak / 1e6


def watch(settings, updates):
    """The seconds until its data is ready and until its first update, and its peak from then on."""
    started, marks, said, training = time.perf_counter(), {}, [], threading.Event()
    with (
        subprocess.Popen(command(settings), stderr=subprocess.PIPE, text=True) as child,
        ThreadPoolExecutor(1) as pool,
    ):
        peak = pool.submit(private_megabytes, psutil.Process(child.pid), training)
        for line in child.stderr:
            marks.setdefault(word := line.partition(" ")[0], time.perf_counter() - started)
            said.append(line)
            if word == "update":
                training.set()
                if not (updates := updates - 1):
                    child.terminate()
    if "update" not in marks:
        sys.exit("".join(said))
    return marks["Data:"], marks["update"], peak.result()


def move_late(run):
    """To 97% of its epoch."""
    from seqmill.utils.files import fingerprint, read_json, write_json

    (path,) = run.glob("checkpoints/*/checkpoint.json")
    index = read_json(path)
    index["state"]["batches"] = int(0.97 * index["identity"]["total_steps"])
    del index["checksum"]
    write_json(path, index | {"checksum": fingerprint(index)})


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--millions", type=float, nargs="+", default=[1, 10])
    arguments = parser.parse_args()
    for millions in arguments.millions:
        with tempfile.TemporaryDirectory() as name:
            write_corpus(arguments.data, folder := Path(name), round(millions * 1e6))
            settings = translation(folder, folder) | {"out": folder / "run", "model.preset": "tiny"}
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

"""How a re-ranking run's private memory grows with its collection. It needs Linux.

    python benchmarks/collection.py

The documents are made up, and every one is a candidate. The figure is the peak of anonymous
memory, from reading the files to the end of training.
"""

import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import recipe_command

SIZES = (100_000, 1_000_000)  # The numbers of documents.
DEPTH = 100  # Each query has this many candidates.
WORDS = [f"w{n}" for n in range(200)]


def write_collection(folder, documents):
    """Write this many documents with their queries, and return the settings that name them."""
    rng = random.Random(0)
    queries = range(documents // DEPTH)
    files = {
        "docs": (f"doc-{n}\t{' '.join(rng.choices(WORDS, k=20))}" for n in range(documents)),
        "queries": (f"{n}\t{' '.join(rng.choices(WORDS, k=4))}" for n in queries),
        "qrels": (f"{n} 0 doc-{n * DEPTH} 1" for n in queries),
        "train": (f"{n // DEPTH} Q0 doc-{n} 0 {rng.random():.4f} x" for n in range(documents)),
    }
    for name, lines in files.items():
        with Path(folder, name).open("w") as file:
            file.writelines(f"{line}\n" for line in lines)
    Path(folder, "vocab.txt").write_text("\n".join(["[UNK]", "[CLS]", "[SEP]", *WORDS]))
    return {f"data.{name}": Path(folder, name) for name in files}


def peak_bytes(settings):
    """Train, and return the most anonymous memory that the process was seen to hold."""
    peak = 0
    with subprocess.Popen(recipe_command(settings), stderr=subprocess.PIPE, text=True) as child:
        while child.poll() is None:
            status = Path(f"/proc/{child.pid}/status").read_text()
            if match := re.search(r"RssAnon:\s+(\d+)", status):
                peak = max(peak, 1024 * int(match[1]))
            time.sleep(0.02)
        if child.returncode:
            sys.exit(child.stderr.read())
    return peak


def main():
    """Print the peak for each size of collection, and the growth between the two."""
    peaks = []
    for documents in SIZES:
        with tempfile.TemporaryDirectory() as folder:
            settings = write_collection(folder, documents) | {
                "task": "rerank",
                "out": Path(folder, "run"),
            }
            settings |= {"tokenizer.path": Path(folder, "vocab.txt"), "model.preset": "tiny"}
            peaks.append(peak_bytes(settings | {"train.steps": 20, "train.device": "cpu"}))
        print(f"{documents:>9,} documents: {peaks[-1] / 1e6:,.0f} MB", flush=True)
    growth = (peaks[1] - peaks[0]) / (SIZES[1] - SIZES[0])
    print(f"{growth:.0f} bytes for each further document; the target is at most about 100")


if __name__ == "__main__":
    main()

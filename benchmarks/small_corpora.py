"""The defaults on small corpora, beside another checkout's: chrF, BLEU and the time to train.

    python benchmarks/small_corpora.py DATA --baseline CHECKOUT [--corpora fr-bam en-hau multi30k]

Each checkout trains on one thread, told only where the training and validation data are, and then
translates the test set with its default search. `seqmill compare` scores both outputs. Use
`--split dev` for any choice of settings. With `--out`, a finished run and its time are used again,
so delete this checkout's folders there after a change. The three corpora take two hours.
"""

import json
import os
import resource
import shutil
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from harness import Checkout, make_parser, read_lines

HERE = Path(__file__).resolve().parents[1]
CORPORA = ("fr-bam", "en-hau", "multi30k")
MULTI30K_FILES = {"train": "train", "dev": "val", "test": "test2016"}


class Seconds(NamedTuple):
    """The time from a command's launch to its end."""

    cpu: float
    wall: float


def data_settings(data, corpus):
    """Return the settings that name a corpus's training and validation pairs."""
    if corpus == "multi30k":
        return {
            f"data.{key}.{side}": data / corpus / f"{MULTI30K_FILES[split]}.{language}"
            for key, split in (("train", "train"), ("valid", "dev"))
            for side, language in (("source", "en"), ("target", "de"))
        }
    source, target = corpus.split("-")
    return {
        "data.train": data / f"mafand/{corpus}.train.jsonl",
        "data.valid": data / f"mafand/{corpus}.dev.jsonl",
        "data.columns.source": f"translation.{source}",
        "data.columns.target": f"translation.{target}",
    }


def read_sides(data, corpus, split):
    """Return the sources and the references of a split."""
    if corpus == "multi30k":
        return [read_lines(data / corpus / f"{MULTI30K_FILES[split]}.{x}") for x in ("en", "de")]
    lines = read_lines(data / f"mafand/{corpus}.{split}.jsonl")
    rows = [json.loads(line)["translation"] for line in lines]
    return [[" ".join(row[x].splitlines()) for row in rows] for x in corpus.split("-")]


def cpu_seconds():
    """Return the processor time that this process's finished children have used."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def train(checkout, settings, folder):
    """Train from raw text into `folder/run`, unless that is done, and return the time it took."""
    record = folder / "seconds.json"
    if not record.exists():
        shutil.rmtree(folder, ignore_errors=True)  # A resumed run's time would be too short.
        settings = {"task": "seq2seq", "train.device": "cpu", "out": folder / "run", **settings}
        cpu, wall = cpu_seconds(), time.perf_counter()
        checkout.run("train", *(f"{key}={value}" for key, value in settings.items()))
        record.write_text(json.dumps([cpu_seconds() - cpu, time.perf_counter() - wall]))
    return Seconds(*json.loads(record.read_text()))


def measure(checkouts, corpus, arguments, folder):
    """Train and score both checkouts on one corpus, and print their figures."""
    folder.mkdir(parents=True, exist_ok=True)
    sources, references = (folder / f"{arguments.split}.{side}" for side in ("source", "reference"))
    sides = read_sides(arguments.data, corpus, arguments.split)
    for path, lines in zip((sources, references), sides, strict=True):
        path.write_text("".join(f"{line}\n" for line in lines), "utf-8")

    times, outputs = [], []
    for name, checkout in checkouts.items():
        times.append(train(checkout, data_settings(arguments.data, corpus), folder / name))
        outputs.append(folder / name / f"{arguments.split}.txt")
        files = ["--input", sources, "--output", outputs[-1]]
        checkout.run("generate", folder / name / "run", *files, "--device", "cpu")

    printed = checkouts["current"].run(
        "compare", *outputs, "--reference", references, "--format", "json"
    )
    systems = json.JSONDecoder().raw_decode(printed[printed.index("{") :])[0]["systems"]
    for name, system, seconds in zip(checkouts, systems, times, strict=True):
        print(
            f"{corpus}, {name}: {system['chrf']:.1f} chrF and {system['bleu']:.1f} BLEU, "
            f"after {seconds.cpu:,.0f} CPU seconds ({seconds.wall:,.0f} by the clock)"
        )
    (old, new), (old_time, new_time) = systems, times
    print(
        f"{corpus}: {new['chrf'] - old['chrf']:+.1f} chrF (p = {new['p']['chrf']:.3f}), "
        f"in {new_time.cpu / old_time.cpu:.2f}x the CPU time "
        f"and {new_time.wall / old_time.wall:.2f}x the wall time",
        flush=True,
    )


def parse_arguments():
    """Return the command line's arguments."""
    parser = make_parser(__doc__)
    parser.add_argument("data", type=Path, help="Read mafand/ and multi30k/ in this folder.")
    parser.add_argument(
        "--baseline", type=Path, required=True, help="Compare with the checkout in this folder."
    )
    parser.add_argument(
        "--corpora", nargs="+", choices=CORPORA, default=CORPORA, help="Train on only these."
    )
    parser.add_argument(
        "--split", choices=["dev", "test"], default="test", help="Score this split."
    )
    parser.add_argument("--out", type=Path, help="Keep the runs and outputs in this folder.")
    return parser.parse_args()


def main():
    """Measure each corpus in turn."""
    arguments = parse_arguments()
    os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", RAYON_NUM_THREADS="1")
    with tempfile.TemporaryDirectory() as scratch:
        checkouts = {"baseline": Checkout(arguments.baseline), "current": Checkout(HERE)}
        for corpus in arguments.corpora:
            measure(checkouts, corpus, arguments, Path(arguments.out or scratch, corpus))


if __name__ == "__main__":
    main()

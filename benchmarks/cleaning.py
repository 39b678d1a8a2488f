"""What `seqmill clean` catches and loses, when a sixth of a corpus is spoilt.

    python benchmarks/cleaning.py DATA [--corpus NAME ...] [--seed N] [--share 0] [--only-cuts]
    python benchmarks/cleaning.py DATA --pairs 1000000
    python benchmarks/cleaning.py DATA --train [KEY=VALUE ...]

Every pair that was not spoilt counts as good, so the loss includes a corpus's own faults. With
`--pairs`, the corpus grows to that many distinct pairs, and the command's time and peak memory are
measured. With `--train`, one model learns from all the pairs and one from those that are kept, and
`seqmill compare` tests their translations of the corpus's test set.
"""

import json
import random
import re
import resource
import subprocess
import tempfile
import time
from collections import Counter
from pathlib import Path

from harness import make_parser, quiet, read_lines, recipe_command, train
from spoiling import KINDS, cut_targets, spoil

import seqmill
from seqmill.data.tables.any_kind import read_table
from seqmill.data.tables.columns import ReadOptions

# The languages of each corpus, and its files with `{}` for the split.
CORPORA = {
    "multi30k": ("en", "de", "multi30k/{}"),
    "en-hau": ("en", "hau", "mafand/en-hau.{}.jsonl"),
    "en-hau-test": ("en", "hau", "mafand/en-hau.test.jsonl"),  # The training set has real faults.
    "fr-bam": ("fr", "bam", "mafand/fr-bam.{}.jsonl"),
    "tico19": ("en", "fr", "tico19/en-fr.tmx"),
    "xml-mt": ("en", "de", "xml-mt/dev"),
}
SPLITS = {"multi30k": ("val", "test2016"), "en-hau": ("dev", "test"), "fr-bam": ("dev", "test")}


def read_pairs(data, corpus, split="train"):
    """Return the pairs of one split of a corpus."""
    *languages, name = CORPORA[corpus]
    path = data / name.format(split)
    if not path.suffix:
        return list(zip(*(read_lines(Path(f"{path}.{x}")) for x in languages), strict=True))
    prefix = "translation." if path.suffix == ".jsonl" else ""
    columns = {"source": prefix + languages[0], "target": prefix + languages[1]}
    return [cells for _, cells in read_table(path, columns, ReadOptions())]


def foreign_texts(data, corpus):
    """Return, for each side, the other corpora's texts in each language that is wrong there."""
    poems = read_lines(data / "songci/valid.txt")
    texts = {"zh": [x for poem in poems for x in poem.partition("<s2>")[2].split("</s>")]}
    for other in ("multi30k", "en-hau", "fr-bam", "tico19"):
        if not corpus.startswith(other):
            sides = zip(*read_pairs(data, other)[:3000], strict=True)
            for language, lines in zip(CORPORA[other], sides, strict=False):
                texts.setdefault(language, []).extend(lines)
    return [[x for language, x in texts.items() if language != own] for own in CORPORA[corpus][:2]]


def grown(pairs, count, seed):
    """Return this many distinct pairs: each is one of the corpus's, with a number on both sides."""
    draws = random.Random(seed)
    return [tuple(f"{number} {x}" for x in draws.choice(pairs)) for number in range(count)]


def write_pairs(path, pairs):
    """Write pairs as JSON Lines, and return the path."""
    with path.open("w", encoding="utf-8") as file:
        for source, target in pairs:
            file.write(json.dumps({"source": source, "target": target}, ensure_ascii=False) + "\n")
    return path


def print_quality(labels, out, shows_ways):
    """Print the share of each kind that was rejected, and the reasons for the good pairs."""
    reasons = {x["line"]: x["reason"] for x in map(json.loads, read_lines(out / "rejected.jsonl"))}
    results = [(*label, reasons.get(line)) for line, label in enumerate(labels, 1)]

    def show(name, rows):
        caught = sum(reason is not None for _, _, reason in rows)
        named = sum(reason == kind for kind, _, reason in rows)
        if rows:
            shares = f"{caught / len(rows):6.1%} caught, {named / len(rows):6.1%} for that reason"
            print(f"  {name:<20}{shares}, of {len(rows):,}")

    for kind in KINDS:
        show(kind, [row for row in results if row[0] == kind])
        for way in sorted({row[1] for row in results if row[0] == kind and shows_ways}):
            show(f"  {way}", [row for row in results if row[:2] == (kind, way)])
    show("all that is spoilt", [row for row in results if row[0] != "good"])
    good = [reason for kind, _, reason in results if kind == "good"]
    lost = Counter(filter(None, good))
    print(f"  {'good':<20}{lost.total() / len(good):6.2%} lost, of {len(good):,}: {dict(lost)}")


def clean_and_measure(settings):
    """Run the command in a process of its own, and print its time and its peak memory."""
    started = time.perf_counter()
    with subprocess.Popen(recipe_command(settings, "clean"), stdout=subprocess.DEVNULL) as child:
        peak = 0
        while child.poll() is None:  # A child's own count would begin at its parent's size.
            status = Path(f"/proc/{child.pid}/status").read_text()
            peak = max([peak, *map(int, re.findall(r"VmHWM:\s*(\d+)", status))])
            time.sleep(0.1)
    if child.returncode:
        raise SystemExit(child.returncode)
    seconds = time.perf_counter() - started
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    busy = usage.ru_utime + usage.ru_stime
    print(f"  {seconds:.0f} s ({busy:.0f} s of processor time), {peak / 1e3:,.0f} MB at the peak")


def train_and_compare(data, corpus, folder, files, settings):
    """Train on each of some files with the same settings, and compare the models' translations."""
    valid, test = (read_pairs(data, corpus, split) for split in SPLITS[corpus])
    settings = {
        "task": "seq2seq",
        "data.valid": write_pairs(folder / "valid.jsonl", valid),
    } | settings
    outputs = {}
    for name, path in files.items():
        train(settings | {"data.train": path, "out": folder / name})
        with quiet():
            outputs[name] = seqmill.load(folder / name).generate([source for source, _ in test])
    print(seqmill.compare(outputs, [target for _, target in test]))


def main():
    """Spoil and clean each corpus."""
    parser = make_parser(__doc__)
    parser.add_argument("data", type=Path, help="Read the data sets in this folder.")
    parser.add_argument("--corpus", nargs="+", choices=CORPORA, help="Spoil these corpora.")
    parser.add_argument("--seed", type=int, default=3, help="Spoil by this seed.")
    parser.add_argument("--share", type=float, default=1 / 6, help="Spoil this share of the pairs.")
    parser.add_argument("--ways", action="store_true", help="Show each way of spoiling.")
    parser.add_argument("--only-cuts", action="store_true", help="Spoil only by cutting targets.")
    parser.add_argument("--pairs", type=int, help="Time the command on this many pairs.")
    parser.add_argument(
        "--train", nargs="*", metavar="KEY=VALUE", help="Train and compare, with these settings."
    )
    arguments = parser.parse_args()
    is_training = arguments.train is not None
    corpora = arguments.corpus or (["multi30k"] if arguments.pairs or is_training else CORPORA)
    if is_training and not set(corpora) <= SPLITS.keys():
        parser.error(f"--train needs a corpus with a test set: {', '.join(SPLITS)}")
    for corpus in corpora:
        pairs = read_pairs(arguments.data, corpus)
        pairs = grown(pairs, arguments.pairs, arguments.seed) if arguments.pairs else pairs
        foreign = foreign_texts(arguments.data, corpus)
        if arguments.only_cuts:
            pairs, labels = cut_targets(pairs, arguments.share, arguments.seed)
        else:
            pairs, labels = spoil(pairs, foreign, arguments.share, arguments.seed)
        print(f"{corpus}: {len(pairs):,} pairs, seed {arguments.seed}", flush=True)
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            files = {"all": write_pairs(folder / "all.jsonl", pairs)}
            files["kept"] = folder / "clean/kept.jsonl"
            settings = {"data.train": files["all"], "out": folder / "clean"}
            if arguments.pairs:
                clean_and_measure(settings)
            else:
                with quiet():
                    seqmill.clean(settings)
            print_quality(labels, folder / "clean", arguments.ways)
            if is_training:
                overrides = dict(setting.split("=", 1) for setting in arguments.train)
                train_and_compare(arguments.data, corpus, folder, files, overrides)


if __name__ == "__main__":
    main()

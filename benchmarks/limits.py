"""How quickly input past a limit is refused, and how preparing grows with the size of the input.

Each refusal is a whole command under a cap of 2 GB, timed beyond a start-up that imports as much
and then stops for a missing input. Growth is that of reading, learning a vocabulary and tokenising,
in a process that has already done so for a tiny input. It needs Linux.

    python benchmarks/limits.py
"""

import csv
import json
import multiprocessing
import os
import resource
import shutil
import subprocess
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from harness import SEQMILL, make_parser, quiet

CAP_BYTES = 2 * 10**9
TINY_MODEL = {"model.layers": 1, "model.width": 16, "model.heads": 2, "model.ffn": 32}
USUAL_PAIRS = 7000
USUAL_LINE_CHARACTERS = 1_000_000
USUAL_QUERIES = 50  # Each has 1,000 candidates.


def sentences(count, seed):
    """Return lines of 12 made-up words, whose frequencies follow Zipf's law."""
    letters = np.random.default_rng(0).integers(ord("a"), ord("z") + 1, (50_000, 7), np.uint8)
    words = [row[: 2 + n % 6].tobytes().decode() for n, row in enumerate(letters)]
    ranks = np.random.default_rng(seed).zipf(1.2, (count, 12)) % len(words)
    return [" ".join(words[rank] for rank in row) + "." for row in ranks.tolist()]


def write_lines(path, lines):
    """Write a file of lines, and return its name."""
    path.write_text("".join(f"{line}\n" for line in lines), "utf-8")
    return str(path)


def pairs(scale):
    """Return this many times the usual number of sources and targets."""
    return [sentences(round(scale * USUAL_PAIRS), seed) for seed in (1, 2)]


def line_files(folder, scale):
    """Write two line files, and return a recipe's settings for them."""
    sides = zip(("source", "target"), pairs(scale), strict=True)
    files = {f"data.train.{side}": write_lines(folder / side, lines) for side, lines in sides}
    return {"task": "seq2seq"} | files


def csv_file(folder, scale):
    """Write a CSV of pairs, and return a recipe's settings for it."""
    with (folder / "train.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_ALL)
        writer.writerows([("source", "target"), *zip(*pairs(scale), strict=True)])
    return {"task": "seq2seq", "data.train": str(folder / "train.csv")}


def json_lines(folder, scale):
    """Write pairs as JSON Lines, and return a recipe's settings for them."""
    rows = (json.dumps({"source": a, "target": b}) for a, b in zip(*pairs(scale), strict=True))
    return {"task": "seq2seq", "data.train": write_lines(folder / "train.jsonl", rows)}


def one_long_line(folder, scale):
    """Write running text without a line break, and return a recipe's settings for it."""
    characters = round(scale * USUAL_LINE_CHARACTERS)
    text = " ".join(sentences(characters // 40, 1))[:characters]
    path = write_lines(folder / "train.txt", [text])
    return {"task": "causal_lm", "data.train": path, "data.hold_out": 0}


def run_file(folder, scale):
    """Write a first-stage run and its collection, and return a recipe's settings for them."""
    queries = max(5, round(scale * USUAL_QUERIES))
    documents = 200 * queries
    draws = np.random.default_rng(1)
    ranked = [draws.choice(documents, 1000, replace=False) for _ in range(queries)]
    files = {
        "queries": (f"q{n}\t{text}" for n, text in enumerate(sentences(queries, 1))),
        "docs": (f"d{n}\t{text}" for n, text in enumerate(sentences(documents, 2))),
        "qrels": (f"q{n} 0 d{ids[3]} 1" for n, ids in enumerate(ranked)),
        "train": (
            f"q{n} Q0 d{document} {rank} {2000 - rank} first"
            for n, ids in enumerate(ranked)
            for rank, document in enumerate(ids, 1)
        ),
    }
    names = {"queries": "queries.tsv", "docs": "docs.tsv", "qrels": "qrels.txt", "train": "a.run"}
    paths = {f"data.{key}": write_lines(folder / names[key], rows) for key, rows in files.items()}
    return {"task": "rerank"} | paths


INPUTS = {
    "line files": line_files,
    "CSV": csv_file,
    "JSON Lines": json_lines,
    "one long line": one_long_line,
    "a run file": run_file,
}


def resident_megabytes(field):
    """Return this process's present memory, as `VmRSS`, or its peak, as `VmHWM`."""
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) / 1e3


def measure_preparing(warm_up, settings):
    """Return the seconds, CPU seconds and added peak memory of preparing a run's data."""
    from seqmill.training.setup.prepare import prepare
    from seqmill.training.setup.request import read_request

    for recipe in (warm_up, settings):
        before = time.perf_counter(), time.process_time(), resident_megabytes("VmRSS")
        request = read_request(recipe | TINY_MODEL | {"train.device": "cpu"})
        with quiet():
            prepare(request, request.out / "cache", None)
    after = time.perf_counter(), time.process_time(), resident_megabytes("VmHWM")
    return np.subtract(after, before)


def print_growth(root):
    """Print how the time and the memory of preparing each kind of input grow with its size."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["seqmill.training.run"])
    print(f"{'input':16}{'MB of text':>22}{'seconds':>22}{'CPU seconds':>22}{'added peak MB':>22}")
    for name, write in INPUTS.items():
        recipes, megabytes = [], []
        for scale in (0.02, 1, 10):
            folder = Path(tempfile.mkdtemp(dir=root))
            recipes.append(write(folder, scale) | {"out": str(folder / "run")})
            megabytes.append(sum(file.stat().st_size for file in folder.iterdir()) / 1e6)
        figures = []
        for recipe, size in zip(recipes[1:], megabytes[1:], strict=True):
            warm_up = recipes[0] | {"out": tempfile.mkdtemp(dir=root)}
            with ProcessPoolExecutor(1, context) as pool:
                figures.append([size, *pool.submit(measure_preparing, warm_up, recipe).result()])
        cells = [f"{a:.1f} > {b:.1f} ({b / a:.1f}x)" for a, b in zip(*figures, strict=True)]
        print(f"{name:16}" + "".join(f"{cell:>22}" for cell in cells), flush=True)


def run_capped(arguments):
    """Run a command under the cap, and return its status, seconds, CPU seconds and messages."""
    began = time.perf_counter()
    with subprocess.Popen(
        [*SEQMILL, *map(str, arguments)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (CAP_BYTES, CAP_BYTES)),
    ) as process:
        messages = process.stderr.read()
        _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - began
    return os.waitstatus_to_exitcode(status), seconds, usage.ru_utime + usage.ru_stime, messages


def changed_model(model, **sizes):
    """Return a copy of a model folder whose `config.json` has these sizes."""
    copy = shutil.copytree(model, tempfile.mkdtemp(dir=model.parents[1]), dirs_exist_ok=True)
    path = Path(copy, "config.json")
    config = json.loads(path.read_bytes())
    config["settings"]["transformer"] |= sizes
    path.write_text(json.dumps(config))
    return copy


def refusals(root):
    """Return the arguments of each command that is past a limit, by its name."""
    recipe = line_files(root, 0.02) | {"out": root / "trained", "train.steps": 2} | TINY_MODEL
    words = [f"{key}={value}" for key, value in recipe.items()]
    subprocess.run([*SEQMILL, "train", *words], check=True, capture_output=True)
    model = root / "trained/model"
    train = ["train", *words, f"out={root / 'refused'}"]
    settings = [
        *("tokenizer.vocab_size=1000000000", "model.layers=1000000", f"train.steps={10**30}"),
        *("optim.lr=1e300", "model.layers=1000 model.width=8192", "parallel.processes=1000"),
    ]
    cases = {text: [*train, *text.split()] for text in settings}

    recipes = {
        "a YAML tag on a bad value": "task: seq2seq\nseed: !!int x",
        "YAML nested 100,000 deep": "a: " + "[" * 100_000,
        "YAML of 200,000 values": "a: [" + "1," * 200_000 + "]",
    }
    for number, (name, text) in enumerate(recipes.items()):
        cases[name] = ["train", write_lines(root / f"{number}.yaml", [text])]
    long_line = write_lines(root / "long.txt", ["a " * 10**7])
    cases["a line of 20 million characters"] = [*train, f"data.train.source={long_line}"]

    cases["--beam 1000000"] = ["generate", model, "--beam", 10**6]
    cases["config.json: a million layers"] = [
        "generate",
        changed_model(model, encoder_layers=10**6),
    ]
    cases["config.json: width 65,536"] = ["generate", changed_model(model, width=2**16)]
    cases["config.json: wider than its weights"] = ["generate", changed_model(model, width=4096)]
    hub_configs = {
        "hub config.json: a million layers": '{"model_type": "t5", "num_layers": 1000000}',
        "config.json nested 100,000 deep": '{"a":' * 100_000,
    }
    for name, text in hub_configs.items():
        folder = Path(tempfile.mkdtemp(dir=root))
        write_lines(folder / "config.json", [text])
        cases[name] = ["generate", folder]
    return cases


def print_refusals(root):
    """Print how each command that is past a limit ends, and return whether all exit with 2."""
    cases = refusals(root)
    bare = {"train": ["train", "task=seq2seq"], "generate": ["generate", root / "absent"]}
    start_up = {name: run_capped(arguments)[1:3] for name, arguments in bare.items()}
    for name, (seconds, cpu_seconds) in start_up.items():
        print(f"Start-up of {name}: {seconds:.1f} s, and {cpu_seconds:.1f} s of CPU")
    print(f"{'past a limit':48}{'status':>7}{'seconds':>9}{'CPU':>7}  message")
    statuses = []
    for name, arguments in cases.items():
        status, *times, messages = run_capped(arguments)
        seconds, cpu_seconds = np.subtract(times, start_up[arguments[0]])
        ending = messages.rstrip().rpartition("\n")[2][-60:]
        print(f"{name:48}{status:7}{seconds:+9.1f}{cpu_seconds:+7.1f}  ...{ending}", flush=True)
        statuses.append(status)
    return set(statuses) == {2}


def main():
    """Measure the refusals and the growth, and fail if a refusal has another status than 2."""
    parser = make_parser(__doc__)
    parser.add_argument("--only", choices=["refusals", "growth"], help="Measure only this part.")
    only = parser.parse_args().only
    with tempfile.TemporaryDirectory() as name:
        all_refused = only == "growth" or print_refusals(Path(name))
        if only != "refusals":
            print_growth(Path(name))
    raise SystemExit(0 if all_refused else 1)


if __name__ == "__main__":
    main()

"""Training speed, in turn with fairseq, Eole, transformers' Trainer and a matrix product.

    python benchmarks/training.py DATA [--device cuda] [--rounds 3] [--updates 12]

All have the same tokens and the same shape, from workloads.py: on a CPU the reference workload in
fp32, and on CUDA Transformer-big in bf16 (fairseq in fp16). Each runs in a process of its own, and
only ratios within a round count.
"""

import json
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path

import with_eole
import with_fairseq
import with_trainer
from runs import (
    add_device,
    apart,
    command,
    parser_for,
    spread,
    timed_lines,
    train,
    training_rows,
    translation,
)
from workloads import BY_DEVICE, WARM_UP, write_pieces


def matmul(device):
    from seqmill.hardware import Hardware
    from seqmill.profiling.arithmetic import matmul_rate

    return matmul_rate(Hardware.choose(device), seconds=3)


def first_update(settings):
    """The seconds from its launch, and the run's training rows."""
    lines = timed_lines(command(settings))
    return next(at for at, x in lines if x.startswith("update ")), training_rows(settings["out"])


def muon_share(settings):
    words = command(settings | {"optim.name": "muon"})
    timed_lines([word if word != "train" else "profile" for word in words])
    spent = json.loads((settings["out"] / "profile.json").read_text())["updates"]["milliseconds"]
    return spent["optimiser"] / sum(spent.values())


def one_round(data, folder, workload, updates):
    """Each contender's target tokens a second, and the other figures."""
    recipe, count = translation(data, folder) | workload.settings, WARM_UP + updates
    train(recipe | {"out": folder / "run", "train.steps": 1})
    pieces, (sources, targets) = write_pieces(data, folder)
    before = apart(matmul, workload.device)
    started, rows = first_update(recipe | {"out": folder / "timed", "train.steps": count})
    peak = (before + apart(matmul, workload.device)) / 2
    tokens, seconds = (sum(row[x] for row in rows[WARM_UP:]) for x in ("tokens", "seconds"))
    rates = {"seqmill": tokens / seconds}
    figures = {"Seconds to seqmill's first update": started}
    for name, peer in (("fairseq", with_fairseq), ("Eole", with_eole)):
        ends, sizes = zip(*peer.updates(folder, workload, count, pieces), strict=True)
        rates[name] = sum(sizes[WARM_UP:]) / (ends[-1] - ends[WARM_UP - 1])
        figures[f"Seconds to {name}'s first update"] = ends[0]
    rates["Trainer"] = apart(with_trainer.rate, data, folder, workload, updates, workload.passes)
    return rates, figures | {
        "GFLOP/s of a matrix product": peak / 1e9,
        "seqmill's share of that, in %": 100
        * rates["seqmill"]
        * workload.flop(sources / targets)
        / peak,
        "seqmill's peak memory, in MB": rows[-1]["memory_mb"],
        "Muon's share of an update, in %": 100 * muon_share(recipe | {"out": folder / "run"}),
    }


def compare(data, device, rounds, updates=12):
    rates, figures = defaultdict(list), defaultdict(list)
    for number in range(1, rounds + 1):
        with tempfile.TemporaryDirectory() as folder:
            found = one_round(data, Path(folder), BY_DEVICE[device], updates)
        for kept, own in zip((rates, figures), found, strict=True):
            for name, value in own.items():
                kept[name].append(value)
        print(f"Round {number}:", *(f"{x} {y:,.0f};" for x, y in found[0].items()), flush=True)
    for name, own in rates.items():
        ratios = [ours / theirs for ours, theirs in zip(rates["seqmill"], own, strict=True)]
        lead = f"; seqmill is faster by {spread(ratios)}" * (name != "seqmill")
        print(f"{name}: {statistics.median(own):,.0f} target tokens/s{lead}")
    for name, own in figures.items():
        print(f"{name}: {spread(own, '{:,.1f}')}", flush=True)


def main():
    parser = parser_for(__doc__)
    add_device(parser)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--updates", type=int, default=12, help="timed updates in each turn")
    arguments = parser.parse_args()
    compare(arguments.data, arguments.device, arguments.rounds, arguments.updates)


if __name__ == "__main__":
    main()

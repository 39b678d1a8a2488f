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
    from seqmill.tools.profile.flops import matmul_rate
    from seqmill.utils.hardware import Hardware

    return matmul_rate(Hardware.choose(device), seconds=3)


def own_updates(settings):
    """When each update ended, by the same clock as a peer's, and its target tokens."""
    ends = [at for at, line in timed_lines(command(settings)) if line.startswith("update ")]
    return list(zip(ends, (row["tokens"] for row in training_rows(settings["out"])), strict=True))


def with_muon(settings, precision):
    words = command(settings | {"optim.name": "muon", "train.precision": precision})
    timed_lines([word if word != "train" else "profile" for word in [*words, "--updates=3"]])
    found = json.loads((settings["out"] / "profile.json").read_text())
    spent, name = found["updates"]["milliseconds"], f"With Muon and train.precision={precision}"
    return {
        f"{name}, the optimiser's share in %": 100 * spent["optimiser"] / sum(spent.values()),
        f"{name}, tokens/s": found["updates"]["tokens_per_second"],
    }


def one_round(data, folder, workload, updates):
    """Each contender's target tokens a second, and the other figures."""
    recipe, count = translation(data, folder) | workload.settings, WARM_UP + updates
    train(recipe | {"out": folder / "run", "train.steps": 1})
    pieces, (sources, targets) = write_pieces(data, folder)
    workload = workload._replace(vocabulary=len(pieces) + 4)  # The text may not fill a large one.
    before = apart(matmul, workload.device)
    timed = {"seqmill": own_updates(recipe | {"out": folder / "timed", "train.steps": count})}
    peak = (before + apart(matmul, workload.device)) / 2
    for name, peer in (("fairseq", with_fairseq), ("Eole", with_eole)):
        timed[name] = peer.updates(folder, workload, count, pieces)
    rates, figures = {}, {}
    for name, own in timed.items():
        ends, sizes = zip(*own, strict=True)
        rates[name] = sum(sizes[WARM_UP:]) / (ends[-1] - ends[WARM_UP - 1])
        figures[f"Seconds to the end of {name}'s first update"] = ends[0]
        figures["The same, less the time of an update: " + name] = ends[0] - sizes[0] / rates[name]
    rates["Trainer"] = apart(with_trainer.rate, data, folder, workload, updates, workload.passes)
    used = rates["seqmill"] * workload.flop(sources / targets)
    figures |= {
        "GFLOP/s of a matrix product": peak / 1e9,
        "seqmill's share of that, in %": 100 * used / peak,
        "seqmill's peak memory, in MB": training_rows(folder / "timed")[-1]["memory_mb"],
    }
    for precision in (workload.precision, "auto"):
        figures |= with_muon(recipe | {"out": folder / "run"}, precision)
    return rates, figures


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

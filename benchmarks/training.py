"""Training speed, in turn with fairseq, Eole, transformers' Trainer and a matrix product.

    python benchmarks/training.py DATA [--device cuda] [--rounds 3] [--updates 12]

All have the same tokens and the same shape, from workloads.py: on a CPU the reference workload in
fp32, and on CUDA Transformer-big in bf16 (fairseq in fp16). Each runs in a process of its own, and
only ratios within a round count.
"""

import json
import statistics
import tempfile
import time
from pathlib import Path

import with_eole
import with_fairseq
import with_trainer
from harness import (
    add_device,
    add_rounds,
    in_new_process,
    make_parser,
    median_and_range,
    recipe_command,
    timed_lines,
    train,
    training_rows,
    translation_settings,
)
from workloads import BY_DEVICE, WARM_UP, write_pieces

MATMUL_SECONDS = 3


def matmul_speed(device):
    """Return the median FLOP/s of a large square product: in fp32 on a CPU, and bf16 on a GPU."""
    import torch

    side = 2048 if device == "cpu" else 8192
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    first, second, out = torch.randn(3, side, side, device=device).to(dtype)
    seconds = []  # The first product only warms up.
    while len(seconds) < 2 or sum(seconds[1:]) < MATMUL_SECONDS:
        started = time.perf_counter()
        torch.mm(first, second, out=out)
        if device == "cuda":
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - started)
    return 2 * side**3 / statistics.median(seconds[1:])


def seqmill_updates(settings):
    """Return when each update ended, by the same clock as a peer's, and its target tokens."""
    lines = timed_lines(recipe_command(settings))
    end_times = [seconds for seconds, line in lines if line.startswith("update ")]
    tokens = [row["tokens"] for row in training_rows(settings["out"])]
    return list(zip(end_times, tokens, strict=True))


def profile_muon(settings, precision):
    """Return Muon's share of an update's time and the speed of training, by their labels."""
    settings = settings | {"optim.name": "muon", "train.precision": precision}
    timed_lines([*recipe_command(settings, "profile"), "--updates=3"])
    profile = json.loads((settings["out"] / "profile.json").read_text())["updates"]
    milliseconds = profile["milliseconds"]
    share = milliseconds["optimiser"] / sum(milliseconds.values())
    label = f"With Muon and train.precision={precision}"
    return {
        f"{label}, the optimiser's share in %": 100 * share,
        f"{label}, tokens/s": profile["tokens_per_second"],
    }


def one_round(data, folder, workload, updates):
    """Return each contender's target tokens a second, and the other figures by their labels."""
    recipe = translation_settings(data, folder) | workload.settings
    count = WARM_UP + updates
    train(recipe | {"out": folder / "run", "train.steps": 1})
    pieces, (source_tokens, target_tokens) = write_pieces(data, folder)
    workload = workload._replace(vocabulary=len(pieces) + 4)  # The text may not fill a large one.
    matmul_before = in_new_process(matmul_speed, workload.device)
    timings = {"seqmill": seqmill_updates(recipe | {"out": folder / "timed", "train.steps": count})}
    peak = (matmul_before + in_new_process(matmul_speed, workload.device)) / 2
    for name, peer in (("fairseq", with_fairseq), ("Eole", with_eole)):
        timings[name] = peer.time_updates(folder, workload, count, pieces)
    speeds, figures = {}, {}
    for name, timing in timings.items():
        end_times, sizes = zip(*timing, strict=True)
        speeds[name] = sum(sizes[WARM_UP:]) / (end_times[-1] - end_times[WARM_UP - 1])
        figures[f"Seconds to the end of {name}'s first update"] = end_times[0]
        start_up = end_times[0] - sizes[0] / speeds[name]
        figures[f"The same, less the time of an update: {name}"] = start_up
    speeds["Trainer"] = in_new_process(with_trainer.training_speed, data, folder, workload, updates)
    flop_per_second = speeds["seqmill"] * workload.flop(source_tokens / target_tokens)
    figures |= {
        "GFLOP/s of a matrix product": peak / 1e9,
        "seqmill's share of that, in %": 100 * flop_per_second / peak,
        "seqmill's peak memory, in MB": training_rows(folder / "timed")[-1]["memory_mb"],
    }
    for precision in (workload.precision, "auto"):
        figures |= profile_muon(recipe | {"out": folder / "run"}, precision)
    return speeds, figures


def compare(data, device, rounds, updates=12):
    """Print each round's speeds, then seqmill's lead over each peer, and the other figures."""
    results = []
    for number in range(1, rounds + 1):
        with tempfile.TemporaryDirectory() as folder:
            speeds, figures = one_round(data, Path(folder), BY_DEVICE[device], updates)
        results.append((speeds, figures))
        cells = [f"{name} {speed:,.0f};" for name, speed in speeds.items()]
        print(f"Round {number}:", *cells, flush=True)
    all_speeds, all_figures = zip(*results, strict=True)
    for name in all_speeds[0]:
        median = statistics.median(speeds[name] for speeds in all_speeds)
        ratios = [speeds["seqmill"] / speeds[name] for speeds in all_speeds]
        lead = "" if name == "seqmill" else f"; seqmill is faster by {median_and_range(ratios)}"
        print(f"{name}: {median:,.0f} target tokens/s{lead}")
    for label in all_figures[0]:
        values = [figures[label] for figures in all_figures]
        print(f"{label}: {median_and_range(values, '{:,.1f}')}", flush=True)


def main():
    """Run the comparison with the command line's arguments."""
    parser = make_parser(__doc__, "multi30k")
    add_device(parser)
    add_rounds(parser)
    parser.add_argument(
        "--updates", type=int, default=12, help="Time this many updates in each turn."
    )
    arguments = parser.parse_args()
    compare(arguments.data, arguments.device, arguments.rounds, arguments.updates)


if __name__ == "__main__":
    main()

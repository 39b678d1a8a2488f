"""Training speed, in turn with fairseq, Eole, transformers' Trainer and a matrix product.

    python benchmarks/training.py DATA [--device cuda] [--rounds 3] [--updates 12]
                                       [--peers fairseq Eole Trainer] [--no-muon]

All have the same tokens and the same shape, from workloads.py: on a CPU the reference workload in
fp32, and on CUDA Transformer-big in bf16 (fairseq in fp16). Each runs in a process of its own, and
only ratios within a round count.
"""

import argparse
import json
import statistics
import tempfile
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

PEERS = ("fairseq", "Eole", "Trainer")


def matmul_speed(device):
    """Return the FLOP/s of the fastest large product: in fp32 on a CPU, and bf16 on a GPU."""
    from seqmill.tools.profile.flops import matmul_rate
    from seqmill.utils.hardware import Hardware

    return matmul_rate(Hardware.choose(device, BY_DEVICE[device].precision), seconds=1.5)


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


class Race:
    """A workload whose data has been made ready for every contender, in a folder."""

    def __init__(self, data, folder, workload):
        self.data = data
        self.folder = folder
        self.recipe = translation_settings(data, folder) | workload.settings
        train(self.recipe | {"out": folder / "run", "train.steps": 1})
        self.pieces, (source_tokens, target_tokens) = write_pieces(data, folder)
        # The text may not fill a large vocabulary.
        self.workload = workload._replace(vocabulary=len(self.pieces) + 4)
        self.flop_per_token = self.workload.flop(source_tokens / target_tokens)

    def one_round(self, number, updates, peers, muon):
        """Return each contender's target tokens a second, and the other figures by their labels."""
        folder, workload, count = self.folder, self.workload, WARM_UP + updates
        run = folder / f"round{number}"
        peak = in_new_process(matmul_speed, workload.device)
        timings = {"seqmill": seqmill_updates(self.recipe | {"out": run, "train.steps": count})}
        for name, peer in (("fairseq", with_fairseq), ("Eole", with_eole)):
            if name in peers:
                timings[name] = peer.time_updates(folder, workload, count, self.pieces)
        speeds, figures = {}, {}
        for name, timing in timings.items():
            end_times, sizes = zip(*timing, strict=True)
            speeds[name] = sum(sizes[WARM_UP:]) / (end_times[-1] - end_times[WARM_UP - 1])
            figures[f"Seconds to the end of {name}'s first update"] = end_times[0]
            start_up = end_times[0] - sizes[0] / speeds[name]
            figures[f"The same, less the time of an update: {name}"] = start_up
        if "Trainer" in peers:
            arguments = self.data, folder, workload, updates
            speeds["Trainer"] = in_new_process(with_trainer.training_speed, *arguments)
        figures |= {
            "GFLOP/s of the fastest matrix product": peak / 1e9,
            "seqmill's share of that, in %": 100 * speeds["seqmill"] * self.flop_per_token / peak,
            "seqmill's peak memory, in MB": training_rows(run)[-1]["memory_mb"],
        }
        if muon:
            for precision in (workload.precision, "auto"):
                figures |= profile_muon(self.recipe | {"out": folder / "run"}, precision)
        return speeds, figures


def compare(data, device, rounds, updates=12, peers=PEERS, muon=True):
    """Print each round's speeds, then seqmill's lead over each peer, and the other figures."""
    results = []
    with tempfile.TemporaryDirectory() as folder:
        race = Race(data, Path(folder), BY_DEVICE[device])
        for number in range(1, rounds + 1):
            speeds, figures = race.one_round(number, updates, peers, muon)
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
    parser.add_argument(
        "--peers", nargs="*", choices=PEERS, default=PEERS, help="Compare with these libraries."
    )
    parser.add_argument(
        "--muon",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="Also profile seqmill with Muon, its default optimiser.",
    )
    compare(**vars(parser.parse_args()))


if __name__ == "__main__":
    main()

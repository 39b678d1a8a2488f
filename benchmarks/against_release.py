"""The speed of training and of beam search in this checkout, in turn with another checkout's.

    python benchmarks/against_release.py DATA --baseline CHECKOUT [--model MODEL] [--rounds 5]

Training follows this checkout's recipes/multi30k-quick.yaml from random weights, and its first
updates are not timed. Search translates the first lines of test2016 with beam 5, and leaves out
start-up and loading. MODEL must be in a format that both checkouts load. Without one, the baseline
trains the recipe briefly first; such a model writes other lengths than a good one, so prefer a real
model.

Each measurement is a new process, and the checkouts take turns at going first. A ratio above 1
means that this checkout is faster. The defaults take about five minutes on two idle cores.
"""

import json
import re
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from harness import (
    Checkout,
    add_device,
    make_parser,
    median_and_range,
    read_lines,
    read_recipe,
    tokens_per_second,
    training_rows,
    with_random_start,
)

HERE = Path(__file__).resolve().parents[1]
RECIPE = HERE / "recipes/multi30k-quick.yaml"
BEAM = 5


class Measurement(NamedTuple):
    """One checkout's speeds and results in one round."""

    tokens_per_second: float
    losses: list[float]
    sentences_per_second: float
    outputs: list[str]


class Contender(Checkout):
    """A checkout that trains and searches as the command line's arguments ask."""

    def __init__(self, root, folder, arguments):
        """`folder` is a new place for this checkout's runs and its tokenised data."""
        super().__init__(root)
        self.folder = folder
        self.arguments = arguments
        folder.mkdir()

    def train(self, name, updates):
        """Train the recipe without validation, and return the run's folder."""
        data = self.arguments.data
        out = self.folder / name
        settings = {
            "data.train.source": data / "train.en",
            "data.train.target": data / "train.de",
            "data.hold_out": 0,
            "data.cache": self.folder / "cache",
            "train.steps": updates,
            "train.device": self.arguments.device,
            "log.every": 1,
            "out": out,
        }
        recipe = {key: value for key, value in read_recipe(RECIPE).items() if "valid." not in key}
        settings = with_random_start(recipe | settings, self.root)
        self.run("train", *(f"{key}={value}" for key, value in settings.items()))
        return out

    def search(self, model, sources):
        """Translate a file, and return the command's own sentences a second and the outputs."""
        output = self.folder / "output.jsonl"
        options = ["--beam", BEAM, "--format", "jsonl", "--device", self.arguments.device]
        printed = self.run("generate", model, "--input", sources, "--output", output, *options)
        speed = re.search(r"([\d,.]+) sentences/s", printed)
        if not speed:
            sys.exit(f"seqmill generate did not report its speed:\n{printed}")
        texts = [json.loads(line)["hypotheses"][0]["text"] for line in read_lines(output)]
        return float(speed[1].replace(",", "")), texts

    def measure(self, round_number, model, sources):
        """Train once and search once."""
        warm_up = self.arguments.warm_up
        rows = training_rows(self.train(f"round-{round_number}", warm_up + self.arguments.updates))
        losses = [row["loss"] for row in rows]
        return Measurement(tokens_per_second(rows[warm_up:]), losses, *self.search(model, sources))


def summarise(pairs):
    """Print the ratios and the agreement of each round's (this checkout, baseline) measurements."""
    training = [new.tokens_per_second / old.tokens_per_second for new, old in pairs]
    search = [new.sentences_per_second / old.sentences_per_second for new, old in pairs]
    print(f"Training: {median_and_range(training)} the baseline's speed")
    print(f"Beam search: {median_and_range(search)} the baseline's speed")

    difference = max(
        abs(new_loss / old_loss - 1)
        for new, old in pairs
        for new_loss, old_loss in zip(new.losses, old.losses, strict=True)
    )
    if difference:
        print(f"The losses DIFFER, by up to {difference:.1e} of the baseline's")
    else:
        print("The losses are the same, bit for bit")

    changed = max(
        sum(text != old_text for text, old_text in zip(new.outputs, old.outputs, strict=True))
        for new, old in pairs
    )
    lines = len(pairs[0][0].outputs)
    if changed:
        print(f"The outputs DIFFER, in up to {changed:,} of {lines:,} lines")
    else:
        print(f"The outputs are the same, in all {lines:,} lines")


def parse_arguments():
    """Return the command line's arguments."""
    parser = make_parser(__doc__, "multi30k")
    parser.add_argument(
        "--baseline", type=Path, required=True, help="Compare with the checkout in this folder."
    )
    parser.add_argument("--model", type=Path, help="Search with this run or model folder.")
    add_device(parser)
    sizes = {
        "--rounds": (5, "Measure each checkout this many times."),
        "--updates": (60, "Time this many updates in each round."),
        "--warm-up": (10, "Make this many updates before the timed ones."),
        "--lines": (1000, "Translate this many lines in each round."),
        "--model-updates": (250, "Without --model, train one for this many updates."),
    }
    for option, (default, description) in sizes.items():
        parser.add_argument(
            option, type=int, default=default, help=f"{description} The default is {default}."
        )
    arguments = parser.parse_args()
    for option in sizes:
        if getattr(arguments, option[2:].replace("-", "_")) < 1:
            parser.error(f"{option} must be at least 1")
    if arguments.model and not arguments.model.is_dir():
        parser.error(f"there is no folder {arguments.model}")
    return arguments


def main():
    """Measure both checkouts in each round, and print the ratios."""
    arguments = parse_arguments()
    pairs = []
    with tempfile.TemporaryDirectory() as scratch:
        current = Contender(HERE, Path(scratch, "current"), arguments)
        baseline = Contender(arguments.baseline, Path(scratch, "baseline"), arguments)
        model = arguments.model or baseline.train("model", arguments.model_updates)
        sources = Path(scratch, "sources.en")
        lines = read_lines(arguments.data / "test2016.en")[: arguments.lines]
        sources.write_text("".join(f"{line}\n" for line in lines), "utf-8")
        for number in range(1, arguments.rounds + 1):
            order = [current, baseline] if number % 2 else [baseline, current]
            results = {checkout: checkout.measure(number, model, sources) for checkout in order}
            new = results[current]
            old = results[baseline]
            pairs.append((new, old))
            print(
                f"Round {number}: {new.tokens_per_second:,.0f} tokens/s against the baseline's "
                f"{old.tokens_per_second:,.0f}; {new.sentences_per_second:,.1f} sentences/s "
                f"against {old.sentences_per_second:,.1f}",
                flush=True,
            )
    summarise(pairs)


if __name__ == "__main__":
    main()

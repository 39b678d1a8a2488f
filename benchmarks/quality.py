"""Wall time from raw Multi30k text to translations of test2016 that score 33 BLEU, beside fairseq.

    python benchmarks/quality.py DATA [--baseline CHECKOUT] [--device cuda] [--plot FILE.svg]

Each contender learns a vocabulary, trains, and searches with beam 5, in the precision that is
fastest for it. seqmill, and any other checkout of it, follows its own recipes/multi30k-quick.yaml.
fairseq's learning rate and shape are first chosen on the validation set, which is not timed.

A contender makes whole runs of several lengths, each with its own schedule, until one is below the
score and the next above it. Its time is interpolated between those two. With a baseline, this takes
20 to 40 minutes on two idle cores.
"""

import math
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

import sacrebleu
import with_fairseq
from harness import Checkout, add_device, make_parser, read_lines, read_recipe
from workloads import Workload

from seqmill.reporting.charts import Line, chart
from seqmill.reporting.rendering import templates

GOAL = 33
HERE = Path(__file__).resolve().parents[1]
RECIPE = "recipes/multi30k-quick.yaml"
LENGTH_FACTOR = 1.25  # Each run of a contender is this much longer or shorter than the last.
MOST_RUNS = 5
# This shape and warm-up were the best on validation data, of those that docs/benchmarks.md lists.
FAIRSEQ_WORKLOAD = Workload(3, 128, 4, 384, 4000, 1024, dropout=0.0, decoder_layers=2)
FAIRSEQ_WARM_UP_SHARE = 0.15
FAIRSEQ_LEARNING_RATES = (0.003, 0.005, 0.008, 0.012, 0.018)
FAIRSEQ_UPDATES = 1600  # The runs that choose its settings have this length.


class Run(NamedTuple):
    """One whole run, from raw text to the translations of test2016."""

    updates: int
    minutes: float
    bleu: float
    valid_bleu: float | None = None

    def __str__(self):
        validation = "" if self.valid_bleu is None else f" ({self.valid_bleu:.1f} on validation)"
        figures = f"{self.bleu:.1f} BLEU{validation} in {self.minutes:.2f} minutes"
        return f"{self.updates:,} updates: {figures}"


def bleu_of(outputs, references):
    """Return sacreBLEU's score of some translations against the lines of a file."""
    return sacrebleu.corpus_bleu(outputs, [read_lines(references)]).score


def run_seqmill(checkout, data, device, updates):
    """Train a checkout's recipe from raw text, without validation, and translate test2016."""
    with tempfile.TemporaryDirectory() as folder:
        out, output = Path(folder, "run"), Path(folder, "output")
        files = [f"data.train.source={data}/train.en", f"data.train.target={data}/train.de"]
        unvalidated = ["data.valid=null", "data.hold_out=0", "valid.every=null"]
        settings = [f"train.steps={updates}", f"train.device={device}", f"out={out}"]
        options = ["--input", data / "test2016.en", "--output", output, "--device", device]
        started = time.perf_counter()
        checkout.run("train", checkout.root / RECIPE, *files, *unvalidated, *settings)
        checkout.run("generate", out, *options)
        minutes = (time.perf_counter() - started) / 60
        return Run(updates, minutes, bleu_of(read_lines(output), data / "test2016.de"))


def run_fairseq(data, workload, learning_rate, updates):
    """Train fairseq from raw text and translate test2016, and then, untimed, the validation set."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        started = time.perf_counter()
        outputs = with_fairseq.translate(
            data, folder, workload, "test2016", updates, learning_rate, FAIRSEQ_WARM_UP_SHARE
        )
        minutes = (time.perf_counter() - started) / 60
        valid_outputs = with_fairseq.translate_again(data, folder, workload, "val")
    valid_bleu = bleu_of(valid_outputs, data / "val.de")
    return Run(updates, minutes, bleu_of(outputs, data / "test2016.de"), valid_bleu)


def in_the_recipes_shape(workload):
    """Return a workload with the layers, the vocabulary and the batch size of seqmill's recipe."""
    recipe = read_recipe(HERE / RECIPE)
    sizes = ("layers", "decoder_layers", "width", "heads", "ffn")
    return workload._replace(
        **{name: recipe[f"model.{name}"] for name in sizes},
        vocabulary=recipe["tokenizer.vocab_size"],
        batch_tokens=recipe["train.batch_tokens"],
    )


def tune_fairseq(data, device):
    """Return fairseq's best settings, as a function from updates to a run, and its run with them.

    The learning rate rises until the validation score falls. seqmill's shape is then tried at the
    best rate, for about the same time.
    """
    own = FAIRSEQ_WORKLOAD._replace(device=device)
    trials = []
    for learning_rate in FAIRSEQ_LEARNING_RATES:
        run = run_fairseq(data, own, learning_rate, FAIRSEQ_UPDATES)
        print(f"fairseq at a learning rate of {learning_rate}, {run}", flush=True)
        if trials and run.valid_bleu < trials[-1][1].valid_bleu:
            break
        trials.append((learning_rate, run))
    learning_rate, best = trials[-1]
    workload = own
    if (ours := in_the_recipes_shape(own)) != own:
        run = run_fairseq(data, ours, learning_rate, round(best.updates * cost(own) / cost(ours)))
        print(f"fairseq in seqmill's shape, {run}", flush=True)
        if run.valid_bleu > best.valid_bleu:
            workload, best = ours, run
    shape = "its own" if workload == own else "seqmill's"
    print(f"fairseq goes on in {shape} shape, at a learning rate of {learning_rate}")
    return partial(run_fairseq, data, workload, learning_rate), best


def cost(workload):
    """Return an update's tokens times the weights that each meets, which its time goes by."""
    width, ffn = workload.width, workload.ffn
    encoder = workload.layers * (4 * width + 2 * ffn)
    decoder = workload.decoder_layers * (8 * width + 2 * ffn)
    return workload.batch_tokens * width * (encoder + decoder + workload.vocabulary)


def bracket(name, run_for, first):
    """Add longer or shorter runs until two enclose the goal, and return all of them in order."""
    runs = [first]
    print(f"{name}, {first}", flush=True)
    is_short = first.bleu < GOAL
    factor = LENGTH_FACTOR if is_short else 1 / LENGTH_FACTOR
    while (runs[-1].bleu < GOAL) == is_short and len(runs) < MOST_RUNS:
        runs.append(run_for(round(factor * runs[-1].updates)))
        print(f"{name}, {runs[-1]}", flush=True)
    return sorted(runs)


def minutes_to_goal(runs):
    """Return when BLEU reached the goal, taking it to rise with the logarithm of time."""
    above = next((run for run in runs if run.bleu >= GOAL), None)
    if above is None:
        return math.inf
    if above == runs[0]:
        return above.minutes
    below = runs[runs.index(above) - 1]
    share = (GOAL - below.bleu) / (above.bleu - below.bleu)
    return below.minutes * (above.minutes / below.minutes) ** share


def compare(data, device, plot, baseline=None):
    """Print each contender's time to the goal, and draw their curves if `plot` names a file."""
    with_fairseq.python_of("fairseq")  # Installing is not timed.
    checkouts = {"seqmill": Checkout(HERE)} | ({"baseline": Checkout(baseline)} if baseline else {})
    curves = {}
    for name, checkout in checkouts.items():
        run_for = partial(run_seqmill, checkout, data, device)
        first = run_for(read_recipe(checkout.root / RECIPE)["train.steps"])
        curves[name] = bracket(name, run_for, first)
    curves["fairseq"] = bracket("fairseq", *tune_fairseq(data, device))

    minutes = {name: minutes_to_goal(runs) for name, runs in curves.items()}
    for name, own in minutes.items():
        if own == math.inf:
            print(f"{name} did not reach {GOAL} BLEU")
        elif name == "seqmill":
            print(f"seqmill: {own:.2f} minutes to {GOAL} BLEU")
        else:
            print(
                f"{name}: {own:.2f} minutes; seqmill takes {minutes['seqmill'] / own:.2f} of that"
            )
    if plot:
        draw(curves, plot)


def draw(curves, path):
    """Write an SVG chart of BLEU against minutes, with a point for each run."""
    lines = [
        Line(name, number, [(run.minutes, run.bleu) for run in runs])
        for number, (name, runs) in enumerate(curves.items())
    ]
    drawn = chart("BLEU on test2016", lines, "minutes from raw text to translations")
    template = templates().from_string(Path(__file__).with_name("plot.svg.jinja").read_text())
    path.write_text(template.render(chart=drawn), "utf-8")


def main():
    """Run the comparison with the command line's arguments."""
    parser = make_parser(__doc__, "multi30k")
    parser.add_argument("--baseline", type=Path, help="Also measure this checkout of seqmill.")
    add_device(parser)
    parser.add_argument("--plot", type=Path, help="Draw BLEU against minutes in this SVG file.")
    arguments = parser.parse_args()
    compare(arguments.data, arguments.device, arguments.plot, arguments.baseline)


if __name__ == "__main__":
    main()

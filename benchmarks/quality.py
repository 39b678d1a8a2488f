"""Wall time from raw Multi30k text to translations of test2016 that score 33 BLEU, beside fairseq.

    python benchmarks/quality.py DATA [--device cuda] [--plot FILE.svg]

Both learn a vocabulary, train the shape of recipes/multi30k-quick.yaml, and search with beam 5.
Each makes ever longer runs, with a whole schedule each, until one reaches the score. Its time is
interpolated between that run and the one before. Each has the precision that is fastest for it.
"""

import math
import tempfile
import time
from functools import partial
from pathlib import Path

import sacrebleu
import with_fairseq
from harness import SEQMILL, add_device, make_parser, read_lines, read_recipe, timed_lines
from workloads import Workload

from seqmill.reporting.charts import Line, chart
from seqmill.reporting.rendering import templates

GOAL = 33
RECIPE = Path(__file__).parents[1] / "recipes/multi30k-quick.yaml"
UPDATES = {"seqmill": (400, 800, 1100, 1500, 2000), "fairseq": (700, 1500, 2200, 3000, 4000)}
# These settings were the best on validation data, of those that docs/benchmarks.md lists.
FAIRSEQ_BATCH_TOKENS = 1024
FAIRSEQ_LEARNING_RATE = 0.003
FAIRSEQ_WARM_UP_SHARE = 0.15


def translate_with_seqmill(data, device, folder, steps):
    """Train seqmill from raw text for this many updates, and return its test translations."""
    out = folder / "run"
    files = [f"data.train.source={data}/train.en", f"data.train.target={data}/train.de"]
    unvalidated = ["data.valid=null", "data.hold_out=0", "valid.every=null"]
    settings = [f"train.steps={steps}", f"train.device={device}", f"out={out}"]
    timed_lines([*SEQMILL, "train", RECIPE, *files, *unvalidated, *settings])
    options = ["--input", data / "test2016.en", "--output", folder / "output", "--device", device]
    timed_lines([*SEQMILL, "generate", out, *options])
    return read_lines(folder / "output")


def translate_with_fairseq(data, device, folder, steps):
    """Train fairseq from raw text in the recipe's shape, and return its test translations."""
    recipe = read_recipe(RECIPE)
    workload = Workload(
        layers=recipe["model.layers"],
        decoder_layers=recipe["model.decoder_layers"],
        width=recipe["model.width"],
        heads=recipe["model.heads"],
        ffn=recipe["model.ffn"],
        vocabulary=recipe["tokenizer.vocab_size"],
        batch_tokens=FAIRSEQ_BATCH_TOKENS,
        dropout=0.0,
        device=device,
    )
    return with_fairseq.translate(
        data, folder, workload, "test2016", steps, FAIRSEQ_LEARNING_RATE, FAIRSEQ_WARM_UP_SHARE
    )


def climb(name, translate, references):
    """Make ever longer runs until one reaches the goal, and return each one's minutes and BLEU."""
    points = []
    for steps in UPDATES[name]:
        with tempfile.TemporaryDirectory() as folder:
            started = time.perf_counter()
            outputs = translate(Path(folder), steps)
            minutes = (time.perf_counter() - started) / 60
        bleu = sacrebleu.corpus_bleu(outputs, [references]).score
        points.append((minutes, bleu))
        print(f"{name}, {steps:,} updates: {bleu:.1f} BLEU in {minutes:.2f} minutes", flush=True)
        if bleu >= GOAL:
            break
    return points


def minutes_to_goal(points):
    """Return when BLEU reached the goal, taking it to rise with the logarithm of time."""
    late, high = points[-1]
    if high < GOAL:
        return math.inf
    if len(points) == 1:
        return late
    early, low = points[-2]
    return early * (late / early) ** ((GOAL - low) / (high - low))


def compare(data, device, plot):
    """Print both libraries' times to the goal, and draw their curves if `plot` names a file."""
    with_fairseq.python_of("fairseq")  # Installing is not timed.
    references = read_lines(data / "test2016.de")
    translators = {"seqmill": translate_with_seqmill, "fairseq": translate_with_fairseq}
    curves = {
        name: climb(name, partial(translate, data, device), references)
        for name, translate in translators.items()
    }
    minutes = minutes_to_goal(curves["seqmill"])
    peer_minutes = minutes_to_goal(curves["fairseq"])
    if math.inf in (minutes, peer_minutes):
        print(f"Not both reached {GOAL} BLEU; their longest runs are above")
    else:
        share = minutes / peer_minutes
        print(
            f"Interpolated: {minutes:.2f} minutes against {peer_minutes:.2f}, or {share:.2f} of it"
        )
        share = curves["seqmill"][-1][0] / curves["fairseq"][-1][0]
        print(f"The first runs to reach {GOAL}: {share:.2f} of fairseq's time")
    if plot:
        draw(curves, plot)


def draw(curves, path):
    """Write an SVG chart of each library's (minutes, BLEU) points."""
    lines = [Line(name, n, points) for n, (name, points) in enumerate(curves.items())]
    drawn = chart("BLEU on test2016", lines, "minutes from raw text to translations")
    template = templates().from_string(Path(__file__).with_name("plot.svg.jinja").read_text())
    path.write_text(template.render(chart=drawn), "utf-8")


def main():
    """Run the comparison with the command line's arguments."""
    parser = make_parser(__doc__, "multi30k")
    add_device(parser)
    parser.add_argument("--plot", type=Path, help="Draw BLEU against minutes in this SVG file.")
    arguments = parser.parse_args()
    compare(arguments.data, arguments.device, arguments.plot)


if __name__ == "__main__":
    main()

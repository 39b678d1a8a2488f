"""Wall time from raw Multi30k text to translations of test2016 that score 33 BLEU, beside fairseq.

    python benchmarks/quality.py DATA [--device cuda] [--plot FILE.svg]

Both learn a vocabulary, train the shape of recipes/multi30k-quick.yaml, and search with beam 5.
Each makes ever longer runs, with a whole schedule each, until one reaches the score. Its time is
interpolated between that run and the one before. Each has the precision that is fastest for it.
"""

import math
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import sacrebleu
import with_fairseq
from runs import add_device, parser_for, timed_lines
from workloads import Workload

from seqmill.recipe.sources import from_file
from seqmill.report.charts import Line, chart
from seqmill.report.page import templates

GOAL = 33
RECIPE = Path(__file__).parents[1] / "recipes/multi30k-quick.yaml"
UPDATES = {"seqmill": (400, 800, 1100, 1500, 2000), "fairseq": (700, 1500, 2200, 3000, 4000)}
# The best on validation data of those that docs/benchmarks.md lists.
FAIRSEQ = {"batch": 1024, "rate": 0.003, "warm_up": 0.15}


def with_seqmill(data, device, folder, steps):
    seqmill, out = [sys.executable, "-m", "seqmill"], folder / "run"
    files = [f"data.train.source={data}/train.en", f"data.train.target={data}/train.de"]
    own = ["data.valid=null", "data.hold_out=0", f"train.steps={steps}", f"train.device={device}"]
    timed_lines([*seqmill, "train", RECIPE, *files, *own, f"out={out}"])
    texts = ["--input", data / "test2016.en", "--output", folder / "output", "--device", device]
    timed_lines([*seqmill, "generate", out, *texts])
    return (folder / "output").read_text("utf-8").splitlines()


def in_fairseq(data, device, folder, steps):
    recipe = from_file(RECIPE)
    keys = [*(f"model.{x}" for x in ("layers", "width", "heads", "ffn")), "tokenizer.vocab_size"]
    workload = Workload(
        *(int(recipe[key]) for key in keys),
        FAIRSEQ["batch"],
        dropout=0.0,
        device=device,
        decoder_layers=int(recipe["model.decoder_layers"]),
    )
    pace = steps, FAIRSEQ["rate"], FAIRSEQ["warm_up"]
    return with_fairseq.translate(data, folder, workload, "test2016", *pace)


def climb(name, translate, references):
    """Each run's minutes and BLEU."""
    points = []
    for steps in UPDATES[name]:
        with tempfile.TemporaryDirectory() as folder:
            started = time.perf_counter()
            outputs = translate(Path(folder), steps)
            minutes = (time.perf_counter() - started) / 60
        points.append((minutes, bleu := sacrebleu.corpus_bleu(outputs, [references]).score))
        print(f"{name}, {steps:,} updates: {bleu:.1f} BLEU in {minutes:.2f} minutes", flush=True)
        if bleu >= GOAL:
            break
    return points


def minutes_to_goal(points):
    """BLEU is taken to rise with the logarithm of time between two runs."""
    (early, low), (late, high) = points[max(0, len(points) - 2)], points[-1]
    if high < GOAL:
        return math.inf
    return late if early == late else early * (late / early) ** ((GOAL - low) / (high - low))


def compare(data, device, plot):
    with_fairseq.python_of("fairseq")  # Installing is not timed.
    references = (data / "test2016.de").read_text("utf-8").splitlines()
    curves = {
        name: climb(name, partial(translate, data, device), references)
        for name, translate in (("seqmill", with_seqmill), ("fairseq", in_fairseq))
    }
    ours, theirs = map(minutes_to_goal, curves.values())
    if math.inf in (ours, theirs):
        print(f"Not both reached {GOAL} BLEU; their longest runs are above")
    else:
        print(
            f"Interpolated: {ours:.2f} minutes against {theirs:.2f}, or {ours / theirs:.2f} of it"
        )
        ours, theirs = (points[-1][0] for points in curves.values())
        print(f"The first runs to reach {GOAL}: {ours / theirs:.2f} of fairseq's time")
    if plot:
        draw(curves, plot)


def draw(curves, path):
    lines = [Line(name, n, points) for n, (name, points) in enumerate(curves.items())]
    drawn = chart("BLEU on test2016", lines, "minutes from raw text to translations")
    template = templates().from_string(Path(__file__).with_name("plot.svg.jinja").read_text())
    path.write_text(template.render(chart=drawn), "utf-8")


def main():
    parser = parser_for(__doc__)
    add_device(parser)
    parser.add_argument("--plot", type=Path, help="draw BLEU against minutes there")
    arguments = parser.parse_args()
    compare(arguments.data, arguments.device, arguments.plot)


if __name__ == "__main__":
    main()

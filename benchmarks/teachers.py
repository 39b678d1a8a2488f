"""What back-translation gains, and how a distilled student compares with its teacher, on Multi30k.

    python benchmarks/teachers.py DATA back-translation --out DIR [--teacher MODEL] [KEY=VALUE ...]
    python benchmarks/teachers.py DATA distil --out DIR [--teacher MODEL] [KEY=VALUE ...]

Each follows its recipe, with any keys laid over it, and trains the teacher unless one is given.
The runs stay in DIR, so a command that is stopped goes on where it was. Scores are of test2016.
"""

import statistics
import time
from pathlib import Path

from harness import add_rounds, make_parser, median_and_range, quiet, read_lines

import seqmill
from seqmill.recipe.sources import from_arguments

RECIPES = Path(__file__).parents[1] / "recipes"
TOY = {"train.steps": 40, "train.epochs": None, "valid.every": None, "valid.max_examples": 8}
TOY |= {"train.batch_tokens": 256, "data.strict": False}  # So poor a teacher loses many lines.


def write_lines(path, lines):
    """Write a file with one text a line, and return its path."""
    path.write_text("".join(f"{line}\n" for line in lines), "utf-8")
    return path


def files(key, source, target):
    """Return the settings that name a pair of line files."""
    return {f"{key}.source": source, f"{key}.target": target}


class Experiment:
    """The runs and the translations of the test set, in one folder."""

    def __init__(self, args):
        self.args = args
        self.data, self.out = args.data, args.out
        self.out.mkdir(parents=True, exist_ok=True)
        self.valid = files("data.valid", self.data / "val.en", self.data / "val.de")
        self.overrides = from_arguments(args.settings)
        self.sources = self.lines("test2016.en")
        self.references = write_lines(self.out / "references.de", self.lines("test2016.de"))

    def lines(self, name):
        """Return the lines of one of the corpus's files, or in a rehearsal the first few."""
        return read_lines(self.data / name)[: 100 if self.args.rehearse else None]

    def train(self, name, recipe, settings):
        """Train a run, or finish it, and return its folder."""
        settings = settings | {"out": self.out / name, "data.cache": self.out / "cache"}
        started = time.perf_counter()
        run = seqmill.train(recipe, settings | (TOY if self.args.rehearse else {}))
        minutes = (time.perf_counter() - started) / 60
        print(
            f"{name}: validation BLEU {run.metrics['bleu']:.1f}, {minutes:.1f} minutes", flush=True
        )
        return run.path

    def compare(self, outputs):
        """Print the scores of some named outputs, with p-values against the first."""
        paths = {name: write_lines(self.out / f"{name}.de", x) for name, x in outputs.items()}
        print(seqmill.compare(paths, self.references))


def back_translation(experiment):
    """Compare the recipe with two models of its real pairs: the defaults', and the recipe's own."""
    args, data, out = experiment.args, experiment.data, experiment.out
    english, german = experiment.lines("train.en"), experiment.lines("train.de")
    count = len(german) // 2 if args.rehearse else 5000
    sources = write_lines(out / "pairs.en", english[:count])
    targets = write_lines(out / "pairs.de", german[:count])
    reverse = files("data.train", targets, sources) | files(
        "data.valid", data / "val.de", data / "val.en"
    )
    teacher = args.teacher or experiment.train("reverse", {"task": "seq2seq"}, reverse)

    recipe = RECIPES / "multi30k-back-translation.yaml"
    settings = experiment.valid | files("data.train.1", sources, targets)
    settings["data.train.2.target"] = write_lines(out / "text.de", german[count:])
    settings["data.train.2.translate_with"] = teacher
    alone = experiment.valid | files("data.train.1", sources, targets) | {"data.train.2": None}
    # The recipe's length may overfit so few pairs, so its best model is sought at short intervals.
    tuned = {key: x for key, x in experiment.overrides.items() if not key.startswith("data.train")}
    tuned |= {"valid.every": 500}
    runs = {
        "defaults": experiment.train("defaults", {"task": "seq2seq"}, alone),
        "same-model": experiment.train("same-model", recipe, alone | tuned),
        "back-translated": experiment.train("student", recipe, settings | experiment.overrides),
    }
    with quiet():
        outputs = {
            name: seqmill.load(run).generate(experiment.sources) for name, run in runs.items()
        }
    experiment.compare(outputs)


def distil(experiment):
    """Compare the student with its teacher, in score and in speed, under both searches."""
    out = experiment.out
    sources, targets = (write_lines(out / x, experiment.lines(x)) for x in ("train.en", "train.de"))
    teacher = experiment.args.teacher or experiment.train(
        "teacher",
        RECIPES / "multi30k-best.yaml",
        experiment.valid | files("data.train", sources, targets),
    )
    settings = experiment.valid | files("data.train.1", sources, targets)
    settings |= {"data.train.2.source": sources, "data.train.2.translate_with": teacher}
    student = experiment.train(
        "student", RECIPES / "multi30k-distil.yaml", settings | experiment.overrides
    )

    models = {"teacher": seqmill.load(*str(teacher).split(",")), "student": seqmill.load(student)}
    searches = {f"{name}-beam-{beam}": (models[name], beam) for name in models for beam in (5, 1)}
    outputs, seconds = {}, {name: [] for name in searches}
    with quiet():
        for model, beam in searches.values():
            model.generate(experiment.sources[:64], beam=beam)  # This warms it up.
        for _ in range(experiment.args.rounds):
            for name, (model, beam) in searches.items():
                started = time.perf_counter()
                outputs[name] = model.generate(experiment.sources, beam=beam)
                seconds[name].append(time.perf_counter() - started)
    experiment.compare(outputs)
    for name, times in seconds.items():
        ratios = [first / own for first, own in zip(seconds["teacher-beam-5"], times, strict=True)]
        rate = len(experiment.sources) / statistics.median(times)
        print(f"{name}: {rate:.0f} sentences/s, {median_and_range(ratios)}")


def main():
    """Run one of the two experiments."""
    methods = {"back-translation": back_translation, "distil": distil}
    parser = make_parser(__doc__, "multi30k")
    parser.add_argument("method", choices=methods, help="Measure this method.")
    parser.add_argument("settings", nargs="*", help="Lay these KEY=VALUE over the recipe.")
    parser.add_argument("--out", type=Path, required=True, help="Keep the runs in this folder.")
    parser.add_argument("--teacher", help="Use this trained model, or several with commas between.")
    parser.add_argument("--rehearse", action="store_true", help="Make 40 updates on 100 lines.")
    add_rounds(parser)
    args = parser.parse_intermixed_args()
    methods[args.method](Experiment(args))


if __name__ == "__main__":
    main()

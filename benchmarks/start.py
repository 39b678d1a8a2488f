"""The share of a run's time that `model.start=corpus` takes.

    python benchmarks/start.py DATA [--copies N] [KEY=VALUE ...]

The run is the default one on Multi30k, with any further settings. `--copies` repeats the corpus,
with a number in each line. The start is timed whole, and the run's updates by a few of them.
Importing, reading and tokenising are left out of the run's time, so the true share is smaller.
"""

import tempfile
import time
from contextlib import closing
from pathlib import Path

from harness import make_parser, quiet, read_lines, translation_settings

from seqmill.parallel.group import ProcessGroup
from seqmill.training.setup.first_weights import start_from_corpus
from seqmill.training.setup.prepare import prepare, start
from seqmill.training.setup.request import merge_settings, read_request
from seqmill.training.update import update
from seqmill.utils.memory import keep_freed_memory

WARM_UP = 2  # These first updates are not timed.
TIMED_UPDATES = 4


def write_copies(data, folder, copies):
    """Write the training files into `folder`, so many times over, and with no line twice."""
    for side in ("en", "de"):
        lines = read_lines(data / f"train.{side}")
        text = "".join(f"{line} {copy}\n" for copy in range(copies) for line in lines)
        (folder / f"train.{side}").write_text(text, "utf-8")


def seconds_of(work, times=1):
    """Return how long a call takes, as the mean of some."""
    started = time.perf_counter()
    for _ in range(times):
        work()
    return (time.perf_counter() - started) / times


def measure(settings, folder):
    """Print the seconds of a run's start and of its updates."""
    with quiet():
        run = prepare(read_request(merge_settings(settings, None)), folder / "cache", None)
        stage = run.stages.stage_runs[0]
        starting = seconds_of(lambda: start_from_corpus(run.task, run.model, stage))
        job = start(run, ProcessGroup())
        with closing(job.strategy), closing(job.prefetcher()) as prefetcher:
            for times in (WARM_UP, TIMED_UPDATES):
                each = seconds_of(lambda: update(job.state, prefetcher, job.strategy, 1.0), times)
    updates = run.stages.total_steps
    print(
        f"{len(stage.train):,} pairs, a vocabulary of {run.task.tokenizer.size:,}, and a sample of "
        f"{run.recipe.model.start_tokens:,} tokens: {starting:.2f} seconds, which is "
        f"{starting / (updates * each):.1%} of the {updates * each:,.0f} of {updates:,} updates"
    )


def main():
    """Measure the run that the command line describes."""
    parser = make_parser(__doc__, "multi30k")
    parser.add_argument("--copies", type=int, default=1, help="Repeat the corpus this many times.")
    parser.add_argument("settings", nargs="*", help="Lay these KEY=VALUE over the defaults.")
    arguments = parser.parse_intermixed_args()
    keep_freed_memory()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        data = arguments.data
        if arguments.copies > 1:
            write_copies(data, folder, arguments.copies)
            data = folder
        settings = translation_settings(data, folder) | {"out": folder / "run"}
        overrides = dict(setting.split("=", 1) for setting in arguments.settings)
        measure(settings | {"model.start": "corpus"} | overrides, folder)


if __name__ == "__main__":
    main()

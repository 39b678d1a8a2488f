"""Writing the page. It has no script and fetches nothing, and the template escapes every text."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from functools import cache
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import jinja2

from seqmill.recipe.sources import from_file
from seqmill.reporting import charts, curves
from seqmill.reporting.contents import RunContents, read_run
from seqmill.reporting.history import MetricsHistory, MetricsRow
from seqmill.reporting.paths import ShortNames, yaml_scalars
from seqmill.utils.errors import InputError
from seqmill.utils.files import atomic_write, user_path

UNDER_WAY = "under way"


class _Summary(NamedTuple):
    """The headline figures of one run."""

    task: str | None
    state: str
    step: float
    epoch: float
    minutes: float
    speed: float  # This is the median throughput, in tokens a second.
    best: MetricsRow  # This is the best model's validation row, and is empty until there is one.
    start: MetricsRow  # This is the validation row of update 0, which only fine-tuning has.


def write_report(paths: Sequence[Path], out: Path, history: MetricsHistory | None = None) -> None:
    """Write the HTML report of one or more run folders to `out`, with their curves overlaid.

    A single run that writes its report again and again passes the same `history` each time.
    """
    paths = list(dict.fromkeys(user_path(path).resolve() for path in paths))
    run_names = ShortNames(map(str, paths))
    runs = {run_names.of(str(path)): read_run(path, history or MetricsHistory()) for path in paths}
    recipes = {name: from_file(run.folder.recipe) for name, run in runs.items()}
    file_names = ShortNames(
        scalar.value for run in runs.values() for scalar in yaml_scalars(run.recipe)
    )
    runs = {name: _with_short_names(run, file_names) for name, run in runs.items()}
    first_recipe = next(iter(recipes.values()))
    valid_metric = str(first_recipe.get("valid.metric", "loss"))
    last_valid_rows = [run.valid[-1] for run in runs.values() if run.valid]
    template = templates().get_template("report.html")
    page = template.render(
        runs=runs,
        summaries={name: _summarise(run, recipes[name]) for name, run in runs.items()},
        metrics=curves.list_task_metrics(last_valid_rows),
        chosen=valid_metric,
        learning=curves.learning_charts(runs, valid_metric),
        engine=curves.engine_charts(runs),
        differences=_find_differences(list(recipes.values()), file_names),
    )
    with atomic_write(out) as tmp_path:
        tmp_path.write_text(page, "utf-8", "replace")


def check_report_path(out: Path) -> None:
    """Raise unless `out`, which the user gave as `--output`, can be the path of an HTML file."""
    if out.suffix.lower() not in (".html", ".htm") or not out.parent.is_dir() or out.is_dir():
        raise InputError(f"--output {out}: name an .html file in a folder that exists")


@cache
def templates() -> jinja2.Environment:
    """Return the Jinja environment of the report's templates, with their filters and globals."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("seqmill.reporting"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "number": charts.format_number,
        "label": curves.label_metric,
        "colour": charts.pick_colour,
    }
    environment.globals |= {"frame": charts, "zip": zip}
    return environment


def _summarise(run: RunContents, recipe: dict[str, Any]) -> _Summary:
    """Return the headline figures of a run, whose recipe is given by dotted key."""
    last_row = run.train[-1] if run.train else {}
    speeds = [row["tokens/s"] for row in curves.add_throughput(run.train)]
    return _Summary(
        task=recipe.get("task"),
        state=_describe_state(run),
        step=last_row.get("step", 0),
        epoch=last_row.get("epoch", 0),
        minutes=last_row.get("minutes", 0),
        speed=median(speeds) if speeds else 0,
        best=_best_row(run),
        start=next((row for row in reversed(run.valid) if row["step"] == 0), {}),
    )


def _best_row(run: RunContents) -> dict[str, float]:
    """Return the validation of the model that a run keeps, which may be a shorter run's."""
    samples = run.samples
    if samples.shorter_run is not None and samples.step is not None:
        return samples.shorter_metrics | {"step": samples.step, "shorter_run": samples.shorter_run}
    return next((row for row in reversed(run.valid) if row["step"] == samples.step), {})


def _describe_state(run: RunContents) -> str:
    """Return how a run ended, or that it is under way.

    A process that is killed cannot correct its page, so "under way" comes with the time.
    """
    if run.events and run.events[-1].kind in ("finished", "stopped", "failed"):
        return run.events[-1].kind
    if run.folder.is_in_use():
        return f"{UNDER_WAY} at {datetime.now().astimezone():%Y-%m-%d %H:%M %Z}"
    return "interrupted"


def _with_short_names(run: RunContents, names: ShortNames) -> RunContents:
    """Return a run's contents without the absolute paths of its recipe, notes and events."""
    events = [
        event.model_copy(update={"text": names.in_message(event.text)}) for event in run.events
    ]
    notes = [names.in_message(note) for note in run.statistics.notes]
    statistics = run.statistics.model_copy(update={"notes": notes})
    return replace(run, recipe=names.in_yaml(run.recipe), events=events, statistics=statistics)


def _find_differences(recipes: list[dict[str, Any]], names: ShortNames) -> dict[str, list[Any]]:
    """Return every recipe's value of each key on which they differ, apart from `out`."""
    differences = {}
    for key in dict.fromkeys(key for recipe in recipes for key in recipe if key != "out"):
        values = [recipe.get(key) for recipe in recipes]
        if any(value != values[0] for value in values):
            differences[key] = [
                None if value is None else names.in_message(str(value)) for value in values
            ]
    return differences

"""Writing the page. It has no script and fetches nothing, and the template escapes every text."""

import os
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from statistics import median
from typing import Any

import jinja2

from seqmill.recipe.sources import from_file
from seqmill.report import charts, curves
from seqmill.report.contents import Contents, read_run
from seqmill.utils.errors import InputError
from seqmill.utils.files import atomic_write


def write_report(paths: Sequence[Path], out: Path) -> None:
    """The runs' curves lie over one another."""
    paths = [*dict.fromkeys(path.expanduser().resolve() for path in paths)]
    common = Path(os.path.commonpath([path.parent for path in paths]))
    runs = {str(path.relative_to(common)): read_run(path) for path in paths}
    settings = {name: from_file(run.folder.recipe) for name, run in runs.items()}
    chosen = str(next(iter(settings.values())).get("valid.metric", "loss"))
    page = (
        templates()
        .get_template("report.html")
        .render(
            runs=runs,
            summaries={name: _summary(run, settings[name]) for name, run in runs.items()},
            metrics=curves.metrics_of([row for run in runs.values() for row in run.valid[-1:]]),
            chosen=chosen,
            learning=curves.learning_charts(runs, chosen),
            engine=curves.engine_charts(runs),
            differences=_differences([*settings.values()]),
        )
    )
    with atomic_write(out) as tmp_path:
        tmp_path.write_text(page, "utf-8", "replace")


def check_place(out: Path) -> None:
    if out.suffix.lower() not in (".html", ".htm") or not out.parent.is_dir() or out.is_dir():
        raise InputError(f"--output {out}: name an .html file in a folder that exists")


@cache
def templates() -> jinja2.Environment:
    found = jinja2.Environment(
        loader=jinja2.PackageLoader("seqmill.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    found.filters |= {"number": charts.number, "label": curves.label, "colour": charts.colour}
    found.globals |= {"frame": charts, "zip": zip}
    return found


def _summary(run: Contents, settings: dict[str, Any]) -> dict[str, Any]:
    last = run.train[-1] if run.train else {}
    speeds = [row.get("tokens", 0) / row["seconds"] for row in run.train if row.get("seconds")]
    kind = run.events[-1].kind if run.events else ""
    return {
        "task": settings.get("task"),
        "state": kind if kind in ("finished", "stopped", "failed") else "under way",
        "step": last.get("step", 0),
        "epoch": last.get("epoch", 0),
        "minutes": last.get("minutes", 0),
        "speed": median(speeds or [0]),
        "best": next((row for row in run.valid if row["step"] == run.samples.step), {}),
    }


def _differences(each: list[dict[str, Any]]) -> dict[str, list[Any]]:
    keys = dict.fromkeys(key for settings in each for key in settings if key != "out")
    rows = {key: [settings.get(key) for settings in each] for key in keys}
    return {key: values for key, values in rows.items() if any(x != values[0] for x in values)}

"""Write docs/keys.md from the recipes' schemas: python docs/make_keys.py"""

import re
from itertools import groupby
from pathlib import Path

from seqmill.recipe.schema import Stage
from seqmill.tasks.registry import BUILT_IN, task_named_by_user

PAGE = Path(__file__).with_name("keys.md")
INTRODUCTION = """\
# Recipe keys

<!-- Written by docs/make_keys.py from the schema. Edit the schema, not this page. -->

`task`, `data.train` and `out` are required. `data.train=FILE` is short for `data.train.path=FILE`.
`null` gives a key its default. A key marked *free* may change when a run is
[resumed](training.md#stopping-and-resuming). Defaults that come from the data or the task are in
[Training](training.md#what-is-chosen-for-you). Each task's own keys are at the end.
"""


def rows_of(schema, prefix=""):
    rows = {}
    for key, field in schema.walk(prefix):
        default = "" if field.default is None else f"`{str(field.default).lower()}`"
        choices = re.findall(r"'(\w+)'", str(field.annotation).partition("Literal")[2])
        listed = f" One of {', '.join(f'`{name}`' for name in choices)}." * bool(choices)
        free = " *Free.*" * field.json_schema_extra["free"]
        rows[key] = f"| `{key}` | {default} | {field.description}{listed}{free} |"
    return rows


def table(heading, rows):
    return [f"## {heading}\n", "| Key | Default | Meaning |", "|---|---|---|", *rows, ""]


def render():
    tasks = {name: rows_of(task_named_by_user(name).recipe_type) for name in BUILT_IN}
    first, *others = tasks.values()
    shared = {key: row for key, row in first.items() if all(x.get(key) == row for x in others)}
    ordered = sorted((key for key in shared if key != "stages"), key=lambda key: "." in key)
    lines = [INTRODUCTION]
    for group, keys in groupby(ordered, lambda key: key.partition(".")[0] * ("." in key)):
        lines += table(group or "Top level", [shared[key] for key in keys])
    lines += table("stages", [shared["stages"], *rows_of(Stage, "stages.N.").values()])
    for name, rows in tasks.items():
        lines += table(f"task={name}", [row for key, row in rows.items() if key not in shared])
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")

"""Write docs/keys.md and docs/commands.md from the code: python docs/make_references.py"""

import re
from itertools import groupby
from pathlib import Path
from typing import get_args

import typer

from seqmill.cli.main import app
from seqmill.core.registry import BUILT_IN, task_named_by_user
from seqmill.recipe.data import CorpusSection, ListedCorpus
from seqmill.recipe.schema import Stage

INTRODUCTION = """\
# Recipe keys

<!-- Written by docs/make_references.py from the schema. Edit the schema, not this page. -->

`task`, `data.train` and `out` are required. `data.train=FILE` is short for `data.train.path=FILE`.
`null` gives a key its default. A key marked *free* may change when a run is
[resumed](training.md#stopping-and-resuming). Defaults that come from the data or the task are in
[Training](training.md#what-is-chosen-for-you). Each task's own keys are at the end.

A new run refuses an `optim.*` key that its optimiser or schedule would ignore, unless the key is at
its default. It also refuses `valid.every_epochs` beside a `valid.every` that overrides it.
"""
COMMANDS = """\
# Commands

<!-- Written by docs/make_references.py from the commands' own help. Edit that, not this page. -->

Results go to stdout, and progress and messages to stderr. A command exits with 0 on success, with 2
and one message for bad input, and with 1 for any other failure.
"""


def rows_of(schema, prefix=""):
    """Return a row of a Markdown table for each key of a recipe section, by dotted key."""
    rows = {}
    for key, field in schema.walk(prefix):
        default = "" if field.default is None else f"`{str(field.default).lower()}`"
        meaning = field.description
        if choices := re.findall(r"'(\w+)'", str(field.annotation).partition("Literal")[2]):
            choices += ["true", "false"] * (bool in get_args(field.annotation))
            meaning += f" One of {', '.join(f'`{name}`' for name in choices)}."
        if field.json_schema_extra["free"]:
            meaning += " *Free.*"
        rows[key] = f"| `{key}` | {default} | {meaning} |"
    return rows


def table(heading, rows):
    """Return the lines of a heading and a table of keys."""
    return [f"## {heading}\n", "| Key | Default | Meaning |", "|---|---|---|", *rows, ""]


def section_of(key):
    """Return the heading under which a key that every task has is listed."""
    return key.partition(".")[0] if "." in key else "Top level"


def keys_page():
    """Return docs/keys.md: first the keys that all the tasks share, and then each task's own."""
    rows_by_task = {name: rows_of(task_named_by_user(name).recipe_type) for name in BUILT_IN}
    first_task, *other_tasks = rows_by_task.values()
    shared = {
        key: row
        for key, row in first_task.items()
        if all(rows.get(key) == row for rows in other_tasks)
    }
    corpus_rows = {
        key: row
        for key, row in rows_of(CorpusSection, "data.").items()
        if key in first_task and key not in shared and key != "data.max_length"
    }

    lines = [INTRODUCTION]
    top_level_first = sorted((key for key in shared if key != "stages"), key=lambda key: "." in key)
    for heading, keys in groupby(top_level_first, section_of):
        lines += table(heading, [shared[key] for key in keys])
    lines += table("stages", [shared["stages"], *rows_of(Stage, "stages.N.").values()])
    lines += table("data, for every task but rerank", corpus_rows.values())
    lines += table("Lists of corpora", rows_of(ListedCorpus, "data.train.N.").values())
    for name, rows in rows_by_task.items():
        task_rows = [row for key, row in rows.items() if key not in shared | corpus_rows]
        lines += table(f"task={name}", task_rows)
    return "\n".join(lines)


def commands_in(group, context):
    """Yield a heading and the help text of each command in a group, and in the groups within."""
    for name, command in group.commands.items():
        subcontext = typer.Context(
            command, context, name, terminal_width=100, max_content_width=100
        )
        if hasattr(command, "commands"):
            yield from commands_in(command, subcontext)
        else:
            yield f"## {subcontext.command_path}\n\n```text\n{command.get_help(subcontext)}\n```\n"


def commands_page():
    """Return docs/commands.md, which has the `--help` of every command."""
    root = typer.main.get_command(app)
    return "\n".join([COMMANDS, *commands_in(root, typer.Context(root, info_name="seqmill"))])


PAGES = {"keys.md": keys_page, "commands.md": commands_page}

if __name__ == "__main__":
    for name, page in PAGES.items():
        Path(__file__).with_name(name).write_text(page(), encoding="utf-8")

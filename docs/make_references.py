"""Write docs/keys.md and docs/commands.md from the code: python docs/make_references.py"""

import re
from itertools import groupby
from pathlib import Path

import typer

from seqmill.cli.main import app
from seqmill.core.registry import BUILT_IN, task_named_by_user
from seqmill.recipe.data import CorpusSection, Member
from seqmill.recipe.schema import Stage

INTRODUCTION = """\
# Recipe keys

<!-- Written by docs/make_references.py from the schema. Edit the schema, not this page. -->

`task`, `data.train` and `out` are required. `data.train=FILE` is short for `data.train.path=FILE`.
`null` gives a key its default. A key marked *free* may change when a run is
[resumed](training.md#stopping-and-resuming). Defaults that come from the data or the task are in
[Training](training.md#what-is-chosen-for-you). Each task's own keys are at the end.
"""
COMMANDS = """\
# Commands

<!-- Written by docs/make_references.py from the commands' own help. Edit that, not this page. -->

Results go to stdout, and progress and messages to stderr. A command exits with 0 on success, with 2
and one message for bad input, and with 1 for any other failure.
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


def keys_page():
    tasks = {name: rows_of(task_named_by_user(name).recipe_type) for name in BUILT_IN}
    first, *others = tasks.values()
    shared = {key: row for key, row in first.items() if all(x.get(key) == row for x in others)}
    ordered = sorted((key for key in shared if key != "stages"), key=lambda key: "." in key)
    lines = [INTRODUCTION]
    for group, keys in groupby(ordered, lambda key: key.partition(".")[0] * ("." in key)):
        lines += table(group or "Top level", [shared[key] for key in keys])
    lines += table("stages", [shared["stages"], *rows_of(Stage, "stages.N.").values()])
    corpora = {key: x for key, x in rows_of(CorpusSection, "data.").items() if key in first}
    corpora = {
        key: x for key, x in corpora.items() if key not in shared and key != "data.max_length"
    }
    lines += table("data, for every task but rerank", corpora.values())
    lines += table("Lists of corpora", rows_of(Member, "data.train.N.").values())
    for name, rows in tasks.items():
        lines += table(
            f"task={name}", [x for key, x in rows.items() if key not in shared | corpora]
        )
    return "\n".join(lines)


def commands_in(group, context):
    for name, command in group.commands.items():
        own = typer.Context(command, context, name, terminal_width=100, max_content_width=100)
        if hasattr(command, "commands"):
            yield from commands_in(command, own)
        else:
            yield f"## {own.command_path}\n\n```text\n{command.get_help(own)}\n```\n"


def commands_page():
    top = typer.main.get_command(app)
    return "\n".join([COMMANDS, *commands_in(top, typer.Context(top, info_name="seqmill"))])


PAGES = {"keys.md": keys_page, "commands.md": commands_page}

if __name__ == "__main__":
    for name, page in PAGES.items():
        Path(__file__).with_name(name).write_text(page(), encoding="utf-8")

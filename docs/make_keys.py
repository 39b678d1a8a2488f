"""Write docs/keys.md from the recipe's schema: python docs/make_keys.py"""

import re
from itertools import groupby
from pathlib import Path

from seqmill.tasks.seq2seq.recipe import Seq2SeqRecipe

PAGE = Path(__file__).with_name("keys.md")
INTRODUCTION = """\
# Recipe keys

<!-- Written by docs/make_keys.py from the schema. Edit the schema, not this page. -->

The keys of `task=seq2seq`. `task`, `data.train` and `out` are required. `data.train=FILE` is short
for `data.train.path=FILE`. `null` gives a key its default. A key marked *free* may change when a
run is [resumed](training.md#stopping-and-resuming). Defaults that come from the data are in
[Training](training.md#what-is-chosen-for-you).
"""


def render():
    free, lines = Seq2SeqRecipe.free_keys(), [INTRODUCTION]
    groups = groupby(
        Seq2SeqRecipe.walk(), lambda item: item[0].partition(".")[0] * ("." in item[0])
    )
    for group, fields in groups:
        lines += [f"## {group or 'Top level'}\n", "| Key | Default | Meaning |", "|---|---|---|"]
        for key, field in fields:
            default = "" if field.default is None else f"`{str(field.default).lower()}`"
            choices = re.findall(r"'(\w+)'", str(field.annotation).partition("Literal")[2])
            listed = f" One of {', '.join(f'`{name}`' for name in choices)}." * bool(choices)
            meaning = field.description + listed + " *Free.*" * (key in free)
            lines.append(f"| `{key}` | {default} | {meaning} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")

"""Writing a table of texts for a terminal, or as Markdown, LaTeX or CSV. Every text stays text."""

import csv
import io
import re
import textwrap
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rich.text import Text

from seqmill.utils.escaping import as_markdown, printable

_NOTE_COLUMNS = 100
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?")
_LATEX_SIGNS = str.maketrans(
    {sign: f"\\{sign}" for sign in "&%$#_{}"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        '"': r"\texttt{\char34}",  # babel gives a bare one a meaning, and OT1 fonts curl it.
        "`": r"\textasciigrave{}",
        "±": r"$\pm$",
        # At the start of a row, these would be taken for an argument of the last row's end.
        "[": "{[}",
        "*": "{*}",
    }
)


class Column(NamedTuple):
    """One column of a table."""

    heading: str
    cells: list[str]
    is_figure: bool = False  # Whether it holds numbers and no user's text, and is aligned right.
    bold: Sequence[int] = ()  # The rows, counted from 0, whose cells stand out.


def as_text(columns: Sequence[Column], notes: Iterable[str]) -> str:
    """Return a table for a terminal, aligned for characters of any width, and its notes."""
    padded = []
    for column in columns:
        cells = [_one_line(cell) for cell in (column.heading, *column.cells)]
        padded.append(_pad(cells, column.is_figure))
    lines = ["  ".join(row).rstrip() for row in zip(*padded, strict=True)]
    paragraphs = [
        textwrap.fill(
            _one_line(note), _NOTE_COLUMNS, break_long_words=False, break_on_hyphens=False
        )
        for note in notes
    ]
    return "\n".join([*lines, "", *paragraphs]).rstrip()


def as_markdown_table(columns: Sequence[Column], notes: Iterable[str]) -> str:
    """Return a table in GitHub's Markdown, with a paragraph for each note."""
    padded = []
    for column in columns:
        cells = [x if column.is_figure else as_markdown(_one_line(x)) for x in column.cells]
        cells = [f"**{cell}**" if row in column.bold else cell for row, cell in enumerate(cells)]
        heading, _, *cells = _pad([as_markdown(column.heading), "---", *cells], column.is_figure)
        dashes = "-" * (Text(heading).cell_len - 1)
        padded.append([heading, f"{dashes}:" if column.is_figure else f":{dashes}", *cells])
    lines = [f"| {' | '.join(row)} |" for row in zip(*padded, strict=True)]
    return "\n\n".join(["\n".join(lines), *map(as_markdown, notes)])


def as_latex(columns: Sequence[Column], notes: Iterable[str]) -> str:
    """Return a `tabular` with the rules of the package booktabs, and its notes as comments."""
    padded = []
    for column in columns:
        cells = [_escape_latex(cell) for cell in column.cells]
        cells = [rf"\textbf{{{x}}}" if row in column.bold else x for row, x in enumerate(cells)]
        padded.append(_pad([_escape_latex(column.heading), *cells], column.is_figure))
    heading, *rows = (" & ".join(row) + r" \\" for row in zip(*padded, strict=True))
    alignment = "".join("r" if column.is_figure else "l" for column in columns)
    return "\n".join(
        [
            r"% This table needs \usepackage{booktabs}.",
            *(f"% {_one_line(note)}" for note in notes),
            rf"\begin{{tabular}}{{{alignment}}}",
            *(r"\toprule", heading, r"\midrule", *rows, r"\bottomrule"),
            r"\end{tabular}",
        ]
    )


def as_csv(columns: Sequence[Column]) -> str:
    """Return a table as CSV, in which a spreadsheet finds no formula."""
    cells = [map(_defuse_formula, (column.heading, *column.cells)) for column in columns]
    file = io.StringIO()
    csv.writer(file, lineterminator="\n").writerows(zip(*cells, strict=True))
    return file.getvalue().removesuffix("\n")


def _one_line(text: str) -> str:
    """Return a text on one line, with what a terminal would obey written as escapes."""
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


def _pad(cells: list[str], to_the_right: bool) -> list[str]:
    """Return cells that are all as wide in a terminal as the widest."""
    widths = [Text(cell).cell_len for cell in cells]
    gaps = [" " * (max(widths) - width) for width in widths]
    return [gap + x if to_the_right else x + gap for x, gap in zip(cells, gaps, strict=True)]


def _escape_latex(text: str) -> str:
    """Return LaTeX that prints a text, with no command and no ligature of its punctuation."""
    return re.sub(r"([-,'])(?=\1)", r"\1{}", _one_line(text).translate(_LATEX_SIGNS))


def _defuse_formula(text: str) -> str:
    """Return a cell on one line, after an apostrophe if a spreadsheet would compute it."""
    text = _one_line(text)
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) and not _NUMBER.fullmatch(text)
    return f"'{text}" if is_formula else text

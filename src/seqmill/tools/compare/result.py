"""What a comparison found, as data, as a table and in plain words."""

import textwrap
from dataclasses import dataclass
from typing import Any, NamedTuple

from rich.cells import cell_len

from seqmill.metrics.significance import LABELS, LOWER_IS_BETTER, RESAMPLES
from seqmill.tools.compare.templates import render
from seqmill.utils.escaping import printable
from seqmill.utils.messages import counted

_LEVEL = 0.05  # A p-value below this is called significant.
_FEWEST_LINES = 30  # The resamples of fewer lines than this understate the part that chance plays.
_WIDTH = 100


@dataclass(frozen=True)
class System:
    """One system's results. Each dictionary has an entry for each metric."""

    name: str
    scores: dict[str, float]
    ci: dict[str, float]  # This is half the width of the 95% confidence interval.
    p: dict[str, float | None]  # This is against the first system, whose own entries are None.
    identical_to: str | None = None  # This names the first earlier system with the same outputs.


class Cell(NamedTuple):
    """The texts that a table shows for one system and one metric."""

    score: str
    gap: str = ""
    p: str = ""
    verdict: str = ""


@dataclass(frozen=True, repr=False)
class Comparison:
    """The scores of some systems on one test set, each tested against the first."""

    systems: tuple[System, ...]
    signatures: dict[str, str]  # For each metric, this says how its scores were computed.
    lines: int
    notes: tuple[str, ...] = ()  # These say how the texts were changed before they were scored.

    def as_dict(self) -> dict[str, Any]:
        """Return what `--format json` prints."""
        systems = [
            {"name": x.name, **x.scores, "ci": x.ci, "p": x.p, "identical_to": x.identical_to}
            for x in self.systems
        ]
        rest = {"signatures": self.signatures, "lines": self.lines, "notes": list(self.notes)}
        return {"systems": systems, **rest}

    def cell(self, system: System, metric: str) -> Cell:
        """Return a system's score, and how it stands against the first system's."""
        first, p = self.systems[0], system.p[metric]
        score = f"{system.scores[metric]:.2f} ± {system.ci[metric]:.2f}"
        if p is None:
            return Cell(score)
        if system.identical_to == first.name:
            return Cell(score, verdict="identical")
        gap = system.scores[metric] - first.scores[metric]
        if self.lines < _FEWEST_LINES:
            verdict = "too few lines"
        elif p >= _LEVEL:
            verdict = "could be chance"
        else:
            verdict = "better" if (gap < 0) == (metric in LOWER_IS_BETTER) else "worse"
        return Cell(score, f"{gap:+.2f}", f"p = {p:.3f}", verdict)

    def remarks(self) -> list[str]:
        """Return the sentences that say which outputs are identical, and what the figures mean."""
        remarks = [
            f"The outputs of {system.name} are identical to those of {system.identical_to}."
            for system in self.systems
            if system.identical_to is not None
        ]
        remarks += self.notes
        meaning = (
            f"± is a 95% confidence interval, from {RESAMPLES:,} resamples of the "
            f"{counted(self.lines, 'line')}."
        )
        if self.lines < _FEWEST_LINES:
            meaning += f" With fewer than {_FEWEST_LINES} lines, resampling cannot be trusted."
        if len(self.systems) > 1:
            meaning += (
                " p is how often the choice of test lines alone would give a gap this large and in "
                "this direction, if the system were just as good as the first. Below "
                f"{_LEVEL} it is called better or worse. That is about these outputs: training "
                "again with another seed may change a score by more."
            )
        return [*remarks, meaning]

    def __repr__(self) -> str:
        """Return the table that the command prints, with a block of rows for each metric."""
        rows: list[list[str]] = []
        for metric in self.signatures:
            rows += [[printable(x.name), *self.cell(x, metric)] for x in self.systems]
        widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
        lines = [_aligned(row, widths) for row in rows]
        blocks = []
        for index, (metric, signature) in enumerate(self.signatures.items()):
            direction = " (lower is better)" if metric in LOWER_IS_BETTER else ""
            own = lines[index * len(self.systems) : (index + 1) * len(self.systems)]
            blocks.append("\n".join([f"{LABELS[metric]}{direction}  {signature}", *own]))
        *facts, meaning = map(printable, self.remarks())
        return "\n\n".join([*blocks, "\n".join([*facts, textwrap.fill(meaning, _WIDTH)])])

    def _repr_html_(self) -> str:
        """Return the table as a notebook shows it."""
        return render("scores.html", comparison=self)


def _aligned(row: list[str], widths: list[int]) -> str:
    """Return a row of the table, with its name and verdict to the left and figures to the right."""
    name, *figures, verdict = row
    padded = [text.rjust(width) for text, width in zip(figures, widths[1:], strict=False)]
    return "  ".join(["", name + " " * (widths[0] - cell_len(name)), *padded, verdict]).rstrip()

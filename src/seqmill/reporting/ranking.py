"""The ranked table of some runs, with the notes that say how far it can be trusted."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from seqmill.reporting import tables
from seqmill.reporting.columns import decimals_of, exact_columns, readable_columns
from seqmill.reporting.comparability import may_change_data, why_incomparable
from seqmill.reporting.curves import label_metric
from seqmill.reporting.entries import Entry
from seqmill.reporting.rendering import templates
from seqmill.reporting.rows import Row, Seeds, gather_groups, make_rows


@dataclass(frozen=True, repr=False)
class Ranking:
    """Some runs, from the best setting to the worst. It shows itself as a table."""

    rows: tuple[Row, ...]
    notes: tuple[str, ...]

    @property
    def best(self) -> Path | None:
        """The best run of the best setting, or None unless every score is of one group."""
        groups = {row.group for row in self.rows} - {None}
        return self.rows[0].runs[0] if len(groups) == 1 else None

    def to_csv(self) -> str:
        """Return the table as CSV, with every metric in full and no notes."""
        return tables.as_csv(exact_columns(self.rows))

    def to_markdown(self) -> str:
        """Return the table and its notes as Markdown."""
        return tables.as_markdown_table(readable_columns(self.rows), self.notes)

    def to_latex(self) -> str:
        """Return the table as a LaTeX `tabular`, which needs the package booktabs."""
        return tables.as_latex(readable_columns(self.rows, with_names=False), self.notes)

    def __repr__(self) -> str:
        return tables.as_text(readable_columns(self.rows), self.notes)

    def _repr_html_(self) -> str:
        """Return the table and its notes as HTML, for a notebook and for the report's page."""
        template = templates().get_template("ranking.html")
        return template.render(columns=readable_columns(self.rows), notes=self.notes)


def rank(entries: Sequence[Entry]) -> Ranking:
    """Return the ranked table of one or more runs."""
    groups = gather_groups(entries)
    rows = make_rows(groups, entries)
    notes = []
    if any(len(row.runs) > 1 for row in rows):
        notes.append("Scores are on validation data, as mean ± standard deviation over seeds.")
    elif any(row.scores for row in rows):
        notes.append("Scores are on validation data.")
    for number, group in enumerate(groups, 1):
        if number > 1:
            reason = why_incomparable(group[0][0].run, groups[0][0][0].run)
            because = f": {reason}" if reason else ""
            notes.append(f"Group {number} cannot be ranked with group 1{because}.")
        if len(group) > 1:
            verdict = _describe_lead([row for row in rows if row.group == number], group)
            notes.append(f"Group {number}: {verdict}" if len(groups) > 1 else verdict)
    settings = [(row.group, *row.settings.values()) for row in rows if row.group]
    if len(set(settings)) < len(settings):
        notes.append("Runs with the same settings are averaged only if their seeds differ.")
    if not any(map(may_change_data, rows[0].settings)) and any(map(_mixes_training_data, groups)):
        notes.append("The runs were not all trained on the same data, though no key says so.")
    if any(entry.is_lengthened for entry in entries):
        notes.append(
            "A run that was trained for longer than its sweep is not ranked at that length."
        )
    return Ranking(tuple(rows), tuple(notes))


def _mixes_training_data(group: list[Seeds]) -> bool:
    """Return whether the rows of a group differ in the digest of their training examples."""
    conditions = [seeds[0].run.conditions for seeds in group]
    return len({each.data.get("data.train") for each in conditions if each}) > 1


def _describe_lead(rows: list[Row], group: list[Seeds]) -> str:
    """Return sentences that set the lead of a group's best row against the spread over seeds.

    That spread is the standard deviation of the difference between one run of each of the first two
    rows. A row of a single run is taken to vary as the group's other rows do on average.
    """
    metric = rows[0].metric
    decimals = decimals_of(rows, metric)
    conditions = group[0][0].run.conditions
    direction = "Higher" if conditions and conditions.higher_is_better else "Lower"
    opening = f"{direction} {_in_a_sentence(metric)} is better."
    lead = abs(rows[0].means[metric] - rows[1].means[metric])
    if lead == 0:
        return f"{opening} The best settings are tied."
    opening += f" The best leads by {lead:.{decimals}f}"
    variances = [row.spreads[metric] ** 2 for row in rows if metric in row.spreads]
    if not variances:
        return f"{opening}, which may be chance, as no setting has more than one seed."
    usual = math.sqrt(fmean(variances))
    spread = math.hypot(*(row.spreads.get(metric, usual) for row in rows[:2]))
    if lead <= spread:
        return (
            f"{opening}, which is within the spread over seeds ({spread:.{decimals}f}), so another "
            "seed could well reverse the order."
        )
    return f"{opening}, which is more than the spread over seeds ({spread:.{decimals}f})."


def _in_a_sentence(metric: str) -> str:
    """Return a metric's name as it stands inside a sentence, as `loss` or `BLEU`."""
    label = label_metric(metric)
    return label if label[1:] != label[1:].lower() else metric

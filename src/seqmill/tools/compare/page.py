"""The page of `--html`: the scores by sentence length, and the lines on which systems differ."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from sacrebleu import CHRF

from seqmill.metrics.conventions import DECIDING_LINES
from seqmill.metrics.significance import LineReferences, Outputs, Scorer
from seqmill.reporting.paths import ShortNames
from seqmill.tools.compare.differences import (
    Marked,
    count_words,
    is_right_to_left,
    mark_differences,
    tokens_of,
)
from seqmill.tools.compare.result import Comparison
from seqmill.tools.compare.templates import render
from seqmill.utils.errors import InputError
from seqmill.utils.escaping import shortened
from seqmill.utils.files import atomic_write
from seqmill.utils.scripts import lacks_word_spaces

_GROUPS = 5  # Lines are put into at most this many groups by length.
_LINES_PER_GROUP = 20  # There are fewer groups if they would have fewer lines than this.
_EXAMPLES = 10  # This many lines are shown in favour of each system of a pair.
_SHOWN_CHARACTERS = 2000  # A longer text loses its middle, since marking takes quadratic time.


class _LengthGroup(NamedTuple):
    """The scores on the lines whose references have from `shortest` to `longest` words."""

    shortest: int
    longest: int
    lines: int
    scores: dict[str, list[float]]  # For each metric, this has every system's score.


class _Example(NamedTuple):
    """A line with the outputs of the first system and of another, and the chrF of each."""

    line: int
    references: list[str]
    outputs: tuple[Marked, Marked]
    scores: tuple[float, float]
    is_right_to_left: bool


class _Contrast(NamedTuple):
    """How a system's lines stand against the first system's."""

    different: int
    wins: int
    losses: int
    better: list[_Example]
    worse: list[_Example]


class Page:
    """The page about one test set. Making it finds any fault before the scoring takes its time."""

    def __init__(self, path: Path, inputs: Sequence[Path], references: LineReferences) -> None:
        """Take the page's path, the files that it must not replace, and the references."""
        if (
            path.suffix.lower() not in (".html", ".htm")
            or path.is_dir()
            or not path.parent.is_dir()
        ):
            raise InputError(f"--html {path}: name an .html file in a folder that exists")
        if path.exists() and any(map(path.samefile, inputs)):
            raise InputError(f"--html {path} is also an input; name another file")
        self._path = path
        self._references = references
        deciding = [texts[0] for texts in references[:DECIDING_LINES]]
        self._lacks_spaces = lacks_word_spaces(deciding)
        self._is_right_to_left = is_right_to_left(deciding)
        self._lengths = np.array([count_words(self._tokens(texts[0])) for texts in references])

    def write(
        self,
        comparison: Comparison,
        outputs: Mapping[str, Outputs],
        scorers: Sequence[Scorer],
        language: str,
    ) -> None:
        """Write the page. `outputs` leaves out each system that is identical to an earlier one."""
        short = ShortNames(system.name for system in comparison.systems)
        names = {system.name: short.of(system.name) for system in comparison.systems}
        if len(set(names.values())) < len(names):  # A short name is also a relative one.
            names = {name: name for name in names}
        systems = tuple(
            replace(x, name=names[x.name], identical_to=x.identical_to and names[x.identical_to])
            for x in comparison.systems
        )
        first, *others = outputs
        page = render(
            "page.html",
            comparison=replace(comparison, systems=systems),
            groups=self._length_groups(comparison, outputs, scorers),
            contrasts={names[x]: self._contrast(outputs[first], outputs[x]) for x in others},
            language=language.replace("_", "-"),
        )
        try:
            with atomic_write(self._path.resolve()) as tmp_path:
                tmp_path.write_text(page, "utf-8")
        except PermissionError as error:
            raise InputError(f"cannot write {self._path}: {error.strerror}") from error

    def _tokens(self, text: str) -> list[str]:
        """Return a text's tokens, by the rules that suit the references' script."""
        return tokens_of(text, self._lacks_spaces)

    def _length_groups(
        self, comparison: Comparison, outputs: Mapping[str, Outputs], scorers: Sequence[Scorer]
    ) -> list[_LengthGroup]:
        """Return the scores on groups of about equally many lines, from the shortest lines up."""
        count = min(_GROUPS, max(1, len(self._lengths) // _LINES_PER_GROUP))
        edges = np.quantile(self._lengths, np.arange(1, count) / count, method="lower")
        group_of_line = np.searchsorted(edges, self._lengths)
        groups = []
        for number in np.unique(group_of_line):
            lines = np.flatnonzero(group_of_line == number).tolist()
            references = [self._references[line] for line in lines]
            by_name: dict[str, dict[str, float]] = {name: {} for name in outputs}
            for name, texts in outputs.items():
                for scorer in scorers:
                    by_name[name] |= scorer.scores([texts[line] for line in lines], references)
            by_system = [by_name[x.identical_to or x.name] for x in comparison.systems]
            scores = {metric: [x[metric] for x in by_system] for metric in comparison.signatures}
            lengths = self._lengths[lines].tolist()
            groups.append(_LengthGroup(min(lengths), max(lengths), len(lines), scores))
        return groups

    def _contrast(self, first: Outputs, other: Outputs) -> _Contrast:
        """Return the lines on which two systems' chrF lies furthest apart, in either direction."""
        chrf = CHRF()
        scores = {
            line: (chrf.sentence_score(x, texts).score, chrf.sentence_score(y, texts).score)
            for line, (x, y, texts) in enumerate(zip(first, other, self._references, strict=True))
            if x != y
        }
        by_gap = sorted(scores, key=lambda line: -abs(scores[line][1] - scores[line][0]))
        wins = [line for line in by_gap if scores[line][1] > scores[line][0]]
        losses = [line for line in by_gap if scores[line][1] < scores[line][0]]
        better, worse = (
            [self._example(x, first[x], other[x], scores[x]) for x in lines[:_EXAMPLES]]
            for lines in (wins, losses)
        )
        return _Contrast(len(scores), len(wins), len(losses), better, worse)

    def _example(self, line: int, first: str, other: str, scores: tuple[float, float]) -> _Example:
        """Return what the page shows of the line with this index."""
        first, other, *references = (
            shortened(text, _SHOWN_CHARACTERS) for text in (first, other, *self._references[line])
        )
        outputs = mark_differences(self._tokens(first), self._tokens(other))
        direction = self._is_right_to_left or is_right_to_left(references)
        return _Example(line + 1, references, outputs, scores, direction)

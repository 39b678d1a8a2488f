"""Telling text that was cut into subwords from ordinary text, so that words are what is scored.

Pieces are easier to match than words, so a score of pieces flatters, and compares with no other.
"""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from seqmill.decode.options import SubwordMarks
from seqmill.decode.text import join_subwords

# A vocabulary of any usual size cuts a word in far more of the lines than this.
_LEAST_MARKED_SHARE = 0.05


@dataclass(frozen=True)
class Marks:
    """One way in which a tool marks the subwords that it has cut a text into."""

    sign: str
    as_mark: re.Pattern[str]  # Finds the sign where that tool would put it.
    as_text: re.Pattern[str]  # Finds it where that tool would not, as in a diff or a bar chart.
    tool: SubwordMarks

    def are_in(self, text: str) -> bool:
        """Return whether a text has the sign, and only where it would mark a subword."""
        return bool(self.as_mark.search(text)) and not self.as_text.search(text)

    def join(self, text: str) -> str:
        """Join a text's subwords into words. A text without the sign stays as it is."""
        return join_subwords(text, self.tool) if self.sign in text else text


MARKS = (
    Marks(
        "@@",
        as_mark=re.compile(r"\S@@ \S"),
        as_text=re.compile(r"(?<!\S)@@(?!@)|@@[^@\s]"),
        tool="bpe",
    ),
    Marks(
        "▁",
        as_mark=re.compile(r"^▁|\s▁\S"),
        as_text=re.compile(r"\S▁|▁[▀-▟]"),
        tool="sentencepiece",
    ),
)


def as_words(text: str) -> str:
    """Return one text with its subwords joined, if that text alone shows that it has any."""
    return next((marks.join(text) for marks in MARKS if marks.are_in(text)), text)


class MarkCounts:
    """Counts the lines of a corpus that have each kind of mark, to judge the corpus as a whole."""

    def __init__(self) -> None:
        self._lines = 0
        self._marked: Counter[Marks] = Counter()
        self._ordinary: Counter[Marks] = Counter()

    def add(self, lines: Iterable[tuple[str, ...]]) -> None:
        """Count some lines, each of which is an output and its references."""
        for texts in lines:
            self._lines += 1
            for marks in MARKS:
                signed = [text for text in texts if marks.sign in text]
                if any(map(marks.are_in, signed)):
                    self._marked[marks] += 1
                elif any(map(marks.as_text.search, signed)):
                    self._ordinary[marks] += 1

    def marks(self) -> Marks | None:
        """Return the marks that the corpus was cut with, or `None` if it is ordinary text."""
        for marks, lines in self._marked.most_common(1):
            if lines > self._ordinary[marks] and lines >= _LEAST_MARKED_SHARE * self._lines:
                return marks
        return None

"""Search settings, and results as users receive them."""

import json
import re
from dataclasses import dataclass
from typing import Literal, NamedTuple

from seqmill.errors import InputError

Format = Literal["text", "jsonl"]
_LINE_BREAKS = re.compile("\r\n|[\n\r\v\f\x1c-\x1e\x85\u2028\u2029]")


@dataclass(frozen=True)
class Search:
    beam: int = 5
    nbest: int = 1
    batch_size: int = 64

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not isinstance(value, int) or value < 1:
                raise InputError(f"{name} must be a whole number, 1 or more, not {value!r}")
        if self.nbest > self.beam:
            raise InputError(f"nbest ({self.nbest}) cannot be larger than beam ({self.beam})")


class Hypothesis(NamedTuple):
    text: str
    score: float  # Mean log-probability of its tokens in nats, the end marker included.


def one_line(text: str) -> str:
    """Replace whatever any reader might take for a line end."""
    return _LINE_BREAKS.sub(" ", text)


def best_text(hypotheses: list[Hypothesis]) -> str:
    """A blank input has no hypotheses, and gives a blank output."""
    return hypotheses[0].text if hypotheses else ""


def render(style: Format, line: int, source: str, found: list[Hypothesis], nbest: int) -> str:
    """The output for one input line: `nbest` lines of text, or one JSON object."""
    if style == "text":
        return "".join(f"{item.text}\n" for item in found) + "\n" * (nbest - len(found))
    record = {"line": line, "source": source, "hypotheses": [item._asdict() for item in found]}
    text = json.dumps(record, ensure_ascii=False)
    return _LINE_BREAKS.sub(lambda match: f"\\u{ord(match[0]):04x}", text) + "\n"

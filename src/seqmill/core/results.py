"""What a search is asked, and its results as users receive them."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from seqmill.decode.options import Marks

LINE_BREAKS = re.compile("\r\n|[\n\r\v\f\x1c-\x1e\x85\u2028\u2029]")


class Prompt(NamedTuple):
    line: int  # From 1, in the whole input.
    source: str
    reference: str | None = None
    prefix: str | None = None


@dataclass(frozen=True)
class Hypothesis:
    text: str
    score: float  # The sum of `log_probs`, over their number to the power of the length penalty.
    tokens: list[str]
    log_probs: list[float]  # In nats: one for each token, and then the end marker's.
    alignment: list[int] | None  # For each token, the source token that it attends to most.


@dataclass(frozen=True)
class Scored(Hypothesis):
    """A given output. Both figures are means over its tokens and its end marker."""

    rank: float  # 1 + the number of likelier tokens.
    entropy: float  # Of the model's whole distribution, in nats.


@dataclass(frozen=True)
class Refined(Hypothesis):
    """Mask-Predict's. It has no end marker, and its score is the mean of `log_probs`."""

    steps: int  # The passes that were made.
    history: list[list[str]] | None  # On request, its tokens before and after each pass.


class Ranked(NamedTuple):
    index: int  # type: ignore[assignment]
    score: float


def one_line(text: str) -> str:
    """Replace whatever any reader might take for a line end."""
    return LINE_BREAKS.sub(" ", text)


def without_marks(text: str, marks: Marks | None) -> str:
    """Join subwords into words. Text that has no such marks is left as it is."""
    if marks == "bpe":
        return text.replace("@@ ", "").removesuffix("@@")
    if marks == "sentencepiece" and "▁" in text:
        return text.replace(" ", "").replace("▁", " ").strip()
    return text


def best_text(hypotheses: list[Hypothesis]) -> str:
    """A blank input has no hypotheses, and gives a blank output."""
    return hypotheses[0].text if hypotheses else ""

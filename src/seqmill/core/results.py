"""What a predictor is asked, and what it answers."""

from dataclasses import dataclass, field
from typing import Any, Generic, Literal, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

FinishReason = Literal["stop", "length", "blank", "error"]


class Prompt(NamedTuple):
    """One input of a model."""

    line: int  # The input's number, counted from 1 over the whole file or list.
    source: str
    reference: str | None = None
    prefix: str | None = None  # The text with which the output must begin.
    other_references: tuple[str, ...] = ()  # Metrics take these as well as `reference`.


@dataclass(frozen=True)
class Hypothesis:
    """One output that a search found."""

    text: str
    score: float  # The sum of `log_probs`, over their number to the power of the length penalty.
    tokens: list[str]
    log_probs: list[float]  # In nats: one for each token, and then one for the EOS token.
    alignment: list[int] | None  # For each token, the source token that it attends to most.
    # This is `length` if the output was stopped at a length limit.
    finish_reason: Literal["stop", "length"] = field(default="stop", kw_only=True)
    # What else a user should know, as phrases that follow "3 lines". Commands count each phrase.
    notes: tuple[str, ...] = field(default=(), kw_only=True)


@dataclass(frozen=True)
class Scored(Hypothesis):
    """A given text with its scores. `rank` and `entropy` are means over its tokens and its EOS."""

    rank: float  # One more than the number of likelier tokens.
    entropy: float  # The entropy of the model's whole distribution, in nats.


@dataclass(frozen=True)
class Refined(Hypothesis):
    """An output of Mask-Predict. It has no EOS token, and its score is the mean of `log_probs`."""

    steps: int  # The number of passes that were made.
    history: list[list[str]] | None  # On request, the tokens before and after each pass.


class Embedded(NamedTuple):
    """The vectors of one input."""

    tokens: list[str]
    vectors: NDArray[np.float32]  # [layers, tokens, width], less the dimensions that are pooled
    state: Any = None  # What a recurrent model needs to go on from the end of this input.
    is_cut: bool = False  # Whether some of the text was not read, as in the model's own training.


class Ranked(NamedTuple):
    """A document's position among its query's candidates, with its score."""

    index: int  # type: ignore[assignment]
    score: float


Output = TypeVar("Output")


@dataclass(frozen=True)
class Result(Generic[Output]):
    """A predictor's answer for one input: its outputs, best first, or why it has none."""

    line: int
    outputs: list[Output]
    error: str | None = None

    @property
    def finish_reason(self) -> FinishReason:
        """Why the best output ended, or else `error`, or `blank` if there was nothing to answer."""
        if self.error is not None:
            return "error"
        if not self.outputs:
            return "blank"
        best = self.outputs[0]
        if isinstance(best, Scored) and not best.log_probs:
            return "blank"
        return best.finish_reason if isinstance(best, Hypothesis) else "stop"


def best_text(hypotheses: list[Hypothesis]) -> str:
    """Return the text of the first hypothesis, or an empty string if there is none."""
    return hypotheses[0].text if hypotheses else ""

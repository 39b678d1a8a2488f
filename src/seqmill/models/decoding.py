"""What a model offers to a search."""

from typing import Protocol

from torch import Tensor


class DecoderState(Protocol):
    """A batch of sentences part-way through being generated.

    It starts with one hypothesis for each sentence. Hypotheses are numbered sentence by sentence,
    and every sentence has equally many.
    """

    def step(self, tokens: Tensor) -> Tensor:
        """Append `[hypotheses]` tokens; give `[hypotheses, vocabulary]` fp32 log-probabilities.

        They are the caller's to change, and need not be contiguous.
        """

    def select(self, hypotheses: Tensor, sentences: Tensor | None) -> None:
        """Go on from these hypotheses, which belong to these sentences (None: to all)."""

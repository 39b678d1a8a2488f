"""What a search reads: the mean probabilities of an ensemble, or the logits of one model."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from seqmill.models.protocols import DecoderState, LogitsDecoderState


def mean_probability(log_probs: Sequence[Tensor]) -> Tensor:
    """Return the logarithm of the mean probability, from each model's log-probabilities."""
    if len(log_probs) == 1:
        return log_probs[0]
    return torch.stack(list(log_probs)).logsumexp(0) - math.log(len(log_probs))


class Ensemble:
    """The `DecoderState` of one or more models. The temperature applies before the averaging."""

    def __init__(self, members: Sequence[DecoderState], temperature: float) -> None:
        self._members = members
        self._temperature = temperature

    def step(self, tokens: Tensor) -> Tensor:
        """Append `[hypotheses]` tokens, and return `[hypotheses, vocabulary]` log-probabilities."""
        by_member = [member.step(tokens) for member in self._members]
        if self._temperature != 1:
            by_member = [(log_probs / self._temperature).log_softmax(1) for log_probs in by_member]
        return mean_probability(by_member)

    def select(self, hypotheses: Tensor, sentences: Tensor | None) -> None:
        """Keep these hypotheses of these sentences (None: of all) in every member."""
        for member in self._members:
            member.select(hypotheses, sentences)


class Logits:
    """One model's state, for the `Constraints` that read logits and not log-probabilities."""

    def __init__(self, state: LogitsDecoderState, temperature: float) -> None:
        self._state = state
        self._temperature = temperature

    def step(self, tokens: Tensor) -> Tensor:
        """Append `[hypotheses]` tokens, and return `[hypotheses, vocabulary]` logits."""
        return self._state.step_logits(tokens) / self._temperature

    def select(self, hypotheses: Tensor, sentences: Tensor | None) -> None:
        """Keep these hypotheses, which belong to these sentences, or to all if that is None."""
        self._state.select(hypotheses, sentences)

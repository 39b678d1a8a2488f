"""Ensembles: several models that decode as one, by averaging their probabilities."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from seqmill.models.protocols import DecoderState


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

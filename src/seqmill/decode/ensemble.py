"""Several models that decode as one."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from seqmill.models.protocols import DecoderState


def mean_probability(log_probs: Sequence[Tensor]) -> Tensor:
    """The logarithm of the mean of the probabilities."""
    if len(log_probs) == 1:
        return log_probs[0]
    return torch.stack(list(log_probs)).logsumexp(0) - math.log(len(log_probs))


class Ensemble:
    """A `Decoding`. The temperature applies to each member, before they are averaged."""

    def __init__(self, members: Sequence[DecoderState], temperature: float) -> None:
        self._members, self._temperature = members, temperature

    def step(self, tokens: Tensor) -> Tensor:
        each = [member.step(tokens) for member in self._members]
        if self._temperature != 1:
            each = [(log_probs / self._temperature).log_softmax(1) for log_probs in each]
        return mean_probability(each)

    def select(self, hypotheses: Tensor, sentences: Tensor | None) -> None:
        for member in self._members:
            member.select(hypotheses, sentences)

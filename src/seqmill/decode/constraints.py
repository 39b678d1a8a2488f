"""Which tokens may come next, whatever the search."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from seqmill.decode.options import GenerationOptions

# Takes one sentence's `[hypotheses, vocabulary]` log-probabilities and `[hypotheses, length]`
# tokens, and sets to -inf whatever cannot come next. It must leave each hypothesis some token.
LogitsProcessor = Callable[[Tensor, Tensor], None]


class TokenHypothesis(NamedTuple):
    tokens: list[int]  # Without the end marker.
    score: float
    log_probs: list[float]  # With the end marker's.
    reached_limit: bool = False  # Whether it has as many tokens as it was allowed.

    @classmethod
    def of(cls, tokens: list[int], log_probs: list[float], length_penalty: float) -> Self:
        return cls(tokens, sum(log_probs) / len(log_probs) ** length_penalty, log_probs)


@dataclass(frozen=True)
class Constraints:
    """For some sentences."""

    options: GenerationOptions
    limits: Sequence[int]  # The most tokens in each sentence's output.
    prefixes: Sequence[Sequence[int]]  # What each must begin with; it may end with `eos`.
    eos: int
    unk: int | None
    banned: Collection[int]  # Never chosen, unless it is `eos`.
    first: Sequence[int] | None = None  # Each one's first input to the decoder. Default: `eos`.
    open_ended: bool = False  # Whether an output may stop at its limit without predicting `eos`.
    processors: Sequence[LogitsProcessor] | None = (
        None  # One for each sentence. They overrule `no_repeat`.
    )

    def of(self, sentences: Sequence[int]) -> Self:
        """The rules for some of the sentences."""
        own: dict[str, Any] = {
            "limits": self.limits,
            "prefixes": self.prefixes,
            "first": self.first,
        }
        own["processors"] = self.processors
        picked: Any = {name: x and [x[n] for n in sentences] for name, x in own.items()}
        return replace(self, **picked)

    def start(self, device: torch.device) -> Tensor:
        """`[sentences, 1]`: the first inputs."""
        return torch.tensor(self.first or [self.eos] * len(self.limits), device=device)[:, None]

    def apply(self, log_probs: Tensor, tokens: Tensor, alive: list[int]) -> Tensor:
        """Change `[sentences, hypotheses, vocabulary]` in place. Nothing is normalised again.

        `tokens` is `[sentences x hypotheses, length so far]`, and `alive` numbers the sentences.
        """
        options, length = self.options, tokens.shape[1]
        forced = {
            row: self.eos if length >= self.limits[n] else self.prefixes[n][length]
            for row, n in enumerate(alive)
            if length >= self.limits[n] or length < len(self.prefixes[n])
        }
        rows, words = list(forced), list(forced.values())
        kept = log_probs[rows, :, words] if forced else None
        if kept is not None and self.open_ended:
            kept[[length >= self.limits[alive[row]] for row in rows]] = 0

        log_probs[:, :, [index for index in self.banned if index != self.eos]] = -torch.inf
        if options.unknown_penalty and self.unk is not None:
            log_probs[:, :, self.unk] -= options.unknown_penalty
        if length < options.min_length:
            log_probs[:, :, self.eos] = -torch.inf
        if self.processors:
            for n, own, so_far in zip(alive, log_probs, tokens.chunk(len(alive)), strict=True):
                self.processors[n](own, so_far)
        if 0 < options.no_repeat <= length:
            guided = log_probs.clone() if self.processors else None
            grams = tokens.unfold(1, options.no_repeat, 1)
            begun = (grams[:, :, :-1] == tokens[:, None, length - options.no_repeat + 1 :]).all(2)
            penalties = torch.where(begun, -torch.inf, 0.0).to(log_probs.dtype)
            log_probs.flatten(0, 1).scatter_add_(1, grams[:, :, -1], penalties)
            if guided is not None:
                stuck = log_probs.amax(2) == -torch.inf
                log_probs[stuck] = guided[stuck]
        if kept is not None:
            held = torch.tensor([row in forced for row in range(len(alive))], device=kept.device)
            log_probs.add_(torch.where(held, -torch.inf, 0.0)[:, None, None])
            log_probs[rows, :, words] = kept
        return log_probs

"""The rules on which tokens may come next, which beam search and sampling share."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from seqmill.decode.options import GenerationOptions

# A logits processor takes one sentence's `[hypotheses, vocabulary]` log-probabilities and
# `[hypotheses, length]` tokens, and sets to -inf whatever cannot come next. It must leave each
# hypothesis some token.
LogitsProcessor = Callable[[Tensor, Tensor], None]


class TokenHypothesis(NamedTuple):
    """A finished output of a search, as token ids."""

    tokens: list[int]  # The EOS token is left out.
    score: float  # The summed log-probability, normalised for length.
    log_probs: list[float]  # There is one for each token, and a last one for EOS.
    reached_limit: bool = False  # Whether it has as many tokens as it was allowed.

    @classmethod
    def of(cls, tokens: list[int], log_probs: list[float], length_penalty: float) -> Self:
        """Return a hypothesis scored as fairseq does: `sum(log_probs) / length**length_penalty`."""
        return cls(tokens, sum(log_probs) / len(log_probs) ** length_penalty, log_probs)


@dataclass(frozen=True)
class Constraints:
    """The options of a search over a batch of sentences, and the limits on each one's output."""

    options: GenerationOptions
    limits: Sequence[int]  # The most tokens that each sentence's output may have.
    prefixes: Sequence[Sequence[int]]  # The tokens that each must begin with; `eos` may be last.
    eos: int
    unk: int | None
    banned: Collection[int]  # These tokens are never chosen, except for `eos`.
    first: Sequence[int] | None = None  # Each sentence's decoder start token; by default, `eos`.
    open_ended: bool = False  # If true, the EOS that is forced at the limit costs nothing.
    # There is one processor for each sentence. Where it conflicts with `no_repeat`, it wins.
    processors: Sequence[LogitsProcessor] | None = None

    def of(self, sentences: Sequence[int]) -> Self:
        """Return the constraints of the sentences at these indices."""
        return replace(
            self,
            limits=[self.limits[i] for i in sentences],
            prefixes=[self.prefixes[i] for i in sentences],
            first=[self.first[i] for i in sentences] if self.first else None,
            processors=[self.processors[i] for i in sentences] if self.processors else None,
        )

    def start(self, device: torch.device) -> Tensor:
        """Return the decoder's start tokens, as `[sentences, 1]`."""
        return torch.tensor(self.first or [self.eos] * len(self.limits), device=device)[:, None]

    def apply(self, log_probs: Tensor, tokens: Tensor, alive: list[int]) -> Tensor:
        """Set to -inf, in place, the log-probability of each token that may not come next.

        `log_probs` is `[sentences, hypotheses, vocabulary]`, and is not normalised again. `tokens`
        is the output so far, as `[sentences * hypotheses, length]`. `alive` has the index of the
        sentence in each row of `log_probs`.
        """
        options = self.options
        length = tokens.shape[1]
        # A forced token keeps the model's log-probability, whatever the rules below make of it.
        forced = self._find_forced_tokens(length, alive)
        forced_rows, forced_tokens = list(forced), list(forced.values())
        forced_log_probs = log_probs[forced_rows, :, forced_tokens] if forced else None
        if forced_log_probs is not None and self.open_ended:
            forced_log_probs[[length >= self.limits[alive[row]] for row in forced_rows]] = 0

        log_probs[:, :, [token for token in self.banned if token != self.eos]] = -torch.inf
        if options.unknown_penalty and self.unk is not None:
            log_probs[:, :, self.unk] -= options.unknown_penalty
        if length < options.min_length:
            log_probs[:, :, self.eos] = -torch.inf
        if self.processors:
            by_sentence = zip(alive, log_probs, tokens.chunk(len(alive)), strict=True)
            for sentence, sentence_log_probs, sentence_tokens in by_sentence:
                self.processors[sentence](sentence_log_probs, sentence_tokens)
        if 0 < options.no_repeat <= length:
            self._block_repeated_ngrams(log_probs, tokens)

        if forced_log_probs is not None:
            is_forced = [row in forced for row in range(len(alive))]
            penalties = torch.where(
                torch.tensor(is_forced, device=log_probs.device), -torch.inf, 0.0
            )
            log_probs.add_(penalties[:, None, None])
            log_probs[forced_rows, :, forced_tokens] = forced_log_probs
        return log_probs

    def _find_forced_tokens(self, length: int, alive: list[int]) -> dict[int, int]:
        """Map each row that has no choice to its next token: EOS at its limit, or its prefix's."""
        forced = {}
        for row, sentence in enumerate(alive):
            if length >= self.limits[sentence]:
                forced[row] = self.eos
            elif length < len(self.prefixes[sentence]):
                forced[row] = self.prefixes[sentence][length]
        return forced

    def _block_repeated_ngrams(self, log_probs: Tensor, tokens: Tensor) -> None:
        """Ban, in place, each token that would repeat an n-gram of `options.no_repeat` tokens.

        With logits processors, a hypothesis that this would leave with no token is spared.
        """
        size = self.options.no_repeat
        unblocked = log_probs.clone() if self.processors else None
        ngrams = tokens.unfold(1, size, 1)  # [hypotheses, n-grams, size]
        last_tokens = tokens[:, None, tokens.shape[1] - size + 1 :]  # [hypotheses, 1, size - 1]
        would_repeat = (ngrams[:, :, :-1] == last_tokens).all(2)
        penalties = torch.where(would_repeat, -torch.inf, 0.0).to(log_probs.dtype)
        log_probs.flatten(0, 1).scatter_add_(1, ngrams[:, :, -1], penalties)
        if unblocked is not None:
            stuck = log_probs.amax(2) == -torch.inf
            log_probs[stuck] = unblocked[stuck]

"""Batched beam search. With a beam of one it is greedy search.

Each step ranks the best candidates of a sentence, where a candidate is a hypothesis with one more
token. A candidate that ends is finished if it ranks among the first `beam`, and the best `beam` of
the others go on. The `Constraints` say what ends a candidate, which finished ones are kept, and
when a sentence leaves the batch. Nothing depends on the other sentences.

The device ranks the candidates, and the host follows it from behind to collect the finished ones.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from seqmill.decode import transfers
from seqmill.decode.constraints import Constraints, TokenHypothesis
from seqmill.decode.roster import Roster
from seqmill.models.protocols import DecoderState

_BLOCK = 64  # A large vocabulary is searched in blocks of this many tokens.


class _Candidates(NamedTuple):
    """One-token extensions of each sentence's hypotheses, best first, as `[sentences, count]`."""

    scores: Tensor  # The summed log-probability of all its tokens.
    parents: Tensor  # The index, in the whole batch, of the hypothesis that it extends.
    tokens: Tensor  # The token that it adds.
    log_probs: Tensor  # The log-probability of that token.


def beam_search(
    decoder: DecoderState, constraints: Constraints, device: torch.device
) -> list[list[TokenHypothesis]]:
    """Return up to `constraints.options.beam` hypotheses for each sentence, best first."""
    beam = constraints.options.beam
    count = (1 + len(constraints.end_tokens)) * beam  # So many hold `beam` that do not end.
    tokens = constraints.start(device)  # [hypotheses, 1 + length]
    scores = tokens.new_zeros(len(tokens), 1, dtype=torch.float)  # [sentences, hypotheses of each]
    roster = Roster(constraints, range(len(tokens)), tokens.device)
    beams = _Beams(constraints, roster)

    while True:
        # [sentences, hypotheses of each, vocabulary]
        log_probs = decoder.step(tokens[:, -1]).unflatten(0, scores.shape)
        constraints.apply(log_probs, tokens[:, 1:], roster.sentences)
        candidates = _extend(log_probs, scores, count)
        del log_probs  # The next step's can then take the same memory, which is in the cache.
        is_eos = constraints.ends(candidates.tokens, tokens.shape[1] - 1, roster.sentences)
        # The best `beam` that do not end go on. Any shortfall scores -inf.
        ranks = is_eos.view(torch.uint8).argsort(dim=1, stable=True)[:, :beam]
        scores = candidates.scores.masked_fill(is_eos, -torch.inf).gather(1, ranks)
        parents = candidates.parents.gather(1, ranks)
        last_tokens = candidates.tokens.gather(1, ranks)

        for step in roster.report(*candidates, is_eos, ranks):
            beams.follow(*step)
        if roster.is_done.all():
            return [sorted(nbest, key=lambda item: -item.score) for nbest in beams.finished]
        rows = None
        if (staying := roster.drop_finished()) is not None:
            beams.keep(staying)
            rows = transfers.send(staying, tokens.device, torch.long)
            scores, parents, last_tokens = scores[rows], parents[rows], last_tokens[rows]
        # Greedy search has nothing to reorder, unless a sentence has left.
        if beam > 1 or rows is not None:
            tokens = tokens.index_select(0, parents.flatten())
            decoder.select(parents.flatten(), rows)
        tokens = torch.cat((tokens, last_tokens.reshape(-1, 1)), 1)


class _Beams:
    """The host's copy of each sentence's beam, and its finished hypotheses."""

    def __init__(self, constraints: Constraints, roster: Roster) -> None:
        self._constraints = constraints
        self._roster = roster
        self.finished: list[list[TokenHypothesis]] = [[] for _ in roster.sentences]
        # Both are [sentences, hypotheses of each, length].
        self._tokens = np.zeros((len(self.finished), 1, 0), np.int64)
        self._log_probs = np.zeros(self._tokens.shape, np.float32)

    def follow(self, *step: NDArray[Any]) -> None:
        """Take one step's `_Candidates`, which of them end, and the ranks of those that go on."""
        scores, parents, tokens, log_probs, is_eos, ranks = step
        constraints, roster = self._constraints, self._roster
        sentences, hypotheses_each, length = self._tokens.shape
        parents = parents % hypotheses_each
        is_finished = is_eos & (scores > -np.inf) & ~roster.is_done[:, None]
        for row, rank in np.argwhere(is_finished[:, : constraints.options.beam]).tolist():
            sentence, parent = roster.sentences[row], parents[row, rank]
            hypothesis = constraints.hypothesis(
                sentence,
                [*self._tokens[row, parent].tolist(), int(tokens[row, rank])],
                [*self._log_probs[row, parent].tolist(), float(log_probs[row, rank])],
            )
            self.finished[sentence] = constraints.keep([*self.finished[sentence], hypothesis])

        rows = np.arange(sentences)[:, None]
        parents = parents[rows, ranks]
        self._tokens = np.dstack((self._tokens[rows, parents], tokens[rows, ranks]))
        self._log_probs = np.dstack((self._log_probs[rows, parents], log_probs[rows, ranks]))
        best_scores = np.where(is_eos, -np.inf, scores)[rows[:, 0], ranks[:, 0]].tolist()
        roster.is_done |= [
            not best > -np.inf  # This holds for NaN too.
            or constraints.is_done(sentence, self.finished[sentence], best, length + 1)
            for sentence, best in zip(roster.sentences, best_scores, strict=True)
        ]

    def keep(self, rows: NDArray[np.int64]) -> None:
        """Keep the beams in these rows, in this order."""
        self._tokens = self._tokens[rows]
        self._log_probs = self._log_probs[rows]


def _extend(log_probs: Tensor, scores: Tensor, count: int) -> _Candidates:
    """Return the `count` best candidates of each sentence.

    `log_probs` is `[sentences, hypotheses, vocabulary]`, and `scores` is `[sentences, hypotheses]`.
    """
    sentences, hypotheses_each = scores.shape
    totals, hypotheses, tokens = _top_k(log_probs, scores, count)
    rows = torch.arange(sentences, device=scores.device)[:, None]
    parents = rows * hypotheses_each + hypotheses
    return _Candidates(totals, parents, tokens, log_probs[rows, hypotheses, tokens])


def _top_k(log_probs: Tensor, scores: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return each sentence's `count` highest sums of a score and a next token's log-probability.

    The results are `[sentences, count]`: the sums, their hypotheses' indices within the sentence,
    and their tokens. They all lie in the `count` blocks of the vocabulary whose maxima are highest,
    and a maximum is many times cheaper than `topk`.
    """
    sentences, _, vocabulary = log_probs.shape
    if vocabulary < 2 * count * _BLOCK:
        totals = (log_probs + scores[:, :, None]).flatten(1)
        totals, indices = totals.topk(min(count, totals.shape[1]))
        return totals, indices // vocabulary, indices % vocabulary

    maxima = _max_of_each_block(log_probs)
    block_count = maxima.shape[2]
    blocks = (maxima + scores[:, :, None]).flatten(1).topk(count, sorted=False).indices
    hypotheses = blocks // block_count  # [sentences, count]
    starts = blocks % block_count * _BLOCK
    tokens = starts[:, :, None] + torch.arange(_BLOCK, device=starts.device)  # [..., _BLOCK]
    rows = torch.arange(sentences, device=starts.device)[:, None, None]
    # The last block may reach beyond the vocabulary.
    totals = log_probs[rows, hypotheses[:, :, None], tokens.clamp_max(vocabulary - 1)]
    totals = totals + scores.gather(1, hypotheses)[:, :, None]
    totals = totals.masked_fill(tokens >= vocabulary, -torch.inf)
    totals, indices = totals.flatten(1).topk(count)
    tokens = tokens.flatten(1).gather(1, indices).clamp_max(vocabulary - 1)
    return totals, hypotheses.gather(1, indices // _BLOCK), tokens


def _max_of_each_block(log_probs: Tensor) -> Tensor:
    """Reduce `[sentences, hypotheses, vocabulary]` to `[sentences, hypotheses, blocks]` maxima."""
    vocabulary = log_probs.shape[2]
    in_full_blocks = vocabulary - vocabulary % _BLOCK
    maxima = log_probs.unfold(2, _BLOCK, _BLOCK).amax(3)
    if in_full_blocks < vocabulary:
        maxima = torch.cat((maxima, log_probs[:, :, in_full_blocks:].amax(2, keepdim=True)), 2)
    return maxima

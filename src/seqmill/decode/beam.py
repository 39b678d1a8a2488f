"""Batched beam search. With a beam of one it is greedy search.

Each step ranks the best candidates of a sentence, where a candidate is a hypothesis with one more
token. A candidate that ends is finished if it ranks among the first `beam`, and the best `beam` of
the others go on. The `Constraints` say what ends a candidate, which finished ones are kept, and
when a sentence leaves the batch. Nothing depends on the other sentences.
"""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from seqmill.decode.constraints import Constraints, TokenHypothesis
from seqmill.models.protocols import DecoderState

_BLOCK = 64  # A large vocabulary is searched in blocks of this many tokens.


class _Candidates(NamedTuple):
    """One-token extensions of each sentence's hypotheses, best first, as `[sentences, count]`."""

    scores: Tensor  # The summed log-probability of all its tokens.
    parents: Tensor  # The index, in the whole batch, of the hypothesis that it extends.
    tokens: Tensor  # The token that it adds.
    log_probs: Tensor  # The log-probability of that token.

    def keep_unfinished(self, is_eos: Tensor, beam: int) -> Self:
        """Return each sentence's best `beam` that do not end. Any shortfall scores -inf."""
        ranks = is_eos.to(torch.uint8).argsort(dim=1, stable=True)[:, :beam]
        return type(self)(
            self.scores.masked_fill(is_eos, -torch.inf).gather(1, ranks),
            self.parents.gather(1, ranks),
            self.tokens.gather(1, ranks),
            self.log_probs.gather(1, ranks),
        )


def beam_search(
    decoder: DecoderState, constraints: Constraints, device: torch.device
) -> list[list[TokenHypothesis]]:
    """Return up to `constraints.options.beam` hypotheses for each sentence, best first."""
    beam = constraints.options.beam
    count = (1 + len(constraints.end_tokens)) * beam  # So many hold `beam` that do not end.
    finished: list[list[TokenHypothesis]] = [[] for _ in constraints.limits]
    alive = list(range(len(finished)))  # The sentence that each row of the batch belongs to.
    tokens = constraints.start(device)  # [hypotheses, 1 + length]
    token_log_probs = torch.zeros(len(alive), 0, device=device)  # [hypotheses, length]
    scores = torch.zeros(len(alive), 1, device=device)  # [sentences, hypotheses of each]

    while True:
        # [sentences, hypotheses of each, vocabulary]
        log_probs = decoder.step(tokens[:, -1]).unflatten(0, scores.shape)
        constraints.apply(log_probs, tokens[:, 1:], alive)
        candidates = _extend(log_probs, scores, count)
        length = token_log_probs.shape[1]
        is_eos = constraints.ends(candidates.tokens, length, alive)

        for row, ids, path in _list_finished(candidates, is_eos, beam, tokens, token_log_probs):
            hypothesis = constraints.hypothesis(alive[row], ids, path)
            finished[alive[row]] = constraints.keep([*finished[alive[row]], hypothesis])

        candidates = candidates.keep_unfinished(is_eos, beam)
        best_scores = candidates.scores[:, 0].tolist()
        staying = [
            row
            for row, (sentence, best) in enumerate(zip(alive, best_scores, strict=True))
            if best > -torch.inf
            and not constraints.is_done(sentence, finished[sentence], best, length + 1)
        ]
        if not staying:
            return [sorted(nbest, key=lambda hypothesis: -hypothesis.score) for nbest in finished]
        staying_rows = None
        if len(staying) < len(alive):
            staying_rows = torch.tensor(staying, device=device)
            candidates = _Candidates(*(field[staying_rows] for field in candidates))
            alive = [alive[row] for row in staying]
        # Greedy search has nothing to reorder, unless a sentence has left.
        if beam > 1 or staying_rows is not None:
            parents = candidates.parents.flatten()
            tokens = tokens[parents]
            token_log_probs = token_log_probs[parents]
            decoder.select(parents, staying_rows)
        scores = candidates.scores
        tokens = torch.cat((tokens, candidates.tokens.reshape(-1, 1)), 1)
        token_log_probs = torch.cat((token_log_probs, candidates.log_probs.reshape(-1, 1)), 1)


def _extend(log_probs: Tensor, scores: Tensor, count: int) -> _Candidates:
    """Return the `count` best candidates of each sentence.

    `log_probs` is `[sentences, hypotheses, vocabulary]`, and `scores` is `[sentences, hypotheses]`.
    """
    sentences, hypotheses_each = scores.shape
    totals, hypotheses, tokens = _top_k(log_probs, scores, count)
    rows = torch.arange(sentences, device=scores.device)[:, None]
    parents = rows * hypotheses_each + hypotheses
    return _Candidates(totals, parents, tokens, log_probs[rows, hypotheses, tokens])


def _list_finished(
    candidates: _Candidates, is_eos: Tensor, beam: int, tokens: Tensor, token_log_probs: Tensor
) -> list[tuple[int, list[int], list[float]]]:
    """Return the batch row, tokens and log-probabilities of each top-`beam` candidate that ends.

    `tokens` and `token_log_probs` are those of the hypotheses that the candidates extend.
    """
    rows, ranks = (is_eos & (candidates.scores > -torch.inf))[:, :beam].nonzero(as_tuple=True)
    parents = candidates.parents[rows, ranks]
    paths = torch.cat((token_log_probs[parents], candidates.log_probs[rows, ranks, None]), 1)
    outputs = torch.cat((tokens[parents, 1:], candidates.tokens[rows, ranks, None]), 1)
    return list(zip(rows.tolist(), outputs.tolist(), paths.tolist(), strict=True))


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
    # Reducing is quick only if it keeps the order in memory.
    if log_probs.is_contiguous():
        maxima = log_probs.unfold(2, _BLOCK, _BLOCK).amax(3)
    else:
        by_token = log_probs.movedim(2, 0)
        maxima = by_token[:in_full_blocks].unflatten(0, (-1, _BLOCK)).amax(1).movedim(0, 2)
    if in_full_blocks < vocabulary:
        maxima = torch.cat((maxima, log_probs[:, :, in_full_blocks:].amax(2, keepdim=True)), 2)
    return maxima

"""Batched beam search, by fairseq's rules. With a beam of one it is greedy search.

Each step ranks the best 2 x beam extensions of a sentence. One that ends finishes a hypothesis
if it ranks among the first `beam`, and the best `beam` of the others go on. A sentence leaves
the batch once it has `beam` finished hypotheses. Nothing depends on the other sentences.
"""

import torch
from torch import Tensor

from seqmill.decode.constraints import Constraints, TokenHypothesis
from seqmill.models.protocols import DecoderState

_BLOCK = 64


def beam_search(
    decoding: DecoderState, rules: Constraints, device: torch.device
) -> list[list[TokenHypothesis]]:
    """Up to `beam` hypotheses for each sentence, best first."""
    beam, eos = rules.options.beam, rules.eos
    found: list[list[TokenHypothesis]] = [[] for _ in rules.limits]
    alive = list(range(len(found)))
    tokens = rules.start(device)  # [hypotheses, 1 + length]
    history = torch.zeros(len(alive), 0, device=device)  # [hypotheses, length]: log-probabilities
    scores = torch.zeros(len(alive), 1, device=device)  # [sentences, hypotheses of each]

    while True:
        log_probs = decoding.step(tokens[:, -1]).unflatten(0, scores.shape)
        rules.apply(log_probs, tokens[:, 1:], alive)
        totals, owners, words = _best(log_probs, scores, 2 * beam)
        places = torch.arange(len(alive), device=device)[:, None]
        steps, parents = log_probs[places, owners, words], places * scores.shape[1] + owners
        ends = words == eos

        rows, ranks = (ends & (totals > -torch.inf))[:, :beam].nonzero(as_tuple=True)
        ended = parents[rows, ranks]
        paths = torch.cat((history[ended], steps[rows, ranks, None]), 1).tolist()
        for row, ids, path in zip(rows.tolist(), tokens[ended, 1:].tolist(), paths, strict=True):
            if len(found[alive[row]]) < beam:
                found[alive[row]].append(
                    TokenHypothesis.of(ids, path, rules.options.length_penalty)
                )

        ranks = ends.to(torch.uint8).argsort(dim=1, stable=True)[:, :beam]
        scores = totals.masked_fill(ends, -torch.inf).gather(1, ranks)
        possible = (scores[:, 0] > -torch.inf).tolist()
        staying = [row for row, n in enumerate(alive) if possible[row] and len(found[n]) < beam]
        if not staying:
            return [sorted(finished, key=lambda item: -item.score) for finished in found]
        parents, words, steps = (x.gather(1, ranks) for x in (parents, words, steps))
        sentences = None
        if len(staying) < len(alive):
            sentences = torch.tensor(staying, device=device)
            scores, parents, words, steps = (x[sentences] for x in (scores, parents, words, steps))
            alive = [alive[row] for row in staying]
        if beam > 1 or sentences is not None:
            tokens, history = tokens[parents.flatten()], history[parents.flatten()]
            decoding.select(parents.flatten(), sentences)
        tokens = torch.cat((tokens, words.reshape(-1, 1)), 1)
        history = torch.cat((history, steps.reshape(-1, 1)), 1)


def _best(log_probs: Tensor, scores: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each sentence's best extensions: their totals, hypotheses and tokens.

    They all lie in the `count` blocks of the vocabulary whose maxima are highest, and a maximum
    is many times cheaper than `topk`.
    """
    sentences, _, vocabulary = log_probs.shape
    if vocabulary < 2 * count * _BLOCK:
        totals = (log_probs + scores[:, :, None]).flatten(1)
        totals, places = totals.topk(min(count, totals.shape[1]))
        return totals, places // vocabulary, places % vocabulary
    by_token, whole = log_probs.movedim(2, 0), vocabulary - vocabulary % _BLOCK
    if log_probs.is_contiguous():  # Reducing is quick only if it keeps the order in memory.
        maxima = log_probs.unfold(2, _BLOCK, _BLOCK).amax(3)
    else:
        maxima = by_token[:whole].unflatten(0, (-1, _BLOCK)).amax(1).movedim(0, 2)
    if whole < vocabulary:
        maxima = torch.cat((maxima, log_probs[:, :, whole:].amax(2, keepdim=True)), 2)
    blocks = (maxima + scores[:, :, None]).flatten(1).topk(count, sorted=False).indices
    owners, starts = blocks // maxima.shape[2], blocks % maxima.shape[2] * _BLOCK
    words = starts[:, :, None] + torch.arange(_BLOCK, device=starts.device)
    rows = torch.arange(sentences, device=starts.device)[:, None, None]
    totals = log_probs[rows, owners[:, :, None], words.clamp_max(vocabulary - 1)]
    totals = (totals + scores.gather(1, owners)[:, :, None]).masked_fill(
        words >= vocabulary, -torch.inf
    )
    totals, places = totals.flatten(1).topk(count)
    words = words.flatten(1).gather(1, places).clamp_max(vocabulary - 1)
    return totals, owners.gather(1, places // _BLOCK), words

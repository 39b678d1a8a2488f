"""Batched beam search, by fairseq's rules. With a beam of one it is greedy search.

Each step ranks the best 2 x beam extensions of a sentence. One that ends finishes a hypothesis
if it ranks among the first `beam`, and the best `beam` of the others go on. A sentence leaves
the batch once it has `beam` finished hypotheses. Nothing depends on the other sentences.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch

from seqmill.models.decoding import Decoding


class Found(NamedTuple):
    tokens: list[int]  # Without the end marker.
    score: float  # Mean log-probability in nats, the end marker included.


def beam_search(
    decoding: Decoding,
    limits: Sequence[int],
    *,
    beam: int,
    eos: int,
    banned: Collection[int],
    device: torch.device,
) -> list[list[Found]]:
    """Up to `beam` hypotheses for each sentence, best first, of 1 to `limits[i]` tokens.

    The decoder's first input is `eos`, and no `banned` token is ever chosen.
    """
    found: list[list[Found]] = [[] for _ in limits]
    alive = list(range(len(limits)))
    tokens = torch.full((len(alive), 1), eos, device=device)  # [hypotheses, length]
    scores = torch.zeros(len(alive), 1, device=device)  # [sentences, hypotheses of each]
    never = torch.tensor([index for index in banned if index != eos], dtype=torch.long).to(device)

    for length in range(max(limits) + 1):
        log_probs = decoding.step(tokens[:, -1]).index_fill_(1, never, -torch.inf)
        log_probs = log_probs.unflatten(0, scores.shape)  # [sentences, hypotheses, vocabulary]
        _, hypotheses, vocabulary = log_probs.shape
        if length == 0:
            log_probs[:, :, eos] = -torch.inf
        if full := [row for row, sentence in enumerate(alive) if limits[sentence] == length]:
            log_probs[full, :, :eos] = -torch.inf
            log_probs[full, :, eos + 1 :] = -torch.inf

        totals = log_probs.add_(scores[:, :, None]).flatten(1)
        totals, choices = totals.topk(min(2 * beam, totals.shape[1]))
        first_parent = hypotheses * torch.arange(len(alive), device=device)[:, None]
        parents, words = first_parent + choices // vocabulary, choices % vocabulary
        ends = words == eos

        rows, ranks = (ends & (totals > -torch.inf))[:, :beam].nonzero(as_tuple=True)
        ended = tokens[parents[rows, ranks], 1:].tolist()
        for row, ids, total in zip(rows.tolist(), ended, totals[rows, ranks].tolist(), strict=True):
            if len(found[alive[row]]) < beam:
                found[alive[row]].append(Found(ids, total / (length + 1)))

        staying = [
            row
            for row, sentence in enumerate(alive)
            if len(found[sentence]) < beam and length < limits[sentence]
        ]
        if not staying:
            break
        ranks = ends.to(torch.uint8).argsort(dim=1, stable=True)[:, :beam]
        scores = totals.masked_fill(ends, -torch.inf).gather(1, ranks)
        parents, words = parents.gather(1, ranks), words.gather(1, ranks)
        sentences = None
        if len(staying) < len(alive):
            sentences = torch.tensor(staying, device=device)
            scores, parents, words = scores[sentences], parents[sentences], words[sentences]
            alive = [alive[row] for row in staying]
        if beam > 1 or sentences is not None:
            tokens = tokens[parents.flatten()]
            decoding.select(parents.flatten(), sentences)
        tokens = torch.cat((tokens, words.reshape(-1, 1)), 1)

    return [sorted(finished, key=lambda item: -item.score) for finished in found]

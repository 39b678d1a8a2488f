"""Ancestral sampling. Each draw is a function of the sentence's key, the sample and the step."""

import numpy as np
import torch
from torch import Tensor

from seqmill import keys
from seqmill.decode.rules import Found, Rules
from seqmill.decode.search import Search
from seqmill.models.decoding import Decoding

_BITS = 23  # With more, a draw times the total probability could round up to the total.


def sample(
    decoding: Decoding, rules: Rules, sentence_keys: keys.Keys, device: torch.device
) -> list[list[Found]]:
    """Independent samples for each sentence, in the order drawn."""
    search, count = rules.search, rules.search.candidates
    found: list[dict[int, Found]] = [{} for _ in rules.limits]
    # To the model, each sample is a sentence of its own from the second step on.
    owners, numbers = np.divmod(np.arange(len(found) * count), count)
    rows = torch.from_numpy(owners).to(device)  # Where each sample's distribution is.
    alive = list(range(len(found)))
    tokens = rules.start(device)
    history = torch.zeros(len(found), 0, device=device)

    while True:
        log_probs = decoding.step(tokens[:, -1])
        rules.apply(log_probs[:, None], tokens[:, 1:], alive)
        draws = uniform(keys.mix(sentence_keys[owners], numbers, history.shape[1])).to(device)
        words = draw(log_probs.contiguous(), draws.view(len(alive), -1), search).flatten()
        tokens = torch.cat((tokens[rows], words[:, None]), 1)
        history = torch.cat((history[rows], log_probs[rows, words, None]), 1)

        # A model that gives NaN might never choose to end.
        ended = (words == rules.eos).cpu().numpy() | (history.shape[1] > max(rules.limits))
        for row in np.flatnonzero(ended).tolist():
            ids, path = tokens[row, 1:-1].tolist(), history[row].tolist()
            found[owners[row]][numbers[row]] = Found.of(ids, path, search.length_penalty)
        if ended.all():
            return [[own[number] for number in range(count)] for own in found]
        if ended.any() or len(rows) > len(alive):
            staying = torch.from_numpy(np.flatnonzero(~ended)).to(device)
            decoding.select(rows[staying], rows[staying])
            tokens, history = tokens[staying], history[staying]
            owners, numbers = owners[~ended], numbers[~ended]
            rows, alive = torch.arange(len(owners), device=device), owners.tolist()


def uniform(own_keys: keys.Keys) -> Tensor:
    """A number from 0 to below 1 for each key."""
    return torch.from_numpy((own_keys >> np.uint64(64 - _BITS)).astype(np.float32) / 2**_BITS)


def draw(log_probs: Tensor, draws: Tensor, search: Search) -> Tensor:
    """Invert the distribution function in vocabulary order, which rounding cannot rearrange."""
    weights = log_probs.softmax(1)
    if search.top_k or search.top_p:
        best = weights.topk(min(search.top_k or weights.shape[1], weights.shape[1])).values
        if search.top_p:
            before = best.cumsum(1) - best
            best = best.masked_fill(before >= search.top_p * best.sum(1, keepdim=True), 1)
        weights = weights.masked_fill(weights < best.amin(1, keepdim=True), 0)
    totals = weights.cumsum(1)
    words = torch.searchsorted(totals, draws * totals[:, -1:], right=True)
    return words.clamp_max(weights.shape[1] - 1)

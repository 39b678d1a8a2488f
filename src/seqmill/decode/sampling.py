"""Ancestral sampling. Each draw is a function of the sentence's key, the sample and the step."""

import math

import numpy as np
import torch
from torch import Tensor

from seqmill.decode.constraints import Constraints, TokenHypothesis
from seqmill.decode.options import GenerationOptions
from seqmill.models.protocols import DecoderState
from seqmill.utils import rng

_LEVELS, _BITS = 3, 21  # A key's 64 bits make a number for each level.


def sample(
    decoding: DecoderState, rules: Constraints, sentence_keys: rng.Keys, device: torch.device
) -> list[list[TokenHypothesis]]:
    """Independent samples for each sentence, in the order drawn."""
    options, count = rules.options, rules.options.candidates
    found: list[dict[int, TokenHypothesis]] = [{} for _ in rules.limits]
    # To the model, each sample is a sentence of its own from the second step on.
    owners, numbers = np.divmod(np.arange(len(found) * count), count)
    rows = torch.from_numpy(owners).to(device)  # Where each sample's distribution is.
    alive = list(range(len(found)))
    tokens = rules.start(device)
    history = torch.zeros(len(found), 0, device=device)

    while True:
        log_probs = decoding.step(tokens[:, -1])
        rules.apply(log_probs[:, None], tokens[:, 1:], alive)
        draws = uniform(rng.mix(sentence_keys[owners], numbers, history.shape[1])).to(device)
        words = draw(log_probs.contiguous(), draws.view(len(alive), -1, _LEVELS), options).flatten()
        tokens = torch.cat((tokens[rows], words[:, None]), 1)
        history = torch.cat((history[rows], log_probs[rows, words, None]), 1)

        # A model that gives NaN might never choose to end.
        ended = (words == rules.eos).cpu().numpy() | (history.shape[1] > max(rules.limits))
        for row in np.flatnonzero(ended).tolist():
            ids, path = tokens[row, 1:-1].tolist(), history[row].tolist()
            found[owners[row]][numbers[row]] = TokenHypothesis.of(ids, path, options.length_penalty)
        if ended.all():
            return [[own[number] for number in range(count)] for own in found]
        if ended.any() or len(rows) > len(alive):
            staying = torch.from_numpy(np.flatnonzero(~ended)).to(device)
            decoding.select(rows[staying], rows[staying])
            tokens, history = tokens[staying], history[staying]
            owners, numbers = owners[~ended], numbers[~ended]
            rows, alive = torch.arange(len(owners), device=device), owners.tolist()


def uniform(own_keys: rng.Keys) -> Tensor:
    """`[..., levels]`: independent numbers from 0 to below 1, for each key."""
    parts = own_keys[..., None] >> np.arange(0, _LEVELS * _BITS, _BITS, dtype=np.uint64)
    return torch.from_numpy((parts % np.uint64(2**_BITS)).astype(np.float32) / 2**_BITS)


def draw(log_probs: Tensor, draws: Tensor, options: GenerationOptions) -> Tensor:
    """`[rows, samples]` tokens, from that many of `uniform`'s for each row of `log_probs`.

    It inverts the distribution function in vocabulary order, which rounding cannot rearrange. But
    rounding can move a boundary past a draw, and among thousands it often would. So each level
    chooses among a few dozen groups of tokens.
    """
    weights = log_probs.softmax(1)
    if options.top_k or options.top_p:
        best = weights.topk(min(options.top_k or weights.shape[1], weights.shape[1])).values
        if options.top_p:
            before = best.cumsum(1) - best
            best = best.masked_fill(before >= options.top_p * best.sum(1, keepdim=True), 1)
        weights = weights.masked_fill(weights < best.amin(1, keepdim=True), 0)
    count, size = weights.shape
    side = math.ceil(size ** (1 / _LEVELS))
    weights = torch.nn.functional.pad(weights, (0, side**_LEVELS - size))
    rows = torch.arange(count, device=weights.device)[:, None]
    words = torch.zeros_like(draws[..., 0], dtype=torch.long)
    for level, own in enumerate(draws.split(1, -1)):
        totals = weights.view(count, side**level, side, -1).sum(3)[rows, words].cumsum(2)
        groups = torch.searchsorted(totals, own * totals[..., -1:], right=True)
        words = words * side + groups[..., 0].clamp_max(side - 1)
    return words.clamp_max(size - 1)

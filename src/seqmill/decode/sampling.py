"""Ancestral sampling, with top-k and top-p (nucleus) truncation.

Each draw is a function of the sentence's random key, the sample's number and the step, so a sample
does not depend on the rest of its batch.
"""

import math

import numpy as np
import torch
from torch import Tensor

from seqmill.decode.constraints import Constraints, TokenHypothesis
from seqmill.decode.options import GenerationOptions
from seqmill.models.protocols import DecoderState
from seqmill.utils import rng

_LEVELS = 3  # `draw` narrows the vocabulary down to a token in this many choices.
_BITS = 21  # Each choice takes this many of a key's 64 bits.


def sample(
    decoder: DecoderState, constraints: Constraints, sentence_keys: rng.Keys, device: torch.device
) -> list[list[TokenHypothesis]]:
    """Return `constraints.options.candidates` independent samples for each sentence, unsorted.

    `sentence_keys` has a random key for each sentence.
    """
    options = constraints.options
    count = options.candidates
    finished: list[dict[int, TokenHypothesis]] = [{} for _ in constraints.limits]
    # Each unfinished sample has a sentence, a number within it, and a row of the decoder's batch.
    # A sentence's samples share a row in the first step. After that, each has a row of its own.
    sentences, numbers = np.divmod(np.arange(len(finished) * count), count)
    rows = torch.from_numpy(sentences).to(device)
    alive = list(range(len(finished)))  # The sentence that each row belongs to.
    tokens = constraints.start(device)  # [rows, 1 + length]
    token_log_probs = torch.zeros(len(finished), 0, device=device)  # [rows, length]

    while True:
        length = token_log_probs.shape[1]
        log_probs = decoder.step(tokens[:, -1])  # [rows, vocabulary]
        constraints.apply(log_probs[:, None], tokens[:, 1:], alive)
        draws = uniform(rng.mix(sentence_keys[sentences], numbers, length)).to(device)
        draws = draws.view(len(alive), -1, _LEVELS)  # [rows, samples of each, levels]
        next_tokens = draw(log_probs.contiguous(), draws, options, constraints.min_p).flatten()
        tokens = torch.cat((tokens[rows], next_tokens[:, None]), 1)
        token_log_probs = torch.cat((token_log_probs[rows], log_probs[rows, next_tokens, None]), 1)

        ends = constraints.ends(next_tokens[:, None], length, sentences.tolist())
        # A model that gives NaN might never choose EOS, even where that is forced.
        ended = ends[:, 0].cpu().numpy() | (length >= max(constraints.limits))
        for index in np.flatnonzero(ended).tolist():
            finished[sentences[index]][numbers[index]] = constraints.hypothesis(
                sentences[index], tokens[index, 1:].tolist(), token_log_probs[index].tolist()
            )
        if ended.all():
            return [[samples[number] for number in range(count)] for samples in finished]
        if ended.any() or len(rows) > len(alive):
            staying = torch.from_numpy(np.flatnonzero(~ended)).to(device)
            decoder.select(rows[staying], rows[staying])
            tokens = tokens[staying]
            token_log_probs = token_log_probs[staying]
            sentences = sentences[~ended]
            numbers = numbers[~ended]
            rows = torch.arange(len(sentences), device=device)
            alive = sentences.tolist()


def uniform(keys: rng.Keys) -> Tensor:
    """Turn `[...]` random keys into the `[..., levels]` numbers in [0, 1) that `draw` needs."""
    shifted = keys[..., None] >> np.arange(0, _LEVELS * _BITS, _BITS, dtype=np.uint64)
    return torch.from_numpy((shifted % np.uint64(2**_BITS)).astype(np.float32) / 2**_BITS)


def draw(log_probs: Tensor, draws: Tensor, options: GenerationOptions, min_p: float = 0) -> Tensor:
    """Sample `[rows, samples]` tokens from `[rows, vocabulary]` log-probabilities.

    `draws` is `[rows, samples, levels]`, from `uniform`. The cumulative distribution is inverted in
    vocabulary order, which rounding cannot rearrange. But rounding can move a boundary past a draw,
    and among thousands of boundaries it often would. So each level chooses among only a few dozen
    groups of tokens, within the group that the level before it chose.
    """
    weights = log_probs.softmax(1)
    if options.top_k or options.top_p:
        weights = _truncate(weights, options.top_k, options.top_p)
    if min_p:
        weights = weights.masked_fill(weights < min_p * weights.amax(1, keepdim=True), 0)
    row_count, vocabulary = weights.shape
    branching = math.ceil(vocabulary ** (1 / _LEVELS))
    weights = torch.nn.functional.pad(weights, (0, branching**_LEVELS - vocabulary))
    rows = torch.arange(row_count, device=weights.device)[:, None]
    # This is the index of the group so far, and after the last level a group is one token.
    chosen = torch.zeros_like(draws[..., 0], dtype=torch.long)
    for level, level_draws in enumerate(draws.split(1, -1)):
        group_weights = weights.view(row_count, branching**level, branching, -1).sum(3)
        cumulative = group_weights[rows, chosen].cumsum(2)  # [rows, samples, branching]
        branches = torch.searchsorted(cumulative, level_draws * cumulative[..., -1:], right=True)
        chosen = chosen * branching + branches[..., 0].clamp_max(branching - 1)
    return chosen.clamp_max(vocabulary - 1)


def _truncate(probabilities: Tensor, top_k: int | None, top_p: float | None) -> Tensor:
    """Zero the `[rows, vocabulary]` probabilities outside the top k, and then the nucleus.

    The nucleus (Holtzman et al. 2020) is the fewest of the top k that hold `top_p` of their mass.
    A token that ties with a kept one is kept too, and the result is not normalised again.
    """
    vocabulary = probabilities.shape[1]
    best = probabilities.topk(min(top_k or vocabulary, vocabulary)).values
    if top_p:
        mass_before = best.cumsum(1) - best
        # Setting those beyond the nucleus to 1 keeps them out of the minimum below.
        best = best.masked_fill(mass_before >= top_p * best.sum(1, keepdim=True), 1)
    return probabilities.masked_fill(probabilities < best.amin(1, keepdim=True), 0)

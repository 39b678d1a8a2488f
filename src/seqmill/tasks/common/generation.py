"""Searching and scoring in batches, with one model or an ensemble, whatever the task."""

from collections.abc import Callable, Sequence, Sized
from itertools import pairwise
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from seqmill.core.results import Scored
from seqmill.data.sampling.batch_sampler import batch_bounds
from seqmill.data.tokenizers.base import Tokenizer
from seqmill.decode.beam import beam_search
from seqmill.decode.constraints import Constraints, TokenHypothesis
from seqmill.decode.ensemble import Ensemble, mean_probability
from seqmill.decode.mbr import by_consensus
from seqmill.decode.options import GenerationOptions
from seqmill.decode.sampling import sample
from seqmill.models.decoding import DecoderState
from seqmill.nn.layout import Layout
from seqmill.tasks.common.transformer import Network
from seqmill.utils import rng
from seqmill.utils.hardware import Hardware

Tokens = Sequence[list[int]]
S = TypeVar("S", bound=Sized)
FORCED_BATCH_TOKENS = 2048
_SEARCH_BATCH_TOKENS = 8192
_LOGITS_AT_ONCE = 2**22


def packed(sequences: Tokens, hardware: Hardware) -> tuple[Tensor, Layout]:
    tokens = torch.tensor([token for sequence in sequences for token in sequence])
    return hardware.to_device((tokens, Layout.of(np.array([*map(len, sequences)]))))


def banned_ids(tokenizer: Tokenizer, model: Network) -> list[int]:
    """The ids that stand for no text."""
    return [*tokenizer.special_ids, *range(tokenizer.size, model.config.vocab_size)]


def length_sorted_batches(sources: Sequence[Sized], options: GenerationOptions) -> list[list[int]]:
    """The sources that are not empty, by number, in batches. The slowest comes first."""
    lengths = np.array([*map(len, sources)])
    order = np.argsort(lengths, kind="stable")[np.count_nonzero(lengths == 0) :]
    bounds = batch_bounds(lengths[order], _SEARCH_BATCH_TOKENS, options.batch_size)
    return [order[start:end].tolist() for start, end in pairwise(bounds)][::-1]


def search_in_batches(
    sources: Sequence[S],
    rules: Constraints,
    begin: Callable[[Sequence[S]], Sequence[DecoderState]],
    hardware: Hardware,
) -> list[list[TokenHypothesis]]:
    """Search in batches of like length. An empty source has no hypotheses.

    A source's `str` keys its samples.
    """
    options, batches = rules.options, length_sorted_batches(sources, rules.options)

    def run(ids: list[int]) -> list[list[TokenHypothesis]]:
        decoding = Ensemble(begin([sources[n] for n in ids]), options.temperature)
        if not options.sample:
            return beam_search(decoding, rules.of(ids), hardware.device)
        # Keyed by content, so that neither order nor sharding changes a line's samples.
        own_keys = [rng.key(options.seed, "sample", str(sources[n])) for n in ids]
        return sample(decoding, rules.of(ids), np.array(own_keys, np.uint64), hardware.device)

    results: list[list[TokenHypothesis]] = [[] for _ in sources]
    for ids, found in zip(batches, hardware.infer_each(run, batches), strict=True):
        for index, own in zip(ids, found, strict=True):
            results[index] = (
                _unended(own, rules.limits[index], options) if rules.open_ended else own
            )
    return results


def _unended(
    found: list[TokenHypothesis], limit: int, options: GenerationOptions
) -> list[TokenHypothesis]:
    """Take the end marker, which the model did not choose, from those that reached the limit."""
    found = [
        TokenHypothesis.of(x.tokens, x.log_probs[:limit], options.length_penalty) for x in found
    ]
    return found if options.sample else sorted(found, key=lambda item: -item.score)


def select_nbest(
    found: list[TokenHypothesis], options: GenerationOptions, text: Callable[[TokenHypothesis], str]
) -> list[TokenHypothesis]:
    """The candidates of one line that are given out."""
    if options.mbr:
        found = [found[n] for n in by_consensus([*map(text, found)])]
    return found[: options.nbest]


def token_stats(models: Sequence[Network], states: Sequence[Tensor], targets: Tensor) -> Tensor:
    """`[targets, 3]`: log-probability, rank and entropy, from each model's final states."""
    rows, parts = max(1, _LOGITS_AT_ONCE // models[0].config.vocab_size), []
    for wanted, *each in zip(*(x.split(rows) for x in (targets, *states)), strict=True):
        log_probs = mean_probability([m.log_probs(x) for m, x in zip(models, each, strict=True)])
        own = log_probs.gather(1, wanted[:, None])
        rank = 1 + (log_probs > own).sum(1, keepdim=True)
        entropy = torch.special.entr(log_probs.exp()).sum(1, keepdim=True)
        parts.append(torch.cat((own, rank, entropy), 1))
    return torch.cat(parts).cpu().double()


def scored(text: str, pieces: list[str], own: Tensor, alignment: list[int] | None) -> Scored:
    """From one text's `figures`. Those of no tokens are zero."""
    score, rank, entropy = (own.sum(0) / max(1, len(own))).tolist()
    return Scored(text, score, pieces, own[:, 0].tolist(), alignment, rank, entropy)

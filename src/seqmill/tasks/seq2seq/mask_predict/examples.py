"""Sentence pairs whose targets are partly masked."""

import numpy as np
import torch

from seqmill.core.examples import Batch, Examples
from seqmill.data.sequences import Ids
from seqmill.models.mask_predict import LENGTH_CLASSES, MASK
from seqmill.nn.batch import PackedBatch
from seqmill.nn.layout import Layout
from seqmill.tasks.seq2seq.pairs import Pairs
from seqmill.utils import rng
from seqmill.utils.errors import InputError
from seqmill.utils.messages import counted, log

_MOST_UNPREDICTABLE = 0.1  # The share of pairs whose length may be out of the model's reach.


class MaskedPairs(Examples):
    """Pairs in which from one to all of a target's tokens are masked.

    The decoder's input is the start token, the target and the EOS token. Each visit in training
    masks other tokens, and in evaluation the draws are fixed.
    """

    def __init__(self, pairs: Pairs) -> None:
        self.pairs = pairs
        self.digest = pairs.digest
        self.sizes = pairs.sizes
        self.costs = pairs.costs
        self.store = pairs.store
        self.problems = pairs.problems

    def check_lengths(self) -> None:
        """Warn of targets whose length the model could never predict, or raise if they are many."""
        reach = LENGTH_CLASSES // 2
        beyond = np.flatnonzero(abs(self.pairs.sizes - self.pairs.source_sizes()) > reach)
        if not len(beyond):
            return
        problem = (
            f"data.train: in {counted(len(beyond), 'pair')}, from {self.where(beyond[0])} on, "
            f"the sides differ by over {reach} tokens, which task=mask_predict cannot predict"
        )
        if len(beyond) > len(self) * _MOST_UNPREDICTABLE:
            raise InputError(f"{problem}; use task=seq2seq")
        log.warning(problem)

    def batch(self, ids: Ids, key: int | None) -> Batch:
        """Mask a random number of each target's tokens, and pack them with length labels."""
        unmasked = self.pairs.pack(ids, key)
        assert unmasked.source is not None and unmasked.targets is not None
        template = self.pairs.template
        keys = rng.mix(key or 0, ids)
        starts = unmasked.layout.bounds[:-1].numpy()
        tokens = np.insert(unmasked.targets.numpy(), starts, template.start)
        lengths = self.sizes[ids].astype(np.int64) + 1
        layout = Layout.of(lengths, None if key is None else keys)

        text_lengths = lengths - len(template.prompt) - 1
        positions = np.arange(layout.longest) - len(template.prompt)
        rows = np.flatnonzero(_draw_masks(keys, text_lengths, positions)[layout.real.numpy()])
        targets = tokens[rows]
        tokens[rows] = MASK

        source_lengths = np.diff(unmasked.source.layout.bounds.numpy()) - template.source_offset - 1
        length_classes = text_lengths - source_lengths + LENGTH_CLASSES // 2
        inputs = PackedBatch(
            tokens=torch.from_numpy(tokens),
            layout=layout,
            source=unmasked.source,
            rows=torch.from_numpy(rows),
            targets=torch.from_numpy(targets),
            labels=torch.from_numpy(length_classes.clip(0, LENGTH_CLASSES - 1)),
        )
        counts = dict.fromkeys(("token_loss", "nll"), len(rows))
        return Batch(inputs, counts | dict.fromkeys(("length_loss", "length_accuracy"), len(ids)))

    def row(self, index: int) -> int:
        """Return the row of `store` in which an example begins."""
        return self.pairs.row(index)


def _draw_masks(keys: rng.Keys, text_lengths: Ids, positions: Ids) -> np.ndarray:
    """Return `[pairs, positions]`, true for a uniformly drawn number of each target's tokens.

    `positions` counts from the first token of text, and so is negative for those before it.
    """
    counts = 1 + (rng.mix(keys, "count") / 2.0**64 * text_lengths).astype(int)
    draws = rng.mix(keys[:, None], "mask", positions) / 2.0**64
    draws[(positions < 0) | (positions >= text_lengths[:, None])] = np.inf
    ranks = draws.argsort(1, kind="stable").argsort(1)
    return ranks < np.minimum(text_lengths, counts)[:, None]

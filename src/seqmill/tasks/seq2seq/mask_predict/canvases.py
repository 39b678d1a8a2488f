"""Pairs whose targets are partly masked. A canvas is a target between its start and its end."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from seqmill.core.task import Batch, Examples
from seqmill.data.sequences import Ids
from seqmill.models.mask_predict import MASK, OFFSETS
from seqmill.nn.layout import Layout
from seqmill.tasks.seq2seq.pairs import Pairs
from seqmill.utils import rng
from seqmill.utils.errors import InputError
from seqmill.utils.messages import counted, log

_MOST_BEYOND = 0.1


class CanvasInputs(NamedTuple):
    source: Tensor
    source_layout: Layout
    canvas: Tensor
    layout: Layout
    rows: Tensor  # The masked places.
    targets: Tensor
    offsets: Tensor  # [pairs]: the class of each one's length.


class Canvases(Examples):
    """From one to all of a target's tokens are masked. In evaluation, the draws are fixed."""

    def __init__(self, pairs: Pairs) -> None:
        self.pairs, self.digest = pairs, pairs.digest
        self.sizes, self.costs = pairs.sizes, pairs.costs
        self.store, self.problems = pairs.store, pairs.problems

    def check_lengths(self) -> None:
        """The model can only propose lengths near the source's."""
        pairs, reach = self.pairs, OFFSETS // 2
        if len(beyond := np.flatnonzero(abs(pairs.sizes - pairs.source_sizes()) > reach)):
            problem = (
                f"data.train: in {counted(len(beyond), 'pair')}, from {self.where(beyond[0])} on, "
                f"the sides differ by over {reach} tokens, which task=mask_predict cannot predict"
            )
            if len(beyond) > len(self) * _MOST_BEYOND:
                raise InputError(f"{problem}; use task=seq2seq")
            log.warning(problem)

    def batch(self, ids: Ids, key: int | None) -> Batch:
        inputs, template = self.pairs.batch(ids, key).inputs, self.pairs.template
        lengths, noise = self.sizes[ids].astype(np.int64) + 1, rng.mix(key or 0, ids)
        canvas = np.insert(
            inputs.target.numpy(), inputs.target_layout.bounds[:-1].numpy(), template.start
        )
        layout = Layout.of(lengths, None if key is None else noise)
        inner, places = (
            lengths - len(template.prompt) - 1,
            np.arange(layout.longest) - len(template.prompt),
        )
        counts = np.minimum(inner, 1 + (rng.mix(noise, "count") / 2.0**64 * inner).astype(int))
        draws = rng.mix(noise[:, None], "mask", places) / 2.0**64
        draws[(places < 0) | (places >= inner[:, None])] = np.inf
        masked = draws.argsort(1, kind="stable").argsort(1) < counts[:, None]
        rows = np.flatnonzero(masked[layout.real.numpy()])
        targets, canvas[rows] = canvas[rows], MASK
        offsets = (
            inner
            - (np.diff(inputs.source_layout.bounds.numpy()) - template.prefix_lengths[0] - 1)
            + OFFSETS // 2
        )
        shown, *rest = map(torch.from_numpy, (canvas, rows, targets, offsets.clip(0, OFFSETS - 1)))
        sums = dict.fromkeys(("token_loss", "nll"), len(rows))
        sums |= dict.fromkeys(("length_loss", "length_accuracy"), len(ids))
        return Batch(CanvasInputs(inputs.source, inputs.source_layout, shown, layout, *rest), sums)

    def row(self, index: int) -> int:
        return self.pairs.row(index)

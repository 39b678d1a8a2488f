"""Lines of text with blanks. A long line is cut into even parts."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from seqmill.core.examples import Batch, Examples
from seqmill.data.sequences import Ids, spans
from seqmill.data.store import TokenStore
from seqmill.decode.sampling import uniform
from seqmill.nn.layout import Layout
from seqmill.tasks.maskgan.recipe import BlankSection
from seqmill.utils import rng
from seqmill.utils.errors import InputError

PHASES = ("discriminator", "generator", "critic")
OF_BLANKS = ("nll", "policy_loss", "reward", "advantage", "critic_loss")
OF_TOKENS = ("real_loss", "fake_loss")


class BlankInputs(NamedTuple):
    """Each sequence is there once for each rollout."""

    text: Tensor
    blanked: Tensor
    layout: Layout
    blanks: Tensor  # [tokens]: true at each.
    rows: Tensor  # The same as places.
    draws: Tensor  # [phases, tokens, levels]: what decides each sample.


class Blanked(Examples):
    """In evaluation, the draws are the same whatever the run's seed."""

    store: TokenStore

    def __init__(
        self,
        store: TokenStore,
        mask: int,
        section: BlankSection,
        max_length: int,
        rollouts: int,
        limit: int | None = None,
    ) -> None:
        (column,), self.digest = store.columns, store.digest
        self.store, self._mask, self._section, self._rollouts = store, mask, section, rollouts
        lengths = column.lengths().astype(np.int64)
        counts = -(-lengths // max_length)
        rows, part = np.repeat(np.arange(len(counts)), counts), spans(0 * counts, counts)
        starts, ends = ((part + n) * lengths[rows] // counts[rows] for n in (0, 1))
        kept = np.flatnonzero(ends - starts > 1)[:limit]  # A first token is never a blank.
        if not len(kept):
            raise InputError(f"{store.corpus.key}: no line has two tokens")
        self._rows, self._starts = rows[kept], (column.ends[rows] + starts)[kept]
        self.sizes = (ends - starts)[kept].astype(np.int32)
        self.costs = self.sizes * rollouts

    def batch(self, ids: Ids, key: int | None) -> Batch:
        rollouts = np.repeat(np.arange(self._rollouts), len(ids))
        ids = np.tile(ids, self._rollouts)
        lengths, own = self.sizes[ids].astype(np.int64), rng.mix(key or 0, ids)
        layout = Layout.of(lengths, None if key is None else rng.mix(own, rollouts))
        text = self.store.columns[0].tokens[spans(self._starts[ids], lengths)].astype(np.int64)
        blanks = self._blanks(lengths, own)[layout.real.numpy()]
        places = rng.mix(np.repeat(rng.mix(own, rollouts), lengths), layout.positions.numpy())
        inputs = BlankInputs(
            torch.from_numpy(text),
            torch.from_numpy(np.where(blanks, self._mask, text)),
            layout,
            torch.from_numpy(blanks),
            torch.from_numpy(np.flatnonzero(blanks)),
            torch.stack([uniform(rng.mix(places, phase)) for phase in PHASES]),
        )
        return Batch(
            inputs, dict.fromkeys(OF_BLANKS, len(inputs.rows)) | dict.fromkeys(OF_TOKENS, len(text))
        )

    def row(self, index: int) -> int:
        return int(self._rows[index])

    def _blanks(self, lengths: Ids, own: rng.Keys) -> np.ndarray:
        """`[sequences, longest]`"""
        section, places = self._section, np.arange(lengths.max())
        counts = np.clip(
            section.tokens or (section.rate * lengths).astype(np.int64), 1, lengths - 1
        )
        if section.kind == "random":
            draws = rng.mix(own[:, None], "blank", places) / 2.0**64
            draws[(places == 0) | (places >= lengths[:, None])] = np.inf
            return draws.argsort(1, kind="stable").argsort(1) < counts[:, None]
        starts = lengths - counts
        if section.kind == "span":
            starts = 1 + (rng.mix(own, "span") % starts.astype(np.uint64)).astype(np.int64)
        return (places >= starts[:, None]) & (places < (starts + counts)[:, None])

"""Lines of text with blanks, as examples."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from seqmill.core.examples import Batch, Examples
from seqmill.data.sequences import Ids, spans
from seqmill.data.store import TokenStore
from seqmill.decode.sampling import uniform
from seqmill.nn.layout import Layout
from seqmill.tasks.maskgan.recipe import BlankSettings
from seqmill.utils import rng
from seqmill.utils.errors import InputError

PHASES = ("discriminator", "generator", "critic")
SUMS_OVER_BLANKS = ("nll", "policy_loss", "reward", "advantage", "critic_loss")
SUMS_OVER_TOKENS = ("real_loss", "fake_loss")


class BlankInputs(NamedTuple):
    """A packed batch of sequences with blanks, which holds each once for every rollout."""

    text: Tensor  # [tokens]: the true text
    blanked: Tensor  # [tokens]: the text with the mask token at each blank
    layout: Layout
    is_blank: Tensor  # [tokens]
    rows: Tensor  # [blanks]: the index of each blank among the tokens
    draws: Tensor  # [phases, tokens, levels]: the uniform numbers that decide each sampled fill

    def without_dropout(self) -> "BlankInputs":
        """Return this batch with a layout that turns dropout off."""
        return self._replace(layout=self.layout._replace(dropout_keys=None))


class BlankedLines(Examples):
    """Lines whose blanks are drawn at each visit. A long line is cut into even sequences.

    In evaluation, the draws are the same whatever the run's seed.
    """

    store: TokenStore

    def __init__(
        self,
        store: TokenStore,
        mask: int,
        settings: BlankSettings,
        max_length: int,
        rollouts: int,
        limit: int | None = None,
    ) -> None:
        """Keep the first `limit` sequences. `mask` is the id that stands for a blank."""
        self.store = store
        self.digest = store.digest
        self._mask = mask
        self._settings = settings
        self._rollouts = rollouts
        (column,) = store.columns
        lengths = column.lengths().astype(np.int64)
        sequences_per_row = -(-lengths // max_length)
        rows = np.repeat(np.arange(len(lengths)), sequences_per_row)
        numbers = spans(np.zeros_like(sequences_per_row), sequences_per_row)
        starts = numbers * lengths[rows] // sequences_per_row[rows]
        ends = (numbers + 1) * lengths[rows] // sequences_per_row[rows]
        kept = np.flatnonzero(ends - starts > 1)[:limit]  # A first token is never a blank.
        if not len(kept):
            raise InputError(f"{store.corpus.key}: no line has two tokens")
        self._rows = rows[kept]
        self._starts = (column.ends[rows] + starts)[kept]
        self.sizes = (ends - starts)[kept].astype(np.int32)
        self.costs = self.sizes * rollouts

    def batch(self, ids: Ids, key: int | None) -> Batch:
        """Draw these lines' blanks, and pack a copy of each line for every rollout."""
        rollouts = np.repeat(np.arange(self._rollouts), len(ids))
        ids = np.tile(ids, self._rollouts)
        lengths = self.sizes[ids].astype(np.int64)
        # A sequence's rollouts share their blanks, and have their own dropout and samples.
        sequence_keys = rng.mix(key or 0, ids)
        rollout_keys = rng.mix(sequence_keys, rollouts)
        layout = Layout.of(lengths, None if key is None else rollout_keys)
        token_keys = rng.mix(np.repeat(rollout_keys, lengths), layout.positions.numpy())
        text = self.store.columns[0].tokens[spans(self._starts[ids], lengths)].astype(np.int64)
        is_blank = self._draw_blanks(lengths, sequence_keys)[layout.real.numpy()]
        inputs = BlankInputs(
            text=torch.from_numpy(text),
            blanked=torch.from_numpy(np.where(is_blank, self._mask, text)),
            layout=layout,
            is_blank=torch.from_numpy(is_blank),
            rows=torch.from_numpy(np.flatnonzero(is_blank)),
            draws=torch.stack([uniform(rng.mix(token_keys, phase)) for phase in PHASES]),
        )
        counts = dict.fromkeys(SUMS_OVER_BLANKS, len(inputs.rows))
        return Batch(inputs, counts | dict.fromkeys(SUMS_OVER_TOKENS, len(text)))

    def row(self, index: int) -> int:
        """Return the row of `store` in which an example begins."""
        return int(self._rows[index])

    def _draw_blanks(self, lengths: Ids, keys: rng.Keys) -> NDArray[np.bool_]:
        """Return a `[sequences, longest]` mask of the blanks, from each sequence's random key."""
        settings = self._settings
        positions = np.arange(lengths.max())
        requested = settings.tokens or (settings.rate * lengths).astype(np.int64)
        counts = np.clip(requested, 1, lengths - 1)
        if settings.kind == "random":
            draws = rng.mix(keys[:, None], "blank", positions) / 2.0**64
            draws[(positions == 0) | (positions >= lengths[:, None])] = np.inf
            ranks = draws.argsort(1, kind="stable").argsort(1)
            return ranks < counts[:, None]
        starts = lengths - counts
        if settings.kind == "span":
            starts = 1 + (rng.mix(keys, "span") % starts.astype(np.uint64)).astype(np.int64)
        return (positions >= starts[:, None]) & (positions < (starts + counts)[:, None])

"""Poems as examples, each with its own template."""

import numpy as np

from seqmill.core.examples import Batch, Examples
from seqmill.data.sequences import Ids
from seqmill.data.store import TokenStore
from seqmill.data.tokenizers.words import WordTokenizer
from seqmill.nn.batch import PackedBatch
from seqmill.tasks.songnet.forms import Form, pack_forms, punctuation_flags
from seqmill.tasks.songnet.templates import Template
from seqmill.utils import rng
from seqmill.utils.errors import InputError
from seqmill.utils.messages import counted, first_few, log


class TrainingPoems(Examples):
    """Poems whose templates reveal other tokens at each visit.

    The share that is revealed is drawn too, so that empty and nearly full templates are both
    familiar. Half the time all the punctuation is revealed, as when a poem's form is followed.
    """

    store: TokenStore

    def __init__(
        self,
        store: TokenStore,
        vocabulary: WordTokenizer,
        min_length: int,
        max_length: int,
        reveal: float,
    ) -> None:
        """Keep the poems of an allowed length. `reveal` is the mean share of tokens to reveal."""
        self.store = store
        self.digest = store.digest
        self._is_punctuation = punctuation_flags(vocabulary)
        self._reveal = reveal
        self._rows, self.problems = _filter_by_length(store, min_length, max_length)
        verses, titles = store.columns
        self.sizes = verses.lengths()[self._rows] + 1
        self.costs = self.sizes + titles.lengths()[self._rows]

    def batch(self, ids: Ids, key: int | None) -> Batch:
        """Draw the tokens that each poem's template reveals, and pack the poems."""
        poem_keys = rng.mix(key or 0, ids)
        forms = list(map(self._draw_form, self._rows[ids], poem_keys[:, None]))
        return _with_counts(pack_forms(forms, None if key is None else poem_keys))

    def row(self, index: int) -> int:
        """Return the row of `store` in which an example begins."""
        return int(self._rows[index])

    def _draw_form(self, row: int, key: rng.Keys) -> Form:
        """Return a poem's form, in which the one key in `key` chooses the revealed tokens."""
        verses, title = (column[row].astype(np.int64) for column in self.store.columns)
        draws = rng.mix(key, "reveal", np.arange(len(verses) + 2)) / 2.0**64
        share = self._reveal + (2 * draws[0] - 1) * min(self._reveal, 1 - self._reveal)
        punctuation = self._is_punctuation[verses]
        revealed = draws[2:] < share
        if draws[1] < 0.5:
            revealed |= punctuation
        return Form.of(title, verses, punctuation, revealed)


class ValidPoems(Examples):
    """Poems with fixed templates, which reveal their punctuation at most."""

    store: TokenStore

    def __init__(
        self,
        store: TokenStore,
        vocabulary: WordTokenizer,
        max_length: int,
        reveal_punctuation: bool,
        limit: int | None,
    ) -> None:
        """Keep the first `limit` poems that have at most `max_length` tokens."""
        self.store = store
        self.digest = store.digest
        rows, self.problems = _filter_by_length(store, 1, max_length)
        self._rows = rows[:limit]
        cells = [row.cells for row in store.corpus]
        self.templates = [
            Template.from_poem(title, verses.split("\n"), vocabulary, reveal_punctuation)
            for verses, title in (cells[row] for row in self._rows)
        ]
        self.sizes = np.array([len(template) for template in self.templates], np.int32)
        self.costs = self.sizes + store.columns[1].lengths()[self._rows]

    def batch(self, ids: Ids, key: int | None) -> Batch:
        """Pack these poems with their fixed templates, and without dropout keys."""
        return _with_counts(pack_forms([self.templates[n].form for n in ids]))

    def row(self, index: int) -> int:
        """Return the row of `store` in which an example begins."""
        return int(self._rows[index])


def _with_counts(inputs: PackedBatch) -> Batch:
    """Return a batch in which every one of the task's sums is over all the tokens."""
    return Batch(inputs, dict.fromkeys(("loss", "nll", "accuracy"), len(inputs.tokens)))


def _filter_by_length(
    store: TokenStore, min_length: int, max_length: int
) -> tuple[Ids, dict[str, int]]:
    """Return the rows of an allowed length, and the number of the others by the reason.

    A long poem is left out and never cut, since a part of it would have another form.
    """
    key = store.corpus.key
    lengths = store.columns[0].lengths() + 1  # The EOS token counts.
    kept = np.flatnonzero((min_length <= lengths) & (lengths <= max_length))
    left_out = {
        f"under data.min_length={min_length}": np.flatnonzero(lengths < min_length),
        f"over data.max_length={max_length}": np.flatnonzero(lengths > max_length),
    }
    for reason, rows in left_out.items():
        if not len(rows):
            continue
        examples = first_few([store.where(row, 0) for row in rows[:3]], len(rows))
        if not len(kept):
            advice = "a blank line parts plain poems, and other text needs data.kind=text"
            raise InputError(f"{key}: no poem is left, with those {reason} ({examples}); {advice}")
        log.warning(f"{key}: {counted(len(rows), 'poem')} {reason}, left out: {examples}")
    return kept, {f"{reason}, left out": len(rows) for reason, rows in left_out.items()}

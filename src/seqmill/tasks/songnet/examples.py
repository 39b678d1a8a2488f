"""Poems as examples, each with its own template."""

import numpy as np

from seqmill.core.examples import Batch, Examples
from seqmill.data.sequences import Ids
from seqmill.data.store import TokenStore
from seqmill.data.tokenizers.words import WordTokenizer
from seqmill.data.unusable import refuse_large_loss, refuse_overlong_validation, report_rows
from seqmill.nn.batch import PackedBatch
from seqmill.tasks.songnet.forms import Form, pack_forms, punctuation_flags
from seqmill.tasks.songnet.recipe import PoemDataSection
from seqmill.tasks.songnet.templates import Template
from seqmill.utils import rng
from seqmill.utils.errors import InputError


class TrainingPoems(Examples):
    """Poems whose templates reveal other tokens at each visit.

    The share that is revealed is drawn too, so that empty and nearly full templates are both
    familiar. Half the time all the punctuation is revealed, as when a poem's form is followed.
    """

    store: TokenStore

    def __init__(
        self, store: TokenStore, vocabulary: WordTokenizer, max_length: int, data: PoemDataSection
    ) -> None:
        """Keep the poems of an allowed length."""
        self.store = store
        self.digest = store.digest
        self._is_punctuation = punctuation_flags(vocabulary)
        self._reveal = data.reveal
        self._rows, self.problems = _filter_by_length(store, max_length, data)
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
        """Keep the first `limit` poems, for a model that can read `max_length` tokens."""
        self.store = store
        self.digest = store.digest
        too_long = store.columns[0].lengths()[:limit] + 1 > max_length
        length_limit = f"the model's limit of {max_length:,} tokens"
        advice = "remove them, or train with a larger data.max_length"
        refuse_overlong_validation(store, too_long, length_limit, advice)
        self.problems = report_rows(store, {f"over {length_limit}, left out": too_long})
        self._rows = np.flatnonzero(~too_long)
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
    store: TokenStore, max_length: int, data: PoemDataSection
) -> tuple[Ids, dict[str, int]]:
    """Return the training rows of an allowed length, and the number of the others by the reason.

    A long poem is left out and never cut, since a part of it would have another form.
    """
    lengths = store.columns[0].lengths() + 1  # The EOS token counts.
    over_limit = f"over data.max_length={max_length}"
    left_out = {
        f"under data.min_length={data.min_length}": lengths < data.min_length,
        over_limit: lengths > max_length,
    }
    kept = np.flatnonzero((data.min_length <= lengths) & (lengths <= max_length))
    advice = "a blank line parts plain poems, and other text needs data.kind=text"
    if not len(kept):
        rows = [store.describe(mask, reason) for reason, mask in left_out.items() if mask.any()]
        raise InputError(
            f"{store.corpus.key}: no poem is left, with {' and '.join(rows)}; {advice}"
        )
    if data.overlong == "auto":
        advice = f"Raise data.max_length, or set data.overlong=drop to lose them; {advice}"
        refuse_large_loss(store, left_out[over_limit], over_limit, advice)
    problems = {f"{reason}, left out": mask for reason, mask in left_out.items()}
    return kept, report_rows(store, problems)

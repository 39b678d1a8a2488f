"""Poems as examples, each with its own template."""

import numpy as np

from seqmill.core.examples import Batch, Examples
from seqmill.data.sequences import Ids
from seqmill.data.store import TokenStore
from seqmill.data.tokenizers.words import WordTokenizer
from seqmill.tasks.songnet.forms import Flags, Form, PoemInputs
from seqmill.tasks.songnet.reading import is_mark
from seqmill.tasks.songnet.templates import Template
from seqmill.utils import rng
from seqmill.utils.errors import InputError
from seqmill.utils.messages import counted, first_few, log


def marks_of(vocabulary: WordTokenizer) -> Flags:
    """For each id, whether it is punctuation or a space."""
    return np.array([False] * len(vocabulary.reserved) + [*map(is_mark, vocabulary.words)])


class TrainingPoems(Examples):
    """Each visit gives away other tokens.

    Their share is drawn too, around `reveal`, so that empty and nearly full templates are both
    familiar. Half the time, all the punctuation is given, as it is when a poem's form is followed.
    """

    store: TokenStore

    def __init__(
        self, store: TokenStore, marks: Flags, limits: tuple[int, int], reveal: float
    ) -> None:
        self.store, self._marks, self._reveal, self.digest = store, marks, reveal, store.digest
        lengths = store.columns[0].lengths() + 1
        self._rows, self.problems = within(store, lengths, *limits)
        self.sizes = lengths[self._rows]
        self.costs = self.sizes + store.columns[1].lengths()[self._rows]

    def batch(self, ids: Ids, key: int | None) -> Batch:
        noise = rng.mix(key or 0, ids)
        forms = [
            self._form(row, own) for row, own in zip(self._rows[ids], noise[:, None], strict=True)
        ]
        return batch_of(PoemInputs.of(forms, None if key is None else noise))

    def row(self, index: int) -> int:
        return int(self._rows[index])

    def _form(self, row: int, key: rng.Keys) -> Form:
        verses, title = (column[row].astype(np.int64) for column in self.store.columns)
        draws = rng.mix(key, "reveal", np.arange(len(verses) + 2)) / 2.0**64
        share = self._reveal + (2 * draws[0] - 1) * min(self._reveal, 1 - self._reveal)
        marks = self._marks[verses]
        return Form.of(title, verses, marks, (draws[2:] < share) | (marks & (draws[1] < 0.5)))


class ValidPoems(Examples):
    """Their templates give away nothing, or with `marks` the punctuation."""

    store: TokenStore

    measures_rhyme = True

    def __init__(
        self,
        store: TokenStore,
        vocabulary: WordTokenizer,
        max_length: int,
        marks: bool,
        limit: int | None,
    ) -> None:
        self.store, self.digest = store, store.digest
        rows, self.problems = within(store, store.columns[0].lengths() + 1, 1, max_length)
        self._rows = rows[:limit]
        cells = [row.cells for row in store.corpus]
        self.templates = [
            Template.following(cells[row][1], cells[row][0].split("\n"), vocabulary, marks)
            for row in self._rows
        ]
        self.sizes = np.array([len(x) for x in self.templates], np.int32)
        self.costs = self.sizes + store.columns[1].lengths()[self._rows]

    def batch(self, ids: Ids, key: int | None) -> Batch:
        return batch_of(PoemInputs.of([self.templates[n].form for n in ids]))

    def row(self, index: int) -> int:
        return int(self._rows[index])


def batch_of(inputs: PoemInputs) -> Batch:
    return Batch(inputs, dict.fromkeys(("loss", "nll", "accuracy"), len(inputs.target)))


def within(
    store: TokenStore, lengths: np.ndarray, least: int, most: int
) -> tuple[Ids, dict[str, int]]:
    """The rows whose lengths are allowed. A poem is left out whole: a part has another form."""
    key, kept = store.corpus.key, np.flatnonzero((least <= lengths) & (lengths <= most))
    limits = {f"under data.min_length={least}": lengths < least}
    limits[f"over data.max_length={most}"] = lengths > most
    for limit, beyond in limits.items():
        if len(rows := np.flatnonzero(beyond)):
            some = first_few([store.where(row, 0) for row in rows[:3]], len(rows))
            if not len(kept):
                advice = "a blank line parts plain poems, and other text needs data.kind=text"
                raise InputError(f"{key}: no poem is left, with those {limit} ({some}); {advice}")
            log.warning(f"{key}: {counted(len(rows), 'poem')} {limit}, left out: {some}")
    return kept, {f"{limit}, left out": int(beyond.sum()) for limit, beyond in limits.items()}

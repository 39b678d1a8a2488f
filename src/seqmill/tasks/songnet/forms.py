"""A poem's form, which is what its template says about each token, and batches of forms."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray

from seqmill.data.sequences import Ids, spans
from seqmill.data.tokenizers.words import WordTokenizer
from seqmill.models.songnet import TEMPLATE_POSITIONS, Slot, Templates
from seqmill.nn.batch import PackedBatch
from seqmill.nn.layout import Layout
from seqmill.tasks.songnet.reading import VERSE_END, is_punctuation
from seqmill.utils import rng

Flags = NDArray[np.bool_]


class Form(NamedTuple):
    """One poem as token ids, with what its template tells the model about each."""

    title: Ids
    tokens: Ids  # Each verse followed by a `VERSE_END`, and then the EOS token.
    slots: Ids  # The `Slot` of each of those tokens.
    revealed: Flags  # Whether the template reveals the token itself.

    @classmethod
    def of(cls, title: Ids, verses: Ids, punctuation: Flags, revealed: Flags) -> Self:
        """Build a form from the ids of verses that each end in `VERSE_END`, and flags for those."""
        is_end = verses == VERSE_END
        slots = np.where(is_end, Slot.VERSE_END, np.where(punctuation, Slot.PUNCTUATION, Slot.WORD))
        # A verse's last word is its rhyme slot, whether it rhymes or not.
        words_and_ends = np.flatnonzero(slots != Slot.PUNCTUATION)
        earlier, later = words_and_ends[:-1], words_and_ends[1:]
        slots[earlier[is_end[later] & ~is_end[earlier]]] = Slot.RHYME
        tokens = np.append(verses, WordTokenizer.eos)
        return cls(title, tokens, np.append(slots, Slot.END), np.append(revealed & ~is_end, False))

    @property
    def verse_numbers(self) -> Ids:
        """The number of each token's verse, from 0. The EOS token is a verse of its own."""
        is_end = self.slots == Slot.VERSE_END
        return np.cumsum(is_end) - is_end

    def features(self) -> Ids:
        """Return the `[entries, 4]` features of `Templates`, for the title and then the poem.

        The title is verse 0. A verse's tokens count down to 1, and its `VERSE_END` is 0.
        """
        title = self.title
        title_features = (
            np.full_like(title, Slot.TITLE),
            title,
            np.zeros_like(title),
            np.arange(len(title), 0, -1),
        )
        verses = self.verse_numbers
        ends = np.flatnonzero((self.slots == Slot.VERSE_END) | (self.slots == Slot.END))
        poem_features = (
            self.slots,
            np.where(self.revealed, self.tokens, 0),
            verses + 1,
            ends[verses] - np.arange(len(verses)),
        )
        entries = np.stack(title_features, 1), np.stack(poem_features, 1)
        features = np.concatenate(entries).astype(np.int64)
        features[:, 2:] = features[:, 2:].clip(max=TEMPLATE_POSITIONS - 1)
        return features


def pack_forms(forms: Sequence[Form], dropout_keys: rng.Keys | None = None) -> PackedBatch:
    """Pack poems for teacher forcing, with their templates in `extra`, and any key for each."""
    lengths = np.array([len(form.tokens) for form in forms])
    entry_counts = lengths + np.array([len(form.title) for form in forms])
    templates = Templates(
        torch.from_numpy(np.concatenate([form.features() for form in forms])),
        Layout.of(entry_counts),
        torch.from_numpy(spans(np.cumsum(entry_counts) - lengths, lengths)),
    )
    targets = np.concatenate([form.tokens for form in forms]).astype(np.int64)
    tokens = np.roll(targets, 1)
    tokens[np.cumsum(lengths) - lengths] = WordTokenizer.start
    return PackedBatch(
        torch.from_numpy(tokens),
        Layout.of(lengths, dropout_keys),
        targets=torch.from_numpy(targets),
        extra=templates,
    )


def punctuation_flags(vocabulary: WordTokenizer) -> Flags:
    """Return, for each id, whether its token is punctuation or a space. No special token is."""
    special = [False] * len(vocabulary.reserved)
    return np.array(special + [is_punctuation(word) for word in vocabulary.words])

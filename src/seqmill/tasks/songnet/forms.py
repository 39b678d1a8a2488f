"""A poem's form: what its template says about each token."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray

from seqmill.data.sequences import Ids, spans
from seqmill.data.tokenizers.words import WordTokenizer
from seqmill.models.songnet import PLACES, Slot, Templates
from seqmill.nn.layout import Layout
from seqmill.tasks.songnet.reading import VERSE_END

Flags = NDArray[np.bool_]


class Form(NamedTuple):
    title: Ids
    tokens: Ids  # Each verse's and its end, and then the poem's end.
    slots: Ids
    given: Flags  # Which tokens the template gives away.

    @classmethod
    def of(cls, title: Ids, verses: Ids, marks: Flags, given: Flags) -> Self:
        """`verses` has an end after each, and the flags are for its tokens."""
        ends = verses == VERSE_END
        slots = np.where(ends, Slot.VERSE_END, np.where(marks, Slot.MARK, Slot.WORD))
        # A verse's last word is its rhyme slot, whether it rhymes or not.
        others = np.flatnonzero(slots != Slot.MARK)
        last = others[:-1][ends[others[1:]] & ~ends[others[:-1]]]
        slots[last] = Slot.RHYME
        tokens = np.append(verses, WordTokenizer.eos)
        return cls(title, tokens, np.append(slots, Slot.END), np.append(given & ~ends, False))

    @property
    def verses(self) -> Ids:
        """The number of each token's verse, from 0. The poem's end follows the last."""
        ends = self.slots == Slot.VERSE_END
        return np.cumsum(ends) - ends

    def streams(self) -> Ids:
        """As `Templates` has them. A verse counts down to 1, and its end is 0."""
        verses, title = self.verses, self.title
        ends = np.flatnonzero((self.slots == Slot.VERSE_END) | (self.slots == Slot.END))
        own = [
            self.slots,
            self.tokens * self.given,
            verses + 1,
            ends[verses] - np.arange(len(verses)),
        ]
        named = [np.full_like(title, Slot.TITLE), title, 0 * title, np.arange(len(title), 0, -1)]
        streams = np.concatenate((np.stack(named, 1), np.stack(own, 1))).astype(np.int64)
        streams[:, 2:] = streams[:, 2:].clip(max=PLACES - 1)
        return streams


class PoemInputs(NamedTuple):
    previous: torch.Tensor
    target: torch.Tensor
    layout: Layout
    templates: Templates

    @classmethod
    def of(cls, forms: Sequence[Form], noise: NDArray[np.uint64] | None = None) -> Self:
        lengths = np.array([len(form.tokens) for form in forms])
        entries = lengths + [len(form.title) for form in forms]
        templates = Templates(
            torch.from_numpy(np.concatenate([form.streams() for form in forms])),
            Layout.of(entries),
            torch.from_numpy(spans(np.cumsum(entries) - lengths, lengths)),
        )
        target = np.concatenate([form.tokens for form in forms]).astype(np.int64)
        previous = np.roll(target, 1)
        previous[np.cumsum(lengths) - lengths] = WordTokenizer.start
        tokens = map(torch.from_numpy, (previous, target))
        return cls(next(tokens), next(tokens), Layout.of(lengths, noise), templates)

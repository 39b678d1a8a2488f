"""Where the one or two texts of each example lie in the corpus's stream of tokens."""

from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from seqmill.data.documents import TokenizedDocuments
from seqmill.data.sequences import Ids
from seqmill.data.store import TokenStore
from seqmill.utils import rng

# A document of more tokens than this is cut as several, so that all can be cut side by side.
_LONGEST_PASSAGE = 2**16
_RANDOM_TEXT_TRIES = 8


class Placement(NamedTuple):
    """The spans of the token stream that make up some examples, on one visit."""

    starts: Ids  # [examples, 2]
    lengths: Ids  # [examples, 2]: the second is 0 in an example of one text
    is_random: NDArray[np.bool_]  # [examples]: whether the second text does not follow the first


class Segments(Protocol):
    """A stream of tokens, divided into examples of one or two texts."""

    tokens: NDArray[np.integer]
    lengths: Ids  # Each example's number of text tokens, which no draw changes.
    paired: NDArray[np.bool_]  # Whether each example has two texts.
    store: TokenStore

    def place(self, ids: Ids, example_keys: rng.Keys) -> Placement:
        """Return where the texts of these examples lie, given a random key for each."""

    def row(self, index: int) -> int:
        """Return the row of `store` in which an example begins."""


class DocumentSegments:
    """The `Segments` of documents, in which an example is a span that begins with a sentence.

    Without pairs it ends with one too, and each token is in one example. With pairs it is filled to
    its length, the sentence that it cuts is read again, and each epoch draws afresh where it is
    split and whether the second text is replaced. A replacement has the same length and is cut
    in the same way, so that neither gives it away.
    """

    def __init__(
        self, texts: TokenizedDocuments, room: int, pairs: bool, short_share: float, seed: int
    ) -> None:
        """Cut examples of up to `room` tokens, of which `short_share` aim at a random length."""
        self._texts = texts
        self.tokens = texts.tokens
        self.store = texts.store
        self._starts, self.lengths = _cut_documents(texts, room, pairs, short_share, seed)
        self.paired = (self.lengths > 1) & pairs

    def place(self, ids: Ids, example_keys: rng.Keys) -> Placement:
        """Split each pair at a sentence if it has several, and replace half the second texts."""
        texts = self._texts
        starts = self._starts[ids]
        lengths = self.lengths[ids]
        paired = self.paired[ids]
        first_sentence = texts.row_of(starts)
        later_sentences = texts.row_of(starts + lengths - 1) - first_sentence
        at_sentence = later_sentences > 0

        draws = rng.mix("part", example_keys)
        sentence_split = texts.rows[first_sentence + 1 + _below(draws, later_sentences)] - starts
        first_lengths = np.where(at_sentence, sentence_split, 1 + _below(draws, lengths - 1))
        first_lengths = np.where(paired, first_lengths, lengths)
        second_lengths = lengths - first_lengths

        is_random = paired & (_below(rng.mix("random", example_keys), 2) == 1)
        elsewhere = self._random_starts(starts, lengths, second_lengths, at_sentence, example_keys)
        second_starts = np.where(is_random, elsewhere, starts + first_lengths)
        return Placement(
            np.stack((starts, second_starts), 1),
            np.stack((first_lengths, second_lengths), 1),
            is_random,
        )

    def row(self, index: int) -> int:
        """Return the row of `store` in which an example begins."""
        return self._texts.row(self._starts[index])

    def _random_starts(
        self,
        starts: Ids,
        lengths: Ids,
        second_lengths: Ids,
        at_sentence: NDArray[np.bool_],
        example_keys: rng.Keys,
    ) -> Ids:
        """Draw the start of a random second text for each example, in another document.

        Of a few tries, the first is taken that leaves `second_lengths` tokens before its document
        ends. Where `at_sentence` is set, the text begins with a sentence.
        """
        texts = self._texts
        total = len(self.tokens)
        if len(texts.documents) == 2:
            # There is no other document, so only the example itself is avoided.
            avoided_start = starts
            avoided_end = starts + lengths
        else:
            document = texts.document_of(starts)
            avoided_start = texts.documents[document]
            avoided_end = texts.documents[document + 1]
        draws = rng.mix("other", example_keys, np.arange(_RANDOM_TEXT_TRIES)[:, None])
        tries = (avoided_end + _below(draws, total - (avoided_end - avoided_start))) % total
        tries = np.where(at_sentence, texts.rows[texts.row_of(tries)], tries)
        fits = tries + second_lengths <= texts.documents[texts.document_of(tries) + 1]
        return tries[fits.argmax(0), np.arange(len(starts))]


class ShardSegments:
    """The `Segments` of GluonNLP's shards, whose pairs and labels are drawn already."""

    def __init__(self, store: TokenStore, room: int) -> None:
        """Cut any pair of more than `room` tokens, at the end of its longer text."""
        texts, notes = store.columns
        self.store = store
        self.tokens = texts.tokens
        first_lengths, self._labels = notes.tokens.reshape(-1, 2).T.astype(np.int64)
        second_lengths = texts.lengths() - first_lengths
        self._starts = np.stack((texts.ends[:-1], texts.ends[:-1] + first_lengths), 1)
        half_room = (room + 1) // 2
        first_lengths = np.minimum(first_lengths, np.maximum(room - second_lengths, half_room))
        second_lengths = np.minimum(second_lengths, room - first_lengths)
        self._text_lengths = np.stack((first_lengths, second_lengths), 1)
        self.lengths = self._text_lengths.sum(1)
        self.paired = second_lengths > 0
        self.is_cut = self.lengths < texts.lengths()

    def place(self, ids: Ids, example_keys: rng.Keys) -> Placement:
        """Return the stored pairs, which are the same on every visit."""
        return Placement(self._starts[ids], self._text_lengths[ids], self._labels[ids] == 1)

    def row(self, index: int) -> int:
        """Return the example's own number, since each is one row of `store`."""
        return index


def _cut_documents(
    texts: TokenizedDocuments, room: int, pairs: bool, short_share: float, seed: int
) -> tuple[Ids, Ids]:
    """Return the start and the length of every example of `DocumentSegments`, in order."""
    sentences = texts.rows
    passage_starts = sentences[texts.row_of(np.arange(0, sentences[-1], _LONGEST_PASSAGE))]
    breaks = np.union1d(texts.documents, passage_starts)
    starts = breaks[:-1]
    passage_ends = breaks[1:]
    examples = []
    while len(starts):  # Each round cuts the next example of every unfinished passage.
        is_short = rng.mix(seed, "short", starts) < np.uint64(int(short_share * 2**64))
        aims = np.where(is_short, 2 + _below(rng.mix(seed, "aim", starts), room - 1), room)
        ends = np.minimum(starts + aims, passage_ends)
        # The next example begins with the sentence that this one cuts, unless that is its only one.
        next_starts = sentences[texts.row_of(ends)]
        next_starts = np.where(next_starts > starts, next_starts, ends)
        examples.append((starts, ends if pairs else next_starts))
        unfinished = next_starts < passage_ends
        starts = next_starts[unfinished]
        passage_ends = passage_ends[unfinished]
    starts, ends = np.concatenate(examples, 1)
    order = np.argsort(starts)
    return starts[order], (ends - starts)[order]


def _below(draws: rng.Keys, limits: Ids | int) -> Ids:
    """Turn random keys into uniform integers from 0 to below each limit, or 0 if there are none."""
    return (draws % np.maximum(limits, 1).astype(np.uint64)).astype(np.int64)

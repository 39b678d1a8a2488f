"""Where the one or two texts of each example lie in the stream of tokens."""

from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from seqmill.data.documents import Texts
from seqmill.data.sequences import Ids
from seqmill.data.store import TokenStore
from seqmill.utils import rng

_STRETCH = 2**16  # Longer documents are cut as several, so that all can be cut side by side.
_TRIES = 8


class Placed(NamedTuple):
    starts: Ids  # [examples, 2]
    lengths: Ids  # [examples, 2]; an example of one text has no second
    random: NDArray[np.bool_]  # [examples]: whether the second does not follow the first


class Segments(Protocol):
    tokens: NDArray[np.integer]
    lengths: Ids  # Each example's tokens of text, which no draw changes.
    paired: NDArray[np.bool_]
    store: TokenStore

    def place(self, ids: Ids, noise: rng.Keys) -> Placed:
        """`noise` has a key for each example."""

    def row(self, index: int) -> int: ...


class DocumentSegments:
    """An example is a stretch of a document that begins with a sentence.

    Without pairs it ends with one too, and each token is in one example. With pairs it is filled to
    its length, the sentence that it cuts is read again, and each pass draws afresh where it is
    parted and whether the second part is replaced. A replacement has the same length and is cut
    in the same way, so that neither gives it away.
    """

    def __init__(self, texts: Texts, room: int, pairs: bool, short_share: float, seed: int) -> None:
        self._texts, self.tokens, self.store = texts, texts.tokens, texts.store
        rows = texts.rows
        breaks = np.union1d(texts.documents, rows[texts.row_of(np.arange(0, rows[-1], _STRETCH))])
        starts, stops, found = breaks[:-1], breaks[1:], []
        while len(starts):
            short = rng.mix(seed, "short", starts) < np.uint64(int(short_share * 2**64))
            aim = np.where(short, 2 + _below(rng.mix(seed, "aim", starts), room - 1), room)
            ends = np.minimum(starts + aim, stops)
            following = rows[texts.row_of(ends)]
            following = np.where(following > starts, following, ends)
            found.append((starts, ends if pairs else following))
            starts, stops = following[following < stops], stops[following < stops]
        starts, ends = np.concatenate(found, 1)
        order = np.argsort(starts)
        self._starts, self.lengths = starts[order], (ends - starts)[order]
        self.paired = (self.lengths > 1) & pairs

    def place(self, ids: Ids, noise: rng.Keys) -> Placed:
        texts, starts, lengths, paired = (
            self._texts,
            self._starts[ids],
            self.lengths[ids],
            self.paired[ids],
        )
        first = texts.row_of(starts)
        inside = texts.row_of(starts + lengths - 1) - first  # Sentences that begin within it.
        draw = rng.mix("part", noise)
        at_sentence = texts.rows[first + 1 + _below(draw, inside)] - starts
        cut = np.where(inside > 0, at_sentence, 1 + _below(draw, lengths - 1))
        cut = np.where(paired, cut, lengths)
        random = paired & (_below(rng.mix("random", noise), 2) == 1)
        other = self._elsewhere(starts, lengths, lengths - cut, inside > 0, noise)
        seconds = np.where(random, other, starts + cut)
        return Placed(np.stack((starts, seconds), 1), np.stack((cut, lengths - cut), 1), random)

    def row(self, index: int) -> int:
        return self._texts.row(self._starts[index])

    def _elsewhere(
        self,
        starts: Ids,
        lengths: Ids,
        wanted: Ids,
        at_sentence: NDArray[np.bool_],
        noise: rng.Keys,
    ) -> Ids:
        """The best of a few random places: in another document, with room before its end."""
        texts, total = self._texts, len(self.tokens)
        own = texts.document_of(starts)
        begin, end = texts.documents[own], texts.documents[own + 1]
        if len(texts.documents) == 2:  # There is no other, so only keep clear of the example.
            begin, end = starts, starts + lengths
        draws = rng.mix("other", noise, np.arange(_TRIES)[:, None])
        places = (end + _below(draws, total - (end - begin))) % total
        places = np.where(at_sentence, texts.rows[texts.row_of(places)], places)
        fits = places + wanted <= texts.documents[texts.document_of(places) + 1]
        return places[fits.argmax(0), np.arange(len(starts))]


class ShardSegments:
    """The pairs of `Shards`. One that is too long is cut at the end of its longer text."""

    def __init__(self, store: TokenStore, room: int) -> None:
        texts, notes = store.columns
        self.store, self.tokens = store, texts.tokens
        firsts, self._random = notes.tokens.reshape(-1, 2).T.astype(np.int64)
        seconds = texts.lengths() - firsts
        self._starts = np.stack((texts.ends[:-1], texts.ends[:-1] + firsts), 1)
        firsts = np.minimum(firsts, np.maximum(room - seconds, -(-room // 2)))
        self._lengths = np.stack((firsts, np.minimum(seconds, room - firsts)), 1)
        self.lengths, self.paired = self._lengths.sum(1), self._lengths[:, 1] > 0
        self.cut = int((self.lengths < texts.lengths()).sum())

    def place(self, ids: Ids, noise: rng.Keys) -> Placed:
        return Placed(self._starts[ids], self._lengths[ids], self._random[ids] == 1)

    def row(self, index: int) -> int:
        return index


def _below(draws: rng.Keys, limits: Ids | int) -> Ids:
    """Uniform from 0 up to each limit; 0 where there is no such number."""
    return (draws % np.maximum(limits, 1).astype(np.uint64)).astype(np.int64)

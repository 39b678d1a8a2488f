"""Source and target pairs as examples."""

from collections.abc import Callable
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from seqmill import keys
from seqmill.data.corpus import Corpus, encode_cells
from seqmill.data.sequences import Ids, Sequences
from seqmill.data.store import Store
from seqmill.data.tokenizer import Tokenizer
from seqmill.errors import InputError
from seqmill.files import fingerprint
from seqmill.messages import counted, first_few, log
from seqmill.nn.layout import Layout
from seqmill.tasks.base import Batch, Examples
from seqmill.tasks.seq2seq.frame import Frame

Where = Callable[[int, int], str]  # From a row and a column to `file:line`.
_NAMED = 3


class PairInputs(NamedTuple):
    source: Tensor
    source_layout: Layout
    previous: Tensor  # The target one step late, after the token that starts the decoder.
    target: Tensor
    target_layout: Layout


class Pairs(Examples):
    """Some rows of a source and a target column. Both sides gain their frame."""

    # The sums that are counted by target tokens, and by pairs.
    by_token: tuple[str, ...] = ("loss", "nll")
    by_pair: tuple[str, ...] = ("sentence_loss",)

    def __init__(
        self, columns: list[Sequences], rows: Ids, frame: Frame, digest: str, where: Where
    ) -> None:
        self.source, self.target = columns
        self._rows, self.frame, self.digest, self._where = rows, frame, digest, where
        self.source_sizes = self.source.lengths()[rows] + frame.leads[0] + 1
        self.sizes = self.target.lengths()[rows] + frame.leads[1] + 1
        self.costs = np.maximum(self.source_sizes, self.sizes)

    def batch(self, ids: Ids, key: int | None) -> Batch:
        rows, frame = self._rows[ids], self.frame
        source, source_lengths = self.source.pack(rows, frame.eos, frame.source_tag)
        target, target_lengths = self.target.pack(rows, frame.eos, frame.target_tag)
        previous = np.roll(target, 1)
        previous[np.cumsum(target_lengths) - target_lengths] = frame.start
        noise = None if key is None else keys.mix(key, ids)
        inputs = PairInputs(
            source=torch.from_numpy(source),
            source_layout=Layout.of(source_lengths, noise),
            previous=torch.from_numpy(previous),
            target=torch.from_numpy(target),
            target_layout=Layout.of(target_lengths, noise),
        )
        counts = dict.fromkeys(self.by_token, len(target)) | dict.fromkeys(self.by_pair, len(ids))
        return Batch(inputs, counts)

    def where(self, index: int) -> str:
        return self._where(int(self._rows[index]), 0)


class ValidPairs(Pairs):
    """Every pair of a corpus, cut to length where needed, with its reference as written."""

    wants_rouge = False
    reward: Callable[[str, str], float] | None = None

    def __init__(
        self,
        corpus: Corpus,
        tokenizer: Tokenizer,
        frame: Frame,
        max_length: int,
        limit: int | None,
        spare: int,
    ) -> None:
        reader = iter(corpus)
        rows = list(islice(reader, limit))
        for _ in reader:
            pass  # Files of unequal length are misaligned from who knows where.

        def where(row: int, column: int) -> str:
            return corpus.where(rows[row].part, rows[row].line, column)

        texts = [[row.cells[side] for row in rows] for side in (0, 1)]
        encoded = [encode_cells(tokenizer.source, texts[0]), encode_cells(tokenizer, texts[1])]
        lengths = np.array([[len(ids) for ids in side] for side in encoded])
        if not lengths.all(0).any():
            raise InputError(f"{corpus.key}: every pair has an empty side, from {where(0, 0)} on")
        _report(corpus.key, lengths == 0, "with an empty side, still scored", where)
        too_long = f"over data.max_length={max_length}, cut to fit and still scored"
        room = _room(frame, max_length - spare)
        _report(corpus.key, lengths > room, too_long, where)
        encoded = [
            [ids[:most] for ids in side] for side, (most,) in zip(encoded, room, strict=True)
        ]
        self.sources, self.references = encoded[0], [*map(tokenizer.plain, texts[1])]
        columns = [Sequences.of(side) for side in encoded]
        super().__init__(columns, np.arange(len(rows)), frame, fingerprint(texts), where)


def training_pairs(store: Store, frame: Frame, max_length: int, spare: int) -> Pairs:
    """The pairs that have text on both sides and fit the length limit, with `spare` to spare."""
    key = store.corpus.key
    lengths = np.stack([column.lengths() for column in store.columns])
    empty = lengths == 0
    too_long = (lengths > _room(frame, max_length - spare)) & ~empty.any(0)
    rows = np.flatnonzero(~(empty | too_long).any(0))
    if not len(rows):
        raise InputError(
            f"{key}: no pair can be used, from {store.where(0, 0)} on: {empty.any(0).sum():,} "
            f"have an empty side and {too_long.any(0).sum():,} exceed data.max_length={max_length}"
        )
    _report(key, empty, "with an empty side, left out", store.where)
    _report(key, too_long, f"over data.max_length={max_length}, left out", store.where)
    return Pairs(store.columns, rows, frame, store.digest, store.where)


def _room(frame: Frame, max_length: int) -> NDArray[np.int64]:
    """`[sides, 1]`: the most tokens of text."""
    return max_length - 1 - np.array(frame.leads)[:, None]


def _report(key: str, faulty: NDArray[np.bool_], problem: str, where: Where) -> None:
    """`faulty` is `[sides, rows]`."""
    rows = np.flatnonzero(faulty.any(0))
    if len(rows):
        names = [where(row, int(faulty[:, row].argmax())) for row in rows[:_NAMED].tolist()]
        pairs = counted(len(rows), "pair")
        log.warning("%s: %s %s: %s", key, pairs, problem, first_few(names, len(rows)))

"""Sentence pairs as examples, for training and for validation."""

from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray

from seqmill.core.examples import Batch, Examples
from seqmill.data.corpus import Corpus
from seqmill.data.seen.index import Mask
from seqmill.data.sequences import Ids, Sequences
from seqmill.data.store import TokenStore, tokenize_in_memory
from seqmill.data.tokenizers.base import Tokenizer
from seqmill.data.unusable import (
    corpus_rows,
    refuse_large_loss,
    refuse_overlong_validation,
    report_rows,
)
from seqmill.decode.options import GenerationOptions
from seqmill.nn.batch import PackedBatch, PackedSequences
from seqmill.nn.layout import Layout
from seqmill.tasks.seq2seq.template import PairTemplate
from seqmill.utils import rng
from seqmill.utils.errors import InputError
from seqmill.utils.files import fingerprint

# Where most sources are this many times as long as their targets, a target tells the gist of its
# source, and the start of a long source is enough to learn from. That is never so in translation.
_ARTICLE_RATIO = 4
_ANY_LENGTH = np.full((2, 1), np.iinfo(np.int32).max)
_EMPTY = "with an empty side"
_EMPTY_ADVICE = "Check that the right files or columns are named, or remove those pairs"
_OVERLONG_ADVICE = (
    "Raise data.max_length, or set data.overlong=cut to cut them or data.overlong=drop to lose them"
)


class PairLimits(NamedTuple):
    """How long a pair's sides may be."""

    max_length: int  # In tokens, with the special ones.
    spare_positions: int  # The positions that the model needs beyond those tokens.
    max_ratio: float | None = None  # Between the lengths of the two sides.
    overlong: str = "drop"  # The value of `data.overlong`.

    def room(self, template: PairTemplate) -> NDArray[np.int64]:
        """Return `[sides, 1]`: the most tokens of text in a source and in a target."""
        offsets = np.array([[template.source_offset], [template.target_offset]])
        return self.max_length - self.spare_positions - 1 - offsets


class Pairs(Examples):
    """Some rows of a source and a target column. A batch adds the special tokens to both."""

    cuts_sources = False  # Whether a model that learns from these reads only a long source's start.

    def __init__(
        self,
        columns: list[Sequences],
        rows: Ids,
        templates: Sequence[PairTemplate],
        store: TokenStore | None = None,
        room: NDArray[np.int64] = _ANY_LENGTH,
    ) -> None:
        """Take a template for each of the store's corpora, and the `PairLimits.room` to cut to."""
        self.source, self.target = columns
        self.store = store
        self.template = templates[0]
        self._rows = rows.astype(np.min_scalar_type(len(self.source)))
        self._corpus_starts = np.array(list(store.starts().values()) if store else [0])
        self._tags = np.array([(t.source_tag or 0, t.target_tag or 0) for t in templates])
        self.digest = store.digest if store else ""
        if len(templates) > 1 and (self.template.source_offset or self.template.target_offset):
            starts = self._corpus_starts.tolist()
            self.digest = fingerprint(self.digest, starts, self._tags.tolist())
        self._longest_source, self._longest_target = room.ravel().tolist()
        target_lengths = np.minimum(self.target.lengths()[rows], self._longest_target)
        self.sizes = target_lengths + self.template.target_offset + 1
        self.costs = np.maximum(self.source_sizes(), self.sizes)

    @classmethod
    def usable_in(
        cls, store: TokenStore, templates: Sequence[PairTemplate], limits: PairLimits
    ) -> Self:
        """Return the pairs with text on both sides that fit or may be cut, and count the rest."""
        lengths = np.stack([column.lengths() for column in store.columns])
        room = limits.room(templates[0])
        too_long = lengths > room
        is_cuttable = _cuttable_sides(store, lengths, limits.overlong) & (room > 0)
        over_limit = f"over data.max_length={limits.max_length}"
        faults = {_EMPTY: lengths == 0, over_limit: too_long & ~is_cuttable}
        if limits.max_ratio:
            rule = f"over data.max_ratio={limits.max_ratio:g}"
            faults[rule] = lengths > limits.max_ratio * lengths[::-1]
        usable = _usable_rows(store, faults)
        refuse_large_loss(store, faults[_EMPTY].any(0), _EMPTY, _EMPTY_ADVICE)
        if limits.overlong == "auto":
            refuse_large_loss(store, faults[over_limit].any(0), over_limit, _OVERLONG_ADVICE)
        is_cut = too_long & usable
        pairs = cls(store.columns, np.flatnonzero(usable), templates, store, room)
        pairs.cuts_sources = limits.overlong == "cut" or bool(is_cut[0].any())
        problems = {f"{rule}, left out": faulty for rule, faulty in faults.items()}
        pairs.problems = report_rows(store, problems | {f"{over_limit}, cut to fit": is_cut})
        return pairs

    def source_sizes(self) -> NDArray[np.int32]:
        """Return the tokens in each source. Keeping them would add up in a large corpus."""
        lengths: NDArray[np.int32] = self.source.lengths()[self._rows]
        return lengths.clip(max=self._longest_source) + self.template.source_offset + 1

    def batch(self, ids: Ids, key: int | None) -> Batch:
        """Pack these pairs for teacher forcing, and count their target tokens and sentences."""
        inputs = self.pack(ids, key)
        tokens = len(inputs.tokens)
        return Batch(inputs, {"loss": tokens, "nll": tokens, "sentence_loss": len(ids)})

    def pack(self, ids: Ids, key: int | None) -> PackedBatch:
        """Pack these pairs for teacher forcing, with dropout keys if there is a `key`."""
        template = self.template
        rows = self._rows[ids].astype(np.int64)
        source_tags, target_tags = self._tags[self._corpus_starts.searchsorted(rows, "right") - 1].T
        source, source_lengths = self.source.pack(
            rows,
            template.eos,
            source_tags if template.source_offset else None,
            self._longest_source,
        )
        targets, target_lengths = self.target.pack(
            rows,
            template.eos,
            target_tags if template.target_offset else None,
            self._longest_target,
        )
        keys = None if key is None else rng.mix(key, ids)
        return PackedBatch(
            tokens=torch.from_numpy(shifted_right(targets, target_lengths, template.start)),
            layout=Layout.of(target_lengths, keys),
            source=PackedSequences(torch.from_numpy(source), Layout.of(source_lengths, keys)),
            targets=torch.from_numpy(targets),
        )

    def row(self, index: int) -> int:
        """Return the row of `store` in which an example begins."""
        return int(self._rows[index])


class ValidLimits(NamedTuple):
    """How much of a validation pair a model can read."""

    source: PairLimits
    target: PairLimits
    cuts_sources: bool  # Whether it reads the start of a longer source, as it did in training.


class ValidPairs(Pairs):
    """The pairs of a validation set, each of them whole, with their texts as written."""

    def __init__(
        self,
        corpus: Corpus,
        tokenizer: Tokenizer,
        template: PairTemplate,
        options: GenerationOptions,
        limits: ValidLimits,
        max_examples: int | None,
    ) -> None:
        """Read a corpus. `options` holds the prefix and the tags that chose `template`."""
        rows = list(islice(corpus, max_examples))
        store = tokenize_in_memory(corpus, tokenizer, rows)
        room = np.stack((limits.source.room(template)[0], limits.target.room(template)[1]))
        kept, problems = _choose_validation_rows(store, room, limits)
        super().__init__(store.columns, kept, [template], store, room)
        self.problems = problems
        self.options = options
        self.sources = [self.source[row][: room[0, 0]].tolist() for row in kept.tolist()]
        cells = [rows[row].cells for row in kept.tolist()]
        prefix = template.prefix
        # The sources as `generate` would be given them. Without a prefix, `Pieces` stay such.
        self.texts = [source.removeprefix(prefix) if prefix else source for source, *_ in cells]
        # Outputs are scored against all of a pair's references, and the loss is of the first.
        self.references = [tuple(map(tokenizer.plain, targets)) for _, *targets in cells]
        texts = [[row.cells[side] for row in rows] for side in (0, 1)]
        if any(len(row.cells) > 2 for row in rows):
            texts.append([row.cells[2:] for row in rows])
        self.digest = fingerprint(texts, template)


def _choose_validation_rows(
    store: TokenStore, room: NDArray[np.int64], limits: ValidLimits
) -> tuple[Ids, dict[str, int]]:
    """Return the rows that can be scored, and the number of rows with each problem."""
    lengths = np.stack([column.lengths() for column in store.columns])
    if not lengths.all(0).any():
        raise InputError(
            f"{store.corpus.key}: every pair has an empty side, from {store.where(0)} on"
        )
    too_long = lengths > room
    is_cut = too_long[0] & limits.cuts_sources
    too_long[0] &= ~is_cut
    broken = limits.source if too_long[0].any() else limits.target
    limit = f"the model's limit of {broken.max_length:,} tokens"
    advice = "shorten or remove them, or train with a larger data.max_length"
    if too_long[0].any():
        advice += " or with data.overlong=cut"
    refuse_overlong_validation(store, too_long, limit, advice)
    is_kept = ~too_long.any(0)
    problems = {
        "with an empty side, still scored": (lengths == 0) & is_kept,
        "with a source that is cut to fit, as in training": is_cut & is_kept,
        f"over {limit}, left out": too_long,
    }
    return np.flatnonzero(is_kept), report_rows(store, problems)


def shifted_right(targets: Ids, lengths: Ids, start: int) -> Ids:
    """Return the decoder's inputs for packed targets: `start`, and each target less its end."""
    previous = np.roll(targets, 1)
    previous[np.cumsum(lengths) - lengths] = start
    return previous


def _cuttable_sides(store: TokenStore, lengths: NDArray[np.int32], overlong: str) -> Mask:
    """Return `[sides, rows]`: the sides that `data.overlong` cuts to fit, if they are too long."""
    is_cuttable = np.full(lengths.shape, overlong == "cut")
    for rows in corpus_rows(store) if overlong == "auto" else ():
        sources, targets = lengths[:, rows]
        is_far_longer = sources >= _ARTICLE_RATIO * targets.astype(np.int64)
        is_cuttable[0, rows] = 2 * is_far_longer.sum() > len(sources)
    return is_cuttable


def _usable_rows(store: TokenStore, faults: dict[str, Mask]) -> Mask:
    """Flag the rows without a fault, and leave each other row under the first fault that it has."""
    usable = np.ones(len(store.places), bool)
    for faulty in faults.values():
        faulty &= usable
        usable &= ~faulty.any(0)
    if not usable.any():
        counts = [f"{bad.any(0).sum():,} {rule}" for rule, bad in faults.items() if bad.any()]
        raise InputError(
            f"{store.corpus.key}: no pair can be used, from {store.where(0)} on: "
            f"there are {' and '.join(counts)}"
        )
    return usable

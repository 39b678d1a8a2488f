"""Sentence pairs as examples, for training and for validation."""

from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray

from seqmill.core.examples import Batch, Examples
from seqmill.data.corpus import Corpus
from seqmill.data.sequences import Ids, Sequences
from seqmill.data.store import TokenStore, tokenize_in_memory
from seqmill.data.tokenizers.base import Tokenizer
from seqmill.decode.options import GenerationOptions
from seqmill.nn.batch import PackedBatch, PackedSequences
from seqmill.nn.layout import Layout
from seqmill.tasks.seq2seq.template import PairTemplate
from seqmill.utils import rng
from seqmill.utils.errors import InputError
from seqmill.utils.files import fingerprint
from seqmill.utils.messages import counted, first_few, log

_ROWS_NAMED = 3  # A warning names this many of the rows that it counts.


class PairLimits(NamedTuple):
    """How long a pair's sides may be."""

    max_length: int  # In tokens, with the special ones.
    spare_positions: int  # The positions that the model needs beyond those tokens.
    max_ratio: float | None = None  # Between the lengths of the two sides.

    def room(self, template: PairTemplate) -> NDArray[np.int64]:
        """Return `[sides, 1]`: the most tokens of text in a source and in a target."""
        offsets = np.array([[template.source_offset], [template.target_offset]])
        return self.max_length - self.spare_positions - 1 - offsets


class Pairs(Examples):
    """Some rows of a source and a target column. A batch adds the special tokens to both."""

    def __init__(
        self,
        columns: list[Sequences],
        rows: Ids,
        templates: Sequence[PairTemplate],
        store: TokenStore | None = None,
    ) -> None:
        """Take one template for each of the store's corpora; they differ in their tags alone."""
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
        self.sizes = self.target.lengths()[rows] + self.template.target_offset + 1
        self.costs = np.maximum(self.source_sizes(), self.sizes)

    @classmethod
    def usable_in(
        cls, store: TokenStore, templates: Sequence[PairTemplate], limits: PairLimits
    ) -> Self:
        """Return the pairs with text on both sides that fit the limits, and warn of the rest."""
        lengths = np.stack([column.lengths() for column in store.columns])
        faults = {
            "with an empty side": lengths == 0,
            f"over data.max_length={limits.max_length}": lengths > limits.room(templates[0]),
        }
        if limits.max_ratio:
            rule = f"over data.max_ratio={limits.max_ratio:g}"
            faults[rule] = lengths > limits.max_ratio * lengths[::-1]
        usable = np.ones(lengths.shape[1], bool)
        for faulty in faults.values():
            faulty &= usable  # A pair counts under the first rule that it breaks.
            usable &= ~faulty.any(0)
        if not usable.any():
            counts = [f"{bad.any(0).sum():,} {rule}" for rule, bad in faults.items() if bad.any()]
            raise InputError(
                f"{store.corpus.key}: no pair can be used, from {store.where(0)} on: "
                f"there are {' and '.join(counts)}"
            )
        pairs = cls(store.columns, np.flatnonzero(usable), templates, store)
        pairs.problems = _report(store, {f"{rule}, left out": bad for rule, bad in faults.items()})
        return pairs

    def source_sizes(self) -> NDArray[np.int32]:
        """Return the tokens in each source. Keeping them would add up in a large corpus."""
        return self.source.lengths()[self._rows] + self.template.source_offset + 1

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
            rows, template.eos, source_tags if template.source_offset else None
        )
        targets, target_lengths = self.target.pack(
            rows, template.eos, target_tags if template.target_offset else None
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


class ValidPairs(Pairs):
    """Every pair of a validation set, cut to length where needed, with its reference as written."""

    def __init__(
        self,
        corpus: Corpus,
        tokenizer: Tokenizer,
        template: PairTemplate,
        options: GenerationOptions,
        limits: PairLimits,
        max_examples: int | None,
    ) -> None:
        """Read a corpus. `options` holds the prefix and the tags that chose `template`."""
        rows = list(islice(corpus, max_examples))
        store = tokenize_in_memory(corpus, tokenizer, rows)
        room = limits.room(template)
        lengths = np.stack([column.lengths() for column in store.columns])
        if not lengths.all(0).any():
            raise InputError(
                f"{corpus.key}: every pair has an empty side, from {store.where(0)} on"
            )
        too_long = f"over data.max_length={limits.max_length}, cut to fit and still scored"
        self.problems = _report(
            store, {"with an empty side, still scored": lengths == 0, too_long: lengths > room}
        )
        sources, targets = (
            [column[n][:longest].tolist() for n in range(len(rows))]
            for column, (longest,) in zip(store.columns, room, strict=True)
        )
        columns = [Sequences.of(sources), Sequences.of(targets)]
        super().__init__(columns, np.arange(len(rows)), [template], store)
        texts = [[row.cells[side] for row in rows] for side in (0, 1)]
        self.options = options
        self.sources = sources
        self.references = [tokenizer.plain(text) for text in texts[1]]
        self.digest = fingerprint(texts, template)


def shifted_right(targets: Ids, lengths: Ids, start: int) -> Ids:
    """Return the decoder's inputs for packed targets: `start`, and each target less its end."""
    previous = np.roll(targets, 1)
    previous[np.cumsum(lengths) - lengths] = start
    return previous


def _report(store: TokenStore, problems: dict[str, NDArray[np.bool_]]) -> dict[str, int]:
    """Warn of each problem, given as a `[sides, rows]` mask, and return the pairs that have it."""
    counts = {}
    for problem, faulty in problems.items():
        rows = np.flatnonzero(faulty.any(0))
        if len(rows):
            counts[problem] = len(rows)
            lines = [
                store.where(n, int(faulty[:, n].argmax())) for n in rows[:_ROWS_NAMED].tolist()
            ]
            log.warning(
                f"{store.corpus.key}: {counted(len(rows), 'pair')} {problem}: "
                f"{first_few(lines, len(rows))}"
            )
    return counts

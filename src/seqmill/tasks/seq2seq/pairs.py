"""Source and target pairs as examples."""

from collections.abc import Callable, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from seqmill.core.task import Batch, Examples
from seqmill.data.corpus import Corpus
from seqmill.data.sequences import Ids, Sequences
from seqmill.data.store import TokenStore, tokenize_in_memory
from seqmill.data.tokenizers.base import Tokenizer
from seqmill.nn.layout import Layout
from seqmill.tasks.seq2seq.template import PairTemplate
from seqmill.utils import rng
from seqmill.utils.errors import InputError
from seqmill.utils.files import fingerprint
from seqmill.utils.messages import counted, first_few, log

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
        self,
        columns: list[Sequences],
        rows: Ids,
        templates: Sequence[PairTemplate],
        store: TokenStore | None = None,
    ) -> None:
        """`frames` are those of the store's corpora, and differ in their tags alone."""
        self.source, self.target = columns
        self.store, self.template = store, (template := templates[0])
        self._rows = rows.astype(np.min_scalar_type(len(self.source)))
        self._starts = np.array([*store.starts().values()] if store else [0])
        self._tags = np.array([(x.source_tag or 0, x.target_tag or 0) for x in templates])
        self.digest = store.digest if store else ""
        if templates[1:] and any(template.prefix_lengths):
            self.digest = fingerprint(self.digest, self._starts.tolist(), self._tags.tolist())
        self.sizes = self.target.lengths()[rows] + template.prefix_lengths[1] + 1
        self.costs = np.maximum(self.source_sizes(), self.sizes)

    def source_sizes(self) -> NDArray[np.int32]:
        """Worked out afresh, since whatever is kept for each pair adds up in a large corpus."""
        return self.source.lengths()[self._rows] + self.template.prefix_lengths[0] + 1

    def batch(self, ids: Ids, key: int | None) -> Batch:
        rows, template = self._rows[ids].astype(np.int64), self.template
        tags = self._tags[self._starts.searchsorted(rows, "right") - 1].T
        source, source_lengths = self.source.pack(
            rows, template.eos, tags[0] if template.prefix_lengths[0] else None
        )
        target, target_lengths = self.target.pack(
            rows, template.eos, tags[1] if template.prefix_lengths[1] else None
        )
        previous = np.roll(target, 1)
        previous[np.cumsum(target_lengths) - target_lengths] = template.start
        noise = None if key is None else rng.mix(key, ids)
        inputs = PairInputs(
            source=torch.from_numpy(source),
            source_layout=Layout.of(source_lengths, noise),
            previous=torch.from_numpy(previous),
            target=torch.from_numpy(target),
            target_layout=Layout.of(target_lengths, noise),
        )
        counts = dict.fromkeys(self.by_token, len(target)) | dict.fromkeys(self.by_pair, len(ids))
        return Batch(inputs, counts)

    def row(self, index: int) -> int:
        return int(self._rows[index])


class ValidPairs(Pairs):
    """Every pair of a corpus, cut to length where needed, with its reference as written."""

    wants_rouge = False
    reward: Callable[[str, str], float] | None = None

    def __init__(
        self,
        corpus: Corpus,
        tokenizer: Tokenizer,
        template: PairTemplate,
        max_length: int,
        limit: int | None,
        spare: int,
    ) -> None:
        rows = list(islice(corpus, limit))
        store, room = (
            tokenize_in_memory(corpus, tokenizer, rows),
            _room(template, max_length - spare),
        )
        lengths = np.stack([column.lengths() for column in store.columns])
        if not lengths.all(0).any():
            raise InputError(
                f"{corpus.key}: every pair has an empty side, from {store.where(0)} on"
            )
        too_long = f"over data.max_length={max_length}, cut to fit and still scored"
        self.problems = _report(
            store, {"with an empty side, still scored": lengths == 0, too_long: lengths > room}
        )
        encoded = [
            [side[n][:most].tolist() for n in range(len(rows))]
            for side, (most,) in zip(store.columns, room, strict=True)
        ]
        texts = [[row.cells[side] for row in rows] for side in (0, 1)]
        self.sources, self.references = encoded[0], [*map(tokenizer.plain, texts[1])]
        super().__init__([*map(Sequences.of, encoded)], np.arange(len(rows)), [template], store)
        self.digest = fingerprint(texts, template)


def training_pairs(
    store: TokenStore,
    templates: Sequence[PairTemplate],
    max_length: int,
    spare: int,
    max_ratio: float | None,
) -> Pairs:
    """The pairs that have text on both sides and fit the limits, with `spare` tokens to spare."""
    lengths = np.stack([column.lengths() for column in store.columns])
    rules = {
        "with an empty side": lengths == 0,
        f"over data.max_length={max_length}": lengths > _room(templates[0], max_length - spare),
    }
    if max_ratio:
        rules[f"over data.max_ratio={max_ratio:g}"] = lengths > max_ratio * lengths[::-1]
    usable = np.ones(lengths.shape[1], bool)
    for faulty in rules.values():
        faulty &= usable  # A pair counts under the first rule that it breaks.
        usable &= ~faulty.any(0)
    if not usable.any():
        counts = " and ".join(f"{x.any(0).sum():,} {rule}" for rule, x in rules.items() if x.any())
        raise InputError(
            f"{store.corpus.key}: no pair can be used, from {store.where(0)} on: there are {counts}"
        )
    pairs = Pairs(store.columns, np.flatnonzero(usable), templates, store)
    pairs.problems = _report(store, {f"{rule}, left out": x for rule, x in rules.items()})
    return pairs


def _room(template: PairTemplate, max_length: int) -> NDArray[np.int64]:
    """`[sides, 1]`: the most tokens of text."""
    return max_length - 1 - np.array(template.prefix_lengths)[:, None]


def _report(store: TokenStore, problems: dict[str, NDArray[np.bool_]]) -> dict[str, int]:
    """Warn of each problem, which is `[sides, rows]`, and give their counts."""
    counts = {}
    for problem, faulty in problems.items():
        if len(rows := np.flatnonzero(faulty.any(0))):
            names = [store.where(n, int(faulty[:, n].argmax())) for n in rows[:_NAMED].tolist()]
            pairs, counts[problem] = counted(len(rows), "pair"), len(rows)
            log.warning(f"{store.corpus.key}: {pairs} {problem}: {first_few(names, len(rows))}")
    return counts

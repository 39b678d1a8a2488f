"""A classifier's examples: the rows of a table that have a text and a label."""

from collections import Counter
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from seqmill.core.examples import Batch, Examples
from seqmill.data.derived import HeldOut
from seqmill.data.seen.index import Mask
from seqmill.data.sequences import Ids
from seqmill.data.splits import NothingHeldOutError
from seqmill.data.store import TokenStore
from seqmill.data.unusable import refuse_large_loss, report_rows
from seqmill.tasks.encoder.classify.framing import Framing, Pair
from seqmill.tasks.encoder.classify.labelling import Labelling, Truth
from seqmill.tasks.encoder.classify.reading import LABEL, PAIR, TEXT, label_cells
from seqmill.utils import rng
from seqmill.utils.errors import InputError
from seqmill.utils.files import fingerprint

MOST_WINDOWS = 8  # One visit in training reads this many windows of a text, which bounds memory.


class Table:
    """A tokenised corpus, with what is known of its rows before the model's labels are."""

    def __init__(self, store: TokenStore) -> None:
        self.store = store
        self.cells, self.cell_of_row = label_cells(store)
        self.first, self.second = (
            store.columns[column].lengths().astype(np.int64) for column in (TEXT, PAIR)
        )
        self.has_pairs = bool(self.second.any())
        self.has_text: Mask = (self.first > 0) & ((self.second > 0) | (not self.has_pairs))
        self.has_label: Mask = store.columns[LABEL].lengths() > 0

    def counts(self) -> Counter[str]:
        """Return how many rows with a text have each label cell that is not blank."""
        used = self.cell_of_row[self.has_text & self.has_label]
        counts = np.bincount(used, minlength=len(self.cells)).tolist()
        return +Counter(dict(zip(self.cells, counts, strict=True)))

    def where(self, cell: str) -> str:
        """Return the file and line of the first row that has this label cell."""
        return self.store.where(int((self.cell_of_row == self.cells.index(cell)).argmax()))


class Windows(NamedTuple):
    """What a batch's loss needs beside the logits of its windows."""

    targets: Tensor
    # [examples, windows]: this takes the mean of each example's windows, unless each has one.
    means: Tensor | None

    def pool(self, values: Tensor) -> Tensor:
        """Turn fp32 `[windows, width]` values into `[examples, width]`."""
        with torch.autocast(values.device.type, enabled=False):
            return values if self.means is None else self.means @ values


class LabelledExamples(Examples):
    """Some rows of a table. A batch's `extra` is a `Windows`, unless its `targets` suffice."""

    store: TokenStore

    def __init__(self, table: Table, rows: Ids, labelling: Labelling, framing: Framing) -> None:
        """Take these rows, and raise at the first whose label the model does not have."""
        self.store = table.store
        self.has_pairs = table.has_pairs
        self.labelling = labelling
        self._framing = framing
        self._rows = rows
        self._cell_of_example = table.cell_of_row[rows]
        self._truths: dict[int, Truth] = {}
        for cell, first in zip(*np.unique(self._cell_of_example, return_index=True), strict=True):
            try:
                self._truths[int(cell)] = labelling.truth(table.cells[cell])
            except ValueError as error:
                raise InputError(f"{self.where(first)}: {error}") from None
        self.windows, tokens = framing.measure(table.first[rows], table.second[rows])
        read = tokens * np.minimum(self.windows, MOST_WINDOWS) // self.windows
        self.sizes = self.costs = read.astype(np.int32)
        self.digest = fingerprint(self.store.digest, len(rows))

    @classmethod
    def for_training(
        cls, table: Table, labelling: Labelling, framing: Framing
    ) -> "LabelledExamples":
        """Return the rows that have a text and a label, and warn of the others."""
        store = table.store
        # A text that has none of several labels is an example too.
        lacks_label = table.has_text & ~table.has_label & (labelling.type != "multi")
        blanks = {"with a blank text": ~table.has_text, "with a blank label": lacks_label}
        for reason, flagged in blanks.items():
            refuse_large_loss(store, flagged, reason, "Fill them in, or check data.columns")
        rows = np.flatnonzero(table.has_text & ~lacks_label)
        examples = cls(table, rows, labelling, framing)
        is_long = np.zeros_like(lacks_label)
        is_long[rows] = examples.windows > MOST_WINDOWS
        sampled = (
            f"over {MOST_WINDOWS} windows of data.max_length={framing.max_length}, of which each "
            f"epoch draws {MOST_WINDOWS}"
        )
        left_out = {f"{reason}, left out": flagged for reason, flagged in blanks.items()}
        examples.problems = report_rows(store, left_out | {sampled: is_long})
        return examples

    @classmethod
    def for_validation(
        cls, table: Table, labelling: Labelling, framing: Framing, limit: int | None
    ) -> "LabelledExamples":
        """Return the first `limit` rows. Only a slice may lose any, as training does."""
        store = table.store
        rows = np.arange(len(table.has_text))
        problems = {"with a blank text, which is scored all the same": ~table.has_text}
        if isinstance(store.corpus, HeldOut):
            is_known = np.array([_is_known(cell, labelling) for cell in table.cells])
            is_usable = table.has_text & is_known[table.cell_of_row]
            rows = rows[is_usable]
            problems = {"without a text or a label that is trained on, left out": ~is_usable}
            if not len(rows):
                raise NothingHeldOutError("data.valid is missing")
        examples = cls(table, rows[:limit], labelling, framing)
        examples.problems = report_rows(store, problems)
        return examples

    def row(self, index: int) -> int:
        """Return an example's row of the table."""
        return int(self._rows[index])

    def texts(self, index: int) -> Pair:
        """Return the token ids of an example's text, and of its pair."""
        row = self._rows[index]
        return self.store.columns[TEXT][row], self.store.columns[PAIR][row]

    def truths(self, ids: Ids) -> list[Truth]:
        """Return the labels or the number of each of these examples."""
        return [self._truths[cell] for cell in self._cell_of_example[ids].tolist()]

    def batch(self, ids: Ids, key: int | None) -> Batch:
        """Pack these examples' windows, of which a very long text gives a sample."""
        windows: list[Pair] = []
        owners: list[int] = []
        numbers: list[int] = []
        for owner, index in enumerate(ids.tolist()):
            own = self._framing.windows(*self.texts(index))
            chosen = list(range(len(own)))
            if len(own) > MOST_WINDOWS:
                draws = rng.mix(key or 0, "windows", index, np.array(chosen))
                chosen = sorted(draws.argsort()[:MOST_WINDOWS].tolist())
            windows += [own[number] for number in chosen]
            owners += [owner] * len(chosen)
            numbers += chosen
        keys = None if key is None else rng.mix(key, ids[owners], np.array(numbers))
        inputs = self._framing.pack(windows, keys)
        targets = self.labelling.targets(self.truths(ids))
        counts = {"loss": len(ids)}
        if len(windows) == len(ids) and self.labelling.type == "single":
            return Batch(inputs._replace(targets=targets), counts)
        means = None
        if len(windows) > len(ids):
            is_own = torch.arange(len(ids))[:, None] == torch.tensor(owners)
            means = is_own / is_own.sum(1, keepdim=True)
        return Batch(inputs._replace(extra=Windows(targets, means)), counts)


def _is_known(cell: str, labelling: Labelling) -> bool:
    """Return whether a model could be right about a row with this label cell."""
    try:
        labelling.truth(cell)
    except ValueError:
        return False
    return True

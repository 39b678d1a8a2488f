"""Scoring text in strided windows, as transformers' guide to perplexity does.

Each token is scored once. In every window but a text's first, the tokens that the window before
has scored are read again as context.
"""

import os
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch

from seqmill.core.examples import Batch, Examples
from seqmill.data.documents import Documents, TokenizedDocuments
from seqmill.data.sequences import Ids, spans
from seqmill.data.tables.any_kind import is_table, read_every_row
from seqmill.nn.batch import PackedBatch
from seqmill.nn.layout import Layout
from seqmill.tasks.common.documents import DocumentDataSection
from seqmill.utils.errors import InputError
from seqmill.utils.messages import counted
from seqmill.utils.text import COMPRESSED_SUFFIXES

_WIDEST_CHARACTER = 4  # In bytes, in any encoding.


class Windowing(NamedTuple):
    """The special tokens around each text, and the windows that it is cut into."""

    start: int | None  # Without one, a text's first token is not scored.
    eos: int | None  # If there is one, it is scored after each text.
    max_length: int
    targets: int  # The most tokens that a window predicts, whether it scores them or not.
    stride: int

    @classmethod
    def of_documents(cls, start: int, eos: int, max_length: int, overlap: float) -> Self:
        """Return the windowing of documents as they are trained on, from start token to EOS."""
        return cls(start, eos, max_length, max_length, _stride(max_length, overlap))

    @classmethod
    def of_running_text(cls, start: int | None, max_length: int, overlap: float) -> Self:
        """Return the guide's windowing, where the token that ends a window takes a position too."""
        targets = max(1, max_length - 1)
        return cls(start, None, max_length, targets, _stride(max_length, overlap))


def _stride(max_length: int, overlap: float) -> int:
    """Return how many tokens each window begins after the one before."""
    return max(1, int(max_length * (1 - overlap)))


class StridedWindows(Examples):
    """The windows of some texts, which also count the UTF-8 bytes of what they score.

    The windows of a text share its bytes in proportion to their tokens, which adds up exactly.
    """

    def __init__(self, texts: TokenizedDocuments, windowing: Windowing, limit: int | None) -> None:
        """Keep the first `limit` windows, and raise if there is no token to score."""
        self.store = texts.store
        self.digest = texts.store.digest
        self._texts = texts
        self._windowing = windowing
        # Places are indices into the corpus's tokens. A text's end stands for its EOS token.
        first_targets = texts.documents[:-1] + (windowing.start is None)
        ends = texts.documents[1:] + (windowing.eos is not None)
        beyond_first_window = np.maximum(0, ends - first_targets - windowing.targets)
        counts = 1 + -(-beyond_first_window // windowing.stride)
        owners = np.repeat(np.arange(len(counts)), counts)
        numbers = spans(np.zeros_like(counts), counts)
        begins = first_targets[owners] + numbers * windowing.stride
        sizes = np.minimum(windowing.targets, ends[owners] - begins)
        kept = np.flatnonzero(sizes > 0)[:limit]
        if len(kept) == 0:
            raise InputError(
                f"{texts.store.where(0)} has one token, and nothing to predict from it"
            )
        context = np.where(numbers > 0, max(0, windowing.targets - windowing.stride), 0)
        self._owners = owners[kept]  # The text of each window.
        self._begins = begins[kept]  # The place of each window's first target.
        self._context = context[kept]  # This many of its first targets are not scored.
        self.sizes = self.costs = sizes[kept].astype(np.int32)
        self._text_ends = np.minimum(self._begins + self.sizes, texts.documents[self._owners + 1])
        self._bytes = self._count_bytes()

    def batch(self, ids: Ids, key: int | None) -> Batch:
        """Pack these windows, with targets for the rows that they score."""
        lengths = self.sizes[ids].astype(np.int64)
        places = spans(self._begins[ids], lengths)
        owners = np.repeat(self._owners[ids], lengths)
        tokens = self._texts.tokens.take(places - 1, mode="clip").astype(np.int64)
        targets = self._texts.tokens.take(places, mode="clip").astype(np.int64)
        if self._windowing.start is not None:
            tokens[places == self._texts.documents[owners]] = self._windowing.start
        if self._windowing.eos is not None:
            targets[places == self._texts.documents[owners + 1]] = self._windowing.eos
        scored = lengths - self._context[ids]
        rows = spans(np.cumsum(lengths) - scored, scored)
        inputs = PackedBatch(
            torch.from_numpy(tokens),
            Layout.of(lengths),
            targets=torch.from_numpy(targets[rows]),
            rows=torch.from_numpy(rows),
        )
        return Batch(inputs, {"loss": len(rows), "bits_per_byte": int(self._bytes[ids].sum())})

    def row(self, index: int) -> int:
        """Return the row of `store` in which a window begins."""
        text_start = self._texts.documents[self._owners[index]]
        return self._texts.row(max(text_start, self._begins[index] - 1))

    def first_texts(self, count: int) -> list[list[int]]:
        """Return the token ids of the first `count` windows that hold more than an EOS token."""
        chosen = np.flatnonzero(self._text_ends > self._begins)[:count]
        return [self._texts.tokens[self._begins[n] : self._text_ends[n]].tolist() for n in chosen]

    def describe(self) -> str:
        """Return a line that gives the protocol and the counts behind the perplexity."""
        windowing = self._windowing
        text_count = len(np.unique(self._owners))
        if windowing.eos is None:
            texts = f"{counted(text_count, 'file')} of running text, with no EOS token"
        else:
            texts = f"{counted(text_count, 'document')}, each with its EOS token"
        tokens = counted(int((self.sizes - self._context).sum()), "token")
        return (
            f"Perplexity is of {texts}: {tokens} and {counted(int(self._bytes.sum()), 'byte')}, in "
            f"{counted(len(self), 'window')} of up to {windowing.max_length:,} with a stride of "
            f"{windowing.stride:,}"
        )

    def _count_bytes(self) -> Ids:
        """Return the bytes that each window scores, by interpolating between the rows' bounds."""
        texts = self._texts
        row_bounds = np.cumsum([0, *(len(row.cells[0].encode()) for row in texts.store.corpus)])
        places = [self._begins + self._context, self._text_ends]
        first, last = np.interp(places, texts.rows, row_bounds).round().astype(np.int64)
        return last - first


class _RunningText(Documents):
    """A corpus in which each file is one text, blank lines and all."""

    def _read_documents(self, path: Path) -> Iterator[Iterable[tuple[int, str]]]:
        """Yield a file's numbered lines. A table's rows have a blank line between them."""
        if is_table(path, self.reading):
            rows = list(read_every_row(path, self.columns, self.reading))
            parted = [(number, f"{text}\n") for number, (text,) in rows[:-1]]
            yield [*parted, *((number, text) for number, (text,) in rows[-1:])]
        else:
            last_line = [""] if _ends_with_line_break(path) else []
            yield enumerate(chain(self.lines_of(path), last_line), 1)


def running_text(data: DocumentDataSection, split: str) -> Documents:
    """Return a split as a corpus in which each file is one text."""
    return _RunningText(*data.corpus_fields(split), one_per_line=False, sentences=False)


def _ends_with_line_break(path: Path) -> bool:
    """Return whether a file's last line is ended, which is assumed of a compressed one."""
    with path.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - _WIDEST_CHARACTER))
        return path.suffix in COMPRESSED_SUFFIXES or file.read().rstrip(b"\0").endswith(b"\n")

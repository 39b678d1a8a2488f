"""The token store: a corpus tokenised once, on disk, and mapped into memory.

A store is a cache entry that holds `N.tokens` and `N.ends` for column N (the two arrays of
`Sequences`), `places`, and `index.json`. A blank cell has no tokens.
"""

import hashlib
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from seqmill.data.cache import cache_entry, map_array
from seqmill.data.corpus import Corpus, Row
from seqmill.data.sequences import Sequences
from seqmill.data.tokenizers.base import Tokenizer
from seqmill.utils.files import fingerprint, read_json, write_json
from seqmill.utils.messages import counted, first_few, log

_FORMAT = 2  # The version of the folder's layout, which is hashed into its name.
# A corpus is tokenised in blocks within these limits, so that any size fits in memory.
_ROWS_AT_ONCE = 4096
_CHARACTERS_AT_ONCE = 2**21


@dataclass(frozen=True)
class TokenStore:
    """A tokenised corpus: the token ids of every cell, and the location of every row."""

    corpus: Corpus
    columns: list[Sequences]  # Each column has one sequence for each row.
    places: NDArray[np.uint32]  # [rows, 2]: each row's `Row.part` and `Row.line`.
    digest: str  # A hash of the tokens alone, the same however the files were saved or split.
    unknown: int  # The number of unknown tokens in the text columns.

    def starts(self) -> dict[str, int]:
        """Return the first row of each member corpus, by name."""
        parts = self.places[:, 0]
        return {name: bisect_left(parts, part) for name, part in self.corpus.starts.items()}

    def where(self, row: int, column: int = 0) -> str:
        """Return the location of one cell as `file:line`, for messages."""
        part, line = self.places[row].tolist()
        return self.corpus.where(part, line, column)

    def describe(self, flagged: NDArray[np.bool_], fate: str) -> str:
        """Return a phrase like `9 pairs FATE: a.tsv:1, a.tsv:2, a.tsv:5 and 6 more`.

        `flagged` is a mask of the rows, or of `[columns, rows]` to name the cell's own file.
        """
        cells = np.atleast_2d(flagged)
        rows = np.flatnonzero(cells.any(0))
        places = [self.where(row, int(cells[:, row].argmax())) for row in rows[:3].tolist()]
        count = counted(len(rows), self.corpus.first.example_noun)
        return f"{count} {fate}: {first_few(places, len(rows))}"


def open_store(corpus: Corpus, tokenizer: Tokenizer, cache: Path) -> TokenStore:
    """Map a corpus's tokens from the `cache` folder, tokenising it first if they are not there."""
    folder = cache / f"tokens-{fingerprint(_FORMAT, corpus.fingerprint, tokenizer.fingerprint)}"
    cache_entry(folder, lambda empty: _write_store(empty, corpus, tokenizer))
    index = read_json(folder / "index.json")
    columns = [
        Sequences(
            map_array(folder / f"{column}.tokens", index["dtype"]),
            map_array(folder / f"{column}.ends", "<i8"),
        )
        for column in range(len(corpus.columns))
    ]
    places = map_array(folder / "places", "<u4").reshape(-1, 2)
    return TokenStore(corpus, columns, places, index["digest"], index["unknown"])


def tokenize_in_memory(
    corpus: Corpus, tokenizer: Tokenizer, rows: list[Row] | None = None
) -> TokenStore:
    """Tokenise a small corpus, or only the given rows of one, without using the cache."""
    if rows is None:
        rows = list(corpus)
    columns = [
        _encode_column(corpus, tokenizer, column, rows) for column in range(len(corpus.columns))
    ]
    digest = hashlib.sha256()
    for sequences in columns:
        digest.update(sequences.tokens.tobytes())
        digest.update(sequences.ends.tobytes())
    text_columns = columns[: corpus.text_columns]
    unknown = sum(_count_unknown(sequences, tokenizer) for sequences in text_columns)
    return TokenStore(corpus, columns, _row_locations(rows), digest.hexdigest()[:24], unknown)


def _encode_column(corpus: Corpus, tokenizer: Tokenizer, column: int, rows: list[Row]) -> Sequences:
    """Tokenise one column of some of a corpus's rows."""
    return Sequences.of(corpus.encode(tokenizer, column, [row.cells[column] for row in rows]))


def _count_unknown(sequences: Sequences, tokenizer: Tokenizer) -> int:
    """Return how many of the tokens are the tokenizer's unknown token."""
    return int((sequences.tokens == tokenizer.unk).sum())


def _row_locations(rows: list[Row]) -> NDArray[np.uint32]:
    """Return each row's part and line, with the shape [rows, 2]."""
    return np.array([(row.part, row.line) for row in rows], "<u4").reshape(-1, 2)


def _read_in_blocks(corpus: Corpus) -> Iterator[list[Row]]:
    """Yield a corpus's rows in blocks that are small enough to tokenise at once."""
    rows: list[Row] = []
    characters = 0
    for row in corpus:
        rows.append(row)
        characters += len(row.cells[0])
        if len(rows) == _ROWS_AT_ONCE or characters > _CHARACTERS_AT_ONCE:
            yield rows
            rows = []
            characters = 0
    if rows:
        yield rows


def _write_store(folder: Path, corpus: Corpus, tokenizer: Tokenizer) -> None:
    """Tokenise a corpus into an empty folder, one block at a time."""
    log.info("Tokenising %s", corpus.key)
    dtype = "<u2" if max(tokenizer.size, tokenizer.source.size) <= 2**16 else "<u4"
    columns = range(len(corpus.columns))
    column_files = [f"{column}.{kind}" for column in columns for kind in ("tokens", "ends")]
    digests = {name: hashlib.sha256() for name in [*column_files, "places"]}
    tokens_written = [0] * len(columns)
    unknown = 0
    with ExitStack() as stack:
        files = {name: stack.enter_context((folder / name).open("wb")) for name in digests}

        def append(name: str, array: NDArray[np.integer]) -> None:
            """Append an array's bytes to the named file, and add them to that file's checksum."""
            data = array.tobytes()
            files[name].write(data)
            digests[name].update(data)

        for column in columns:
            append(f"{column}.ends", np.zeros(1, "<i8"))
        for rows in _read_in_blocks(corpus):
            append("places", _row_locations(rows))
            for column in columns:
                block = _encode_column(corpus, tokenizer, column, rows)
                append(f"{column}.tokens", block.tokens.astype(dtype))
                append(f"{column}.ends", (block.ends[1:] + tokens_written[column]).astype("<i8"))
                tokens_written[column] += len(block.tokens)
                if column in columns[: corpus.text_columns]:
                    unknown += _count_unknown(block, tokenizer)
    index = {
        "dtype": dtype,
        "digest": fingerprint([digests[name].hexdigest() for name in column_files]),
        "unknown": unknown,
    }
    write_json(folder / "index.json", index)

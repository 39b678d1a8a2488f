"""The token store: a corpus tokenised once, on disk, and mapped into memory.

A store is named after everything that decides its content, and appears under that name only
when whole. A blank cell has no tokens.
"""

import hashlib
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from seqmill.data.corpus import Corpus, Row
from seqmill.data.sequences import Sequences
from seqmill.data.tokenizers.base import Tokenizer
from seqmill.utils.errors import InputError
from seqmill.utils.files import atomic_write, discard, fingerprint, read_json, write_json
from seqmill.utils.messages import log

_FORMAT = 1
_ROWS_AT_ONCE = 4096
_CHARACTERS_AT_ONCE = 2**21


@dataclass(frozen=True)
class TokenStore:
    corpus: Corpus
    columns: list[Sequences]
    places: NDArray[np.uint32]  # [rows, 2]: each row's part of the corpus, and line
    digest: str  # Of the tokens alone: the same however the files were saved or split.
    unknown: int  # How many tokens are the unknown marker.

    def starts(self) -> dict[str, int]:
        """The first row of each corpus that it was gathered from, by name."""
        parts = self.places[:, 0]
        return {name: bisect_left(parts, part) for name, part in self.corpus.starts.items()}

    def where(self, row: int, column: int = 0) -> str:
        part, line = self.places[row].tolist()
        return self.corpus.where(part, line, column)


def open_store(corpus: Corpus, tokenizer: Tokenizer, cache: Path) -> TokenStore:
    """The corpus as tokens, building the store if the cache has no whole one."""
    folder = cache / f"tokens-{fingerprint(_FORMAT, corpus.fingerprint, tokenizer.fingerprint)}"
    if folder.exists() and not _whole(folder):
        log.warning("%s is damaged, and will be rebuilt", folder)
        discard(folder)
    if not folder.exists():
        log.info("Tokenising %s", corpus.key)
        try:
            with atomic_write(folder) as tmp_path:
                _build(tmp_path, corpus, tokenizer)
        except OSError:
            if not _whole(folder):  # Else another run that shares the cache got there first.
                raise
    index = read_json(folder / "index.json")
    columns = [
        Sequences(_map(folder / f"{n}.tokens", index["dtype"]), _map(folder / f"{n}.ends", "<i8"))
        for n in range(len(corpus.columns))
    ]
    places = _map(folder / "places", "<u4").reshape(-1, 2)
    return TokenStore(corpus, columns, places, index["digest"], index["unknown"])


def tokenize_in_memory(
    corpus: Corpus, tokenizer: Tokenizer, rows: list[Row] | None = None
) -> TokenStore:
    """The same in memory, for a small corpus or some of its rows."""
    rows = list(corpus) if rows is None else rows
    columns = [_encoded(corpus, tokenizer, n, rows) for n in range(len(corpus.columns))]
    digest = hashlib.sha256(b"".join(x.tokens.tobytes() + x.ends.tobytes() for x in columns))
    unknown = sum(
        int((column.tokens == tokenizer.unk).sum()) for column in columns[: corpus.text_columns]
    )
    return TokenStore(corpus, columns, _places(rows), digest.hexdigest()[:24], unknown)


def _encoded(corpus: Corpus, tokenizer: Tokenizer, column: int, rows: list[Row]) -> Sequences:
    return Sequences.of(corpus.encode(tokenizer, column, [row.cells[column] for row in rows]))


def _places(rows: list[Row]) -> NDArray[np.uint32]:
    return np.array([(row.part, row.line) for row in rows], "<u4").reshape(-1, 2)


def _blocks(corpus: Corpus) -> Iterator[list[Row]]:
    rows, size = [], 0
    for row in corpus:
        rows.append(row)
        size += len(row.cells[0])
        if len(rows) == _ROWS_AT_ONCE or size > _CHARACTERS_AT_ONCE:
            yield rows
            rows, size = [], 0
    if rows:
        yield rows


def _build(folder: Path, corpus: Corpus, tokenizer: Tokenizer) -> None:
    folder.mkdir()
    dtype = "<u2" if max(tokenizer.size, tokenizer.source.size) <= 2**16 else "<u4"
    columns = range(len(corpus.columns))
    names = [f"{n}.{kind}" for n in columns for kind in ("tokens", "ends")]
    digests = {name: hashlib.sha256() for name in [*names, "places"]}
    totals, unknown = [0 for _ in columns], 0
    with ExitStack() as stack:
        files = {name: stack.enter_context((folder / name).open("wb")) for name in digests}

        def append(name: str, array: NDArray[np.integer]) -> None:
            data = array.tobytes()
            files[name].write(data)
            digests[name].update(data)

        for n in columns:
            append(f"{n}.ends", np.zeros(1, "<i8"))
        for rows in _blocks(corpus):
            append("places", _places(rows))
            for n in columns:
                batch = _encoded(corpus, tokenizer, n, rows)
                append(f"{n}.tokens", batch.tokens.astype(dtype))
                append(f"{n}.ends", (batch.ends[1:] + totals[n]).astype("<i8"))
                totals[n] += len(batch.tokens)
                if n in columns[: corpus.text_columns]:
                    unknown += int((batch.tokens == tokenizer.unk).sum())
    index = {
        "dtype": dtype,
        "digest": fingerprint([digests[name].hexdigest() for name in names]),
        "unknown": unknown,
        "bytes": {name: (folder / name).stat().st_size for name in digests},
    }
    write_json(folder / "index.json", index)


def _whole(folder: Path) -> bool:
    try:
        sizes = read_json(folder / "index.json")["bytes"]
        return all((folder / name).stat().st_size == size for name, size in sizes.items())
    except (InputError, OSError, KeyError):
        return False


def _map(path: Path, dtype: str) -> np.ndarray:
    if path.stat().st_size == 0:
        return np.zeros(0, dtype)  # An empty file cannot be mapped.
    return np.asarray(np.memmap(path, dtype, "r"))

"""GluonNLP's `.npz` shards of BERT examples.

Their ragged fields are pickled. The pickles are read as inert records, and the arrays are rebuilt
here from their bytes.
"""

import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO, Any, ClassVar

import numpy as np
from numpy.lib import format as npy

from seqmill.data.corpus import Corpus
from seqmill.data.tables.columns import Rows
from seqmill.data.tokenizers.base import Tokenizer
from seqmill.utils.errors import InputError
from seqmill.utils.files import fingerprint
from seqmill.utils.pickles import Record, Unpickler

_FIELDS = ("input_ids", "segment_ids", "masked_lm_positions", "masked_lm_ids", "masked_lm_weights")
_SCALARS = ("next_sentence_labels", "valid_lengths")


@dataclass(frozen=True)
class NpzShards(Corpus):
    """A row's cells are its two texts' ids, unmasked and without markers; and the first text's
    length with the label, which is 1 if the second text is random."""

    ids: tuple[int, ...]  # The model's id for each of the shards'.
    markers: tuple[int, int]  # The model's [CLS] and [SEP].
    is_text: ClassVar[bool] = False

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(super().fingerprint, self.ids, self.markers)

    def encode(
        self, tokenizer: Tokenizer, column: int, cells: list[Any]
    ) -> Sequence[Sequence[int]]:
        return cells

    def _read(self, part: tuple[Path, ...]) -> Rows:
        table = np.array(self.ids)
        for number, row in enumerate(zip(*_read_fields(part[0]), strict=True), 1):
            try:
                yield number, self._restored(table, *map(np.asarray, row))
            except (ValueError, IndexError, TypeError) as error:
                raise InputError(f"{part[0]}:{number}: {error}") from error

    def _restored(self, table: np.ndarray, *row: np.ndarray) -> tuple[Any, ...]:
        ids, segments, positions, originals, weights, label, length = (
            x.astype(np.int64) for x in row
        )
        ids = ids[: length.item()]
        ids[positions[weights > 0]] = originals[weights > 0]
        if not 0 <= ids.min() <= ids.max() < len(table):
            raise ValueError(
                f"has the id {ids.max():,}, and the vocabulary only {len(table):,} pieces"
            )
        ids, second = table[ids], int((segments[: len(ids)] == 0).sum())
        cls, sep = self.markers
        if (ids[0], ids[second - 1], ids[-1]) != (cls, sep, sep) or len(ids) < 3:
            raise ValueError(
                "is not [CLS] A [SEP] B [SEP] in this vocabulary; data.vocabulary names the one "
                "that the shards were made with"
            )
        tokens = [*ids[1 : second - 1].tolist(), *ids[second:-1].tolist()]
        return tokens, [second - 2, int(label.item() != 0)]


def _read_fields(path: Path) -> list[Sequence[Any]]:
    try:
        with zipfile.ZipFile(path) as archive:
            for name in (*_FIELDS, *_SCALARS):
                if f"{name}.npy" not in archive.namelist():
                    raise InputError(f"{path} has no {name}, so it is not a GluonNLP shard")
            fields = [_read_array(archive.open(f"{x}.npy")) for x in (*_FIELDS, *_SCALARS)]
            if len({len(field) for field in fields}) > 1:
                raise ValueError("its fields differ in length")
    except InputError:
        raise
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise InputError(f"{path} is not a whole GluonNLP shard ({error})") from error
    return fields


def _read_array(file: IO[bytes]) -> Any:
    version = npy.read_magic(file)
    header = npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0
    shape, fortran, dtype = header(file)
    if dtype.hasobject:
        return _rebuilt(Unpickler(file, "latin1").load())
    return np.frombuffer(file.read(), dtype).reshape(shape, order="F" if fortran else "C")


def _rebuilt(item: Any) -> Any:
    """Numbers, lists and numeric arrays. An array of objects becomes a list."""
    if isinstance(item, int | float):
        return item
    if isinstance(item, list):
        return [*map(_rebuilt, item)]
    if not isinstance(item, Record) or item.name not in ("scalar", "_reconstruct", "_frombuffer"):
        raise ValueError(f"it holds a {getattr(item, 'name', type(item).__name__)}")
    if item.name == "scalar":
        return _numbers(*item.arguments)[0]
    if item.name == "_frombuffer":
        data, kind, shape = item.arguments[:3]
        return _numbers(kind, data).reshape(shape)
    _, shape, kind, fortran, data = item.state
    if not isinstance(data, list):
        return _numbers(kind, data).reshape(shape, order="F" if fortran else "C")
    items = _rebuilt(data)
    return items if len(shape) == 1 else np.array(items).reshape(shape)


def _numbers(kind: Record, data: Any) -> np.ndarray:
    dtype = np.dtype(str(kind.arguments[0])).newbyteorder(kind.state[1])
    if dtype.kind not in "biuf":
        raise ValueError(f"it holds an array of {dtype}")
    if isinstance(data, Record):  # Protocol 2 spells bytes as a call of `codecs.encode`.
        data = data.arguments[0] if data.arguments else b""
    return np.frombuffer(data.encode("latin1") if isinstance(data, str) else data, dtype)

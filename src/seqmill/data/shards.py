"""GluonNLP's `.npz` shards of BERT examples.

Their ragged fields are pickled. The pickles are read as inert records, and the arrays are rebuilt
here from their bytes.
"""

import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO, Any, ClassVar

import numpy as np
from numpy.lib import format as npy

from seqmill.data.corpus import Corpus, Row
from seqmill.data.matching import KeyedExample, text_key
from seqmill.data.tables.columns import Rows
from seqmill.data.tokenizers.base import Tokenizer
from seqmill.utils.errors import InputError
from seqmill.utils.files import fingerprint
from seqmill.utils.pickles import Record, Unpickler

# A shard has one array of each name, with an entry for each example.
_FIELDS = (
    "input_ids",
    "segment_ids",
    "masked_lm_positions",
    "masked_lm_ids",
    "masked_lm_weights",
    "next_sentence_labels",
    "valid_lengths",
)
# NumPy's pickles call these functions to rebuild scalars and arrays.
_NUMPY_CONSTRUCTORS = ("scalar", "_reconstruct", "_frombuffer")


@dataclass(frozen=True)
class NpzShards(Corpus):
    """A corpus of BERT sentence pairs that GluonNLP has already tokenised.

    A row has two cells. The first holds the ids of both texts, unmasked and without special
    tokens. The second holds the first text's length and the next-sentence label, which is 1 if
    the second text is random.
    """

    model_ids: tuple[int, ...]  # The model's id for each id of the shards' vocabulary.
    cls_and_sep: tuple[int, int]  # The model's ids of [CLS] and [SEP].
    is_text: ClassVar[bool] = False

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the shards and of how their token ids map to the model's."""
        return fingerprint(super().fingerprint, self.model_ids, self.cls_and_sep)

    @property
    def is_readable(self) -> bool:
        """Whether the model's vocabulary is known."""
        return bool(self.model_ids)

    def keyed_units(self) -> Iterator[tuple[list[Row], list[KeyedExample]]]:
        """Yield each row with the keys of its two texts' token ids."""
        for row in self:
            tokens, (first_length, _) = row.cells
            texts = tokens[:first_length], tokens[first_length:]
            yield [row], [KeyedExample(row.line, *(text_key(str(ids or "")) for ids in texts))]

    def encode(
        self, tokenizer: Tokenizer, column: int, cells: list[Any]
    ) -> Sequence[Sequence[int]]:
        """Return the cells unchanged, since they are lists of integers already."""
        return cells

    def _read(self, part: tuple[Path, ...]) -> Rows:
        """Yield a shard's numbered examples in the model's ids, and raise at a malformed one."""
        model_ids = np.array(self.model_ids)
        for number, example in enumerate(zip(*_read_fields(part[0]), strict=True), 1):
            try:
                yield number, self._convert_example(example, model_ids)
            except (ValueError, IndexError, TypeError) as error:
                raise InputError(f"{part[0]}:{number}: {error}") from error

    def _convert_example(self, example: Sequence[Any], model_ids: np.ndarray) -> tuple[Any, ...]:
        """Undo an example's masking and return its two cells. It has a value for each field."""
        ids, segments, masked_positions, masked_ids, masked_weights, label, length = (
            np.asarray(value).astype(np.int64) for value in example
        )
        ids = ids[: length.item()]
        is_masked = masked_weights > 0  # The other entries are padding.
        ids[masked_positions[is_masked]] = masked_ids[is_masked]
        if not 0 <= ids.min() <= ids.max() < len(model_ids):
            raise ValueError(
                f"has the id {ids.max():,}, and the vocabulary only {len(model_ids):,} pieces"
            )
        ids = model_ids[ids]
        second_start = int((segments[: len(ids)] == 0).sum())
        cls, sep = self.cls_and_sep
        if (ids[0], ids[second_start - 1], ids[-1]) != (cls, sep, sep) or len(ids) < 3:
            raise ValueError(
                "is not [CLS] A [SEP] B [SEP] in this vocabulary; data.vocabulary names the one "
                "that the shards were made with"
            )
        tokens = ids[1 : second_start - 1].tolist() + ids[second_start:-1].tolist()
        first_length = second_start - 2
        return tokens, [first_length, int(label.item() != 0)]


def _read_fields(path: Path) -> list[Sequence[Any]]:
    """Return a shard's arrays in the order of `_FIELDS`, or raise if it is damaged."""
    try:
        with zipfile.ZipFile(path) as archive:
            for name in _FIELDS:
                if f"{name}.npy" not in archive.namelist():
                    raise InputError(f"{path} has no {name}, so it is not a GluonNLP shard")
            fields = [_read_array(archive.open(f"{name}.npy")) for name in _FIELDS]
            if len({len(field) for field in fields}) > 1:
                raise ValueError("its fields differ in length")
    except InputError:
        raise
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise InputError(f"{path} is not a whole GluonNLP shard ({error})") from error
    return fields


def _read_array(file: IO[bytes]) -> Any:
    """Read a `.npy` file without running any pickled code. A ragged array becomes a list."""
    version = npy.read_magic(file)
    read_header = npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0
    shape, fortran_order, dtype = read_header(file)
    if dtype.hasobject:
        return _rebuild(Unpickler(file, "latin1").load())
    return np.frombuffer(file.read(), dtype).reshape(shape, order="F" if fortran_order else "C")


def _rebuild(item: Any) -> Any:
    """Turn inert pickle records into numbers, lists and numeric arrays, or raise a ValueError.

    A one-dimensional array of objects becomes a list.
    """
    if isinstance(item, int | float):
        return item
    if isinstance(item, list):
        return list(map(_rebuild, item))
    if not isinstance(item, Record) or item.name not in _NUMPY_CONSTRUCTORS:
        raise ValueError(f"it holds a {getattr(item, 'name', type(item).__name__)}")
    if item.name == "scalar":
        return _decode_numbers(*item.arguments)[0]
    if item.name == "_frombuffer":
        data, dtype_record, shape = item.arguments[:3]
        return _decode_numbers(dtype_record, data).reshape(shape)
    _, shape, dtype_record, fortran_order, data = item.state
    if not isinstance(data, list):
        numbers = _decode_numbers(dtype_record, data)
        return numbers.reshape(shape, order="F" if fortran_order else "C")
    elements = _rebuild(data)
    return elements if len(shape) == 1 else np.array(elements).reshape(shape)


def _decode_numbers(dtype_record: Record, data: Any) -> np.ndarray:
    """Read pickled bytes as a flat array of a pickled dtype, and raise unless that is numeric."""
    dtype = np.dtype(str(dtype_record.arguments[0])).newbyteorder(dtype_record.state[1])
    if dtype.kind not in "biuf":
        raise ValueError(f"it holds an array of {dtype}")
    if isinstance(data, Record):  # Protocol 2 spells bytes as a call of `codecs.encode`.
        data = data.arguments[0] if data.arguments else b""
    return np.frombuffer(data.encode("latin1") if isinstance(data, str) else data, dtype)

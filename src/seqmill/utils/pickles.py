"""Reading pickles and what `torch.save` wrote, without importing or calling anything they name.

Every class and function in the pickle becomes an inert record of how it was to be used. Settings
are then read out of those records, and tensors are built from them here, only when asked for.
`torch.load(weights_only=True)` is no help: it refuses the classes that hold fairseq's settings.
"""

import os
import pickle
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from seqmill.utils.errors import InputError

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C  # A file from before PyTorch 1.6 begins with this number.
_DTYPES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}


class Record:
    """An inert stand-in for an object that a pickle would have built, or a call's result.

    Its methods are those that unpickling calls, and they only record what they were given.
    """

    name: ClassVar[str]  # The name of the class or function, without its module.
    arguments: tuple[Any, ...]  # The positional arguments that it was called with.
    entries: dict[Any, Any]  # The items that were set on it or appended to it.
    state: Any = None  # The argument of its `__setstate__`, which is usually its attributes.

    def __new__(cls, *arguments: Any, **_: Any) -> Self:
        record = super().__new__(cls)
        record.arguments = arguments
        record.entries = {}
        return record

    def __call__(self, *_: Any) -> Self:
        return self

    def __setstate__(self, state: Any) -> None:
        """Record the state that the object would have been given."""
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        """Record a dictionary item."""
        self.entries[key] = value

    def append(self, value: Any) -> None:
        """Record a list item, under its index."""
        self.entries[len(self.entries)] = value


class _Storage(NamedTuple):
    """A reference to the block of a checkpoint that holds a tensor's values."""

    key: str
    dtype: torch.dtype
    offset: int  # Old files may hold views of storages.


class Unpickler(pickle.Unpickler):
    """An unpickler that runs no code from the file: each object that it names is a `Record`."""

    def __init__(self, file: IO[bytes], encoding: str = "utf-8") -> None:
        super().__init__(file, encoding=encoding, errors="replace")
        self.dtypes: dict[str, torch.dtype] = {}  # This has each storage's dtype, by its key.

    def find_class(self, module: str, name: str) -> type[Record]:
        """Return a subclass of `Record` with this name, instead of importing anything."""
        return type("Record", (Record,), {"name": name})

    def persistent_load(self, persistent_id: Any) -> Any:
        """Return a `_Storage` for `torch.save`'s reference to one, without reading its values."""
        if persistent_id[0] != "storage":
            return persistent_id[1]  # The legacy format refers to a module's class in this way.
        _, storage_class, key, _device, _size, *view = persistent_id
        self.dtypes[key] = _DTYPES.get(storage_class.name, torch.uint8)
        offset = view[0][1] if view and view[0] else 0
        return _Storage(key, self.dtypes[key], offset)


class TorchFile(NamedTuple):
    """An open file that `torch.save` wrote, whose tensors have not been read yet."""

    content: Any  # The saved object, with a `Record` in place of each tensor or other instance.
    read: Callable[[str], bytes]  # This returns the bytes of the storage with a given key.

    def tensor(self, record: Record) -> Tensor:
        """Read the tensor that a record in `content` stands for."""
        if record.name.startswith("_rebuild_parameter"):
            record = record.arguments[0]
        storage, offset, shape, strides = record.arguments[:4]
        if not all(shape):
            return torch.empty(shape, dtype=storage.dtype)
        values = torch.frombuffer(bytearray(self.read(storage.key)), dtype=storage.dtype)
        return values.as_strided(shape, strides, storage.offset + offset)


def is_tensor(item: object) -> bool:
    """Return whether an unpickled item is the record of a tensor or a parameter."""
    return isinstance(item, Record) and item.name.startswith(("_rebuild_tensor", "_rebuild_param"))


def unwrapped(item: Any) -> Any:
    """Return the dictionary or value in a container's record, without unwrapping its items."""
    if not isinstance(item, Record) or is_tensor(item):
        return item
    if item.name == "OrderedDict":
        return dict(*item.arguments) | item.entries
    if isinstance(item.state, dict):
        # This is one of omegaconf's containers or leaves, or else a Namespace or a dataclass.
        return unwrapped(item.state.get("_content", item.state.get("_val", item.state)))
    return item.entries or None


@contextmanager
def open_saved(path: Path) -> Iterator[TorchFile]:
    """Open a file that `torch.save` wrote, in either of its formats.

    Any error inside this context is put down to the file, and becomes an `InputError`.
    """
    try:
        with path.open("rb") as file:
            is_zip = file.read(2) == b"PK"
            file.seek(0)
            yield _read_zip_format(file) if is_zip else _read_legacy_format(file)
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise InputError(f"{path} is not a whole PyTorch checkpoint ({error})") from error


def _read_zip_format(file: IO[bytes]) -> TorchFile:
    """Read the format of PyTorch 1.6 and later: a zip of one pickle and the storages."""
    archive = zipfile.ZipFile(file)
    root = archive.namelist()[0].partition("/")[0]
    content = Unpickler(archive.open(f"{root}/data.pkl")).load()
    return TorchFile(content, lambda key: archive.read(f"{root}/data/{key}"))


def _read_legacy_format(file: IO[bytes]) -> TorchFile:
    """Read the format before PyTorch 1.6: five pickles, and then each storage after its length."""
    if Unpickler(file).load() != _LEGACY_MAGIC:
        raise ValueError("it does not begin as one does")
    _protocol_version = Unpickler(file).load()
    _system_info = Unpickler(file).load()
    unpickler = Unpickler(file)
    content = unpickler.load()
    storage_keys = Unpickler(file).load()
    extents = {}
    for key in storage_keys:
        size = int.from_bytes(file.read(8), "little") * unpickler.dtypes[key].itemsize
        extents[key] = (file.tell(), size)
        file.seek(size, os.SEEK_CUR)

    def read(key: str) -> bytes:
        """Return the bytes of the storage with this key."""
        start, size = extents[key]
        file.seek(start)
        return file.read(size)

    return TorchFile(content, read)

"""Reading pickles and what `torch.save` wrote, without importing or calling anything they name.

Every class and function in the pickle becomes an inert record of how it was to be used. Settings
are then read out of those records, and tensors are built from them by us, only when asked for.
`torch.load(weights_only=True)` is no help: it refuses the classes that hold fairseq's settings.
"""

import pickle
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from seqmill.utils.errors import InputError

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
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
    """Stands for an instance of a foreign class, or for the result of a foreign call."""

    name: ClassVar[str]
    arguments: tuple[Any, ...]
    entries: dict[Any, Any]
    state: Any = None

    def __new__(cls, *arguments: Any, **_: Any) -> Self:
        record = super().__new__(cls)
        record.arguments, record.entries = arguments, {}
        return record

    def __call__(self, *_: Any) -> Self:
        return self

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def append(self, value: Any) -> None:
        self.entries[len(self.entries)] = value


class _Storage(NamedTuple):
    key: str
    dtype: torch.dtype
    offset: int  # Old files may hold views of storages.


class Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], encoding: str = "utf-8") -> None:
        super().__init__(file, encoding=encoding, errors="replace")
        self.dtypes: dict[str, torch.dtype] = {}

    def find_class(self, module: str, name: str) -> type[Record]:
        return type("Foreign", (Record,), {"name": name})

    def persistent_load(self, saved: Any) -> Any:
        if saved[0] != "storage":
            return saved[1]
        _, kind, key, _, _, *view = saved
        self.dtypes[key] = _DTYPES.get(kind.name, torch.uint8)
        return _Storage(key, self.dtypes[key], view[0][1] if view and view[0] else 0)


class Saved(NamedTuple):
    content: Any
    read: Callable[[str], bytes]  # A storage, by its key.

    def tensor(self, record: Record) -> Tensor:
        if record.name.startswith("_rebuild_parameter"):
            record = record.arguments[0]
        storage, offset, shape, strides = record.arguments[:4]
        if not all(shape):
            return torch.empty(shape, dtype=storage.dtype)
        values = torch.frombuffer(bytearray(self.read(storage.key)), dtype=storage.dtype)
        return values.as_strided(shape, strides, storage.offset + offset)


def is_tensor(item: Any) -> bool:
    return isinstance(item, Record) and item.name.startswith(("_rebuild_tensor", "_rebuild_param"))


def unwrapped(item: Any) -> Any:
    """The dictionary or value that a record of a container holds. Its items stay as they are."""
    if not isinstance(item, Record) or is_tensor(item):
        return item
    if item.name == "OrderedDict":
        return dict(*item.arguments) | item.entries
    if isinstance(item.state, dict):
        # omegaconf's containers and leaves, or else a Namespace or a dataclass.
        return unwrapped(item.state.get("_content", item.state.get("_val", item.state)))
    return item.entries or None


@contextmanager
def open_saved(path: Path) -> Iterator[Saved]:
    """Anything that goes wrong meanwhile with the file's structure becomes an `InputError`."""
    try:
        with path.open("rb") as file:
            zipped = file.read(2) == b"PK"
            file.seek(0)
            yield _from_zip(file) if zipped else _from_stream(file)
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise InputError(f"{path} is not a whole PyTorch checkpoint ({error})") from error


def _from_zip(file: IO[bytes]) -> Saved:
    archive = zipfile.ZipFile(file)
    root = archive.namelist()[0].partition("/")[0]
    content = Unpickler(archive.open(f"{root}/data.pkl")).load()
    return Saved(content, lambda key: archive.read(f"{root}/data/{key}"))


def _from_stream(file: IO[bytes]) -> Saved:
    """The format before PyTorch 1.6: five pickles, and then each storage after its length."""
    if Unpickler(file).load() != _LEGACY_MAGIC:
        raise ValueError("it does not begin as one does")
    _, _, content = ((reader := Unpickler(file)).load() for _ in range(3))
    places = {}
    for key in Unpickler(file).load():
        size = int.from_bytes(file.read(8), "little") * reader.dtypes[key].itemsize
        places[key] = (file.tell(), size)
        file.seek(size, 1)

    def read(key: str) -> bytes:
        file.seek(places[key][0])
        return file.read(places[key][1])

    return Saved(content, read)

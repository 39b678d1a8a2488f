"""Writing files so that a crash leaves the old state or the new one, never a mixture."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from seqmill.utils.errors import InputError

_PARTIAL = ".partial-"


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a free name beside `path`; the file or folder made there then becomes `path`.

    A file replaces an older one. A folder must be new.
    """
    tmp_path = _draft_name(path)
    try:
        yield tmp_path
        for item in [*tmp_path.iterdir(), tmp_path] if tmp_path.is_dir() else [tmp_path]:
            _sync(item)
        os.replace(tmp_path, path)
        _sync(path.parent)
    finally:
        _remove(tmp_path)


def check_new_folder(path: Path) -> None:
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise InputError(f"--out {path} exists already; name a new or empty folder")


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yield an empty folder, which becomes `path` once it is filled without an error."""
    check_new_folder(path)
    with ExitStack() as stack:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            tmp_path = stack.enter_context(atomic_write(path.resolve()))
            tmp_path.mkdir()
        except OSError as error:
            raise InputError(f"--out {path} cannot be written: {error.strerror}") from error
        yield tmp_path


def discard(path: Path) -> None:
    """Delete a folder without ever leaving a part of it under its own name."""
    tmp_path = _draft_name(path)
    os.replace(path, tmp_path)
    _remove(tmp_path)


def remove_temporaries(folder: Path) -> None:
    """Delete the drafts that a killed process left in a folder that is ours alone."""
    for tmp_path in folder.glob(f"{_PARTIAL}*"):
        _remove(tmp_path)


def is_temporary(path: Path) -> bool:
    return path.name.startswith(_PARTIAL)


def write_json(path: Path, content: Any, indent: int = 2) -> None:
    path.write_text(json.dumps(content, indent=indent) + "\n", encoding="utf-8")


def read_json(path: Path) -> dict[str, Any]:
    """The JSON object in a file."""
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} does not hold a JSON object")
    return content


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def fingerprint(*parts: Any) -> str:
    """A short name that changes whenever one of the JSON-serialisable parts does."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:24]


def _draft_name(path: Path) -> Path:
    return path.with_name(f"{_PARTIAL}{uuid.uuid4().hex[:12]}")


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def _sync(path: Path) -> None:
    if path.is_dir() and os.name == "nt":
        return  # Windows cannot open a folder.
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)

"""Making sure that a folder's name still leads to the folder that this process took over.

A lock stays with a folder that is moved or deleted, while its name is free for another process to
take. So the owner also leaves a random token in the folder, and reads it back before each change.
"""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from seqmill.utils.errors import FolderLostError

OWNER_FILE = ".seqmill-owner"
_token_by_folder: dict[Path, bytes] = {}


@contextmanager
def owning(folder: Path) -> Iterator[None]:
    """Make `check_owned` guard every path in a folder, which the caller has locked.

    An `OSError` that comes of losing the folder is raised as a `FolderLostError`.
    """
    token = uuid.uuid4().hex.encode()
    (folder / OWNER_FILE).write_bytes(token)
    _token_by_folder[folder] = token
    try:
        yield
    except OSError:
        check_owned(folder)
        raise
    finally:
        if _token_by_folder.get(folder) == token:
            del _token_by_folder[folder]
        with suppress(OSError):
            if _holds_token(folder, token):
                (folder / OWNER_FILE).unlink()


def check_owned(path: Path) -> None:
    """Raise if `path` lies in a folder that this process was `owning`, and has lost."""
    for folder, token in list(_token_by_folder.items()):
        if path.is_relative_to(folder) and not _holds_token(folder, token):
            raise FolderLostError(
                f"{folder} was moved, deleted or taken over while this command was using it, so "
                "nothing more was written there; a run that was moved resumes from its last "
                "checkpoint if out names its new place"
            )


def _holds_token(folder: Path, token: bytes) -> bool:
    """Return whether the folder that has this name at present holds this owner's token."""
    try:
        return (folder / OWNER_FILE).read_bytes() == token
    except (FileNotFoundError, NotADirectoryError):
        return False

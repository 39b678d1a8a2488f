"""Noticing that a data file was rewritten between two passes over it, or during one.

A cache entry is named after the checksums of its files, and is built by later passes. Those must
read the same bytes, or the entry would hold other data than its name says.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from seqmill.utils.errors import InputError
from seqmill.utils.files import checksum


class FileWatch:
    """The state in which some files were first found, which they must keep."""

    def __init__(self) -> None:
        self._stamps: dict[Path, tuple[int, ...]] = {}

    def checksum(self, path: Path) -> str:
        """Return the SHA-256 of a file, which any later `reading` of it is then held to."""
        try:
            with self.reading([path]):
                return checksum(path)
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from error

    @contextmanager
    def reading(self, paths: Sequence[Path]) -> Iterator[None]:
        """Raise if one of these files has been written or replaced, before or inside the block."""
        self._check(paths)
        try:
            yield
        except InputError:
            self._check(paths)  # A half-written file looks malformed, which would mislead.
            raise
        self._check(paths)

    def _check(self, paths: Sequence[Path]) -> None:
        """Note the state of each new file, and raise if that of a known one differs."""
        for path in paths:
            try:
                status = path.stat()
            except OSError as error:
                raise InputError(f"cannot read {path}: {error.strerror}") from error
            # No program can set ctime back, so this also shows a change that was undone.
            stamp = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
            if self._stamps.setdefault(path, stamp) != stamp:
                raise InputError(
                    f"{path} changed while it was being read; give the command again once "
                    "nothing is writing to it"
                )

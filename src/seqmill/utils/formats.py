"""Versioned file formats, which are brought up to date as they are read."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from seqmill.utils.errors import InputError
from seqmill.utils.escaping import quoted

Content = dict[str, Any]
Migration = Callable[[Content], Content]


class StoredFormat:
    """The history of one kind of file: a migration from format 1 to 2, from 2 to 3, and so on.

    A migration returns new content, and leaves its argument and the file as they are.
    """

    def __init__(self, *migrations: Migration) -> None:
        self._migrations = migrations
        self.version = len(migrations) + 1  # The format that this release writes.

    def check(self, version: object, path: Path) -> int:
        """Return the format version that the file at `path` states, or raise if it is unknown."""
        if type(version) is not int or not 1 <= version <= self.version:
            raise InputError(
                f"{path} has format {quoted(version)} and this seqmill reads format "
                f"{self.version}; upgrade seqmill"
            )
        return version

    def migrate(self, content: Content, version: int) -> Content:
        """Return content of format `version` as this release would have written it."""
        for migration in self._migrations[version - 1 :]:
            content = migration(content)
        return content

    def upgrade(self, content: Content, path: Path) -> Content:
        """Check and migrate the content of a JSON file that states its own `format`."""
        version = self.check(content.get("format"), path)
        return self.migrate(content, version) | {"format": self.version}

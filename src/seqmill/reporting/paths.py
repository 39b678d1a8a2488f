"""Taking absolute paths out of a report, which is made to be passed on."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import PurePath

import yaml

from seqmill.recipe.sources import SafeLoader

# This matches the folders at the start of an absolute path in a message, on any system.
_LEADING_FOLDERS = re.compile(r"(?<![^\s='\"(])(?:[A-Za-z]:\\|/)(?:[^\s/\\]+[/\\])+")


class ShortNames:
    """For each of some absolute paths, its shortest ending that no other of them has."""

    def __init__(self, texts: Iterable[str]) -> None:
        """Take the absolute paths among `texts`, and pass over the rest."""
        parts_by_path = {
            text: PurePath(text).parts[1:] for text in texts if PurePath(text).is_absolute()
        }
        distinct = set(parts_by_path.values())
        endings = Counter(parts[start:] for parts in distinct for start in range(len(parts)))
        self._names: dict[str, str] = {}
        for path, parts in parts_by_path.items():
            shortest_first = (parts[start:] for start in reversed(range(len(parts))))
            ending = next((ending for ending in shortest_first if endings[ending] == 1), parts)
            if ending:
                self._names[path] = "/".join(ending)

    def of(self, text: str) -> str:
        """Return the short name of one of the paths, or any other text as it is."""
        return self._names.get(text, text)

    def in_message(self, message: str) -> str:
        """Return a message with the paths' short names, and with no folders before other files."""
        for path in sorted(self._names, key=len, reverse=True):
            message = message.replace(path, self._names[path])
        return _LEADING_FOLDERS.sub("", message)

    def in_yaml(self, text: str) -> str:
        """Return a YAML text with the paths' short names, and with its comments kept."""
        # Going from the end leaves the earlier offsets true.
        for scalar in reversed(list(yaml_scalars(text))):
            if scalar.value in self._names:
                name = self._names[scalar.value]
                text = text[: scalar.start_mark.index] + name + text[scalar.end_mark.index :]
        return text


def yaml_scalars(text: str) -> Iterator[yaml.ScalarToken]:
    """Yield each key and each plain value of a YAML text, in order."""
    for token in yaml.scan(text, SafeLoader):
        if isinstance(token, yaml.ScalarToken):
            yield token

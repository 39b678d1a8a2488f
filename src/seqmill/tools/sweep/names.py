"""Naming a run's folder after its values, in a way that every file system and shell can take."""

import os
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import count

import regex

from seqmill.reporting.paths import ShortNames
from seqmill.reporting.summary import as_typed

_UNSAFE = regex.compile(r"[^\p{L}\p{M}\p{N}_.+-]+")
_VALUE_CHARACTERS = 40
_NAME_BYTES = 200  # File systems allow 255, and a log's name is a little longer than its run's.


def folder_names(
    values: Sequence[Mapping[str, str]], taken: Collection[str], wanted: Iterable[int]
) -> dict[int, str]:
    """Return new names, such as `optim.lr=0.001,seed=2`, given the varied values of every run.

    Only the runs at the `wanted` indices get one. A path is named by as little of its end as tells
    it from the others. A name that could be taken for another, if only where case does not count,
    ends in `~2`, `~3` and so on.
    """
    endings = ShortNames(_as_absolute(value) for run in values for value in run.values())
    folded = set(map(_fold, taken))
    names = {}
    for index in wanted:
        parts = []
        for key, value in values[index].items():
            ending = _spell(endings.of(_as_absolute(value)))[-_VALUE_CHARACTERS:]
            parts.append(f"{_spell(as_typed(key))[-_VALUE_CHARACTERS:]}={ending}")
        # Windows drops a final dot.
        stem = ",".join(parts).encode()[:_NAME_BYTES].decode(errors="ignore").rstrip(".,")
        candidates = (stem if number == 1 else f"{stem}~{number}" for number in count(1))
        names[index] = next(name for name in candidates if _fold(name) not in folded)
        folded.add(_fold(names[index]))
    return names


def _as_absolute(value: str) -> str:
    """Return a value as an absolute path, so that any folders before its last part can be cut."""
    return os.path.join(os.path.abspath(os.sep), value)


def _spell(text: str) -> str:
    """Return a text's letters and digits, in any script, with `+` between the items of a list."""
    text = unicodedata.normalize("NFC", text).replace(",", "+")
    return _UNSAFE.sub("_", text).strip("_") or "_"


def _fold(name: str) -> str:
    """Return what two names share if any file system could take them for one."""
    return unicodedata.normalize("NFKD", name.upper().casefold())

"""The argument `data` of the Python forms: tables that take the place of a recipe's files."""

import json
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from seqmill.data.tables.given import is_given, labels_file, row_name, table_name
from seqmill.data.tables.objects import json_object, label_text, table_rows
from seqmill.recipe.data import GIVEN_TABLE
from seqmill.recipe.sources import Settings, merged
from seqmill.utils.errors import InputError
from seqmill.utils.escaping import quoted
from seqmill.utils.files import atomic_write, naming_full_disk, user_path
from seqmill.utils.limits import RECORD_CHARACTERS, too_long
from seqmill.utils.temporaries import temporary_path

Tables = Mapping[str, Any]  # Each is under the key of `data.*` that would name its file.

_SPLIT = re.compile(r"(train|valid)(\.[1-9]\d{0,3})?", re.ASCII)
_COLLECTION = re.compile(r"((train|valid)\.[1-9]\d{0,3}\.)?(queries|docs|qrels)", re.ASCII)
_as_json = json.JSONEncoder(ensure_ascii=False).encode


@contextmanager
def with_tables(settings: Settings, data: Tables | None) -> Iterator[Settings]:
    """Yield settings in which the tables of `data` replace files, and are readable meanwhile."""
    if data is None:
        yield settings
        return
    if not isinstance(data, Mapping):
        raise InputError(
            f"data should be a dictionary of splits, as in {{'train': ..., 'valid': ...}}, not "
            f"{type(data).__name__}"
        )
    keys = {key: _recipe_key(key) for key in data}
    scratch = Path(tempfile.gettempdir())
    # A notebook's kernel is often killed, and the next call removes what it has left here.
    with temporary_path(scratch) as folder:
        paths = {key: folder / f"{key}{GIVEN_TABLE}" for key in data}
        with naming_full_disk(scratch):
            folder.mkdir(0o700)
            for key, table in data.items():
                _write_table(table_name(key), table, paths[key])
        yield merged(settings, {keys[key]: str(path) for key, path in paths.items()})


def keep_tables(recipe: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Copy the given tables of a nested recipe into `folder`, and return one that names the copies.

    The new names are relative to the folder's parent, so they are the same in every run.
    """

    def keep(key: str, path: str) -> str:
        """Copy one table and its labels, and return the copy's name."""
        name = _kept_name(key)
        table, copy = user_path(path), folder / name
        if not (copy.exists() and copy.samefile(table)):
            folder.mkdir(exist_ok=True)
            labels_file(copy).unlink(missing_ok=True)
            for source, target in ((table, copy), (labels_file(table), labels_file(copy))):
                if source == table or source.exists():
                    with atomic_write(target) as tmp_path:
                        shutil.copyfile(source, tmp_path)
        return f"{folder.name}/{name}"

    return _with_other_paths(recipe, "", keep)


def find_kept_tables(settings: Settings, folder: Path) -> Settings:
    """Return a run's stored settings with the paths that its tables have in `folder` today."""
    return _with_other_paths(settings, "", lambda key, _: str(folder / _kept_name(key)))


def _kept_name(key: str) -> str:
    """Return the name of a run's copy of the table that a recipe key names."""
    return re.sub(r"^data\.|\.corpora|\.path$", "", key) + GIVEN_TABLE


def _with_other_paths(value: Any, key: str, replace: Callable[[str, str], str]) -> Any:
    """Return settings with `replace(dotted key, path)` in the place of each given table's path."""
    prefix = f"{key}." if key else ""
    if isinstance(value, dict):
        return {name: _with_other_paths(x, f"{prefix}{name}", replace) for name, x in value.items()}
    if isinstance(value, list):
        return [_with_other_paths(x, f"{prefix}{n}", replace) for n, x in enumerate(value, 1)]
    return replace(key, value) if key.startswith("data.") and is_given(value) else value


def _recipe_key(key: object) -> str:
    """Return the recipe key that names the file of one of the tables of `data`."""
    if isinstance(key, str) and _SPLIT.fullmatch(key):
        return f"data.{key}.path"
    if isinstance(key, str) and _COLLECTION.fullmatch(key):
        return f"data.{key}"
    raise InputError(
        f"data has the key {quoted(key)}; pass only the splits that the run reads, as in "
        "data={'train': ..., 'valid': ...}"
    )


def _write_table(name: str, table: Any, path: Path) -> None:
    """Write a table with one JSON object on each line, and any labels of its rows beside it."""
    rows, index = table_rows(name, table)
    # Half a surrogate pair becomes JSON's escape, which is refused only in a column that is read.
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        for number, row in enumerate(rows):
            try:
                line = _as_json(json_object(row))
                if len(line) > RECORD_CHARACTERS:
                    raise ValueError(too_long("it"))
            except ValueError as error:
                label = None if index is None else label_text(index[number])
                raise InputError(f"{row_name(name, number, label)}: {error}") from None
            file.write(line + "\n")
    if not path.stat().st_size:
        raise InputError(f"{name} has no rows")
    if index is not None:
        with labels_file(path).open("w", encoding="utf-8", newline="") as file:
            file.writelines(label_text(label) + "\n" for label in index)

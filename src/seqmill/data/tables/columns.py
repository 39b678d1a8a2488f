"""How a table is to be read, and the choosing of its columns by name, for every format."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, product
from operator import itemgetter
from typing import Any, Literal, NamedTuple

from seqmill.utils.errors import InputError
from seqmill.utils.escaping import quoted

Kind = Literal["text", "csv", "tsv", "json", "parquet", "xlsx"]
Rows = Iterator[tuple[int, tuple[Any, ...]]]  # The line on which each row begins, and its cells.
# What each format yields: a row's line, the names of its columns, and the values under them.
RawRows = Iterator[tuple[int, tuple[str, ...], Sequence[Any]]]
_Place = tuple[int, list[str]]  # A column's index, and the keys that lead into its nested fields.


class Column(NamedTuple):
    """A column that may go by several names, be absent, or hold several texts."""

    # These are in order of preference. The names in an inner tuple are rivals, which must agree.
    names: tuple[str | tuple[str, ...], ...]
    optional: bool = False  # Whether its cells are empty in a table that lacks it.
    many: bool = False  # Whether a cell is a tuple of texts. Otherwise spaces join them.


Columns = Mapping[str, str | Column]  # This maps each field of the task to the file's name for it.


class Keys(NamedTuple):
    """How messages spell the settings that settle a doubt. None is one that cannot be set."""

    encoding: str | None = "data.encoding"
    delimiter: str = "data.delimiter"
    quoted: str = "data.quoted=true"
    unquoted: str = "data.quoted=false"
    format: str | None = "data.format"
    columns: str | None = "data.columns.{field}"
    lenient: str | None = None  # This turns `ReadOptions.strict` off.

    def or_leniently(self, effect: str) -> str:
        """Return the advice that ends a message: what turning `strict` off would do."""
        return f", or set {self.lenient} to {effect}" if self.lenient else ""


class ReadOptions(NamedTuple):
    """How files were saved. What is None follows from each file's ending and header."""

    encoding: str = "utf-8"
    delimiter: str | None = None
    quoted: bool | None = None
    format: Kind | None = None
    keys: Keys = Keys()
    strict: bool = True  # Whether a file that could be read in two ways is refused.
    separator: str | None = None  # This ends a document.


class MissingColumnError(InputError):
    """The error for a table that lacks a column."""


def plain(name: str) -> str:
    """Normalise a column name, ignoring case, spaces, `_`, `-` and invisible characters."""
    return re.sub(r"[\s_\ufeff\u200b-]+", "", name).casefold()


def as_column(column: str | Column) -> Column:
    """Return a column that may have been given by its name alone."""
    return Column((column,)) if isinstance(column, str) else column


def locate(column: Column, names: Sequence[str]) -> list[tuple[_Place, ...]]:
    """Return the rivals for a column among some names, each as the places that it joins."""
    for rank in column.names:
        rivals: list[tuple[_Place, ...]] = []
        for name in [rank] if isinstance(rank, str) else rank:
            parts = [name] if _find(name, names) else name.split(",")
            rivals += product(*(_find(part, names) for part in parts))
        if rivals:
            return rivals
    return []


def missing_fields(columns: Columns, names: Sequence[str]) -> list[str]:
    """Return the required fields that no column of these names supplies."""
    specified = {field: as_column(column) for field, column in columns.items()}
    return [field for field, x in specified.items() if not x.optional and not locate(x, names)]


def missing_error(
    columns: Columns, names: Sequence[str], where: str, keys: Keys, more: str = ""
) -> MissingColumnError:
    """Return the error for a row of `names` that lacks some columns, ending with `more` advice."""
    fields = missing_fields(columns, names) or list(columns)
    ranks = [rank for field in fields for rank in as_column(columns[field]).names]
    wanted = [name for rank in ranks for name in ([rank] if isinstance(rank, str) else rank)]
    advice = "rename the columns"
    if keys.columns:
        settings = " and ".join(keys.columns.format(field=field) for field in fields)
        advice = f"name the columns with {settings}"
    return MissingColumnError(
        f"{where}: has no column {quote(wanted, ' or ')}, only {quote(names)}; {advice}{more}"
    )


class Selection:
    """The places of the wanted columns among the names that some rows of a table have."""

    def __init__(self, columns: Columns, names: Sequence[str], where: str, keys: Keys) -> None:
        """Find the columns, and raise an error that begins with `where` if one is missing."""
        if missing_fields(columns, names):
            raise missing_error(columns, names, where, keys)
        self._names = names
        self._keys = keys
        self._fields = list(columns)
        self._columns = [(x, locate(x, names)) for x in map(as_column, columns.values())]
        # Most columns are just one cell of the row. A missing one is the "" that `cells` appends.
        self._get = None
        places = [list(chain(*rivals)) or [(-1, [])] for _, rivals in self._columns]
        is_simple = all(len(place) == 1 and not place[0][1] for place in places)
        if is_simple and not any(column.many for column, _ in self._columns):
            self._get = itemgetter(*(place[0][0] for place in places), -1)

    def cells(self, values: Sequence[Any]) -> tuple[Any, ...]:
        """Return a row's wanted cells, or raise a ValueError that says what is wrong with one."""
        if self._get:
            cells: tuple[Any, ...] = self._get((*values, ""))[:-1]
            try:
                "".join(cells).encode()
                return cells
            except (TypeError, UnicodeEncodeError):
                pass
        return tuple(self._cell(number, values) for number in range(len(self._columns)))

    def _cell(self, number: int, values: Sequence[Any]) -> Any:
        """Return one wanted cell of a row, and raise if its rivals differ."""
        column, rivals = self._columns[number]
        cells: dict[Any, str] = {}
        for places in rivals or [()]:
            texts, name = [], ""
            for index, keys in places:
                name = ".".join([self._names[index], *keys])
                texts += _texts(_descend(values[index], keys, name), name)
            if not column.many or len(places) > 1:
                texts = [" ".join(texts)]
            cells[tuple(filter(str.strip, texts)) if column.many else texts[0]] = name
        if len(cells) > 1:
            names = quote(list(cells.values()), " and ")
            key = self._keys.columns and self._keys.columns.format(field=self._fields[number])
            advice = f"rename one, or name one exactly with {key}" if key else "rename one"
            raise ValueError(f"the columns {names} compete; {advice}")
        return next(iter(cells))


def _find(name: str, names: Sequence[str]) -> list[_Place]:
    """Return the places called `name`. An exact match wins, and a dotted path comes last."""
    indices = [index for index, other in enumerate(names) if other == name]
    wanted = plain(name)
    indices = indices or [index for index, other in enumerate(names) if plain(other) == wanted]
    if indices or "." not in name:
        return [(index, []) for index in indices]
    first, *keys = name.split(".")
    return [(index, keys) for index, _ in _find(first, names)]


def _descend(value: Any, keys: list[str], name: str) -> Any:
    """Follow keys into nested fields, matching each as a column's name."""
    for key in keys:
        if value is None:
            break
        fields = list(value) if isinstance(value, dict) else []
        places = [(fields.index(key), [])] if key in fields else _find(key, fields)
        if len(places) != 1:
            raise ValueError(f"has no field {quoted(name)}; there it has {quote(fields)}")
        value = value[fields[places[0][0]]]
    return value


def _texts(value: Any, name: str) -> list[str]:
    """Return a value, or each item of a list, as text. Empty ones are left out."""
    texts = []
    for item in value if isinstance(value, list) else [value]:
        if isinstance(item, dict):
            raise ValueError(
                f"{quoted(name)} holds the fields {quote(list(item))}; name one after a dot"
            )
        if isinstance(item, list | tuple | bytes):
            raise ValueError(f"the column {quoted(name)} must be text, not {type(item).__name__}")
        if text := as_text(item):
            texts.append(text)
    try:
        "".join(texts).encode()
    except UnicodeEncodeError:
        raise ValueError(f"the column {quoted(name)} holds half a surrogate pair") from None
    return texts


def as_text(value: object) -> str:
    """Return a single value as text, in which null and NaN are empty."""
    if value is None or value != value:
        return ""
    if type(value) is float and value.is_integer():  # A workbook has no other kind of number.
        return str(int(value))
    return str(value).lower() if isinstance(value, bool) else str(value)


def quote(names: Sequence[str], separator: str = ", ") -> str:
    """Quote the first few names for a message, shortening any that are long."""
    shown = [quoted(name if len(name) <= 30 else name[:27] + "...") for name in names[:12]]
    return separator.join(shown) or "nothing"

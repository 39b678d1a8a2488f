"""Translation memories in TMX, as tables with a row for each unit and a column for each language.

No entity is ever expanded or fetched, and the file is read a piece at a time.
"""

import html
import re
from collections.abc import Iterator
from html.entities import html5
from itertools import chain
from typing import NamedTuple, NoReturn
from xml.parsers import expat

import regex

from seqmill.data.tables.columns import Columns, RawRows, ReadOptions, all_names, as_column, quote
from seqmill.utils.errors import InputError
from seqmill.utils.escaping import quoted, shown
from seqmill.utils.limits import NESTING, RECORD_CHARACTERS, too_long
from seqmill.utils.scripts import has_unspaced_script
from seqmill.utils.text import Source, check_encoding, read_text

_DECLARED_ENCODING = re.compile(r"""\s*<\?xml[^>]*\sencoding\s*=\s*["']([\w.:-]+)["']""")
# These hold the original document's own markup, and not text.
_NATIVE_CODE = frozenset(("bpt", "ept", "it", "ph", "ut"))
_TAG_OR_REFERENCE = re.compile(r"<[^<>]*>|&\w+;|&#[0-9]{1,7};|&#[xX][0-9a-fA-F]{1,6};")
_BLOCK_TAG = re.compile(
    r"</?(?:[bh]r|blockquote|caption|d[dlt]|div|h[1-6]|li|[ou]l|p|pre|section|table|t[dhr])[\s/>]",
    re.IGNORECASE,
)
_PLACEHOLDER = "\0"  # XML cannot hold this character, so it can mark where words may be parted.
# A word may end in a mark or in punctuation, and begin with a bracket or a quotation mark.
_BETWEEN_WORDS = regex.compile(r"(?<=[\w\p{Pe}\p{Pf}\p{Term}])\0+(?=[\p{Ps}\p{Pi}¿¡]*(\w))")
_SIDES = ("source", "target")


class _Unit(NamedTuple):
    """One `<tu>`: the line on which it begins, and its texts by their language's code."""

    line: int
    texts: dict[str, list[str]]


def read(path: Source, columns: Columns, reading: ReadOptions, is_whole: bool) -> RawRows:
    """Yield each unit's wanted languages, and if it is to be whole, all the others too."""
    parser = _Parser(str(path))
    languages = _Languages(str(path), columns, reading)
    pieces = read_text(path, _encoding_of(path, reading), reading.keys.encoding)
    for piece in chain(pieces, [None]):
        for unit in parser.feed(piece):
            row = (unit.texts if is_whole else {}) | languages.choose(unit, parser.source_language)
            values = (texts[0] if len(texts) == 1 else texts or "" for texts in row.values())
            yield unit.line, tuple(row), tuple(values)
    languages.check_all_were_found()


def _encoding_of(path: Source, reading: ReadOptions) -> str:
    """Return the encoding that the user has set, or else the one that the file declares."""
    if reading.encoding != "utf-8":
        return reading.encoding
    declared = _DECLARED_ENCODING.match(next(read_text(path, "latin-1", reading.keys.encoding)))
    # Real UTF-16 has a byte-order mark, and editors that save it as UTF-8 leave the declaration.
    if not declared or declared[1].lower().startswith(("utf", "ucs", "unicode")):
        return reading.encoding
    try:
        return check_encoding(declared[1])
    except ValueError:
        advice = f"set {reading.keys.encoding}" if reading.keys.encoding else "save it as UTF-8"
        problem = f"{quoted(declared[1])} is no known encoding"
        raise InputError(f"{path}:1: {problem}; {advice}") from None


def _plain_code(code: str) -> str:
    """Return a language's code in the one spelling that is compared, as `en-us` for `en_US`."""
    return code.strip().lower().replace("_", "-")


class _Parser:
    """The state of reading one memory's XML."""

    def __init__(self, name: str) -> None:
        self.source_language = ""  # The first that the header or a unit names holds for all.
        self._name = name
        self._open_tags: list[str] = []
        self._finished: list[_Unit] = []
        self._unit: _Unit | None = None
        self._language = ""
        self._segment: list[str] | None = None
        self._code: list[str] = []  # The text of the native code that is open.
        self._pending_size = 0  # This many characters have come since the last unit ended.
        self._expat = expat.ParserCreate()
        self._expat.buffer_text = True
        self._expat.StartElementHandler = self._start
        self._expat.EndElementHandler = self._end
        self._expat.CharacterDataHandler = self._add_text
        self._expat.EntityDeclHandler = self._expat.SkippedEntityHandler = self._refuse_entity

    def feed(self, piece: str | None) -> Iterator[_Unit]:
        """Yield the units that a piece of the text completes. None marks the end of the file."""
        try:
            self._expat.Parse(piece or "", piece is None)
        except expat.ExpatError as error:
            reason = "the file ends too soon" if piece is None else expat.ErrorString(error.code)
            raise InputError(f"{self._name}:{error.lineno}: not valid XML ({reason})") from None
        self._pending_size = 0 if self._finished else self._pending_size + len(piece or "")
        if self._pending_size > RECORD_CHARACTERS:
            self._refuse(too_long("a unit"))
        yield from self._finished
        self._finished.clear()

    def _start(self, tag: str, attributes: dict[str, str]) -> None:
        """Note an opening tag."""
        if not self._open_tags and tag != "tmx":
            self._refuse(f"is not a translation memory: it begins with <{shown(tag)}>, not <tmx>")
        if len(self._open_tags) >= NESTING:
            self._refuse(f"is nested over the limit of {NESTING} levels")
        parent = self._open_tags[-1] if self._open_tags else ""
        self._open_tags.append(tag)
        if self._segment is not None:
            return
        if tag in ("header", "tu") and not self.source_language:
            self.source_language = _plain_code(attributes.get("srclang", "")).replace("*all*", "")
        if tag == "tu" and self._unit is None:
            self._unit = _Unit(self._expat.CurrentLineNumber, {})
        elif tag == "tuv" and parent == "tu":
            # Before version 1.3, the attribute was `lang`.
            self._language = _plain_code(attributes.get("xml:lang") or attributes.get("lang", ""))
            if not self._language:
                self._refuse("<tuv> has no xml:lang")
        elif tag == "seg" and parent == "tuv":
            self._segment = []
        elif tag in ("tu", "tuv", "seg"):
            self._refuse(f"<{tag}> cannot stand inside <{shown(parent)}>")

    def _end(self, tag: str) -> None:
        """Note a closing tag, which may complete a segment or a unit."""
        self._open_tags.pop()
        if self._unit is None:
            return
        if self._segment is None and tag == "tu":
            self._finished.append(self._unit)
            self._unit = None
        elif self._segment is not None and "seg" not in self._open_tags:
            text = _without_placeholders("".join(self._segment))
            self._unit.texts.setdefault(self._language, []).append(text)
            self._segment = None
        elif self._segment is not None and tag in _NATIVE_CODE and not self._is_in_code():
            self._segment.append(_text_of_code(tag, "".join(self._code)))
            self._code.clear()

    def _add_text(self, text: str) -> None:
        """Keep the text that lies in a segment, and apart from it that of native code."""
        if self._segment is not None:
            (self._code if self._is_in_code() else self._segment).append(text)

    def _is_in_code(self) -> bool:
        """Return whether the parser is inside native code."""
        return not _NATIVE_CODE.isdisjoint(self._open_tags)

    def _refuse_entity(self, name: str, *_: object) -> NoReturn:
        """Raise at an entity that is not one of XML's own five."""
        self._refuse(f"has the entity {quoted(name)}, and none is expanded; write its text instead")

    def _refuse(self, problem: str) -> NoReturn:
        """Raise an error that names the present line."""
        raise InputError(f"{self._name}:{self._expat.CurrentLineNumber}: {problem}")


def _text_of_code(tag: str, code: str) -> str:
    """Return what native code leaves in its segment: characters, a placeholder or nothing."""
    if any(map(_character_of, _TAG_OR_REFERENCE.findall(code))) and _is_only_markup(code):
        return _TAG_OR_REFERENCE.sub(
            lambda x: _PLACEHOLDER if _BLOCK_TAG.match(x[0]) else _character_of(x[0]), code
        )
    return _PLACEHOLDER if tag == "ph" or _BLOCK_TAG.search(code) else ""


def _is_only_markup(code: str) -> bool:
    """Return whether native code has nothing but tags, references and spaces."""
    return not _TAG_OR_REFERENCE.sub("", code).strip()


def _character_of(markup: str) -> str:
    """Return what a reference such as `&rsquo;` stands for, or "" for any other markup."""
    if markup.startswith("&#"):
        return html.unescape(markup).replace("\N{REPLACEMENT CHARACTER}", "")
    return html5.get(markup[1:], "")  # `html.unescape` would find `&copy` in `&copyright;`.


def _without_placeholders(text: str) -> str:
    """Drop a segment's placeholders. One that alone parts two words, as `<br>` may, is a space."""

    def gap(match: regex.Match[str]) -> str:
        """Return a space, unless the script has none."""
        return "" if has_unspaced_script(match[1]) else " "

    return _BETWEEN_WORDS.sub(gap, text).replace(_PLACEHOLDER, "") if _PLACEHOLDER in text else text


class _Languages:
    """The choice of a language for each wanted column, which all of a memory's units must fit."""

    def __init__(self, name: str, columns: Columns, reading: ReadOptions) -> None:
        self._name, self._keys = name, reading.keys
        self._columns = {field: as_column(column) for field, column in columns.items()}
        self._names = {field: all_names(column) for field, column in self._columns.items()}
        self._codes_met: dict[str, None] = {}
        self._found: set[str] = set()  # These fields have had a text in some unit.
        self._implied: dict[str, str] = {}  # The language of a field that names none.
        self._chosen: dict[tuple[str, ...], dict[str, str]] = {}  # By the codes of a unit.

    def choose(self, unit: _Unit, source_language: str) -> dict[str, list[str]]:
        """Return a unit's texts under the wanted columns' names. A language that it lacks has none.

        `source_language` is the one that the memory names, if it names one.
        """
        codes = tuple(unit.texts)
        if codes not in self._chosen:
            self._codes_met |= dict.fromkeys(codes)
            self._chosen[codes] = {
                field: self._code_of(field, unit, source_language) for field in self._columns
            }
            self._found |= {field for field, code in self._chosen[codes].items() if code}
        row = {}
        for field, code in self._chosen[codes].items():
            row[self._names[field][0]] = texts = unit.texts.get(code, [])
            if len(texts) > 1 and not self._columns[field].many:
                problem = f"has {len(texts)} texts in {quoted(code)}; keep one"
                raise InputError(f"{self._name}:{unit.line}: the unit {problem}")
        return row

    def check_all_were_found(self) -> None:
        """Raise if the memory has units, and none of them has the language of a wanted column."""
        for field, column in self._columns.items():
            if self._codes_met and field not in self._found and not column.optional:
                wanted, met = quote(self._names[field], " or "), quote(list(self._codes_met))
                raise self._error(self._name, f"has no language {wanted}, only {met}", field)

    def _code_of(self, field: str, unit: _Unit, source_language: str) -> str:
        """Return the code under which a unit has a field's text, or "" if it has none."""
        where = f"{self._name}:{unit.line}"
        for name in map(_plain_code, self._names[field]):
            if name in _SIDES:
                codes = self._codes_of_side(field, name, unit, source_language)
            else:
                codes = _matching(name, unit)
            if len(codes) > 1:
                raise self._error(where, f"the languages {quote(codes, ' and ')} compete", field)
            if codes:
                return codes[0]
        return ""

    def _codes_of_side(self, field: str, side: str, unit: _Unit, source_language: str) -> list[str]:
        """Return the languages that may be the `source` or the `target` of a unit.

        The source is the memory's, unless another column has that. Otherwise a side is the one
        language that is left, which must be the same throughout.
        """
        others = [_plain_code(x) for key in self._names if key != field for x in self._names[key]]
        named = [name for name in others if name not in _SIDES]
        taken = {code for name in named for code in _matching(name, unit)}
        if source_language and not any(_covers(name, source_language) for name in named):
            sources = _matching(source_language, unit) or _matching(_bare(source_language), unit)
            if side == "source":
                return sources
            if "source" in others or not named:
                taken.update(sources)
        left = [code for code in unit.texts if code not in taken]
        if len(left) != 1:
            return left
        implied = self._implied.setdefault(field, left[0])
        return left if implied == left[0] else [implied, *left]

    def _error(self, where: str, problem: str, field: str) -> InputError:
        """Return the error for a column whose language is in doubt."""
        key = self._keys.columns
        advice = f"; choose one with {key.format(field=field)}" if key else ""
        return InputError(f"{where}: {problem}{advice}")


def _bare(code: str) -> str:
    """Return a language's code without its region or script."""
    return code.partition("-")[0]


def _covers(wanted: str, code: str) -> bool:
    """Return whether a code is the wanted one or narrows it, as `en-us` does `en`."""
    return f"{code}-".startswith(f"{wanted}-")


def _matching(wanted: str, unit: _Unit) -> list[str]:
    """Return the code that is wanted if a unit has it, and otherwise those that narrow it."""
    return [wanted] if wanted in unit.texts else [x for x in unit.texts if _covers(wanted, x)]

"""Splitting the lines of CSV or TSV into cells, in one dialect."""

import csv
import re
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from seqmill.data.tables.columns import Keys, ReadOptions
from seqmill.utils.errors import InputError
from seqmill.utils.limits import RECORD_CHARACTERS, too_long

Line = tuple[int, list[str]]  # The line on which a row begins, and all of its cells.
_Lines = Iterable[tuple[int, str]]
_Rows = Iterator[tuple[int, list[str], str]]  # Each has its line, its cells, and its whole text.
_CR = "\ud801"  # No text holds this. It takes a bare CR through `csv`, which would end a row there.
_MOST_TRUSTED_LINES = 9
_ROW_LIKE_SHARE = 0.9  # A cell looks like rows if this share of its lines do.
_QUOTED_CELL = re.compile(r'"[^"]*+(?:""[^"]*+)*+("?)')


class Dialect(NamedTuple):
    """The way in which a file separates and quotes its cells."""

    delimiter: str
    quoted: bool  # Whether quotation marks enclose cells, as in CSV. Otherwise they are text.
    spaced: bool = False  # Whether a space follows each delimiter.
    may_shift: bool = False  # Whether a row that left off its last cell could hide a cell too many.

    def preview(self, lines: list[str]) -> list[Line]:
        """Return the rows with any text in a file's first lines, however badly they are quoted."""
        texts = (line[: 2**16].replace("\r", " ") + "\n" for line in lines)
        quoting: Literal[0, 3] = csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE
        reader = csv.reader(texts, delimiter=self.delimiter, quoting=quoting)
        rows, line = [], 1
        for cells in reader:
            if "".join(cells).strip():
                rows.append((line, cells))
            line = reader.line_num + 1
        return rows

    def split(self, name: str, lines: _Lines, reading: ReadOptions) -> Iterator[Line]:
        """Return the rows that are not empty. Unless `reading` settles it, a doubt is an error."""
        if self.quoted:
            rows = self._parse(name, lines, reading.keys)
        else:
            rows = ((line, text.split(self.delimiter), text) for line, text in lines)
        if reading.strict and reading.quoted is None:
            check = self._refuse_stray_marks if self.quoted else self._refuse_quoted_cells
            rows = check(name, rows, reading.keys)
        # A table of one column spells an empty cell as two quotation marks.
        return ((line, x) for line, x, text in rows if any(map(str.strip, x)) or text == '""')

    def _parse(self, name: str, lines: _Lines, keys: Keys) -> _Rows:
        """Yield the rows of strict CSV, and raise if one is misquoted or too long."""
        texts: list[str] = []  # These are the lines of the row that is being read.
        start = characters = 0

        def feed() -> Iterator[str]:
            """Yield the lines to the CSV reader, and raise once a row has grown too long."""
            nonlocal start, characters
            for line, text in lines:
                if not texts:
                    start, characters = line, -1
                texts.append(text)
                characters += len(text) + 1
                if characters > RECORD_CHARACTERS:
                    raise InputError(f"{name}:{start}: {too_long('the row')}; is a quote unclosed?")
                yield text.replace("\r", _CR) + "\n"

        delimiter, spaced = self.delimiter, self.spaced
        try:
            for cells in csv.reader(
                feed(), delimiter=delimiter, skipinitialspace=spaced, strict=True
            ):
                text = "\n".join(texts)
                texts.clear()
                yield start, [x.replace(_CR, "\r") for x in cells] if "\r" in text else cells, text
        except csv.Error:
            raise InputError(
                f"{name}:{start}: a cell opens with a quotation mark and does not end with one; "
                f"double the marks inside a cell, or if they are all text set {keys.unquoted}"
            ) from None

    def _refuse_quoted_cells(self, name: str, rows: _Rows, keys: Keys) -> _Rows:
        """Pass unquoted rows through, and raise if their quotation marks may be a spreadsheet's."""
        for row in rows:
            line, cells, text = row
            for match in map(_QUOTED_CELL.fullmatch, cells) if '"' in text else ():
                # With one column, no wrong width would betray a quoted cell of several lines.
                if match and (match[1] or len(cells) == 1):
                    raise InputError(
                        f"{name}:{line}: a cell is in quotation marks; set {keys.quoted} if a "
                        f"spreadsheet or pandas added them, or {keys.unquoted} if they are text"
                    )
            yield row

    def _refuse_stray_marks(self, name: str, rows: _Rows, keys: Keys) -> _Rows:
        """Pass CSV through, and raise if a stray quotation mark or comma explains a row as well.

        A cell whose lines look like rows is trusted if it is short and the file has others like it,
        unless each line has a row's delimiters without the space that prose puts after a comma.
        """
        mark = self.delimiter
        doubted_lines, doubted_start, trusted_lines = 0, 0, 0
        for row in rows:
            line, cells, text = row
            if "\n" in text:
                lines = [x for x in text.split("\n") if x.strip()]
                least = _ROW_LIKE_SHARE * len(lines)
                as_wide_as_rows = sum(x.count(mark) + 1 == len(cells) for x in lines)
                unspaced_marks = [x.count(mark) - x.count(mark + " ") for x in lines]
                unlike_prose = sum(count + 1 >= len(cells) for count in unspaced_marks)
                if len(cells) > 1 and len(lines) > 2 and unlike_prose >= least:
                    doubted_lines, doubted_start, trusted_lines = len(lines), line, 0
                    break
                if len(cells) == 1 and (doubted_lines or trusted_lines):
                    trusted_lines = RECORD_CHARACTERS  # In one column, only a lone one is odd.
                elif as_wide_as_rows < least:
                    trusted_lines = _MOST_TRUSTED_LINES
                elif len(lines) > doubted_lines:
                    doubted_lines, doubted_start = len(lines), line
                    trusted_lines = _MOST_TRUSTED_LINES if len(cells) == 1 else trusted_lines
            elif not trusted_lines and (text.startswith('"') or mark + '"' in text):
                trusted_lines = 2
            for cell in cells if self.may_shift and mark + " " in text else ():
                if cell[:1] == " " != cell[-1] and mark + cell in text:
                    raise InputError(
                        f"{name}:{line}: a space follows a `{mark}`, which may be part of a cell; "
                        f"quote that cell, or if the row is right as it is set {keys.quoted}"
                    )
            yield row
        if doubted_lines > trusted_lines:
            raise InputError(
                f"{name}:{doubted_start}: a quotation mark opens {doubted_lines} lines that look "
                f"like rows; set {keys.unquoted} if it is text, or {keys.quoted} if they are a cell"
            )

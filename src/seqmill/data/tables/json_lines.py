"""What `data.retrieval` still takes from the earlier reader."""

import json
from pathlib import Path

from seqmill.data.tables.columns import Lines, as_text
from seqmill.utils.errors import InputError
from seqmill.utils.text import read_lines


def numbered_lines(path: Path, encoding: str) -> Lines:
    """Return a file's non-blank lines, each with its line number."""
    return (row for row in enumerate(read_lines(path, encoding), 1) if row[1].strip())


def parse_record(line: str, where: str) -> dict[str, object]:
    """Parse a line as one JSON object."""
    try:
        return dict(json.loads(line))
    except (ValueError, TypeError):
        raise InputError(f"{where}: not valid JSON") from None


def read_cell(record: dict[str, object], field: str, name: str, where: str) -> str:
    """Return a record's value as text."""
    return as_text(record[name])

"""Relevance judgements: TREC's `query 0 document grade`, or BEIR's three columns.

A header is optional, except in CSV and Parquet.
"""

import re
from collections.abc import Iterator
from pathlib import Path

from seqmill.data.retrieval.records import read_named_columns
from seqmill.data.tables.json_lines import numbered_lines
from seqmill.utils.errors import InputError

Qrels = dict[str, dict[str, int]]  # Grades, by query id and then by document id.
_QUERY_COLUMNS = ("query_id", "qid", "query", "topic")
_DOCUMENT_COLUMNS = ("corpus_id", "doc_id", "docno", "document", "pid")
_GRADE_COLUMNS = ("score", "grade", "relevance", "rel", "label")
_GRADE = re.compile(r"[+-]?[0-9]{1,9}(\.0*)?")


def is_header(fields: list[str]) -> bool:
    """Return whether a line's first field is one of the usual names for a column of query ids."""
    return fields[0].casefold().replace("-", "_") in _QUERY_COLUMNS


def read_qrels(paths: list[Path], encoding: str) -> Qrels:
    """Return the judgements of some files, and raise if there are none or if two disagree."""
    qrels: Qrels = {}
    for path in paths:
        for number, query, document, grade in _read_judgements(path, encoding):
            if qrels.setdefault(query, {}).setdefault(document, grade) != grade:
                raise InputError(
                    f"{path}:{number}: the document {document} has another grade already for the "
                    f"query {query}"
                )
    if not qrels:
        raise InputError(f"{paths[0]} holds no judgements")
    return qrels


def _read_judgements(path: Path, encoding: str) -> Iterator[tuple[int, str, str, int]]:
    """Yield the line number, query id, document id and grade of each judgement in one file."""
    table = read_named_columns(path, encoding, (_QUERY_COLUMNS, _DOCUMENT_COLUMNS, _GRADE_COLUMNS))
    lines = ((number, line.split()) for number, line in numbered_lines(path, encoding))
    width = 0  # The number of fields in the first judgement, which every other must have too.
    for number, cells in table or lines:
        fields = [cell.strip() for cell in cells]
        has_grade = _GRADE.fullmatch(fields[-1]) is not None
        if is_header(fields) and not has_grade:
            continue
        width = width or len(fields)
        if width not in (3, 4) or len(fields) != width or not has_grade:
            raise InputError(
                f"{path}:{number}: expected `query 0 document grade` or `query document "
                "grade`, with a whole number for the grade"
            )
        yield number, fields[0], fields[-2], int(float(fields[-1]))

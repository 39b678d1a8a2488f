"""Judgements: TREC's `query 0 document grade`, or BEIR's three columns with or without a header.

CSV and Parquet need a header.
"""

import re
from pathlib import Path

from seqmill.data.retrieval.records import named_rows
from seqmill.data.tables.json_lines import numbered_lines
from seqmill.utils.errors import InputError

Qrels = dict[str, dict[str, int]]
_NAMES = (
    ("query_id", "qid", "query", "topic"),
    ("corpus_id", "doc_id", "docno", "document", "pid"),
    ("score", "grade", "relevance", "rel", "label"),
)
_GRADE = re.compile(r"[+-]?[0-9]{1,9}(\.0*)?")


def is_header(fields: list[str]) -> bool:
    return fields[0].casefold().replace("-", "_") in _NAMES[0]


def read_qrels(paths: list[Path], encoding: str) -> Qrels:
    qrels: Qrels = {}
    for path in paths:
        width = 0
        lines = ((number, line.split()) for number, line in numbered_lines(path, encoding))
        for number, cells in named_rows(path, encoding, _NAMES) or lines:
            fields = [cell.strip() for cell in cells]
            if is_header(fields) and not _GRADE.fullmatch(fields[-1]):
                continue
            width = width or len(fields)
            if width not in (3, 4) or len(fields) != width or not _GRADE.fullmatch(fields[-1]):
                raise InputError(
                    f"{path}:{number}: expected `query 0 document grade` or `query document "
                    "grade`, with a whole number for the grade"
                )
            query, document, grade = fields[0], fields[-2], int(float(fields[-1]))
            if qrels.setdefault(query, {}).setdefault(document, grade) != grade:
                raise InputError(
                    f"{path}:{number}: the document {document} has another grade already for the "
                    f"query {query}"
                )
    if not qrels:
        raise InputError(f"{paths[0]} holds no judgements")
    return qrels

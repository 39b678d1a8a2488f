"""Relevance judgements: a table, TREC's `query 0 document grade`, or BEIR's three columns."""

import re
from pathlib import Path

from seqmill.data.retrieval.fields import checked_id, read_fields
from seqmill.data.tables.columns import ReadOptions
from seqmill.data.tables.given import place
from seqmill.utils.errors import InputError
from seqmill.utils.limits import GRADE

Qrels = dict[str, dict[str, int]]  # Grades, by query id and then by document id.
is_number = re.compile(r"[+-]?[0-9.,]+(e[+-]?[0-9]+)?", re.IGNORECASE).fullmatch
_WHOLE_NUMBER = re.compile(r"([+-]?[0-9]{1,18})(\.0*|,00?)?([eE]\+0+)?")
_EXPECTED = (
    "expected `query 0 document grade`, `query document grade`, or a header with query_id, doc_id "
    f"and relevance; a grade is a whole number of at most {GRADE:,}"
)


def whole_number(field: str) -> int | None:
    """Return the integer that a field spells, even as `2.0`, or None if it spells none."""
    return int(match[1]) if (match := _WHOLE_NUMBER.fullmatch(field)) else None


def read_qrels(paths: list[Path], reading: ReadOptions) -> Qrels:
    """Return the judgements of some files, and raise if there are none or if two disagree."""
    qrels: Qrels = {}
    for path in paths:
        names, head, rows = read_fields(path, reading)
        if names and not ({"query", "document"} < set(names) and {"score", "grade"} & set(names)):
            raise InputError(f"{path}: {_EXPECTED}")
        column, last = (1, len(names) - 1) if names else (2, 3) if head and head[0][3:] else (1, 2)
        # Further fields may follow TREC's four, unless they show that the fourth is a run's rank.
        may_go_on = last == 3 and not all(len(x) > 5 and is_number(x[4]) for x in head)
        for number, fields in rows:
            fits = len(fields) == last + 1 or (may_go_on and len(fields) > last)
            grade = whole_number(fields[last]) if fits else None
            if grade is None or abs(grade) > GRADE:
                raise InputError(f"{place(path, number)}: {_EXPECTED}")
            query, document = (checked_id(fields[x], path, number) for x in (0, column))
            if qrels.setdefault(query, {}).setdefault(document, grade) != grade:
                raise InputError(
                    f"{place(path, number)}: the document {document} has another grade already "
                    f"for the query {query}"
                )
    if not qrels:
        raise InputError(f"{paths[0]} holds no judgements")
    return qrels

"""Reading candidates from TREC's or MS MARCO's runs or CEDR's pairs, and writing TREC runs.

Documents are known here by 64-bit hashes of their ids, so that a run of any size is a few arrays.
"""

import hashlib
import math
from array import array
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from seqmill.data.retrieval.qrels import Qrels, is_header
from seqmill.data.sequences import Ids, spans
from seqmill.data.tables.json_lines import numbered_lines
from seqmill.utils.errors import InputError
from seqmill.utils.messages import counted, log
from seqmill.utils.rng import Keys

Ranking = dict[str, dict[str, float]]  # Scores, by query id and then by document id.
# A file's format is known by the number of fields in a line.
_PAIR_FIELDS = 2
_RANK_FIELDS = 3
_RUN_FIELDS = 6
_MOST_JUDGEMENT_FIELDS = 4
_FORMATS = {
    _PAIR_FIELDS: "query document",
    _RANK_FIELDS: "query document rank",
    _RUN_FIELDS: "query Q0 document rank score tag",
}


@dataclass(frozen=True)
class Candidates:
    """The documents that a first stage proposes for some queries, each query's best first."""

    queries: list[str]  # The queries' ids.
    bounds: Ids  # [queries + 1]: the candidates of query n are bounds[n]:bounds[n + 1]
    documents: Keys  # [candidates]: the hashes of the documents' ids
    scores: NDArray[np.float32]  # [candidates]: the first stage's scores

    def span(self, query: int) -> slice:
        """Return the slice of the candidates that belong to the query with this number."""
        return slice(self.bounds[query], self.bounds[query + 1])


class _RunLines(NamedTuple):
    """The lines of some files of candidates, in the order of the files."""

    width: int  # The number of fields in each line.
    queries: list[str]  # The queries' ids, in the order of their first lines.
    owners: NDArray[np.int32]  # [lines]: the number of each line's query
    documents: Keys  # [lines]
    scores: NDArray[np.float32]  # [lines]: a rank is negated, and a pair has zero


def hash_of(name: str) -> int:
    """Return the 64-bit hash by which a document's id is known."""
    return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=8).digest(), "little")


def hashes_of(names: Iterable[str]) -> Keys:
    """Return the hashes of some documents' ids, as an array."""
    return np.fromiter(map(hash_of, names), np.uint64)


def listed_queries(paths: list[Path], encoding: str, qrels: Qrels) -> list[str] | None:
    """Return the query ids in files of ids, texts or judgements, or None if they hold candidates.

    Lines of three fields without a header are judgements only if `qrels` has them all.
    """
    first_line = next((line for _, line in numbered_lines(paths[0], encoding)), "")
    first_fields = first_line.split()
    width = len(first_fields)
    has_texts = first_line.count("\t") == 1 and width > _PAIR_FIELDS
    if not has_texts and width in (_PAIR_FIELDS, _RUN_FIELDS):
        return None
    may_be_ranks = not has_texts and width == _RANK_FIELDS and first_fields[2].casefold() != "score"
    query_ids: dict[str, None] = {}  # A dictionary keeps their order, which a set would not.
    for path, number, fields in _read_fields(paths, encoding):
        if not has_texts and (len(fields) != width or width > _MOST_JUDGEMENT_FIELDS):
            raise InputError(
                f"{path}:{number}: expected `{_FORMATS[_RUN_FIELDS]}`, `{_FORMATS[_PAIR_FIELDS]}`, "
                "a judgement, or a query's id; and the same on every line"
            )
        if may_be_ranks and str(qrels.get(fields[0], {}).get(fields[1])) != fields[2]:
            return None
        query_ids[fields[0]] = None
    if not query_ids:
        raise InputError(f"{paths[0]} holds no queries")
    return list(query_ids)


def read_candidates(paths: list[Path], encoding: str, depth: int | None) -> Candidates:
    """Return each query's `depth` best candidates in a run, without repeats.

    Pairs have no scores, so all of them are kept, in their order.
    """
    width, queries, owners, documents, scores = _parse_run(paths, encoding)
    counts = np.bincount(owners, minlength=len(queries))
    starts = np.cumsum(counts) - counts
    order = np.argsort(owners, kind="stable")  # The loop sorts each query's part of this in place.
    kept = np.zeros_like(counts)
    repeats = 0
    tied_queries = 0
    for query, (start, count) in enumerate(zip(starts.tolist(), counts.tolist(), strict=True)):
        lines = order[start : start + count]
        ranked = lines[np.argsort(-scores[lines], kind="stable")]
        if width == _RANK_FIELDS and (scores[ranked[0]] < -1 or not np.diff(scores[ranked]).all()):
            raise InputError(
                f"{paths[0]}: the third field of the query {queries[query]} is neither its "
                "ranks from 1 nor the grades that the judgements have"
            )
        if width == _RUN_FIELDS and count > 1 and scores[ranked[0]] == scores[ranked[-1]]:
            tied_queries += 1
        _, first_mentions = np.unique(documents[ranked], return_index=True)
        ranked = ranked[np.sort(first_mentions)]
        repeats += count - len(ranked)
        if width == _PAIR_FIELDS:
            scores[ranked] = -np.arange(len(ranked))
        else:
            ranked = ranked[:depth]
        kept[query] = len(ranked)
        lines[: len(ranked)] = ranked
    if repeats:
        log.warning(f"{paths[0]}: {counted(repeats, 'repeated candidate')}, passed over")
    if tied_queries > len(queries) / 2:
        log.warning(f"{paths[0]}: the scores all tie, and the measures ignore its ranks")
    if kept.sum() < len(order):
        order = order[spans(starts, kept)]
    return Candidates(queries, np.cumsum([0, *kept]), documents[order], scores[order])


def first_mention(paths: list[Path], encoding: str, document_hash: int) -> str:
    """Return `file:line: the document ID` for a document's first line in a run, for a message."""
    for path, number, fields in _read_fields(paths, encoding):
        name = fields[_document_field(len(fields))]
        if hash_of(name) == document_hash:
            return f"{path}:{number}: the document {name}"
    raise AssertionError("the document was read from these files")


def trec_order(scores: Mapping[str, float]) -> list[tuple[str, float]]:
    """Sort one query's documents as trec_eval does: by score and then by id, both falling."""
    return sorted(scores.items(), key=lambda item: (item[1], item[0]), reverse=True)


def run_lines(ranking: Ranking, tag: str) -> Iterator[str]:
    """Yield a ranking as the lines of a TREC run, in which `tag` names the system."""
    for query, scores in ranking.items():
        for rank, (document, score) in enumerate(trec_order(scores), 1):
            # Nine digits keep every float32 apart, and those are what trec_eval compares.
            yield f"{query} Q0 {document} {rank} {score:.9g} {tag}\n"


def _parse_run(paths: list[Path], encoding: str) -> _RunLines:
    """Read every line of some files of candidates, and raise at one of another format."""
    query_numbers: dict[str, int] = {}
    owners = array("i")
    documents = array("Q")
    scores = array("f")
    width = 0
    for path, number, fields in _read_fields(paths, encoding):
        width = width or len(fields)
        score = _parse_score(fields) if len(fields) == width else math.nan
        if math.isnan(score):
            raise InputError(f"{path}:{number}: expected `{_FORMATS[width]}`")
        owners.append(query_numbers.setdefault(fields[0], len(query_numbers)))
        documents.append(hash_of(fields[_document_field(width)]))
        scores.append(score)
    return _RunLines(
        width,
        list(query_numbers),
        np.frombuffer(owners, np.int32),
        np.frombuffer(documents, np.uint64),
        np.frombuffer(scores, np.float32),
    )


def _parse_score(fields: list[str]) -> float:
    """Return a line's score, its negated rank, 0 if it has neither, or NaN if it is no number."""
    try:
        if len(fields) == _RUN_FIELDS:
            return float(fields[-2])
        if len(fields) == _RANK_FIELDS:
            return -int(fields[-1])
    except ValueError:
        return math.nan
    return 0.0


def _document_field(width: int) -> int:
    """Return the index of the document's id, in a line of this many fields."""
    return 2 if width == _RUN_FIELDS else 1


def _read_fields(paths: list[Path], encoding: str) -> Iterator[tuple[Path, int, list[str]]]:
    """Yield the file, number and fields of each line, except for a header that begins a file."""
    for path in paths:
        for index, (number, line) in enumerate(numbered_lines(path, encoding)):
            fields = line.split()
            if index > 0 or not is_header(fields):
                yield path, number, fields

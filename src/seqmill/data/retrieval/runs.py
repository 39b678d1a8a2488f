"""Reading candidates from TREC's or MS MARCO's runs or CEDR's pairs, and writing TREC runs.

Documents are known here by 64-bit hashes of their ids, so that a run of any size is a few arrays.
"""

import hashlib
import math
import re
from array import array
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self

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
_RANK = re.compile(r"[0-9]{1,9}(\.0*)?")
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
    are_ranked: bool  # This is false for pairs, whose order says nothing of which are best.

    def span(self, query: int) -> slice:
        """Return the slice of the candidates that belong to the query with this number."""
        return slice(self.bounds[query], self.bounds[query + 1])

    def top(self, depth: int | None) -> Self:
        """Return each query's `depth` best candidates, or all of them if they are not ranked."""
        if depth is None or not self.are_ranked:
            return self
        return self._first(np.arange(len(self.queries)), depth)

    def of_queries(self, wanted: Container[str]) -> Self:
        """Return the candidates of only these queries."""
        numbers = [number for number, query in enumerate(self.queries) if query in wanted]
        return self._first(np.array(numbers, np.int64), len(self.documents))

    def _first(self, queries: Ids, depth: int) -> Self:
        """Return up to `depth` candidates of each of the queries that have these numbers."""
        counts = np.diff(self.bounds)[queries].clip(max=depth)
        if counts.sum() == len(self.documents):
            return self
        kept = spans(self.bounds[queries], counts)
        return replace(
            self,
            queries=[self.queries[number] for number in queries],
            bounds=np.cumsum([0, *counts]),
            documents=self.documents[kept],
            scores=self.scores[kept],
        )


class _RunLines(NamedTuple):
    """The lines of some files of candidates, in the order of the files."""

    width: int  # The number of fields in each line.
    queries: list[str]  # The queries' ids, in the order of their first lines.
    owners: NDArray[np.int32]  # [lines]: the number of each line's query
    documents: Keys  # [lines]
    scores: NDArray[np.float32]  # [lines]: a rank is negated, and a pair has zero
    ranks: NDArray[np.float32]  # [lines]: those of a TREC run, and otherwise zero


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


def queries_of_run(paths: list[Path], encoding: str) -> list[str]:
    """Return the ids of a run's queries, in the order of their first lines."""
    query_ids = dict.fromkeys(fields[0] for *_, fields in _read_fields(paths, encoding))
    if not query_ids:
        raise InputError(f"{paths[0]} holds no queries")
    return list(query_ids)


def read_candidates(paths: list[Path], encoding: str) -> Candidates:
    """Return each query's candidates in a run, best first and without repeats.

    Ranks break ties between scores, and stand in for a query's scores if those all tie. Pairs have
    neither, and keep their order.
    """
    width, queries, owners, documents, scores, ranks = _parse_run(paths, encoding)
    counts = np.bincount(owners, minlength=len(queries))
    starts = np.cumsum(counts) - counts
    order = np.argsort(owners, kind="stable")  # The loop sorts each query's part of this in place.
    kept = np.zeros_like(counts)
    for query, (start, count) in enumerate(zip(starts.tolist(), counts.tolist(), strict=True)):
        lines = order[start : start + count]
        ranked = lines[np.lexsort((ranks[lines], -scores[lines]))]
        if width == _RANK_FIELDS and (scores[ranked[0]] < -1 or not np.diff(scores[ranked]).all()):
            raise InputError(
                f"{paths[0]}: the third field of the query {queries[query]} is neither its "
                "ranks from 1 nor the grades that the judgements have"
            )
        _, first_mentions = np.unique(documents[ranked], return_index=True)
        ranked = ranked[np.sort(first_mentions)]
        if width == _PAIR_FIELDS:
            scores[ranked] = -np.arange(len(ranked))
        elif width == _RUN_FIELDS and scores[ranked[0]] == scores[ranked[-1]]:
            scores[ranked] = -ranks[ranked]
        kept[query] = len(ranked)
        lines[: len(ranked)] = ranked
    if repeats := len(order) - int(kept.sum()):
        log.warning(f"{paths[0]}: {counted(repeats, 'repeated candidate')}, passed over")
        order = order[spans(starts, kept)]
    bounds = np.cumsum([0, *kept])
    return Candidates(queries, bounds, documents[order], scores[order], width != _PAIR_FIELDS)


def named_ranking(candidates: Candidates, paths: list[Path], encoding: str) -> Ranking:
    """Return the candidates that were read from these files by their ids, in the same order."""
    mentioned = {
        fields[_document_field(len(fields))] for *_, fields in _read_fields(paths, encoding)
    }
    names = {hash_of(name): name for name in mentioned}
    ranking: Ranking = {}
    for number, query in enumerate(candidates.queries):
        span = candidates.span(number)
        documents = [names[document] for document in candidates.documents[span].tolist()]
        ranking[query] = dict(zip(documents, candidates.scores[span].tolist(), strict=True))
    return ranking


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
    ranks = array("f")
    width = 0
    for path, number, fields in _read_fields(paths, encoding):
        width = width or len(fields)
        score = _parse_score(fields) if len(fields) == width else math.nan
        if math.isnan(score):
            raise InputError(f"{path}:{number}: expected `{_FORMATS[width]}`")
        owners.append(query_numbers.setdefault(fields[0], len(query_numbers)))
        documents.append(hash_of(fields[_document_field(width)]))
        scores.append(score)
        ranks.append(_parse_rank(fields))
    return _RunLines(
        width,
        list(query_numbers),
        np.frombuffer(owners, np.int32),
        np.frombuffer(documents, np.uint64),
        np.frombuffer(scores, np.float32),
        np.frombuffer(ranks, np.float32),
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


def _parse_rank(fields: list[str]) -> float:
    """Return the rank on a line of a TREC run, or 0 if it has none, which trec_eval allows."""
    is_number = len(fields) == _RUN_FIELDS and _RANK.fullmatch(fields[3])
    return float(fields[3]) if is_number else 0.0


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

"""Candidates in, as TREC's or MS MARCO's runs or CEDR's pairs; and rankings out, as TREC runs.

Documents are known here by 64-bit hashes of their ids, so that a run of any size is a few arrays.
"""

import hashlib
import math
from array import array
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from seqmill.data.retrieval.qrels import Qrels, is_header
from seqmill.data.sequences import Ids, spans
from seqmill.data.tables.json_lines import numbered_lines
from seqmill.utils.errors import InputError
from seqmill.utils.messages import counted, log
from seqmill.utils.rng import Keys

Ranking = dict[str, dict[str, float]]  # Scores, by query and document.
_PAIR_FIELDS, _RANK_FIELDS, _RUN_FIELDS = 2, 3, 6
_FORMS = {
    _PAIR_FIELDS: "query document",
    _RANK_FIELDS: "query document rank",
    _RUN_FIELDS: "query Q0 document rank score tag",
}


def hash_of(name: str) -> int:
    return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=8).digest(), "little")


def hashes_of(names: Iterable[str]) -> Keys:
    return np.fromiter(map(hash_of, names), np.uint64)


@dataclass(frozen=True)
class Candidates:
    queries: list[str]
    bounds: Ids  # [queries + 1]
    documents: Keys  # Each query's, best first.
    scores: NDArray[np.float32]

    def of(self, query: int) -> slice:
        return slice(self.bounds[query], self.bounds[query + 1])


def listed_queries(paths: list[Path], encoding: str, qrels: Qrels) -> list[str] | None:
    """The queries of a list of ids, of texts or of judgements; None for candidates.

    Three fields without a header are judgements only if `qrels` has them all.
    """
    first = next((line for _, line in numbered_lines(paths[0], encoding)), "")
    texts = first.count("\t") == 1 and len(first.split()) > _PAIR_FIELDS
    width, names = len(first.split()), dict[str, None]()
    if not texts and width in (_PAIR_FIELDS, _RUN_FIELDS):
        return None
    doubtful = not texts and width == _RANK_FIELDS and first.split()[2].casefold() != "score"
    for path, number, fields in _fields(paths, encoding):
        if not texts and (len(fields) != width or width > 4):
            raise InputError(
                f"{path}:{number}: expected `{_FORMS[_RUN_FIELDS]}`, `{_FORMS[_PAIR_FIELDS]}`, a "
                "judgement, or a query's id; and the same on every line"
            )
        if doubtful and str(qrels.get(fields[0], {}).get(fields[1])) != fields[2]:
            return None
        names[fields[0]] = None
    if not names:
        raise InputError(f"{paths[0]} holds no queries")
    return list(names)


def read_candidates(paths: list[Path], encoding: str, depth: int | None) -> Candidates:
    """A run's `depth` best for each query. Pairs have no scores: all are kept, in their order."""
    numbers: dict[str, int] = {}
    owners, documents, scores, width = array("i"), array("Q"), array("f"), 0
    for path, number, fields in _fields(paths, encoding):
        width = width or len(fields)
        try:
            score = float(fields[-2]) if width == _RUN_FIELDS else 0.0
            score = -int(fields[-1]) if width == _RANK_FIELDS else score
        except (ValueError, IndexError):
            score = math.nan
        if len(fields) != width or math.isnan(score):
            raise InputError(f"{path}:{number}: expected `{_FORMS[width]}`")
        owners.append(numbers.setdefault(fields[0], len(numbers)))
        documents.append(hash_of(fields[2 if width == _RUN_FIELDS else 1]))
        scores.append(score)
    counts = np.bincount(np.frombuffer(owners, np.int32), minlength=len(numbers))
    order = np.argsort(np.frombuffer(owners, np.int32), kind="stable")
    hashes, values = np.frombuffer(documents, np.uint64), np.frombuffer(scores, np.float32)
    kept, repeats, tied = np.zeros_like(counts), 0, 0
    starts = np.cumsum(counts) - counts
    for query, (start, count) in enumerate(zip(starts.tolist(), counts.tolist(), strict=True)):
        own = order[start : start + count]
        best = own[np.argsort(-values[own], kind="stable")]
        if width == _RANK_FIELDS and (values[best[0]] < -1 or not np.diff(values[best]).all()):
            raise InputError(
                f"{paths[0]}: the third field of the query {list(numbers)[query]} is neither its "
                "ranks from 1 nor the grades that the judgements have"
            )
        tied += width == _RUN_FIELDS and count > 1 and values[best[0]] == values[best[-1]]
        best = best[np.sort(np.unique(hashes[best], return_index=True)[1])]
        repeats += count - len(best)
        if width == _PAIR_FIELDS:
            values[best] = -np.arange(len(best))
        kept[query] = len(best[: None if width == _PAIR_FIELDS else depth])
        own[: kept[query]] = best[: kept[query]]
    if repeats:
        log.warning(f"{paths[0]}: {counted(repeats, 'repeated candidate')}, passed over")
    if tied > len(numbers) / 2:
        log.warning(f"{paths[0]}: the scores all tie, and the measures ignore its ranks")
    order = order if kept.sum() == len(order) else order[spans(starts, kept)]
    return Candidates(list(numbers), np.cumsum([0, *kept]), hashes[order], values[order])


def first_mention(paths: list[Path], encoding: str, document: int) -> str:
    """`file:line: the document ID`, for a message."""
    for path, number, fields in _fields(paths, encoding):
        if hash_of(name := fields[2 if len(fields) == _RUN_FIELDS else 1]) == document:
            return f"{path}:{number}: the document {name}"
    raise AssertionError("it was read from these files")


def in_order(scores: Mapping[str, float]) -> list[tuple[str, float]]:
    """As trec_eval sorts them: by score and then by id, both falling."""
    return sorted(scores.items(), key=lambda item: (item[1], item[0]), reverse=True)


def run_lines(ranking: Ranking, tag: str) -> Iterator[str]:
    """Nine digits keep every float32 apart, and those are what trec_eval compares."""
    for query, scores in ranking.items():
        for rank, (document, score) in enumerate(in_order(scores), 1):
            yield f"{query} Q0 {document} {rank} {score:.9g} {tag}\n"


def _fields(paths: list[Path], encoding: str) -> Iterator[tuple[Path, int, list[str]]]:
    for path in paths:
        for place, (number, line) in enumerate(numbered_lines(path, encoding)):
            if not is_header(fields := line.split()) or place:
                yield path, number, fields

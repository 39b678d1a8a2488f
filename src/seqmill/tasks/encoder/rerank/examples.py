"""To train on, a query with a positive and some negatives; to validate, every candidate."""

import hashlib
from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate, pairwise, starmap
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from seqmill.core.examples import Batch, Examples
from seqmill.data.retrieval.pools import CandidatePools
from seqmill.data.retrieval.runs import Ranking, hashes_of
from seqmill.data.sequences import Ids
from seqmill.tasks.encoder.rerank.pairs import Pairing, PairInputs
from seqmill.utils import rng
from seqmill.utils.errors import InputError
from seqmill.utils.files import fingerprint
from seqmill.utils.messages import counted, first_few, log


class GroupInputs(NamedTuple):
    pairs: PairInputs
    real: Tensor  # [groups, 1 + negatives]: the cells that the pairs fill. The positive is first.


class Draws:
    """The queries of one corpus that have both classes, and the documents to draw for each."""

    def __init__(
        self,
        pools: CandidatePools,
        pairing: Pairing,
        negatives: int,
        judged: bool,
        judged_negatives: int,
    ) -> None:
        self.pools, self.negatives = pools, negatives
        self._judged, self._judged_negatives = judged, judged_negatives
        usable, sizes = [], []
        for query in range(len(pools.candidates.queries)):
            positives, others = self._classes(query)
            if len(positives) and len(others):
                usable.append(query)
                lengths = [pools.collection.lengths(rows) for rows in (positives, others)]
                first, rest = (
                    pairing.sizes(np.array(len(pools.queries[query])), x)[1].mean() for x in lengths
                )
                sizes.append(first + rest * min(negatives, len(others)))
        if not usable:
            raise InputError(
                "data.train: no query has both a relevant document and another among its "
                "candidates; raise data.depth, or set data.positives=judged"
            )
        used = {pools.candidates.queries[query] for query in usable}
        if unused := [name for name in pools.asked if name not in used]:
            log.warning(
                f"data.train: {len(unused):,} of the queries lack a positive or a negative, and "
                f"are left out: {first_few(unused[:3], len(unused))}"
            )
        self.queries, self.mean_size = usable, round(np.mean(sizes))

    def group(self, query: int, *key: int) -> list[tuple[np.ndarray, np.ndarray]]:
        """The query's tokens with those of a positive, and then of each negative."""
        positives, others = (
            own[rng.permutation(len(own), *key, name)]
            for name, own in zip(("positive", "negative"), self._classes(query), strict=True)
        )
        rows = [positives[0], *self._judged_first(query, others)[: self.negatives]]
        return [(self.pools.queries[query], self.pools.collection.tokens(row)) for row in rows]

    def _judged_first(self, query: int, rows: np.ndarray) -> np.ndarray:
        """The negatives, with up to `judged_negatives` that have a grade moved to the front."""
        pools, own = self.pools, self.pools.candidates.of(query)
        graded = hashes_of(sorted(pools.qrels.get(pools.candidates.queries[query], {})))
        known = pools.rows[own][np.isin(pools.candidates.documents[own], graded)]
        first = np.flatnonzero(np.isin(rows, known))[: self._judged_negatives]
        return np.concatenate([rows[first], np.delete(rows, first)])

    def _classes(self, query: int) -> tuple[np.ndarray, np.ndarray]:
        """The rows of its positives and of its negatives. What is not judged is not relevant."""
        pools, own = self.pools, self.pools.candidates.of(query)
        grades = pools.qrels.get(pools.candidates.queries[query], {})
        relevant = hashes_of(sorted(name for name, grade in grades.items() if grade > 0))
        found = np.isin(pools.candidates.documents[own], relevant)
        positives = pools.collection.rows(relevant) if self._judged else pools.rows[own][found]
        return positives, pools.rows[own][~found]


class Groups(Examples):
    """One example for each query that has both classes. Each visit draws its documents afresh.

    So an example's size is not known in advance, and all are given their corpus's mean.
    """

    def __init__(self, corpora: dict[str, Draws], pairing: Pairing, listwise: bool) -> None:
        self._names, self._corpora = [*corpora], [*corpora.values()]
        self._pairing, self._listwise = pairing, listwise
        counts = [len(own.queries) for own in self._corpora]
        self._starts = [0, *accumulate(counts)]
        sizes = np.array([own.mean_size for own in self._corpora], np.int32)
        self.sizes = self.costs = np.repeat(sizes, counts)
        digests = [_digest(own.pools) for own in self._corpora]
        self.digest = fingerprint(digests) if digests[1:] else digests[0]

    def batch(self, ids: Ids, key: int | None) -> Batch:
        pairs, noise, counts = [], [], []
        for index in ids.tolist():
            corpus, query = self._find(index)
            pairs += (group := self._corpora[corpus].group(query, key or 0, index))
            noise.append(rng.mix(key or 0, index, np.arange(len(group))))
            counts.append(len(group))
        real = torch.arange(1 + self._corpora[0].negatives) < torch.tensor(counts)[:, None]
        inputs = GroupInputs(self._pairing.pack(pairs, np.concatenate(noise)), real)
        comparisons = len(pairs) - len(ids)
        return Batch(
            inputs, {"loss": len(ids) if self._listwise else comparisons, "accuracy": comparisons}
        )

    def where(self, index: int) -> str:
        corpus, query = self._find(index)
        whose = f" of the corpus {self._names[corpus]}" if self._names[corpus] else ""
        return f"the query {self._corpora[corpus].pools.candidates.queries[query]}{whose}"

    def by_corpus(self) -> dict[str, range]:
        return dict(zip(self._names, starmap(range, pairwise(self._starts)), strict=True))

    def _find(self, index: int) -> tuple[int, int]:
        """The number of an example's corpus, and of its query there."""
        corpus = bisect_right(self._starts, index) - 1
        return corpus, self._corpora[corpus].queries[index - self._starts[corpus]]


class Rankings(Examples):
    """One example for each candidate of the first `limit` queries."""

    def __init__(
        self, pools: CandidatePools, pairing: Pairing, measures: list[str], limit: int | None = None
    ) -> None:
        self._pools, self._pairing, self.measures = pools, pairing, measures
        self._bounds, self.digest = pools.candidates.bounds[: limit and limit + 1], _digest(pools)
        self._names = pools.candidates.queries[:limit]
        self._owners = np.repeat(np.arange(len(self._names)), np.diff(self._bounds))
        self._rows = pools.rows[: len(self._owners)]
        lengths = (
            pools.queries.lengths()[self._owners].astype(np.int64),
            pools.collection.lengths(self._rows),
        )
        self.sizes = self.costs = pairing.sizes(*lengths)[1].astype(np.int32)
        beyond = set(pools.candidates.queries[len(self._names) :])
        self.qrels = {name: own for name, own in pools.qrels.items() if name not in beyond}

    def batch(self, ids: Ids, key: int | None) -> Batch:
        queries, collection = self._pools.queries, self._pools.collection
        pairs = [(queries[self._owners[n]], collection.tokens(self._rows[n])) for n in ids]
        return Batch(self._pairing.pack(pairs), {})

    def ranking(self, scores: list[float] | None = None) -> Ranking:
        """By these scores of the examples, or else by the first stage's."""
        values = self._pools.candidates.scores.tolist() if scores is None else scores
        name = self._pools.collection.name
        return {
            query: dict(zip(map(name, self._rows[start:end]), values[start:end], strict=True))
            for query, (start, end) in zip(self._names, pairwise(self._bounds), strict=True)
        }

    def firsts(self, scores: list[float]) -> Iterator[tuple[list[int], list[int], int | None]]:
        """Each query's tokens, with those of its best candidate and that one's grade."""
        collection = self._pools.collection
        for number, (start, end) in enumerate(pairwise(self._bounds)):
            if end > start:
                row = int(self._rows[start + np.argmax(scores[start:end])])
                grade = self.qrels.get(self._names[number], {}).get(collection.name(row))
                yield self._pools.queries[number].tolist(), collection.tokens(row).tolist(), grade

    def report_gaps(self) -> None:
        ranked = set(self._names)
        if absent := [name for name in self.qrels if name not in ranked]:
            some = first_few(absent[:3], len(absent))
            log.warning(
                f"{len(absent):,} of the judged queries have no candidate, and count as 0: {some}"
            )
        if not self.qrels and (absent := [x for x in self._pools.asked if x not in ranked]):
            log.warning(f"these queries have no candidate: {first_few(absent[:3], len(absent))}")
        if self.qrels and (unjudged := [name for name in self._names if name not in self.qrels]):
            some = first_few(unjudged[:3], len(unjudged))
            log.warning(
                f"{len(unjudged):,} of the queries have no judgement, and are not counted: {some}"
            )


def report_cuts(pools: CandidatePools, pairing: Pairing) -> None:
    long = np.flatnonzero(pools.queries.lengths() > pairing.query_length)
    if len(long):
        some = first_few([pools.candidates.queries[n] for n in long[:3]], len(long))
        log.warning(f"queries over data.query_length={pairing.query_length} are cut to it: {some}")
    long = np.flatnonzero(pools.collection.store.columns[0].lengths() > pairing.doc_length)
    if len(long):
        some = first_few([*map(pools.collection.name, long[:3])], len(long))
        documents = counted(len(long), "document")
        log.warning(f"{documents} over data.doc_length={pairing.doc_length}, cut to it: {some}")


def _digest(pools: CandidatePools) -> str:
    arrays = pools.candidates.bounds, pools.rows, pools.queries.tokens, pools.queries.ends
    sums = [hashlib.sha256(array.data).hexdigest() for array in arrays]
    return fingerprint(pools.collection.store.digest, sums, pools.asked, pools.qrels)

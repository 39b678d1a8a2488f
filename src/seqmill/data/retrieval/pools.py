"""Some queries with their candidate documents and judgements, gathered from a user's files."""

import tempfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from seqmill.data.corpus import Corpus, encode_cells
from seqmill.data.retrieval import bm25
from seqmill.data.retrieval.collection import Collection, DocumentTexts, WantedDocuments
from seqmill.data.retrieval.qrels import Qrels, read_qrels
from seqmill.data.retrieval.records import read_queries
from seqmill.data.retrieval.runs import (
    Candidates,
    first_mention,
    hash_of,
    hashes_of,
    listed_queries,
    read_candidates,
    run_lines,
)
from seqmill.data.sequences import Sequences
from seqmill.data.store import open_store, tokenize_in_memory
from seqmill.data.tables.columns import Reading
from seqmill.data.tokenizers.base import Tokenizer
from seqmill.utils.errors import InputError
from seqmill.utils.files import atomic_write, fingerprint
from seqmill.utils.messages import first_few, log, quiet

USUAL_DEPTH = 100
QuerySelection = list[Path] | list[str]  # Files of candidates or of queries' ids; or those ids.


class CandidatePools(NamedTuple):
    asked: list[str]  # The queries, those without a candidate included.
    candidates: Candidates
    queries: Sequences  # The tokens of `candidates.queries`.
    collection: Collection
    rows: NDArray[np.int32]  # In the collection, of each candidate.
    qrels: Qrels  # Those of the queries that were asked.


@dataclass(frozen=True)
class RetrievalDataset:
    queries: list[Path]
    docs: list[Path]
    judgements: list[Path]
    encoding: str
    cache: Path | None  # Without one, the documents are held in memory.

    @cached_property
    def qrels(self) -> Qrels:
        return read_qrels(self.judgements, self.encoding) if self.judgements else {}

    @property
    def texts(self) -> Corpus:
        return DocumentTexts(
            "the documents", [(x,) for x in self.docs], {"text": ""}, Reading(self.encoding)
        )

    def texts_of(self, names: list[str]) -> dict[str, str]:
        """Of those of these queries that it has."""
        return read_queries(self.queries, self.encoding, set(names))

    def judged(self) -> list[str]:
        """The queries that have a text and, if there are any, judgements."""
        found = list(read_queries(self.queries, self.encoding, self.qrels or None))
        if not found:
            some = first_few(list(self.qrels)[:3], len(self.qrels))
            judged = (
                f" that {self.judgements[0]} judges, whose ids are {some}" if self.qrels else ""
            )
            raise InputError(f"{self.queries[0]} has no query{judged}")
        return found

    def names_in(self, choice: QuerySelection) -> list[str]:
        if not (files := [x for x in choice if isinstance(x, Path)]):
            return [*map(str, choice)]
        listed = listed_queries(files, self.encoding, self.qrels)
        with quiet():  # `pools` says what is odd about a run.
            return listed or read_candidates(files, self.encoding, 1).queries

    def pools(
        self,
        choice: QuerySelection,
        depth: int | None,
        tokenizer: Tokenizer,
        relevant: bool = False,
        complete: bool = False,
    ) -> CandidatePools:
        """With `relevant`, the collection has every relevant document, a candidate or not.

        With `complete`, a run answers for every judged query, and not only for those that it has.
        """
        files = [x for x in choice if isinstance(x, Path)]
        asked = listed_queries(files, self.encoding, self.qrels) if files else [*map(str, choice)]
        given = None if asked else read_candidates(files, self.encoding, depth)
        names = given.queries if given else asked or []
        texts = self.texts_of(names)
        if unknown := [name for name in names if name not in texts]:
            raise InputError(f"{files[0]}: the query {unknown[0]} is not in {self.queries[0]}")
        if self.qrels and self.qrels.keys().isdisjoint(names):
            raise InputError(
                f"{self.judgements[0]} judges no query of {files[0]}, such as {names[0]}; ids are "
                f"compared as text, and it has {next(iter(self.qrels))}"
            )
        if files and asked:
            log.info(f"{files[0]} is read as a list of {len(asked):,} queries")
        candidates = given or self._retrieved({x: texts[x] for x in names}, depth or USUAL_DEPTH)
        counted = self.judged() if given and complete and self.qrels else names
        qrels = {name: self.qrels[name] for name in counted if name in self.qrels}
        self._check_overlap(candidates, qrels, files[0] if given else "BM25's run")

        others = [x for own in qrels.values() for x, grade in own.items() if relevant and grade > 0]
        wanted = np.sort(np.concatenate((candidates.documents, hashes_of(others))))
        columns = dict.fromkeys(("text", "id", "hash"), "")
        corpus = WantedDocuments(
            "the documents", self.texts.parts, columns, self.texts.reading, wanted
        )
        store = (
            open_store(corpus, tokenizer, self.cache)
            if self.cache
            else tokenize_in_memory(corpus, tokenizer)
        )
        collection = Collection(store)
        rows = collection.rows(candidates.documents)
        if (missing := int((rows < 0).sum())) > 0:
            first = first_mention(files, self.encoding, int(candidates.documents[rows.argmin()]))
            more = f", nor are {missing - 1:,} more candidates" * (missing > 1)
            raise InputError(f"{first} is not in {self.docs[0]}{more}")
        if len(absent := np.flatnonzero(collection.rows(hashes_of(others)) < 0)):
            raise InputError(
                f"{self.judgements[0]}: the document {others[absent[0]]} is not in {self.docs[0]}"
            )
        queries = Sequences.of(encode_cells(tokenizer, [texts[x] for x in candidates.queries]))
        return CandidatePools(names, candidates, queries, collection, rows, qrels)

    def _retrieved(self, queries: dict[str, str], depth: int) -> Candidates:
        with tempfile.TemporaryDirectory() as scratch:
            name = f"bm25-{fingerprint(self.texts.fingerprint, list(queries.items()), depth)}.run"
            path = (self.cache or Path(scratch)) / name
            if not path.exists():
                ranking = bm25.retrieve(self.docs, self.encoding, queries, depth)
                if not ranking:
                    raise InputError(f"no query shares a word with a document of {self.docs[0]}")
                with atomic_write(path) as tmp_path, tmp_path.open("w", encoding="utf-8") as file:
                    file.writelines(run_lines(ranking, "bm25"))
            return read_candidates([path], "utf-8", depth)

    def _check_overlap(self, candidates: Candidates, qrels: Qrels, source: object) -> None:
        for number, query in enumerate(candidates.queries):
            judged = {*map(hash_of, qrels.get(query, ()))}
            if not judged.isdisjoint(candidates.documents[candidates.of(number)].tolist()):
                return
        if self.qrels:
            query, documents = next(iter((qrels or self.qrels).items()))
            raise InputError(
                f"{self.judgements[0]} judges no candidate of {source}; ids are compared as text, "
                f"and it has the query {query} with the document {next(iter(documents))}"
            )

"""Some queries with their candidate documents and judgements, gathered from a user's files."""

import hashlib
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
from seqmill.data.tables.columns import ReadOptions
from seqmill.data.tokenizers.base import Tokenizer
from seqmill.utils.errors import InputError
from seqmill.utils.files import atomic_write, fingerprint
from seqmill.utils.messages import first_few, log, quiet
from seqmill.utils.rng import Keys

DEFAULT_DEPTH = 100  # The number of candidates for each query.
# Either some files, which hold candidates or list queries, or else the queries' ids themselves.
QuerySelection = list[Path] | list[str]


class CandidatePools(NamedTuple):
    """Some tokenised queries, each with its pool of candidate documents and its judgements."""

    asked: list[str]  # The ids of the selected queries, including those without a candidate.
    candidates: Candidates
    queries: Sequences  # The tokens of `candidates.queries`.
    collection: Collection
    rows: NDArray[np.int32]  # Each candidate's row in the collection.
    qrels: Qrels  # The judgements of the queries that a measure averages over.

    def digest(self) -> str:
        """Return a hash that changes whenever the queries, documents or judgements do."""
        arrays = self.candidates.bounds, self.rows, self.queries.tokens, self.queries.ends
        checksums = [hashlib.sha256(array.data).hexdigest() for array in arrays]
        return fingerprint(self.collection.store.digest, checksums, self.asked, self.qrels)


@dataclass(frozen=True)
class RetrievalDataset:
    """The files of a test collection: its queries, its documents and any relevance judgements."""

    queries: list[Path]
    docs: list[Path]
    judgements: list[Path]
    encoding: str
    cache: Path | None  # Without this folder, the tokenised documents are held in memory.

    @cached_property
    def qrels(self) -> Qrels:
        """The grades of all the judgements, which are read on first use."""
        return read_qrels(self.judgements, self.encoding) if self.judgements else {}

    @property
    def document_texts(self) -> Corpus:
        """The text of every document, as a corpus to learn a vocabulary from."""
        parts: list[tuple[Path, ...]] = [(path,) for path in self.docs]
        return DocumentTexts("the documents", parts, {"text": ""}, ReadOptions(self.encoding))

    def query_texts(self, query_ids: list[str]) -> dict[str, str]:
        """Return the text of each of these queries, skipping ids that the query files lack."""
        return read_queries(self.queries, self.encoding, set(query_ids))

    def judged(self) -> list[str]:
        """Return the ids of the judged queries that have a text, or of all if none is judged."""
        query_ids = list(read_queries(self.queries, self.encoding, self.qrels or None))
        if query_ids:
            return query_ids
        problem = f"{self.queries[0]} has no query"
        if self.qrels:
            examples = first_few(list(self.qrels)[:3], len(self.qrels))
            problem += f" that {self.judgements[0]} judges, whose ids are {examples}"
        raise InputError(problem)

    def query_ids(self, selection: QuerySelection) -> list[str]:
        """Return the ids of the queries in a selection."""
        if listed := self._listed_ids(selection):
            return listed
        with quiet():  # `pools` says what is odd about a run.
            return read_candidates(_files_in(selection), self.encoding, 1).queries

    def pools(
        self,
        selection: QuerySelection,
        depth: int | None,
        tokenizer: Tokenizer,
        with_relevant: bool = False,
        complete: bool = False,
    ) -> CandidatePools:
        """Tokenise the selected queries and their `depth` best candidates, of a run or by BM25.

        `with_relevant` puts every relevant document in the collection, a candidate or not. With
        `complete`, a run answers for every judged query, and not only for those that it has.
        """
        files = _files_in(selection)
        listed = self._listed_ids(selection)
        run = None if listed else read_candidates(files, self.encoding, depth)
        asked = run.queries if run else listed
        texts = self.query_texts(asked)
        self._check_queries(asked, texts, files)
        if files and listed:
            log.info(f"{files[0]} is read as a list of {len(listed):,} queries")
        candidates = run or self._retrieve({query: texts[query] for query in asked}, depth)
        measured = self.judged() if run and complete and self.qrels else asked
        qrels = {query: self.qrels[query] for query in measured if query in self.qrels}
        self._check_some_are_judged(candidates, qrels, str(files[0]) if run else "BM25's run")

        relevant = _relevant_documents(qrels) if with_relevant else []
        hashes = np.concatenate((candidates.documents, hashes_of(relevant)))
        collection = self._tokenize_documents(hashes, tokenizer)
        rows = collection.rows(candidates.documents)
        self._check_candidates_exist(candidates, rows, files)
        self._check_relevant_exist(relevant, collection)
        query_tokens = encode_cells(tokenizer, [texts[query] for query in candidates.queries])
        queries = Sequences.of(query_tokens)
        return CandidatePools(asked, candidates, queries, collection, rows, qrels)

    def _listed_ids(self, selection: QuerySelection) -> list[str]:
        """Return the ids of a selection that only lists queries, or none if it is a run."""
        if files := _files_in(selection):
            return listed_queries(files, self.encoding, self.qrels) or []
        return [str(query) for query in selection]

    def _retrieve(self, queries: dict[str, str], depth: int | None) -> Candidates:
        """Return BM25's candidates for these texts by id, from the cache if they are there."""
        depth = depth or DEFAULT_DEPTH
        run_id = fingerprint(self.document_texts.fingerprint, list(queries.items()), depth)
        with tempfile.TemporaryDirectory() as temporary_folder:
            path = (self.cache or Path(temporary_folder)) / f"bm25-{run_id}.run"
            if not path.exists():
                ranking = bm25.retrieve(self.docs, self.encoding, queries, depth)
                if not ranking:
                    raise InputError(f"no query shares a word with a document of {self.docs[0]}")
                with atomic_write(path) as tmp_path, tmp_path.open("w", encoding="utf-8") as file:
                    file.writelines(run_lines(ranking, "bm25"))
            return read_candidates([path], "utf-8", depth)

    def _tokenize_documents(self, hashes: Keys, tokenizer: Tokenizer) -> Collection:
        """Return the collection of the documents whose ids have these hashes."""
        source = self.document_texts
        columns = dict.fromkeys(("text", "id", "hash"), "")
        corpus = WantedDocuments(source.key, source.parts, columns, source.reading, np.sort(hashes))
        if self.cache:
            return Collection(open_store(corpus, tokenizer, self.cache))
        return Collection(tokenize_in_memory(corpus, tokenizer))

    def _check_queries(self, asked: list[str], texts: dict[str, str], files: list[Path]) -> None:
        """Raise if a query that `files` name has no text, or if none of them is judged."""
        unknown = [query for query in asked if query not in texts]
        if unknown:
            raise InputError(f"{files[0]}: the query {unknown[0]} is not in {self.queries[0]}")
        if self.qrels and self.qrels.keys().isdisjoint(asked):
            raise InputError(
                f"{self.judgements[0]} judges no query of {files[0]}, such as {asked[0]}; ids are "
                f"compared as text, and it has {next(iter(self.qrels))}"
            )

    def _check_some_are_judged(self, candidates: Candidates, qrels: Qrels, source: str) -> None:
        """Raise if there are judgements but none of a candidate, as when the ids differ."""
        for number, query in enumerate(candidates.queries):
            judged = set(map(hash_of, qrels.get(query, ())))
            if not judged.isdisjoint(candidates.documents[candidates.span(number)].tolist()):
                return
        if self.qrels:
            query, grades = next(iter((qrels or self.qrels).items()))
            raise InputError(
                f"{self.judgements[0]} judges no candidate of {source}; ids are compared as text, "
                f"and it has the query {query} with the document {next(iter(grades))}"
            )

    def _check_candidates_exist(
        self, candidates: Candidates, rows: NDArray[np.int32], files: list[Path]
    ) -> None:
        """Raise if a candidate's row is -1, and name the line of `files` that has the first."""
        missing = int((rows < 0).sum())
        if missing == 0:
            return
        mention = first_mention(files, self.encoding, int(candidates.documents[rows.argmin()]))
        problem = f"{mention} is not in {self.docs[0]}"
        if missing > 1:
            problem += f", nor are {missing - 1:,} more candidates"
        raise InputError(problem)

    def _check_relevant_exist(self, relevant: list[str], collection: Collection) -> None:
        """Raise if the collection lacks one of the documents that have these ids."""
        missing = np.flatnonzero(collection.rows(hashes_of(relevant)) < 0)
        if len(missing):
            document = relevant[missing[0]]
            raise InputError(
                f"{self.judgements[0]}: the document {document} is not in {self.docs[0]}"
            )


def _files_in(selection: QuerySelection) -> list[Path]:
    """Return a selection's files, or none if it is a list of ids."""
    return [item for item in selection if isinstance(item, Path)]


def _relevant_documents(qrels: Qrels) -> list[str]:
    """Return the id of each document that has a positive grade, once for each such query."""
    return [name for grades in qrels.values() for name, grade in grades.items() if grade > 0]

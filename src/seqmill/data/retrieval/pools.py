"""Some queries with their candidate documents and judgements, gathered from a user's files."""

import hashlib
import tempfile
from collections.abc import Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from seqmill.data.cache import cache_entry
from seqmill.data.corpus import Corpus, encode_cells
from seqmill.data.retrieval import bm25
from seqmill.data.retrieval.collection import Collection, DocumentTexts, WantedDocuments
from seqmill.data.retrieval.qrels import Qrels, read_qrels
from seqmill.data.retrieval.records import read_queries
from seqmill.data.retrieval.runs import (
    Candidates,
    Ranking,
    first_mention,
    hash_of,
    hashes_of,
    listed_queries,
    named_ranking,
    queries_of_run,
    read_candidates,
    run_lines,
)
from seqmill.data.sequences import Sequences
from seqmill.data.store import open_store, tokenize_in_memory
from seqmill.data.tables.columns import ReadOptions
from seqmill.data.tokenizers.base import Tokenizer
from seqmill.data.watching import FileWatch
from seqmill.utils.errors import InputError
from seqmill.utils.files import fingerprint
from seqmill.utils.messages import first_few, log
from seqmill.utils.rng import Keys

DEFAULT_DEPTH = 100  # The number of candidates for each query.


class QuerySelection(NamedTuple):
    """Some of a dataset's queries, with the files that named them."""

    texts: dict[str, str]  # By id.
    files: list[Path]  # Runs, or lists of queries. There are none if the judgements chose them.
    is_run: bool  # Whether the files hold the candidates. If not, BM25 retrieves those.

    def only(self, wanted: Container[str]) -> Self:
        """Return the selection of those of these queries whose ids are wanted."""
        texts = {query: text for query, text in self.texts.items() if query in wanted}
        return self._replace(texts=texts)

    def including(self, texts: dict[str, str]) -> Self:
        """Return the selection of these queries and of some more, given by id."""
        return self._replace(texts=self.texts | texts)


class CandidatePools(NamedTuple):
    """Some tokenised queries, each with its pool of candidate documents and its judgements."""

    asked: list[str]  # The ids of the selected queries, including those without a candidate.
    candidates: Candidates
    queries: Sequences  # The tokens of `candidates.queries`.
    collection: Collection
    rows: NDArray[np.int32]  # Each candidate's row in the collection.
    qrels: Qrels  # The judgements of the queries that a measure averages over.
    # Each query's candidates by id, and then the first stage's other documents. Training has none.
    first_stage: Ranking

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
    terms_of: bm25.TermSplitter = bm25.split_terms

    @cached_property
    def qrels(self) -> Qrels:
        """The grades of all the judgements, which are read on first use."""
        return read_qrels(self.judgements, self.encoding) if self.judgements else {}

    @property
    def document_texts(self) -> Corpus:
        """The text of every document, as a corpus to learn a vocabulary from."""
        parts: list[tuple[Path, ...]] = [(path,) for path in self.docs]
        return DocumentTexts("the documents", parts, {"text": ""}, ReadOptions(self.encoding))

    def judged(self) -> QuerySelection:
        """Select the judged queries that have a text, or all of them if none is judged."""
        texts = read_queries(self.queries, self.encoding, self.qrels or None)
        if texts:
            return QuerySelection(texts, [], is_run=False)
        problem = f"{self.queries[0]} has no query"
        if self.qrels:
            examples = first_few(list(self.qrels)[:3], len(self.qrels))
            problem += f" that {self.judgements[0]} judges, whose ids are {examples}"
        raise InputError(problem)

    def select(self, files: list[Path]) -> QuerySelection:
        """Select the queries that some runs or lists name, and raise if one of them has no text."""
        listed = listed_queries(files, self.encoding, self.qrels)
        asked = listed or queries_of_run(files, self.encoding)
        texts = read_queries(self.queries, self.encoding, set(asked))
        self._check_queries(asked, texts, files)
        return QuerySelection({query: texts[query] for query in asked}, files, not listed)

    def training_pools(
        self, selection: QuerySelection, depth: int, tokenizer: Tokenizer, with_relevant: bool
    ) -> CandidatePools:
        """Tokenise the selected queries and their `depth` best candidates, of a run or by BM25.

        `with_relevant` puts every relevant document in the collection, a candidate or not.
        """
        with self._first_stage(selection, depth) as (candidates, *_):
            return self._pools(selection, candidates.top(depth), tokenizer, with_relevant, {})

    def ranking_pools(
        self, selection: QuerySelection, depth: int | None, tokenizer: Tokenizer, cutoff: int
    ) -> CandidatePools:
        """Tokenise the selected queries and `depth` candidates each, and keep their first stage.

        Without a `depth`, all of a run's documents are candidates. BM25 retrieves at least the
        `cutoff` documents that a measure looks at.
        """
        if not selection.is_run:
            depth = depth or DEFAULT_DEPTH
        retrieved = max(depth or 0, cutoff, DEFAULT_DEPTH)
        with self._first_stage(selection, retrieved) as (candidates, files, encoding):
            first_stage = named_ranking(candidates, files, encoding)
        return self._pools(selection, candidates.top(depth), tokenizer, False, first_stage)

    @contextmanager
    def _first_stage(
        self, selection: QuerySelection, retrieved: int
    ) -> Iterator[tuple[Candidates, list[Path], str]]:
        """Give a selection's candidates, with the files and the encoding that they were read from.

        Unless the selection is a run, BM25 writes one of `retrieved` documents for each query.
        """
        with tempfile.TemporaryDirectory() as temporary_folder:
            files, encoding, source = selection.files, self.encoding, "BM25's run"
            if selection.is_run:
                source = str(files[0])
            else:
                if files:
                    log.info(f"{files[0]} is read as a list of queries")
                cache = self.cache or Path(temporary_folder)
                files, encoding = [self._retrieve(selection.texts, retrieved, cache)], "utf-8"
            candidates = read_candidates(files, encoding).of_queries(selection.texts)
            self._check_some_are_judged(candidates, source)
            yield candidates, files, encoding

    def _retrieve(self, queries: dict[str, str], depth: int, cache: Path) -> Path:
        """Return the file in `cache` of BM25's run for these texts by id, writing it if need be."""
        watch = FileWatch()
        contents = [(path.suffixes, watch.checksum(path)) for path in self.docs]

        def write(folder: Path) -> None:
            """Retrieve from the very bytes that name the entry, and write the run."""
            with watch.reading(self.docs):
                ranking = bm25.retrieve(self.docs, self.encoding, queries, depth, self.terms_of)
            if not ranking:
                raise InputError(f"no query shares a word with a document of {self.docs[0]}")
            with (folder / "run").open("w", encoding="utf-8") as file:
                file.writelines(run_lines(ranking, "bm25"))

        rules = self.terms_of.__name__
        run_id = fingerprint(contents, self.encoding, list(queries.items()), depth, rules)
        return cache_entry(cache / f"bm25-{run_id}", write) / "run"

    def _pools(
        self,
        selection: QuerySelection,
        candidates: Candidates,
        tokenizer: Tokenizer,
        with_relevant: bool,
        first_stage: Ranking,
    ) -> CandidatePools:
        """Tokenise some candidates and their queries, and the relevant documents if asked to."""
        texts = selection.texts
        qrels = {query: self.qrels[query] for query in texts if query in self.qrels}
        relevant = _relevant_documents(qrels) if with_relevant else []
        hashes = np.concatenate((candidates.documents, hashes_of(relevant)))
        collection = self._tokenize_documents(hashes, tokenizer)
        rows = collection.rows(candidates.documents)
        self._check_candidates_exist(candidates, rows, selection.files)
        self._check_relevant_exist(relevant, collection)
        query_tokens = encode_cells(tokenizer, [texts[query] for query in candidates.queries])
        queries = Sequences.of(query_tokens)
        return CandidatePools(
            list(texts), candidates, queries, collection, rows, qrels, first_stage
        )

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

    def _check_some_are_judged(self, candidates: Candidates, source: str) -> None:
        """Raise if there are judgements but none of a candidate, as when the ids differ."""
        for number, query in enumerate(candidates.queries):
            judged = set(map(hash_of, self.qrels.get(query, ())))
            if not judged.isdisjoint(candidates.documents[candidates.span(number)].tolist()):
                return
        if self.qrels:
            query = next(filter(self.qrels.get, [*candidates.queries, *self.qrels]))
            raise InputError(
                f"{self.judgements[0]} judges no candidate of {source}; ids are compared as text, "
                f"and it has the query {query} with the document {next(iter(self.qrels[query]))}"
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


def _relevant_documents(qrels: Qrels) -> list[str]:
    """Return the id of each document that has a positive grade, once for each such query."""
    return [name for grades in qrels.values() for name, grade in grades.items() if grade > 0]

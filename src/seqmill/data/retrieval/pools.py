"""Some queries with their candidate documents and judgements, gathered from a user's files."""

import hashlib
from collections.abc import Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from seqmill.data.cache import cache_entry
from seqmill.data.retrieval import bm25
from seqmill.data.retrieval.collection import (
    Collection,
    DocumentTexts,
    WantedDocuments,
    encode_texts,
)
from seqmill.data.retrieval.qrels import Qrels, read_qrels
from seqmill.data.retrieval.records import RecordFiles
from seqmill.data.retrieval.run_files import TREC, RunFiles, detect_form
from seqmill.data.retrieval.runs import Candidates, Ranking, hash_of, hashes_of, run_lines
from seqmill.data.sequences import Sequences
from seqmill.data.store import open_store, tokenize_in_memory
from seqmill.data.tables.any_kind import kind_of
from seqmill.data.tables.columns import ReadOptions
from seqmill.data.tokenizers.base import Tokenizer
from seqmill.data.watching import FileWatch
from seqmill.utils.errors import InputError
from seqmill.utils.files import fingerprint, scratch_folder
from seqmill.utils.messages import first_few, log
from seqmill.utils.rng import Keys

DEFAULT_DEPTH = 100  # The number of candidates for each query.


class QuerySelection(NamedTuple):
    """Some of a dataset's queries, with the files that named them."""

    texts: dict[str, str]  # By id.
    files: list[Path]  # Runs, or lists of queries. There are none if the judgements chose them.
    run: RunFiles | None = None  # The files, if they hold the candidates. If not, BM25 finds those.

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
    reading: ReadOptions
    columns: dict[str, str]  # The user's choice of columns, by the keys of `data.columns`.
    cache: Path | None  # Without this folder, the tokenised documents are held in memory.
    terms_of: bm25.TermSplitter = bm25.split_terms
    is_canonical: bool = False  # Whether texts get `Tokenizer.canonical`, as a model's inputs do.

    @cached_property
    def qrels(self) -> Qrels:
        """The grades of all the judgements, which are read on first use."""
        return read_qrels(self.judgements, self.reading) if self.judgements else {}

    def files(self, kind: Literal["query", "doc"]) -> RecordFiles:
        """Return the files of the queries or of the documents, with their options."""
        paths, others = (self.queries, self.docs) if kind == "query" else (self.docs, self.queries)
        reading = self.reading
        is_beside_tsv = kind_of(others[0], reading) in ("tsv", "text", None)
        if reading.quoted is False and kind_of(paths[0], reading) == "csv" and is_beside_tsv:
            reading = reading._replace(quoted=None)  # It was the TSV file's quotes that are text.
        return RecordFiles(kind, paths, reading, self.columns)

    @property
    def document_texts(self) -> DocumentTexts:
        """The text of every document, as a corpus to learn a vocabulary from."""
        parts: list[tuple[Path, ...]] = [(path,) for path in self.docs]
        files = self.files("doc")
        return DocumentTexts("the documents", parts, {"text": ""}, files.reading, files)

    def judged(self) -> QuerySelection:
        """Select the judged queries that have a text, or all of them if none is judged."""
        texts = self.files("query").texts(self.qrels or None)
        if texts:
            return QuerySelection(texts, [])
        problem = f"{self.queries[0]} has no query"
        if self.qrels:
            examples = first_few(list(self.qrels)[:3], len(self.qrels))
            problem += f" that {self.judgements[0]} judges, whose ids are {examples}"
        raise InputError(problem)

    def select(self, files: list[Path]) -> QuerySelection:
        """Select the queries that some runs or lists name, and raise if one of them has no text."""
        queries = self.files("query")
        form, *others = (detect_form(path, queries, self.qrels) for path in files)
        for path, other in zip(files[1:], others, strict=True):
            if other != form:
                raise InputError(f"{path} has other columns than {files[0]}")
        run = RunFiles(files, self.reading, form) if form else None
        asked = run.queries(self.qrels) if run else list(queries._replace(paths=files).texts())
        if not asked:
            raise InputError(f"{files[0]} holds no queries")
        texts = queries.texts(set(asked))
        self._check_queries(asked, texts, files)
        run = None if form == "query" else run
        return QuerySelection({query: texts[query] for query in asked}, files, run)

    def training_pools(
        self, selection: QuerySelection, depth: int, tokenizer: Tokenizer, with_relevant: bool
    ) -> CandidatePools:
        """Tokenise the selected queries and their `depth` best candidates, of a run or by BM25.

        `with_relevant` puts every relevant document in the collection, a candidate or not.
        """
        with self._first_stage(selection, depth) as (candidates, _):
            return self._pools(selection, candidates.top(depth), tokenizer, with_relevant, {})

    def ranking_pools(
        self, selection: QuerySelection, depth: int | None, tokenizer: Tokenizer, cutoff: int
    ) -> CandidatePools:
        """Tokenise the selected queries and `depth` candidates each, and keep their first stage.

        Without a `depth`, all of a run's documents are candidates. BM25 retrieves at least the
        `cutoff` documents that a measure looks at.
        """
        if selection.run is None:
            depth = depth or DEFAULT_DEPTH
        retrieved = max(depth or 0, cutoff, DEFAULT_DEPTH)
        with self._first_stage(selection, retrieved) as (candidates, run):
            first_stage = run.ranking(candidates)
        return self._pools(selection, candidates.top(depth), tokenizer, False, first_stage)

    @contextmanager
    def _first_stage(
        self, selection: QuerySelection, retrieved: int
    ) -> Iterator[tuple[Candidates, RunFiles]]:
        """Give a selection's candidates, with the run that they were read from.

        Unless the selection is a run, BM25 writes one of `retrieved` documents for each query.
        """
        with scratch_folder() as temporary_folder:
            run = selection.run
            source = f"{run.paths[0]}" if run else "BM25's run"
            if run is None:
                if selection.files:
                    log.info(f"{selection.files[0]} is read as a list of queries")
                cache = self.cache or temporary_folder
                path = self._retrieve(selection.texts, retrieved, cache)
                run = RunFiles([path], ReadOptions(), TREC)
            candidates = run.candidates().of_queries(selection.texts)
            self._check_some_are_judged(candidates, source)
            yield candidates, run

    def _retrieve(self, queries: dict[str, str], depth: int, cache: Path) -> Path:
        """Return the file in `cache` of BM25's run for these texts by id, writing it if need be."""
        watch, files = FileWatch(), self.files("doc")
        contents = [(path.suffixes, watch.checksum(path)) for path in self.docs]

        def write(folder: Path) -> None:
            """Retrieve from the very bytes that name the entry, and write the run."""
            with watch.reading(self.docs):
                ranking = bm25.retrieve(files, queries, depth, self.terms_of)
            if not ranking:
                raise InputError(f"no query shares a word with a document of {self.docs[0]}")
            with (folder / "run").open("w", encoding="utf-8") as file:
                file.writelines(run_lines(ranking, "bm25"))

        rules = files.reading, self.columns, self.terms_of.__name__
        run_id = fingerprint(contents, list(queries.items()), depth, rules)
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
        self._check_candidates_exist(candidates, rows, selection.run)
        self._check_relevant_exist(relevant, collection)
        query_texts = [texts[query] for query in candidates.queries]
        queries = Sequences.of(encode_texts(tokenizer, query_texts, self.is_canonical))
        return CandidatePools(
            list(texts), candidates, queries, collection, rows, qrels, first_stage
        )

    def _tokenize_documents(self, hashes: Keys, tokenizer: Tokenizer) -> Collection:
        """Return the collection of the documents whose ids have these hashes."""
        source = self.document_texts
        columns = dict.fromkeys(("text", "id", "hash"), "")
        corpus = WantedDocuments(
            source.key,
            source.parts,
            columns,
            source.reading,
            source.files,
            np.sort(hashes),
            self.is_canonical,
        )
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
        self, candidates: Candidates, rows: NDArray[np.int32], run: RunFiles | None
    ) -> None:
        """Raise if a candidate's row is -1, and name the line of `run` that has the first."""
        missing = int((rows < 0).sum())
        if missing == 0:
            return
        assert run is not None, "BM25 retrieves only documents that exist"
        mention = run.first_mention(int(candidates.documents[rows.argmin()]))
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

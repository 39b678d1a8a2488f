"""Which queries train and which validate.

A query is known by its id and its text together, since collections share ids and files are copied.
"""

from pathlib import Path
from typing import NamedTuple

from seqmill.data.corpus import expand
from seqmill.data.retrieval.pools import QuerySelection, RetrievalDataset
from seqmill.tasks.encoder.rerank.recipe import RerankDataSection
from seqmill.utils.errors import InputError
from seqmill.utils.messages import concerning, first_few, log

_HELD_OUT = 5  # Where no file names the queries, one judged query in this many validates.


class Split(NamedTuple):
    library: RetrievalDataset
    choice: QuerySelection


class Splits:
    """It keeps each library that it opens, so that judgements are read once."""

    def __init__(self, cache: Path | None) -> None:
        self._cache, self._libraries = cache, list[RetrievalDataset]()

    def validation(self, data: RerankDataSection) -> Split:
        """For one of the `validation_sets`."""
        library = self._library(data)
        if files := _named(data, "valid"):
            return Split(library, files)
        judged = _judged(library)
        return Split(library, judged[_HELD_OUT - 1 :: _HELD_OUT] or judged[-1:])

    def training(self, data: RerankDataSection) -> dict[str, Split]:
        """Of each corpus. One that names no queries has the judged ones that no set validates."""
        held, found = set[tuple[str, str]](), {}
        for name, own in data.validation_sets().items():
            with concerning("validation set", name):
                library, choice = self.validation(own)
                held.update(library.texts_of(library.names_in(choice)).items())
        for name, own in data.members("train").items():
            with concerning("corpus", name):
                found[name] = self._training(own, held)
        return found

    def _training(self, data: RerankDataSection, held: set[tuple[str, str]]) -> Split:
        library = self._library(data)
        texts = library.texts_of([name for name, _ in held]) if held else {}
        barred = {name for name, _ in texts.items() & held}
        if files := _named(data, "train"):
            if barred and (both := [name for name in library.names_in(files) if name in barred]):
                some = first_few(both[:3], len(both))
                log.warning(f"these queries both train and validate: {some}")
            return Split(library, files)
        if not (chosen := [name for name in _judged(library) if name not in barred]):
            raise InputError("every judged query is for validation; name others as data.train")
        return Split(library, chosen)

    def _library(self, data: RerankDataSection) -> RetrievalDataset:
        queries, docs, qrels = (expand(key, name) for key, name in data.files().items())
        library = RetrievalDataset(queries, docs, qrels, data.encoding, self._cache)
        if library not in self._libraries:
            self._libraries.append(library)
        return self._libraries[self._libraries.index(library)]


def _named(data: RerankDataSection, split: str) -> list[Path]:
    files = getattr(data, split)
    if files.source or files.target:
        raise InputError(
            f"this task has no source and target; name a run or a list as data.{split}"
        )
    return expand(f"data.{split}", files.path) if files.path else []


def _judged(library: RetrievalDataset) -> list[str]:
    if library.judgements[1:]:
        raise InputError("data.train is missing, and data.qrels may hold test queries; name it")
    return library.judged()

"""Which queries train and which validate.

A query is known by its id and its text together, since collections share ids and files are copied.
"""

from pathlib import Path
from typing import NamedTuple

from seqmill.data.corpus import expand_glob
from seqmill.data.retrieval.pools import QuerySelection, RetrievalDataset
from seqmill.tasks.encoder.rerank.recipe import RerankDataSection
from seqmill.utils.errors import InputError
from seqmill.utils.messages import first_few, label_messages, log

_HELD_OUT_ONE_IN = 5  # Where no file names the queries, one judged query in this many validates.


class Split(NamedTuple):
    """Some of a dataset's queries, to train or to validate on."""

    dataset: RetrievalDataset
    selection: QuerySelection


class Splitter:
    """The chooser of a recipe's splits, which reads shared judgements only once."""

    def __init__(self, cache: Path | None) -> None:
        """Take the folder for tokenised documents, or None to hold them in memory."""
        self._cache = cache
        self._datasets: list[RetrievalDataset] = []

    def validation_split(self, data: RerankDataSection) -> Split:
        """Return the queries that one validation set names, or else every fifth judged query."""
        dataset = self._open_dataset(data)
        if files := _selection_files(data, "valid"):
            return Split(dataset, files)
        judged = _queries_to_divide(dataset)
        return Split(dataset, judged[_HELD_OUT_ONE_IN - 1 :: _HELD_OUT_ONE_IN] or judged[-1:])

    def training_splits(self, data: RerankDataSection) -> dict[str, Split]:
        """Return each corpus's training split, by the corpus's name.

        A corpus that names no queries uses all that are judged and are in no validation set.
        """
        held_out: set[tuple[str, str]] = set()
        for name, set_data in data.validation_sets().items():
            with label_messages("validation set", name):
                dataset, selection = self.validation_split(set_data)
                held_out.update(dataset.query_texts(dataset.query_ids(selection)).items())
        splits = {}
        for name, corpus_data in data.members("train").items():
            with label_messages("corpus", name):
                splits[name] = self._training_split(corpus_data, held_out)
        return splits

    def _training_split(self, data: RerankDataSection, held_out: set[tuple[str, str]]) -> Split:
        """Return one corpus's training split, given the id and text of every validation query."""
        dataset = self._open_dataset(data)
        texts = dataset.query_texts([name for name, _ in held_out]) if held_out else {}
        validating = {name for name, _ in texts.items() & held_out}
        if files := _selection_files(data, "train"):
            listed = dataset.query_ids(files) if validating else []
            overlap = [name for name in listed if name in validating]
            if overlap:
                names = first_few(overlap[:3], len(overlap))
                log.warning(f"these queries both train and validate: {names}")
            return Split(dataset, files)
        remaining = [name for name in _queries_to_divide(dataset) if name not in validating]
        if not remaining:
            raise InputError("every judged query is for validation; name others as data.train")
        return Split(dataset, remaining)

    def _open_dataset(self, data: RerankDataSection) -> RetrievalDataset:
        """Return the dataset that these keys name, reusing an earlier one of the same files."""
        queries, docs, qrels = (expand_glob(key, name) for key, name in data.files().items())
        dataset = RetrievalDataset(queries, docs, qrels, data.encoding, self._cache)
        if dataset not in self._datasets:
            self._datasets.append(dataset)
        return self._datasets[self._datasets.index(dataset)]


def _selection_files(data: RerankDataSection, split: str) -> list[Path]:
    """Return the runs or lists of queries that `data.train` or `data.valid` names, if any."""
    files = getattr(data, split)
    if files.source or files.target:
        raise InputError(
            f"this task has no source and target; name a run or a list as data.{split}"
        )
    return expand_glob(f"data.{split}", files.path) if files.path else []


def _queries_to_divide(dataset: RetrievalDataset) -> list[str]:
    """Return the judged queries, unless several files judge them, as one may be a test set's."""
    if len(dataset.judgements) > 1:
        raise InputError("data.train is missing, and data.qrels may hold test queries; name it")
    return dataset.judged()

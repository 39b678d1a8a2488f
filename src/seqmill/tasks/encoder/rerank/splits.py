"""Which queries train and which validate.

A model's `QueryRecord` decides both, together with the recipe. A run's own record gives the split
that the run was set up with, so its stages, its resumptions and later runs all keep to it.
"""

import math
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from seqmill.data.corpus import expand_glob
from seqmill.data.matching import text_key
from seqmill.data.retrieval import bm25
from seqmill.data.retrieval.pools import QuerySelection, RetrievalDataset
from seqmill.data.retrieval.query_record import QueryRecord
from seqmill.data.seen.history import current_history
from seqmill.data.splits import NothingHeldOutError
from seqmill.data.tables.columns import Keys, ReadOptions
from seqmill.tasks.encoder.rerank.recipe import RerankDataSection, RerankRecipe
from seqmill.utils.errors import InputError
from seqmill.utils.messages import first_few, label_messages, log, quiet

Query = tuple[str, str]  # A query's id and its text.
_HELD_OUT_ONE_IN = 5  # Where no file names the queries, one judged query in this many validates.
_MOST_FROM_TRAIN = 1000  # No more new queries are held out of those that `data.train` names.


class Split(NamedTuple):
    """Some of a dataset's queries, to train or to validate on."""

    dataset: RetrievalDataset
    selection: QuerySelection


class Splitter:
    """The chooser of a recipe's splits, which reads shared judgements only once."""

    def __init__(self, cache: Path | None, record: QueryRecord | None) -> None:
        """Take the folder for tokenised documents, and the record of the weights, if they exist."""
        self._cache = cache
        self._record = record or QueryRecord()
        self._datasets: list[RetrievalDataset] = []
        self._history = current_history()
        # Such a run has trained on any overlap already, so its validation gives way instead.
        self._began_unrecorded = self._history.is_resuming and self._history.record.began_unrecorded

    def validation_split(self, data: RerankDataSection) -> Split:
        """Return one validation set's queries, less any that the weights were trained on."""
        dataset = self._open_dataset(data)
        files = _selection_files(data, "valid")
        if not files and data.train.given:
            return Split(dataset, self._slice_of(dataset.select(_selection_files(data, "train"))))
        selection = dataset.select(files) if files else _queries_to_divide(dataset)
        unseen = self._record.unseen(selection.texts)
        if not unseen:
            error = NothingHeldOutError if self._began_unrecorded else InputError
            raise error(
                f"the model was trained on every query of {(files or dataset.judgements)[0]}; "
                "name others as data.valid"
            )
        if not files:
            return Split(dataset, selection.only(self._hold_out(unseen, len(unseen))))
        _report_left_out(selection, unseen, "data.valid", "the model was trained on them")
        return Split(dataset, selection.only(unseen))

    def training_splits(self, recipe: RerankRecipe) -> tuple[dict[str, Split], QueryRecord]:
        """Return each corpus's training split by its name, and the record of the whole run.

        No split has the text of a validation query. A corpus that names no queries has the rest of
        those that are judged.
        """
        if self._began_unrecorded:
            self._record = QueryRecord()  # This gives the split that the run began with.
        validating: set[Query] = set()
        for name, set_data in recipe.data.validation_sets().items():
            with label_messages("validation set", name), quiet(), suppress(NothingHeldOutError):
                validating.update(self.validation_split(set_data).selection.texts.items())
        splits = {}
        for name, corpus_data in recipe.data.members("train").items():
            with label_messages("corpus", name):
                splits[name] = self._training_split(corpus_data, validating)
        training = [text for split in splits.values() for text in split.selection.texts.values()]
        for number, stage in enumerate(recipe.stages or (), 1):
            if stage.data:
                files = expand_glob(f"stages.{number}.data", stage.data)
                selection = self._open_dataset(recipe.data).select(files)
                training += self._outside(validating, selection).values()
        record = self._record.extended(training, [text for _, text in validating])
        if any(text_key(text) in record.trained for _, text in validating):
            self._history.has_narrowed_validation = True
        return splits, record

    def _slice_of(self, listed: QuerySelection) -> QuerySelection:
        """Return the queries of `data.train` that validate, or raise if it can spare none."""
        unseen = self._record.unseen(listed.texts)
        held_out = listed.only(self._hold_out(unseen, _MOST_FROM_TRAIN))
        if len(held_out.texts) in (0, len(listed.texts)):
            raise NothingHeldOutError("data.train can spare no unseen query to validate on")
        return held_out

    def _hold_out(self, unseen: dict[str, str], most: int) -> set[str]:
        """Return the queries that were held out before, and every fifth new one, up to `most`."""
        inherited = self._record.held_out(unseen)
        fresh = [name for name in unseen if name not in inherited]
        stride = max(_HELD_OUT_ONE_IN, math.ceil(len(fresh) / most))
        return {*inherited, *fresh[stride - 1 :: stride]} or set(fresh[-1:])

    def _training_split(self, data: RerankDataSection, validating: set[Query]) -> Split:
        """Return one corpus's training split, given this run's validation queries."""
        dataset = self._open_dataset(data)
        files = _selection_files(data, "train")
        selection = dataset.select(files) if files else _queries_to_divide(dataset)
        remaining = self._outside(validating, selection)
        if not remaining:
            raise InputError(
                f"every query of {(files or dataset.judgements)[0]} is for validation, or has the "
                "text of one that is; name others as data.train"
            )
        if data.valid.given or (files and not data.divide_train):
            _report_left_out(selection, remaining, "data.train", "validation has their texts")
        return Split(dataset, selection.only(remaining))

    def _outside(self, validating: set[Query], selection: QuerySelection) -> dict[str, str]:
        """Return the texts by id of the selected queries that may train beside those validating."""
        queries = selection.texts.items()
        if self._began_unrecorded:
            return dict(query for query in queries if selection.files or query not in validating)
        keys = {text_key(text) for _, text in validating}
        return {name: text for name, text in queries if text_key(text) not in keys}

    def _open_dataset(self, data: RerankDataSection) -> RetrievalDataset:
        """Return the dataset that these keys name, reusing an earlier one of the same files."""
        queries, docs, qrels = (expand_glob(key, name) for key, name in data.files().items())
        keys = Keys(encoding=None, format=None)  # A key for all the files would spoil the others.
        reading = ReadOptions(data.encoding, data.delimiter, data.quoted, keys=keys)
        terms_of = bm25.split_terms
        if self._began_unrecorded:  # Its files are read, and searched, as when it began.
            reading, terms_of = reading._replace(strict=False), bm25.format_1_terms
        columns = data.columns.model_dump(exclude_none=True)
        dataset = RetrievalDataset(queries, docs, qrels, reading, columns, self._cache, terms_of)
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


def _queries_to_divide(dataset: RetrievalDataset) -> QuerySelection:
    """Return the judged queries, unless several files judge them, as one may be a test set's."""
    if len(dataset.judgements) > 1:
        raise InputError("data.train is missing, and data.qrels may hold test queries; name it")
    return dataset.judged()


def _report_left_out(selection: QuerySelection, kept: dict[str, str], key: str, why: str) -> None:
    """Count the selected queries that are not kept, if there are any, and name the first few."""
    left_out = [name for name in selection.texts if name not in kept]
    if left_out:
        log.info(
            f"{key}: {len(left_out):,} of the {len(selection.texts):,} queries are left out, since "
            f"{why}: {first_few(left_out[:3], len(left_out))}"
        )

"""The counts and lengths of a run's examples, for the report and for `seqmill check`."""

from typing import Literal

import numpy as np
from numpy.typing import NDArray

from seqmill.core.examples import Examples
from seqmill.reporting.contents import Conditions, CorpusStatistics, Statistics
from seqmill.training.setup.prepare import PreparedRun
from seqmill.training.stages import StageRun, corpus_shares
from seqmill.utils.files import fingerprint

_HISTOGRAM_BINS = 24


def statistics_of(stage_run: StageRun) -> Statistics:
    """Return the statistics of each training corpus and each validation set of a stage."""
    train = stage_run.train
    ids_by_corpus = train.by_corpus()
    shares = corpus_shares(train, stage_run.recipe)
    if not shares:
        shares = [len(ids) / len(train) for ids in ids_by_corpus.values()]
    corpora = [
        _describe_corpus("train", name, train.sizes[ids.start : ids.stop], share)
        for (name, ids), share in zip(ids_by_corpus.items(), shares, strict=True)
        if ids
    ]
    notes = _describe_problems("train", train)
    for name, (examples, _) in stage_run.valid.items():
        corpora.append(_describe_corpus("valid", name, examples.sizes, None))
        notes += _describe_problems(f"valid {name}".strip(), examples)
    return Statistics(corpora=corpora, notes=notes)


def conditions_of(run: PreparedRun) -> Conditions:
    """Return what the scores of a run's best model rest on, which is a model of its last stage."""
    texts = [
        examples.store.corpus.fingerprint if examples.store else examples.digest
        for examples, _ in run.stages.stage_runs[-1].valid.values()
    ]
    return Conditions(
        given=run.identity.given,
        data=run.identity.data,
        valid_texts=fingerprint(texts) if texts else None,
        metric_variants=run.identity.metric_variants,
        higher_is_better=run.task.metrics.get(run.recipe.valid.metric),
    )


def _describe_corpus(
    split: Literal["train", "valid"], name: str, sizes: NDArray[np.int32], share: float | None
) -> CorpusStatistics:
    """Summarise a corpus from the token count of each example and its share of an epoch."""
    count_by_length = np.bincount(sizes, minlength=1)
    # These are the ranks of the shortest example, the median, the 95th percentile and the longest.
    ranks = [0.5, len(sizes) / 2, 0.95 * len(sizes), len(sizes)]
    num_lengths = len(count_by_length)
    bin_of_length = np.arange(num_lengths) * min(_HISTOGRAM_BINS, num_lengths) // num_lengths
    return CorpusStatistics(
        split=split,
        name=name,
        examples=len(sizes),
        tokens=sizes.sum().item(),
        share=share,
        lengths=count_by_length.cumsum().searchsorted(ranks).tolist(),
        histogram=np.bincount(bin_of_length, count_by_length).tolist(),
    )


def _describe_problems(label: str, examples: Examples) -> list[str]:
    """Return a sentence on unknown tokens, and one for each reason to drop or cut rows."""
    store = examples.store
    if store is None:
        return []
    notes = [f"{label}: {note}" for note in store.corpus.notes]
    if store.unknown:
        tokens = sum(len(column.tokens) for column in store.columns[: store.corpus.text_columns])
        notes.append(f"{label}: {store.unknown / max(1, tokens):.3%} of the tokens are unknown")
    rows = len(store.places)
    for problem, count in examples.problems.items():
        if count:
            notes.append(f"{label}: {count:,} of {rows:,} ({count / rows:.2%}) {problem}")
    return notes

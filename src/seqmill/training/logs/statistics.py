"""Counts and lengths of a run's examples."""

import numpy as np

from seqmill.core.task import Examples
from seqmill.report.contents import CorpusStatistics, Statistics
from seqmill.training.stages import StageRun, corpus_shares

_BINS = 24


def statistics_of(stage_run: StageRun) -> Statistics:
    train, corpora = stage_run.train, stage_run.train.by_corpus()
    shares = corpus_shares(train, stage_run.recipe) or [
        len(own) / len(train) for own in corpora.values()
    ]
    rows = [
        _described("train", name, train.sizes[own.start : own.stop], share)
        for (name, own), share in zip(corpora.items(), shares, strict=True)
    ]
    rows += [_described("valid", name, own.sizes, None) for name, own in stage_run.valid.items()]
    notes = _notes("train", train)
    for name, own in stage_run.valid.items():
        notes += _notes(f"valid {name}".strip(), own)
    return Statistics(corpora=rows, notes=notes)


def _described(split: str, name: str, sizes: np.ndarray, share: float | None) -> CorpusStatistics:
    counts = np.bincount(sizes, minlength=1)
    lengths = counts.cumsum().searchsorted([0.5, len(sizes) / 2, 0.95 * len(sizes), len(sizes)])
    bins = np.arange(len(counts)) * min(_BINS, len(counts)) // len(counts)
    own = {"split": split, "name": name, "examples": len(sizes), "tokens": sizes.sum().item()}
    shape = {"lengths": lengths.tolist(), "histogram": np.bincount(bins, counts).tolist()}
    return CorpusStatistics.model_validate(own | shape | {"share": share})


def _notes(name: str, examples: Examples) -> list[str]:
    if (store := examples.store) is None:
        return []
    tokens = sum(len(column.tokens) for column in store.columns[: store.corpus.text_columns])
    rows, unknown = len(store.places), store.unknown / max(1, tokens)
    notes = [f"{name}: {unknown:.3%} of the tokens are unknown"] * bool(unknown)
    problems = examples.problems.items()
    return notes + [
        f"{name}: {n:,} of {rows:,} ({n / rows:.2%}) {what}" for what, n in problems if n
    ]

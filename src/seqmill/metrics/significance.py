"""Scores of several systems on one test set, with confidence intervals and paired p-values.

BLEU, chrF and TER go through sacreBLEU's own paired bootstrap. ROUGE has the same test, made here.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import zip_longest
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from sacrebleu import BLEU, CHRF, TER
from sacrebleu.significance import PairedTest, estimate_ci

from seqmill.metrics.conventions import Conventions
from seqmill.metrics.text import ROUGES, LineRouge
from seqmill.utils import rng

RESAMPLES = 1000
# sacreBLEU holds every resample of every line's counts at once, and the references' n-grams.
BYTES_PER_LINE = 160_000
LABELS = {"bleu": "BLEU", "chrf": "chrF", "chrf++": "chrF++", "ter": "TER"}
LABELS |= {name: f"ROUGE-{name[5:]}" for name in ROUGES}
LOWER_IS_BETTER = ("ter",)
_SEED = 12345  # This is sacreBLEU's default, so its command gives the very same figures.
_SEED_VARIABLE = "SACREBLEU_SEED"

Outputs = Sequence[str]
LineReferences = Sequence[tuple[str, ...]]  # For each line, its one or more references.


class Estimate(NamedTuple):
    """One system's score by one metric."""

    score: float
    ci: float  # This is half the width of the 95% confidence interval.
    p: float | None  # This is against the first system, which has none itself.


class Estimates(NamedTuple):
    """Every system's score by one metric, and the signature that says how to get them again."""

    systems: list[Estimate]
    signature: str


class Scorer(Protocol):
    """A way to score outputs, which gives one or more of the metrics in `LABELS`."""

    def scores(self, outputs: Outputs, references: LineReferences) -> dict[str, float]:
        """Return one system's scores, by metric."""

    def test(self, systems: Sequence[Outputs], references: LineReferences) -> dict[str, Estimates]:
        """Return the scores of some systems, each tested against the first, by metric."""


class _SacreBleuScorer:
    """One of sacreBLEU's metrics."""

    def __init__(self, name: str, make: Callable[..., Any], tokenizer: str | None = None) -> None:
        """Take a function that makes the metric, and any BLEU tokenizer to apply beforehand."""
        self._name = name
        self._make = make
        self._tokenizer = tokenizer
        self._tokenize = BLEU(tokenize=tokenizer).tokenizer if tokenizer else str

    def scores(self, outputs: Outputs, references: LineReferences) -> dict[str, float]:
        """Return one system's score."""
        texts = list(map(self._tokenize, outputs))
        return {self._name: self._against(references).corpus_score(texts, None).score}

    def test(self, systems: Sequence[Outputs], references: LineReferences) -> dict[str, Estimates]:
        """Return the results of sacreBLEU's paired bootstrap."""
        named: Any = [("", list(map(self._tokenize, outputs))) for outputs in systems]
        metrics = {self._name: self._against(references)}
        with _fixed_seed():
            test = PairedTest(named, metrics, None, test_type="bs", n_samples=RESAMPLES)
        signatures, results = test()
        ((label, signature),) = signatures.items()
        if self._tokenizer:
            signature.update("pretok", self._tokenizer)
        column: list[Any] = results[label]
        estimates = [Estimate(float(x.score), float(x.ci), x.p_value) for x in column]
        return {self._name: Estimates(_with_ties_settled(estimates), str(signature))}

    def _against(self, references: LineReferences) -> Any:
        """Return the metric, holding these references. None stands for one that a line lacks."""
        lines = (map(self._tokenize, texts) for texts in references)
        return self._make(references=list(zip_longest(*lines)))


class _RougeScorer:
    """The four `ROUGES`, each of which is a mean over the lines."""

    def __init__(self, conventions: Conventions) -> None:
        self._rouge = LineRouge(conventions)

    def scores(self, outputs: Outputs, references: LineReferences) -> dict[str, float]:
        """Return one system's scores."""
        return dict(zip(ROUGES, self._by_line(outputs, references).mean(0).tolist(), strict=True))

    def test(self, systems: Sequence[Outputs], references: LineReferences) -> dict[str, Estimates]:
        """Return the results of a paired bootstrap over the lines' scores."""
        by_line = np.stack([self._by_line(outputs, references) for outputs in systems], 1)
        counts = "/".join({str(len(texts)) for texts in references})
        signature = (
            f"nrefs:{'var' if '/' in counts else counts}|bs:{RESAMPLES}|seed:{_SEED}|stem:yes|"
            f"tok:{self._rouge.words.name}"
        )
        return {
            name: Estimates(bootstrap_means(by_line[:, :, index]), signature)
            for index, name in enumerate(ROUGES)
        }

    def _by_line(self, outputs: Outputs, references: LineReferences) -> NDArray[np.float64]:
        """Return the scores from 0 to 100, of shape `[lines, len(ROUGES)]`."""
        lines = ((output, *texts) for output, texts in zip(outputs, references, strict=True))
        return 100 * np.array([self._rouge.f_measures(line) for line in lines], np.float64)


def _ter(conventions: Conventions) -> Scorer:
    """Return TER over BLEU's tokens, wherever spaces alone would not find the words."""
    tokenizer = conventions.bleu_tokenizer
    if tokenizer == "zh":
        return _SacreBleuScorer("ter", partial(TER, normalized=True, asian_support=True))
    return _SacreBleuScorer("ter", TER, None if tokenizer == "13a" else tokenizer)


# `force` only silences a warning about text that looks tokenised.
SCORERS: dict[str, Callable[[Conventions], Scorer]] = {
    "bleu": lambda x: _SacreBleuScorer(
        "bleu", partial(BLEU, force=True, tokenize=x.bleu_tokenizer)
    ),
    "chrf": lambda _: _SacreBleuScorer("chrf", CHRF),
    "chrf++": lambda _: _SacreBleuScorer("chrf++", partial(CHRF, word_order=2)),
    "ter": _ter,
    "rouge": _RougeScorer,
}


def bootstrap_means(values: NDArray[np.float64]) -> list[Estimate]:
    """Return the mean of each column of `[lines, systems]`, tested as sacreBLEU tests a score."""
    lines = np.arange(len(values))
    draws = (rng.mix("resample", _SEED, n, lines) % np.uint64(len(lines)) for n in range(RESAMPLES))
    resampled = np.stack([values[draw].mean(0) for draw in draws])
    means = values.mean(0)
    gaps = np.abs(resampled - resampled[:, :1])
    as_large = (gaps - gaps.mean(0) > np.abs(means - means[0])).sum(0)
    p_values = [None, *((as_large[1:] + 1) / (RESAMPLES + 1)).tolist()]
    margins = [float(estimate_ci(scores)[1]) for scores in resampled.T]
    return _with_ties_settled(list(map(Estimate, means.tolist(), margins, p_values)))


def _with_ties_settled(estimates: list[Estimate]) -> list[Estimate]:
    """Give p = 1 to each system that ties with the first in the test set and in every resample.

    The test counts the resamples whose gap is larger than the real one. With no gap anywhere, it
    finds none, and gives its lowest p-value.
    """
    first, lowest = estimates[0], 1 / (RESAMPLES + 1)
    return [x._replace(p=1.0) if (x.score, x.p) == (first.score, lowest) else x for x in estimates]


@contextmanager
def _fixed_seed() -> Iterator[None]:
    """Set sacreBLEU's seed, which it takes only from the environment, inside this context."""
    before = os.environ.get(_SEED_VARIABLE)
    os.environ[_SEED_VARIABLE] = str(_SEED)
    try:
        yield
    finally:
        del os.environ[_SEED_VARIABLE]
        if before is not None:
            os.environ[_SEED_VARIABLE] = before

"""BLEU, chrF and ROUGE of a corpus. They add up block by block, in constant memory."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
from sacrebleu import BLEU, CHRF
from sacrebleu.tokenizers.tokenizer_13a import Tokenizer13a
from sacrebleu.tokenizers.tokenizer_re import TokenizerRegexp

from seqmill.utils.extras import require

_LINES_AT_ONCE = 256
ROUGES = ("rouge1", "rouge2", "rougeL")


class Metric(Protocol):
    """A corpus-level score that is fed its lines a block at a time."""

    def add(self, outputs: Sequence[str], references: Sequence[str]) -> None:
        """Take in some outputs, with one reference for each."""

    def describe(self) -> str:
        """Return the score of all the lines so far, as a line to print."""


class SacreBleuMetric:
    """One of sacreBLEU's metrics, as a `Metric`.

    Its public `corpus_score` would hold the n-grams of all the references at once. So this calls
    the two private methods behind it, and keeps only the sums of the sufficient statistics.
    """

    def __init__(self, label: str, metric: BLEU | CHRF) -> None:
        self._label = label
        self._metric = metric
        self._totals: Any = 0  # This becomes an array with the first lines.

    def add(self, outputs: Sequence[str], references: Sequence[str]) -> None:
        """Add the n-gram statistics of some outputs, with one reference for each."""
        for start in range(0, len(outputs), _LINES_AT_ONCE):
            block = slice(start, start + _LINES_AT_ONCE)
            rows = self._metric._extract_corpus_statistics(outputs[block], [references[block]])
            self._totals = self._totals + np.sum(rows, 0)
        # Each of these tokenizers would otherwise cache 65,536 lines.
        for tokenizer in (Tokenizer13a, TokenizerRegexp):
            tokenizer.__call__.cache_clear()

    def result(self) -> Any:
        """Return sacreBLEU's `Score` object for all the lines so far."""
        return self._metric._compute_score_from_stats(self._totals.tolist())

    def describe(self) -> str:
        """Return the score with sacreBLEU's signature."""
        return f"{self._label} {self.result().score:.2f}  {self._metric.get_signature()}"


class TokenBleu(SacreBleuMetric):
    """fairseq's BLEU, which takes the tokens as they stand and has no smoothing."""

    def __init__(self) -> None:
        super().__init__("BLEU4", BLEU(force=True, tokenize="none", smooth_method="none"))

    def describe(self) -> str:
        """Return the score as `fairseq-score` prints it."""
        bleu = self.result()
        return (
            f"BLEU4 = {bleu.score:.2f}, {bleu.prec_str} (BP={bleu.bp:.3f}, "
            f"ratio={bleu.ratio:.3f}, syslen={bleu.sys_len}, reflen={bleu.ref_len})"
        )


class Rouge:
    """ROUGE-1, ROUGE-2 and ROUGE-L, each as the mean F-measure of the lines, with stemming."""

    def __init__(self) -> None:
        self._sums = dict.fromkeys(ROUGES, 0.0)
        self._lines = 0
        rouge_scorer = require("rouge_score.rouge_scorer", "ROUGE", "rouge")
        self._scorer = rouge_scorer.RougeScorer(list(ROUGES), use_stemmer=True)

    def add(self, outputs: Sequence[str], references: Sequence[str]) -> None:
        """Add the F-measures of some outputs, with one reference for each."""
        self._lines += len(outputs)
        for output, reference in zip(outputs, references, strict=True):
            for name, score in self._scorer.score(reference, output).items():
                self._sums[name] += score.fmeasure

    def result(self) -> dict[str, float]:
        """Return each score from 0 to 100, by its name in `ROUGES`."""
        return {name: 100 * total / self._lines for name, total in self._sums.items()}

    def describe(self) -> str:
        """Return the three scores on one line."""
        return "  ".join(f"ROUGE-{name[-1]} {score:.2f}" for name, score in self.result().items())


_DEFAULT_METRICS = {
    # `force` only silences a warning about text that looks tokenised.
    "bleu": lambda: SacreBleuMetric("BLEU", BLEU(force=True)),
    "chrf": lambda: SacreBleuMetric("chrF", CHRF()),
}
METRICS: dict[str, Callable[[], Metric]] = {
    **_DEFAULT_METRICS,
    "token-bleu": TokenBleu,
    "rouge": Rouge,
}


def text_scores(outputs: Sequence[str], references: Sequence[str]) -> dict[str, float]:
    """Return the `bleu` and `chrf` of a corpus, with sacreBLEU's default settings."""
    scores = {}
    for name, make_metric in _DEFAULT_METRICS.items():
        metric = make_metric()
        metric.add(outputs, references)
        scores[name] = metric.result().score
    return scores


def perplexity(nll: float) -> float:
    """Return the exponential of a mean negative log-likelihood, capped so as not to overflow."""
    return math.exp(min(nll, 700))

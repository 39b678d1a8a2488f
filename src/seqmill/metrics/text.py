"""BLEU, chrF and ROUGE of a corpus. They add up block by block, in constant memory."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from sacrebleu import BLEU, CHRF
from sacrebleu.tokenizers.tokenizer_13a import Tokenizer13a
from sacrebleu.tokenizers.tokenizer_re import TokenizerRegexp

from seqmill.metrics.subwords import MARKS, MarkCounts, Marks
from seqmill.utils.extras import require

_LINES_AT_ONCE = 256
ROUGES = ("rouge1", "rouge2", "rougeL")
Line = tuple[str, ...]  # An output, and then its references.


class Metric:
    """A corpus-level score that is fed its lines a block at a time.

    Only the last line settles whether a corpus is cut into subwords. So beside the totals of the
    lines as they stand, this keeps what joining each kind of mark would add to those totals.
    """

    joins_subwords = True

    def __init__(self) -> None:
        self._totals: Any = 0  # This becomes an array with the first lines.
        self._gains_if_joined: dict[Marks | None, Any] = defaultdict(int)
        self._mark_counts = MarkCounts()

    def add(self, outputs: Sequence[str], *references: Sequence[str]) -> None:
        """Take in some outputs, and one or more sets of references that are parallel to them."""
        lines = list(zip(outputs, *references, strict=True))
        for start in range(0, len(lines), _LINES_AT_ONCE):
            block = lines[start : start + _LINES_AT_ONCE]
            self._totals = self._totals + self._statistics(block)
            if self.joins_subwords:
                self._add_joined(block)

    def describe(self) -> str:
        """Return the score of all the lines so far, as a line to print."""
        marks = self._mark_counts.marks()
        return self._summary() + (f"  (subwords joined at {marks.sign})" if marks else "")

    def _add_joined(self, lines: list[Line]) -> None:
        """Count these lines' marks, and note what joining each kind does to the statistics."""
        self._mark_counts.add(lines)
        for marks in MARKS:
            if signed := [line for line in lines if any(marks.sign in text for text in line)]:
                joined = [tuple(map(marks.join, line)) for line in signed]
                self._gains_if_joined[marks] += self._statistics(joined) - self._statistics(signed)

    def _word_totals(self) -> list[Any]:
        """Return the sums of all the lines' statistics, with any subwords joined."""
        return list((self._totals + self._gains_if_joined[self._mark_counts.marks()]).tolist())

    def _statistics(self, lines: list[Line]) -> Any:
        """Return an array with the sums of some lines' sufficient statistics."""
        raise NotImplementedError

    def _summary(self) -> str:
        """Return the score with its name, in the form that the field prints."""
        raise NotImplementedError


class SacreBleuMetric(Metric):
    """One of sacreBLEU's metrics, as a `Metric`.

    Its public `corpus_score` would hold the n-grams of all the references at once. So this calls
    the two private methods behind it, and keeps only the sums of the sufficient statistics.
    """

    def __init__(self, label: str, metric: BLEU | CHRF) -> None:
        super().__init__()
        self._label = label
        self._metric = metric

    def result(self) -> Any:
        """Return sacreBLEU's `Score` object for all the lines so far."""
        return self._metric._compute_score_from_stats(self._word_totals())

    def _statistics(self, lines: list[Line]) -> Any:
        """Return the sums of some lines' n-gram statistics."""
        outputs, *references = zip(*lines, strict=True)
        rows = self._metric._extract_corpus_statistics(outputs, references)
        # Each of these tokenizers would otherwise cache 65,536 lines.
        for tokenizer in (Tokenizer13a, TokenizerRegexp):
            tokenizer.__call__.cache_clear()
        return np.sum(rows, 0)

    def _summary(self) -> str:
        """Return the score with sacreBLEU's signature."""
        return f"{self._label} {self.result().score:.2f}  {self._metric.get_signature()}"


class TokenBleu(SacreBleuMetric):
    """fairseq's BLEU, which takes the tokens as they stand and has no smoothing."""

    joins_subwords = False

    def __init__(self) -> None:
        super().__init__("BLEU4", BLEU(force=True, tokenize="none", smooth_method="none"))

    def _summary(self) -> str:
        """Return the score as `fairseq-score` prints it."""
        bleu = self.result()
        return (
            f"BLEU4 = {bleu.score:.2f}, {bleu.prec_str} (BP={bleu.bp:.3f}, "
            f"ratio={bleu.ratio:.3f}, syslen={bleu.sys_len}, reflen={bleu.ref_len})"
        )


class Rouge(Metric):
    """ROUGE-1, ROUGE-2 and ROUGE-L, each as the mean F-measure of the lines, with stemming.

    Of several references, each score takes the one that suits it best, as `rouge-score` does.
    """

    def __init__(self) -> None:
        super().__init__()
        rouge_scorer = require("rouge_score.rouge_scorer", "ROUGE", "rouge")
        self._scorer = rouge_scorer.RougeScorer(list(ROUGES), use_stemmer=True)

    def result(self) -> dict[str, float]:
        """Return each score from 0 to 100, by its name in `ROUGES`."""
        lines, *sums = self._word_totals()
        return {name: 100 * total / lines for name, total in zip(ROUGES, sums, strict=True)}

    def _statistics(self, lines: list[Line]) -> Any:
        """Return the number of some lines, and then the sum of each of their F-measures."""
        scores = [self._scorer.score_multi(references, output) for output, *references in lines]
        return np.sum([[1, *(score[name].fmeasure for name in ROUGES)] for score in scores], 0)

    def _summary(self) -> str:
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

"""Corpus scores of generated text. They add up block by block, in constant memory."""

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
    def add(self, outputs: Sequence[str], references: Sequence[str]) -> None: ...

    def describe(self) -> str: ...


class Sacre:
    """One of sacreBLEU's metrics. Its `corpus_score` would hold all the references' n-grams."""

    def __init__(self, label: str, metric: Any) -> None:
        self._label, self._metric = label, metric
        self._totals: Any = 0

    def add(self, outputs: Sequence[str], references: Sequence[str]) -> None:
        for start in range(0, len(outputs), _LINES_AT_ONCE):
            part = slice(start, start + _LINES_AT_ONCE)
            rows = self._metric._extract_corpus_statistics(outputs[part], [references[part]])
            self._totals = self._totals + np.sum(rows, 0)
        # Each would remember 65,536 lines.
        for tokenizer in (Tokenizer13a, TokenizerRegexp):
            tokenizer.__call__.cache_clear()

    def result(self) -> Any:
        return self._metric._compute_score_from_stats(self._totals.tolist())

    def describe(self) -> str:
        return f"{self._label} {self.result().score:.2f}  {self._metric.get_signature()}"


class TokenBleu(Sacre):
    """BLEU on tokens as they stand, unsmoothed, and written as fairseq wrote it."""

    def __init__(self) -> None:
        super().__init__("BLEU4", BLEU(force=True, tokenize="none", smooth_method="none"))

    def describe(self) -> str:
        found = self.result()
        return (
            f"BLEU4 = {found.score:.2f}, {found.prec_str} (BP={found.bp:.3f}, "
            f"ratio={found.ratio:.3f}, syslen={found.sys_len}, reflen={found.ref_len})"
        )


class Rouge:
    """The mean F-measure over the lines, with Porter stemming."""

    def __init__(self) -> None:
        self._sums, self._lines = dict.fromkeys(ROUGES, 0.0), 0
        module = require("rouge_score.rouge_scorer", "ROUGE", "rouge")
        self._scorer = module.RougeScorer(list(self._sums), use_stemmer=True)

    def add(self, outputs: Sequence[str], references: Sequence[str]) -> None:
        self._lines += len(outputs)
        for output, reference in zip(outputs, references, strict=True):
            for name, score in self._scorer.score(reference, output).items():
                self._sums[name] += score.fmeasure

    def result(self) -> dict[str, float]:
        return {name: 100 * total / self._lines for name, total in self._sums.items()}

    def describe(self) -> str:
        return "  ".join(f"ROUGE-{name[-1]} {x:.2f}" for name, x in self.result().items())


# `force` only silences a warning about text that looks tokenised.
_SACRE = {"bleu": lambda: Sacre("BLEU", BLEU(force=True)), "chrf": lambda: Sacre("chrF", CHRF())}
METRICS: dict[str, Callable[[], Metric]] = {**_SACRE, "token-bleu": TokenBleu, "rouge": Rouge}


def text_scores(outputs: Sequence[str], references: Sequence[str]) -> dict[str, float]:
    """sacreBLEU's `bleu` and `chrf`, with its default settings."""
    metrics = {name: make() for name, make in _SACRE.items()}
    for metric in metrics.values():
        metric.add(outputs, references)
    return {name: metric.result().score for name, metric in metrics.items()}

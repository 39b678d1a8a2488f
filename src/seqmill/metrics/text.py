"""BLEU, chrF and ROUGE of a corpus. They add up block by block, in constant memory."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np
from sacrebleu import BLEU, CHRF
from sacrebleu.tokenizers.tokenizer_re import TokenizerRegexp

from seqmill.decode.sentences import sentence_spans
from seqmill.metrics.conventions import DECIDING_LINES, Conventions
from seqmill.metrics.subwords import MARKS, MarkCounts, Marks
from seqmill.utils.extras import require
from seqmill.utils.scripts import has_unspaced_script, split_words, word_rules_name

_LINES_AT_ONCE = 256
ROUGES = ("rouge1", "rouge2", "rougeL", "rougeLsum")
References = Sequence[str | Sequence[str]]  # For each line, its one reference or its several.
Line = tuple[str, ...]  # An output, and then its references.


def conventions_of(references: References, language: str | None = None) -> Conventions:
    """Return the conventions by which every metric scores a corpus that has these references."""
    texts = [text for line in references[:DECIDING_LINES] for text in _each(line)]
    return Conventions.of(texts, language)


class Metric:
    """A corpus-level score that is fed its lines a block at a time.

    The first lines wait until there are enough to choose the `Conventions`. Only the last line
    settles whether a corpus is cut into subwords. So beside the totals of the lines as they stand,
    this keeps what joining each kind of mark would add to those totals.
    """

    joins_subwords = True

    def __init__(self, language: str | None = None) -> None:
        """Take the tag of the references' language, or None to go by their script."""
        self._language = language
        self._conventions: Conventions | None = None
        self._waiting: list[Line] = []
        self._totals: Any = 0  # This becomes an array with the first lines.
        self._gains_if_joined: dict[Marks | None, Any] = defaultdict(int)
        self._mark_counts = MarkCounts()

    def add(self, outputs: Sequence[str], references: References) -> None:
        """Take in some outputs, and the reference or references of each."""
        pairs = zip(outputs, references, strict=True)
        self._waiting += [(output, *_each(reference)) for output, reference in pairs]
        if self._conventions or len(self._waiting) >= DECIDING_LINES:
            self._count_waiting()

    def describe(self) -> str:
        """Return the score of all the lines so far, as a line to print."""
        notes = [self._summary()]
        if marks := self._mark_counts.marks():
            notes.append(f"(subwords joined at {marks.sign})")
        if self._conventions and self._conventions.is_decomposed:
            notes.append("(accents composed, as in NFC)")
        return "  ".join(notes)

    def _count_waiting(self) -> None:
        """Add the waiting lines to the totals. The first of them choose the conventions."""
        lines, self._waiting = self._waiting, []
        if self._conventions is None:
            self._conventions = conventions_of([line[1:] for line in lines], self._language)
            self._begin(self._conventions)
        prepared = self._conventions.prepared
        for start in range(0, len(lines), _LINES_AT_ONCE):
            block = [tuple(map(prepared, line)) for line in lines[start : start + _LINES_AT_ONCE]]
            self._totals = self._totals + self._statistics(block)
            if self.joins_subwords:
                self._add_joined(block)

    def _add_joined(self, lines: list[Line]) -> None:
        """Count these lines' marks, and note what joining each kind does to the statistics."""
        self._mark_counts.add(lines)
        for marks in MARKS:
            if signed := [line for line in lines if any(marks.sign in text for text in line)]:
                joined = [tuple(map(marks.join, line)) for line in signed]
                self._gains_if_joined[marks] += self._statistics(joined) - self._statistics(signed)

    def _word_totals(self) -> list[Any]:
        """Return the sums of all the lines' statistics, with any subwords joined."""
        self._count_waiting()
        return list((self._totals + self._gains_if_joined[self._mark_counts.marks()]).tolist())

    def _begin(self, conventions: Conventions) -> None:
        """Make the scorer that follows these conventions, before any line is counted."""
        raise NotImplementedError

    def _statistics(self, lines: list[Line]) -> Any:
        """Return an array with the sums of some lines' sufficient statistics."""
        raise NotImplementedError

    def _summary(self) -> str:
        """Return the score with its name, in the form that the field prints."""
        raise NotImplementedError


class SacreBleuMetric(Metric):
    """One of sacreBLEU's metrics, whose score is printed with its signature."""

    label: str
    _scorer: Any

    def __init__(self, language: str | None = None) -> None:
        super().__init__(language)
        self._reference_counts: set[int] = set()

    def result(self) -> Any:
        """Return sacreBLEU's `Score` object for all the lines so far."""
        raise NotImplementedError

    def _columns(self, lines: list[Line]) -> tuple[Sequence[str], list[Sequence[str | None]]]:
        """Return the outputs and the sets of references, with None for one that a line lacks."""
        self._reference_counts.update(map(len, lines))
        outputs, *references = zip_longest(*lines)
        return outputs, list(references)

    def _summary(self) -> str:
        """Return the score with sacreBLEU's signature."""
        return f"{self.label} {self.result().score:.2f}  {self.signature()}"

    def signature(self) -> str:
        """Return sacreBLEU's signature of the last `result`."""
        signature = self._scorer.get_signature()
        if len(self._reference_counts) > 1:
            signature.update("nrefs", "var")
        return str(signature)


class Bleu(SacreBleuMetric):
    """sacreBLEU's BLEU, with the tokenizer that suits the references."""

    label = "BLEU"

    def result(self) -> Any:
        """Return the score of the summed counts."""
        output_length, reference_length, *counts = self._word_totals()
        correct, total = counts[: len(counts) // 2], counts[len(counts) // 2 :]
        smoothing = self._scorer.smooth_method
        return BLEU.compute_bleu(correct, total, output_length, reference_length, smoothing)

    def _begin(self, conventions: Conventions) -> None:
        """Make the scorer. `force` only silences a warning about text that looks tokenised."""
        self._scorer = BLEU(force=True, tokenize=conventions.bleu_tokenizer)

    def _statistics(self, lines: list[Line]) -> Any:
        """Return the lengths of some lines, and then their matching n-grams and all of them."""
        score = self._scorer.corpus_score(*self._columns(lines))
        # Each of sacreBLEU's tokenizers would otherwise cache 65,536 lines, however long they are.
        for tokenizer in (type(self._scorer.tokenizer), TokenizerRegexp):
            if hasattr(tokenizer.__call__, "cache_clear"):
                tokenizer.__call__.cache_clear()
        return np.array([score.sys_len, score.ref_len, *score.counts, *score.totals])


class TokenBleu(Bleu):
    """fairseq's BLEU, which takes the tokens as they stand and has no smoothing."""

    joins_subwords = False

    def _begin(self, conventions: Conventions) -> None:
        """Make a scorer that has no tokenizer."""
        self._scorer = BLEU(force=True, tokenize="none", smooth_method="none")

    def _summary(self) -> str:
        """Return the score as `fairseq-score` prints it."""
        bleu = self.result()
        return (
            f"BLEU4 = {bleu.score:.2f}, {bleu.prec_str} (BP={bleu.bp:.3f}, "
            f"ratio={bleu.ratio:.3f}, syslen={bleu.sys_len}, reflen={bleu.ref_len})"
        )


class Chrf(SacreBleuMetric):
    """sacreBLEU's chrF, which counts characters and so needs no tokenizer.

    Its public `corpus_score` gives no counts to add up, and would hold the n-grams of all the
    references at once. So this calls the two private methods behind it.
    """

    label = "chrF"

    def result(self) -> Any:
        """Return the score of the summed counts."""
        totals = self._word_totals()
        return self._scorer._compute_score_from_stats(totals)

    def _begin(self, conventions: Conventions) -> None:
        """Make the scorer."""
        self._scorer = CHRF()

    def _statistics(self, lines: list[Line]) -> Any:
        """Return the sums of some lines' counts of character n-grams."""
        return np.sum(self._scorer._extract_corpus_statistics(*self._columns(lines)), 0)


class Rouge(Metric):
    """The `ROUGES` of `rouge-score`, each as the mean F-measure of the lines, with stemming.

    Of several references, each score takes the one that suits it best, as `rouge-score` does.
    """

    def __init__(self, language: str | None = None) -> None:
        super().__init__(language)
        require("rouge_score.rouge_scorer", "ROUGE", "rouge")  # This is before any line is made.

    def result(self) -> dict[str, float]:
        """Return each score from 0 to 100, by its name in `ROUGES`."""
        lines, *sums = self._word_totals()
        return {name: 100 * total / lines for name, total in zip(ROUGES, sums, strict=True)}

    def _begin(self, conventions: Conventions) -> None:
        """Make the scorer."""
        self._scorer = LineRouge(conventions)

    def _statistics(self, lines: list[Line]) -> Any:
        """Return the number of some lines, and then the sum of each of their F-measures."""
        return np.sum([[1, *self._scorer.f_measures(line)] for line in lines], 0)

    def _summary(self) -> str:
        """Return the scores on one line, with the name of their tokenizer."""
        scores = [f"ROUGE-{name[5:]} {score:.2f}" for name, score in self.result().items()]
        return "  ".join([*scores, f"tok:{self._scorer.words.name}"])


class LineRouge:
    """The `ROUGES` of single lines."""

    def __init__(self, conventions: Conventions) -> None:
        library = require("rouge_score.rouge_scorer", "ROUGE", "rouge")
        self.words = RougeWords(conventions)
        self._scorer = library.RougeScorer(list(ROUGES), tokenizer=self.words)
        self._sentence_language = conventions.sentence_language

    def f_measures(self, line: Line) -> list[float]:
        """Return a line's F-measures from 0 to 1, each against the reference that suits it best."""
        self.words.note_references(line[1:])
        output, *references = map(self._one_sentence_a_line, line)
        scores = self._scorer.score_multi(references, output)
        return [scores[name].fmeasure for name in ROUGES]

    def _one_sentence_a_line(self, text: str) -> str:
        """Return a text with a line break after each sentence, by which ROUGE-Lsum finds them."""
        return "\n".join(span.of(text) for span in sentence_spans(text, self._sentence_language))


class RougeWords:
    """ROUGE's tokenizer. A word of a to z is always what it is to `rouge-score`, with stemming."""

    def __init__(self, conventions: Conventions) -> None:
        tokenizers = require("rouge_score.tokenizers", "ROUGE", "rouge")
        self._english_words = tokenizers.DefaultTokenizer(use_stemmer=True).tokenize
        self._is_english = conventions.is_english
        self._any_unspaced = False

    @property
    def name(self) -> str:
        """The name of the rules that find the words of the references so far."""
        return "rouge-score" if self._is_english else word_rules_name(self._any_unspaced)

    def note_references(self, references: Sequence[str]) -> None:
        """Take account of some references in `name`."""
        self._any_unspaced = self._any_unspaced or any(map(has_unspaced_script, references))

    def tokenize(self, text: str) -> list[str]:
        """Return the words of a text."""
        if self._is_english:
            return self._english_words(text)
        return [
            token
            for word in split_words(text.replace("_", " "))
            for token in (self._english_words(word) if word.isascii() else [word])
        ]


METRICS: dict[str, Callable[[str | None], Metric]] = {
    "bleu": Bleu,
    "chrf": Chrf,
    "token-bleu": TokenBleu,
    "rouge": Rouge,
}


def perplexity(nll: float) -> float:
    """Return the exponential of a mean negative log-likelihood, capped so as not to overflow."""
    return math.exp(min(nll, 700))


def _each(references: str | Sequence[str]) -> Sequence[str]:
    """Return one line's reference or references as a sequence."""
    return [references] if isinstance(references, str) else references

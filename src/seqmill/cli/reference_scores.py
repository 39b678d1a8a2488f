"""The scores that `generate --reference` prints, of all the lines and of the unseen ones."""

from collections.abc import Callable, Sequence
from itertools import compress

from seqmill.core.results import Hypothesis, Prompt, Result
from seqmill.data.seen.record import SeenRecord
from seqmill.metrics.text import METRICS
from seqmill.utils.messages import counted, log

# From some prompts, their results and whether to compare tokens, to outputs and their references.
TextsToCompare = Callable[
    [list[Prompt], list[Result[Hypothesis]], bool], tuple[list[str], list[list[str]]]
]


class ReferenceScores:
    """Some metrics over a stream of results.

    A test set is scored whole, so that its figure can be compared with others'. If the model was
    trained on some of its pairs, the figure without those follows.
    """

    def __init__(
        self, names: Sequence[str], language: str | None, record: SeenRecord, texts: TextsToCompare
    ) -> None:
        """Take the metrics' names, the references' language, and what the model has seen."""
        self._of_all = {name: METRICS[name](language) for name in names}
        self._of_unseen = {name: METRICS[name](language) for name in names if len(record.trained)}
        self._record = record
        self._texts = texts
        self._lines = 0
        self._seen_lines = 0

    def add(self, prompts: list[Prompt], results: list[Result[Hypothesis]]) -> None:
        """Count one block of lines."""
        if not prompts or not self._of_all:
            return
        sources = [prompt.source for prompt in prompts]
        is_seen = self._record.has_pairs(sources, [prompt.reference or "" for prompt in prompts])
        self._lines += len(prompts)
        self._seen_lines += int(is_seen.sum())
        for name, metric in self._of_all.items():
            outputs, references = self._texts(prompts, results, name == "token-bleu")
            metric.add(outputs, references)
            if self._of_unseen and not is_seen.all():
                self._of_unseen[name].add(
                    list(compress(outputs, ~is_seen)), list(compress(references, ~is_seen))
                )

    def log(self) -> None:
        """Log each metric, unless there was no input."""
        for metric in self._of_all.values() if self._lines else ():
            log.info(metric.describe())
        unseen_lines = self._lines - self._seen_lines
        if self._seen_lines and not unseen_lines:
            log.warning("the model was trained on every one of these pairs, so this is no test")
        elif self._seen_lines:
            log.warning(
                f"the model was trained on {counted(self._seen_lines, 'pair')} of these. "
                f"The other {unseen_lines:,} give:"
            )
            for metric in self._of_unseen.values():
                log.info(f"  {metric.describe()}")

"""Corpus scores of generated text, by sacreBLEU with its default settings."""

from collections.abc import Sequence

from sacrebleu import BLEU, CHRF


def text_scores(outputs: Sequence[str], references: Sequence[str]) -> dict[str, tuple[float, str]]:
    """The score and sacreBLEU's signature, for `bleu` and `chrf`."""
    # `force` only silences a warning about text that looks tokenised.
    metrics = {"bleu": BLEU(force=True), "chrf": CHRF()}
    return {
        name: (metric.corpus_score(outputs, [references]).score, str(metric.get_signature()))
        for name, metric in metrics.items()
    }

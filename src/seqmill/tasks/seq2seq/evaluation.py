"""Validating a model of sentence pairs by its outputs, and showing some of them in the report."""

from collections.abc import Sequence
from typing import Any

from seqmill.core.task import SAMPLES, Attention, Evaluator, Sample
from seqmill.data.sequences import Ids
from seqmill.data.tokenizers.base import Tokenizer
from seqmill.metrics.text import ROUGES, Bleu, Chrf, Rouge, RougeWords, conventions_of
from seqmill.tasks.seq2seq.pairs import ValidPairs
from seqmill.tasks.seq2seq.predictor import Seq2SeqPredictor
from seqmill.tasks.seq2seq.recipe import PairValidSection

_MOST_PICTURED = 40  # A picture of attention shows this many tokens of either side.


class PairEvaluator(Evaluator):
    """Scores each pair's best output by BLEU and chrF, and by ROUGE if that chooses the model.

    A prediction is a list of texts, of which the first is that output.
    """

    def __init__(self, pairs: ValidPairs, valid: PairValidSection, **search_options: Any) -> None:
        """Take the recipe's `valid.*` keys, and the options to search with, such as the beam."""
        self.pairs = pairs
        self.options = pairs.options.model_copy(update=search_options)
        self._language = valid.language
        self._wants_rouge = valid.metric in ROUGES
        self.conventions = conventions = conventions_of(pairs.references, valid.language)
        self.description = f"BLEU's tokenizer is {conventions.bleu_tokenizer}"
        if valid.metric == "bleu" and conventions.bleu_tokenizer != "13a":
            self.metric_variant = conventions.bleu_tokenizer
        self._rouge_signatures = {}
        if self._wants_rouge:
            # This also finds a library missing before training, and not at the first validation.
            words = RougeWords(conventions)
            words.note_references([text for texts in pairs.references for text in texts])
            self._rouge_signatures = dict.fromkeys(ROUGES, f"tok:{words.name}")
            self.description += f", and ROUGE's is {words.name}"
            self.metric_variant = "" if conventions.is_english else words.name
        if conventions.is_decomposed and valid.metric in ("bleu", "chrf", *ROUGES):
            self.metric_variant += "+NFC"

    def predict(self, predictor: Any, ids: Ids) -> list[list[str]]:
        """Return what `generate` writes for each of these sources, in a list of its own."""
        texts = [self.pairs.texts[index] for index in ids]
        return [[text] for text in predictor.best_outputs(texts, self.options)]

    def compute_metrics(self, outputs: list[list[str]]) -> dict[str, float]:
        """Return the best outputs' BLEU and chrF, and their ROUGE if it chooses the model."""
        best = [texts[0] for texts in outputs]
        scorers = {"bleu": Bleu(self._language), "chrf": Chrf(self._language)}
        for scorer in scorers.values():
            scorer.add(best, self.pairs.references)
        metrics = {name: scorer.result().score for name, scorer in scorers.items()}
        self.signatures = {name: scorer.signature() for name, scorer in scorers.items()}
        self.signatures |= self._rouge_signatures
        if self._wants_rouge:
            rouge = Rouge(self._language)
            rouge.add(best, self.pairs.references)
            metrics |= rouge.result()
        return metrics


def pair_samples(
    pairs: ValidPairs, outputs: Sequence[list[str]], tokenizer: Tokenizer
) -> list[Sample]:
    """Return the first few pairs, each with the output that a `PairEvaluator` predicted."""
    return [
        Sample(
            {
                "Source": tokenizer.source.decode(pairs.sources[n]),
                "Output": texts[0],
                "Reference": "\n".join(pairs.references[n]),
            }
        )
        for n, texts in enumerate(outputs[:SAMPLES])
    ]


def attention_picture(
    predictor: Seq2SeqPredictor, pairs: ValidPairs, output: str
) -> Attention | None:
    """Return how the output for the first pair attends to its source, if the model can say."""
    tokenizer = predictor.tokenizer
    source = pairs.sources[0]
    longest = min(_MOST_PICTURED, predictor.longest_target(pairs.options))
    target = tokenizer.encode([output])[0][:longest]
    if not source or not target:
        return None
    weights = dict(predictor.cross_attention([source], [target], pairs.options))
    if not weights:
        return None
    return Attention(
        source=[text.strip() for text in tokenizer.source.decode_apart(source[:_MOST_PICTURED])],
        output=[text.strip() for text in tokenizer.decode_apart(target)],
        weights=weights[0][:, :_MOST_PICTURED].double().round(decimals=3).tolist(),
    )

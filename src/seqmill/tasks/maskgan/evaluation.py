"""Validating MaskGAN by one sampled fill of each sequence."""

from collections.abc import Sequence
from typing import Any

from seqmill.core.task import Evaluator
from seqmill.data.sequences import Ids
from seqmill.data.tokenizers.base import Tokenizer
from seqmill.tasks.common.blanks import bracket_tokens
from seqmill.tasks.maskgan.examples import BlankedLines
from seqmill.tasks.maskgan.measures import SampledFill, measure_fills
from seqmill.tasks.maskgan.predictor import MaskGanPredictor
from seqmill.utils.messages import log

_LOGGED_FILLS = 3


class FillEvaluator(Evaluator):
    """Measures the variety of the generator's fills, and the skill of the other two networks.

    A prediction is a `SampledFill`, which is a plain list once it has passed between processes.
    """

    def __init__(self, lines: BlankedLines, tokenizer: Tokenizer, discount: float) -> None:
        self._lines = lines
        self._tokenizer = tokenizer
        self._discount = discount

    def predict(self, predictor: MaskGanPredictor, ids: Ids) -> list[SampledFill]:
        """Blank these lines in their fixed way, and sample a fill for each."""
        return predictor.sample_fills(self._lines.batch(ids, None).inputs)

    def compute_metrics(self, outputs: list[Sequence[Any]]) -> dict[str, float]:
        """Return the measures of the sampled fills, with rewards discounted as in training."""
        return measure_fills([SampledFill(*output) for output in outputs], self._discount)

    def files(self, outputs: list[Sequence[Any]]) -> dict[str, str]:
        """Return a table of each true text beside its filled one, and log the first few fills."""
        rows = [bracketed_texts(self._tokenizer, output) for output in outputs]
        for row in rows[:_LOGGED_FILLS]:
            log.info("Filled: %s", row["Filled"])
        return {"tsv": "".join(f"{row['True']}\t{row['Filled']}\n" for row in rows)}


def bracketed_texts(tokenizer: Tokenizer, prediction: Sequence[Any]) -> dict[str, str]:
    """Return a prediction's true and filled texts by their headings, with blanks in brackets."""
    fill = SampledFill(*prediction)
    return {
        "True": bracket_tokens(tokenizer, fill.text, fill.positions),
        "Filled": bracket_tokens(tokenizer, fill.filled, fill.positions),
    }

"""`task=mask_predict`: an encoder-decoder that fills masked positions, and predicts a length."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from seqmill.core.task import Evaluator, Sample, Setup, Sums
from seqmill.data.tokenizers.base import Tokenizer
from seqmill.metrics.text import ROUGES
from seqmill.models.config import TransformerConfig
from seqmill.models.mask_predict import MaskPredictModel
from seqmill.nn.batch import PackedBatch
from seqmill.tasks.seq2seq.evaluation import PairEvaluator, pair_samples
from seqmill.tasks.seq2seq.mask_predict.examples import MaskedPairs
from seqmill.tasks.seq2seq.mask_predict.predictor import MaskPredictPredictor
from seqmill.tasks.seq2seq.mask_predict.recipe import MaskPredictRecipe
from seqmill.tasks.seq2seq.pair_task import PairTask
from seqmill.tasks.seq2seq.settings import Seq2SeqSettings
from seqmill.utils.errors import InputError
from seqmill.utils.hardware import Hardware
from seqmill.utils.numbers import (
    FactorOrZero,
)

_CONVERSION_LR_AT_WIDTH_256 = 4e-3


class MaskPredictSettings(Seq2SeqSettings):
    """The stored settings of a Mask-Predict model."""

    length_weight: FactorOrZero


class MaskPredict(PairTask):
    """Non-autoregressive translation, which predicts all of a sentence's tokens at once."""

    recipe_type = MaskPredictRecipe
    settings_type = MaskPredictSettings
    starts_from = ("seq2seq",)
    spare_positions = MaskPredictPredictor.spare_positions
    metrics: Mapping[str, bool] = {
        **dict.fromkeys(("chrf", "bleu", *ROUGES), True),
        **dict.fromkeys(("loss", "nll"), False),
    }
    stored: MaskPredictSettings

    def __init__(self, settings: dict[str, Any], tokenizer: Tokenizer) -> None:
        super().__init__(settings, tokenizer)
        self.objective = {"token_loss": 1.0, "length_loss": self.stored.length_weight}

    @classmethod
    def setup(cls, recipe: MaskPredictRecipe, cache: Path, origin: PairTask | None) -> Setup:
        """Read the training pairs for masking, and refuse a hub model or ConvS2S as origin."""
        if origin and (origin.stored.hub or not isinstance(origin.config, TransformerConfig)):
            raise InputError("model.init must be a Transformer that did not come from the hub")
        recipe, settings, tokenizer, pairs = cls._read_training_pairs(recipe, cache, origin)
        if origin and not isinstance(origin, MaskPredict):
            recipe = _with_conversion_defaults(recipe, origin.config.width)
        train = MaskedPairs(pairs)
        train.check_lengths()
        task = cls(settings | {"length_weight": recipe.loss.length}, tokenizer)
        return Setup(task, recipe, train)

    def validation(self, recipe: MaskPredictRecipe) -> MaskedPairs:
        """Return the validation pairs, whose targets are masked in each batch."""
        return MaskedPairs(self._read_validation_pairs(recipe))

    def inherit(self, model: Any, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Load existing weights over fresh ones, which remain in any module that is new."""
        model.initialise(0, zero_branches=False)  # A `seq2seq` model lacks the mask and the length.
        super().inherit(model, weights)

    def losses(self, model: MaskPredictModel, inputs: PackedBatch) -> Sums:
        """Return the summed losses of the masked tokens and lengths, and the correct lengths."""
        output = model(inputs._replace(label_smoothing=self.stored.smoothing))
        tokens = output.losses["targets"]
        lengths = output.losses["labels"]
        return {
            "token_loss": tokens.loss,
            "nll": tokens.nll,
            "length_loss": lengths.loss,
            "length_accuracy": lengths.correct,
        }

    def finalize_metrics(self, means: dict[str, float]) -> dict[str, float]:
        """Return the token loss plus the weighted length loss as `loss`, and the other means."""
        loss = means["token_loss"] + self.stored.length_weight * means["length_loss"]
        others = ("nll", "length_loss", "length_accuracy")
        return {"loss": loss} | {name: means[name] for name in others}

    def evaluator(self, examples: Any, recipe: MaskPredictRecipe) -> Evaluator:
        """Return an evaluator that decodes with `valid.beam` lengths and `valid.passes` passes."""
        valid = recipe.valid
        return PairEvaluator(examples.pairs, valid, beam=valid.beam, passes=valid.passes)

    def samples(
        self, model: Any, examples: Any, outputs: list[list[str]], hardware: Hardware
    ) -> list[Sample]:
        """Return a few sources with their references and outputs, for the report."""
        return pair_samples(examples.pairs, outputs, self.tokenizer)

    def predictor(self, models: Sequence[Any], hardware: Hardware) -> MaskPredictPredictor:
        """Return a predictor that translates by mask-predict decoding with these models."""
        return MaskPredictPredictor(models, self.tokenizer, hardware, self.stored)

    def _build_transformer(self, config: TransformerConfig) -> MaskPredictModel:
        """Build an encoder-decoder with a mask embedding and a length head."""
        return MaskPredictModel(config)


def _with_conversion_defaults(recipe: MaskPredictRecipe, width: int) -> MaskPredictRecipe:
    """Fill in the optimiser for a `seq2seq` model, whose decoder has a new job to learn."""
    if recipe.optim.name not in (None, "muon"):
        return recipe
    lr = _CONVERSION_LR_AT_WIDTH_256 * (256 / max(width, 64)) ** 0.5
    return recipe.filled({"optim.name": "muon", "optim.lr": float(f"{lr:.2g}")})

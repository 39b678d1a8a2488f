"""`task=mask_predict`: an encoder-decoder that fills masked places, and predicts a length."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

from pydantic import NonNegativeFloat
from torch import Tensor

from seqmill.core.results import Hypothesis, Prompt, Scored
from seqmill.core.task import PipelineLayer, Sample, Setup
from seqmill.data.sequences import Ids
from seqmill.decode.options import LENGTH_OPTIONS, GenerationOptions
from seqmill.metrics.text import ROUGES
from seqmill.models.config import TransformerConfig
from seqmill.models.mask_predict import MaskedDecoder
from seqmill.nn.loss import cross_entropy
from seqmill.tasks.seq2seq import task as seq2seq
from seqmill.tasks.seq2seq.mask_predict.canvases import Canvases, CanvasInputs
from seqmill.tasks.seq2seq.mask_predict.predictor import Refiner
from seqmill.tasks.seq2seq.mask_predict.recipe import MaskPredictRecipe
from seqmill.tasks.seq2seq.samples import samples_of
from seqmill.tasks.seq2seq.template import PairTemplate
from seqmill.utils.errors import InputError
from seqmill.utils.hardware import Hardware

_OPTIONS = ["passes", "history", "unknown_penalty", "remove_marks", *LENGTH_OPTIONS]
_OPTIONS += ["source_prefix", "source_tag", "target_tag"]


class MaskPredictSettings(seq2seq.Seq2SeqSettings):
    length_weight: NonNegativeFloat


class MaskPredict(seq2seq.Seq2Seq):
    """It reads pairs, and judges outputs, as `seq2seq` does."""

    recipe_type, settings_type, kind = MaskPredictRecipe, MaskPredictSettings, None  # type: ignore[assignment]
    metrics: ClassVar[Mapping[str, bool]] = dict.fromkeys(("chrf", "bleu", *ROUGES), True) | {
        "loss": False,
        "nll": False,
    }
    starts_from, why_whole = ("seq2seq",), "Mask-Predict has a head on each stack"
    needs_references, _spare_places = False, 1
    stored: MaskPredictSettings

    @classmethod
    def setup(cls, recipe: Any, cache: Path, origin: Any) -> Setup:
        """`origin` may be a `Seq2Seq`."""
        if origin and (origin.stored.hub or not isinstance(origin.config, TransformerConfig)):
            raise InputError("model.init must be a Transformer that did not come from the hub")
        own = {"length_weight": recipe.loss.length}
        task, recipe, pairs = cls._read_pairs(recipe, cache, origin, own)
        task.objective = {"token_loss": 1.0, "length_loss": recipe.loss.length}
        (train := Canvases(pairs)).check_lengths()
        return Setup(task, recipe, train)

    def validation(self, recipe: Any) -> Canvases:  # type: ignore[override]
        return Canvases(self._valid_pairs(recipe))

    def _build(self, config: TransformerConfig) -> MaskedDecoder:
        return MaskedDecoder(config)

    def inherit(self, model: Any, weights: Iterable[tuple[str, Tensor]]) -> None:
        model.initialise(0, zero_branches=False)  # For what a `seq2seq` model lacks.
        super().inherit(model, weights)

    def losses(self, model: Any, inputs: Any) -> dict[str, Tensor]:
        given: CanvasInputs = inputs
        memory = model.encode(given.source, given.source_layout)
        states = model.fill(given.canvas, given.layout, memory, given.rows)
        loss, nll, _ = model.cross_entropy(states, given.targets, self.stored.smoothing)
        length, _, hits = cross_entropy(model.offsets(memory), given.offsets, 0.0)
        return {"token_loss": loss, "nll": nll, "length_loss": length, "length_accuracy": hits}

    def _parts(self, model: Any) -> list[PipelineLayer]:
        return []

    def finalize_metrics(self, means: dict[str, float]) -> dict[str, float]:
        loss = means["token_loss"] + self.stored.length_weight * means["length_loss"]
        return {"loss": loss} | {x: means[x] for x in ("nll", "length_loss", "length_accuracy")}

    def predict(
        self, model: Any, examples: Any, ids: Ids, recipe: Any, hardware: Hardware
    ) -> list[list[str]]:
        options = GenerationOptions(beam=recipe.valid.beam, passes=recipe.valid.passes)
        refiner = self._refiner([model], options, hardware, examples.pairs.template)
        found = refiner.find([examples.pairs.sources[index] for index in ids])
        return [[refiner.text(own[0]) if own else ""] for own in found]

    def judge(self, examples: Any, outputs: list[list[str]]) -> dict[str, float]:
        return super().judge(examples.pairs, outputs)

    def samples(
        self, model: Any, examples: Any, outputs: list[list[str]], hardware: Hardware
    ) -> list[Sample]:
        return samples_of(examples.pairs, [own[0] for own in outputs], self.tokenizer)

    def generate(
        self,
        models: Sequence[Any],
        prompts: Sequence[Prompt],
        options: GenerationOptions,
        hardware: Hardware,
    ) -> list[list[Hypothesis]]:
        options.allow("task=mask_predict", *_OPTIONS)
        return self._refiner(models, options, hardware).generate(prompts)

    def score(
        self,
        models: Sequence[Any],
        prompts: Sequence[Prompt],
        options: GenerationOptions,
        hardware: Hardware,
    ) -> list[Scored]:
        raise InputError("a mask_predict model gives no probability to a whole reference")

    def _refiner(
        self,
        models: Sequence[Any],
        options: GenerationOptions,
        hardware: Hardware,
        template: PairTemplate | None = None,
    ) -> Refiner:
        base = self.generator(models, options, hardware, template)
        limits = base.limits._replace(target=base.limits.target - self._spare_places)
        return Refiner(replace(base, limits=limits))

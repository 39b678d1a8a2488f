"""`task=bert`: an encoder that predicts masked tokens, and whether one text follows another."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from torch import Tensor

from seqmill.core.pooling import Embedded, EmbeddingOptions
from seqmill.core.results import Hypothesis, Prompt
from seqmill.core.task import SAMPLES, Sample, Setup
from seqmill.data.documents import Texts
from seqmill.data.shards import NpzShards
from seqmill.data.splits import training_corpus, validation_corpus
from seqmill.data.store import open_store, tokenize_in_memory
from seqmill.data.tokenizers.base import Tokenizer
from seqmill.decode.options import STEP_OPTIONS, GenerationOptions
from seqmill.hub.pretrained import Pretrained
from seqmill.models.config import TransformerConfig
from seqmill.models.masked import MaskedLm
from seqmill.nn.layered import PipelineLayer
from seqmill.nn.loss import cross_entropy
from seqmill.tasks.common.blanks import marked
from seqmill.tasks.common.documents import describe_texts, synthetic_text
from seqmill.tasks.common.parts import Side, transformer_parts
from seqmill.tasks.common.shape import TransformerSection
from seqmill.tasks.common.transformer import TransformerSettings, TransformerTask
from seqmill.tasks.encoder.bert.examples import (
    NAMES,
    BertInputs,
    MaskedExamples,
    SpecialTokens,
    with_special_tokens,
)
from seqmill.tasks.encoder.bert.masking import Masker
from seqmill.tasks.encoder.bert.predictor import MaskedNetwork, Reader
from seqmill.tasks.encoder.bert.reading import corpus_of, segments_of
from seqmill.tasks.encoder.bert.recipe import BertRecipe
from seqmill.utils.errors import InputError
from seqmill.utils.hardware import Hardware
from seqmill.utils.messages import counted, log


class BertSettings(TransformerSettings):
    markers: SpecialTokens
    next_sentence: bool


class Bert(TransformerTask):
    recipe_type, settings_type, kind, default_length = BertRecipe, BertSettings, "masked", 128
    metrics: ClassVar[Mapping[str, bool]] = {
        "loss": False,
        "mlm_loss": False,
        "mlm_accuracy": True,
        "nsp_loss": False,
        "nsp_accuracy": True,
    }
    stored: BertSettings

    def __init__(self, settings: dict[str, Any], tokenizer: Tokenizer) -> None:
        super().__init__(settings, tokenizer)
        self.objective = {"mlm_loss": 1.0} | (
            {"nsp_loss": 1.0} if self.stored.next_sentence else {}
        )

    @classmethod
    def setup(cls, recipe: BertRecipe, cache: Path, origin: Self | None) -> Setup:
        recipe = _with_next_sentence(recipe, origin)
        if recipe.data.vocabulary and not (origin or recipe.tokenizer.path):
            given = {"tokenizer.path": recipe.data.vocabulary, "tokenizer.vocab_size": None}
            recipe = recipe.changed(given)
        max_length, pairs = cls._max_length(recipe, origin), bool(recipe.loss.next_sentence)
        corpus = training_corpus(recipe.data, corpus_of, cache)
        if (shards := isinstance(corpus.first, NpzShards)) and not (
            origin or recipe.tokenizer.path
        ):
            raise InputError("data.vocabulary is missing; name the shards' vocabulary file")
        tokenizer = with_special_tokens(
            cls._tokenizer(recipe, corpus, cache, origin, NAMES["mask"][:1])
        )
        markers = origin.stored.markers if origin else SpecialTokens.of(tokenizer)
        if shards:
            read = partial(corpus_of, model=(tokenizer, markers))
            corpus = training_corpus(recipe.data, read, cache)
        store = open_store(corpus, tokenizer, cache)
        segments = segments_of(
            store, markers, max_length, pairs, recipe.data.short_share, recipe.seed
        )
        masker = Masker(recipe.mask, tokenizer, markers.mask)
        recipe, settings = cls._settle(recipe, origin, tokenizer, len(segments.tokens))
        train = MaskedExamples(segments, markers, masker, pairs, recipe.log.accuracy)
        if isinstance(config := settings["transformer"], TransformerConfig):
            settings["transformer"] = config.model_copy(update={"output_bias": True})
        task = cls(settings | {"markers": markers, "next_sentence": pairs}, tokenizer)
        if shards:
            log.info(f"Data: {counted(len(train), 'example')} of {train.sizes.sum():,} tokens")
        else:
            log.info(describe_texts(Texts(store), len(train), max_length, tokenizer))
        return Setup(task, recipe, train)

    @classmethod
    def synthetic(cls, lengths: Sequence[int], lines: Callable[[int], str]) -> dict[str, Any]:
        return synthetic_text(lengths, lines, markers=2) | {"data.short_share": 0}

    @classmethod
    def _architecture(cls, model: TransformerSection, tokenizer: Tokenizer) -> dict[str, Any]:
        return {
            "encoder_layers": model.layers,
            "decoder_layers": 0,
            "segments": 2,
            "scale_embedding": model.positions == "sinusoidal",
            "embedding_norm": True,
            "norm_eps": 1e-12,
        }

    @classmethod
    def _hub_settings(cls, pretrained: Pretrained) -> dict[str, Any]:
        whole = all(
            pretrained.has(f"heads.{x}.weight") for x in ("dense", "pooler", "next_sentence")
        )
        return {"markers": SpecialTokens.of(pretrained.tokenizer), "next_sentence": whole}

    def _build(self, config: TransformerConfig) -> MaskedLm:
        return MaskedLm(config, self.stored.next_sentence)

    @property
    def predicts_tokens(self) -> bool:
        """Hub models that were made for other work have lost that head."""
        return not isinstance(self.config, TransformerConfig) or self.config.output_bias

    def validation(self, recipe: BertRecipe) -> MaskedExamples:
        self._need_head()
        tokenizer, markers, pairs = self.tokenizer, self.stored.markers, self.stored.next_sentence
        read = partial(corpus_of, model=(tokenizer, markers))
        store = tokenize_in_memory(validation_corpus(recipe, read), tokenizer)
        segments = segments_of(store, markers, self._max_length(recipe, self), pairs, 0, 0)
        masker = Masker(recipe.mask, tokenizer, markers.mask)
        return MaskedExamples(segments, markers, masker, pairs, limit=recipe.valid.max_examples)

    def losses(self, model: MaskedNetwork, inputs: BertInputs) -> dict[str, Tensor]:
        return self._head(model, model.read(inputs.tokens, inputs.layout, inputs.rows), inputs)

    def _parts(self, model: MaskedLm) -> list[PipelineLayer]:
        def head(states: Tensor, inputs: BertInputs) -> dict[str, Tensor]:
            return self._head(model, states.index_select(0, inputs.rows), inputs)

        sides: list[Side] = [lambda inputs: (inputs.tokens, inputs.layout)]
        return transformer_parts(model, sides, head, [model.heads, *model.output_modules])

    def _head(self, model: Any, states: Tensor, inputs: BertInputs) -> dict[str, Tensor]:
        masked, firsts = states.split([len(inputs.targets), len(inputs.labels)])
        terms = {"mlm": model.cross_entropy(model.guess(masked), inputs.targets, 0.0)}
        if self.stored.next_sentence:
            terms["nsp"] = cross_entropy(model.next_sentence(firsts), inputs.labels, 0.0)
        sums = {f"{name}_loss": term.loss for name, term in terms.items()}
        return sums | {f"{name}_accuracy": term.hits for name, term in terms.items()}

    def finalize_metrics(self, means: dict[str, float]) -> dict[str, float]:
        means = means | {"loss": sum(means[name] for name in self.objective)}
        return {name: means[name] for name in self.metrics if name in means}

    def samples(
        self, model: Any, examples: MaskedExamples, outputs: list[Any], hardware: Hardware
    ) -> list[Sample]:
        """Each with its guesses at the masked places, and what stood there."""
        found, tokenizer = [], self.tokenizer
        for index in range(min(SAMPLES, len(examples))):
            inputs = hardware.to_device(examples.batch(np.array([index]), None).inputs)
            rows = inputs.rows[: len(inputs.targets)]
            states = model.guess(model.read(inputs.tokens, inputs.layout, rows))
            fills = {"Guessed": model.log_probs(states).argmax(1), "True": inputs.targets}
            texts = {
                name: inputs.tokens.index_put((rows,), x).tolist() for name, x in fills.items()
            }
            found.append(Sample({x: marked(tokenizer, texts[x], rows.tolist()) for x in texts}))
        return found

    def generate(
        self,
        models: Sequence[Any],
        prompts: Sequence[Prompt],
        options: GenerationOptions,
        hardware: Hardware,
    ) -> list[list[Hypothesis]]:
        self._need_head()
        options.allow("task=bert", "blank", "unknown_penalty", *STEP_OPTIONS)
        return Reader(models, self.tokenizer, self.stored.markers, hardware).fill(prompts, options)

    def embed(
        self, model: Any, prompts: Sequence[Prompt], pooling: EmbeddingOptions, hardware: Hardware
    ) -> list[Embedded]:
        return Reader([model], self.tokenizer, self.stored.markers, hardware).embed(
            prompts, pooling
        )

    def _need_head(self) -> None:
        if not self.predicts_tokens:
            raise InputError(
                "this model has no head for masked tokens; it can embed, or be a model.init"
            )


def _with_next_sentence(recipe: BertRecipe, origin: Bert | None) -> BertRecipe:
    recipe = recipe.filled({"loss.next_sentence": origin is None or origin.stored.next_sentence})
    if origin and origin.stored.hub and recipe.loss.next_sentence:
        name = origin.stored.hub.config["model_type"]
        if name != "bert" or not isinstance(origin.config, TransformerConfig):
            raise InputError(f"loss.next_sentence: this {name} model has no such head")
    if recipe.valid.metric.startswith("nsp") and not recipe.loss.next_sentence:
        raise InputError(f"valid.metric={recipe.valid.metric} needs loss.next_sentence=true")
    return recipe

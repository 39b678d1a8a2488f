"""`task=bert`: an encoder that predicts masked tokens, and whether one text follows another."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
from torch import Tensor

from seqmill.core.task import SAMPLES, CorpusStartTask, Phase, Sample, Setup, Sums
from seqmill.data.documents import TokenizedDocuments
from seqmill.data.shards import NpzShards
from seqmill.data.splits import training_corpus, validation_corpus
from seqmill.data.store import open_store, tokenize_in_memory
from seqmill.data.tokenizers.base import Tokenizer
from seqmill.hub.pretrained import Pretrained
from seqmill.models.config import TransformerConfig
from seqmill.models.masked import MaskedLm
from seqmill.models.protocols import EncoderModel
from seqmill.nn.batch import PackedBatch
from seqmill.tasks.common.blanks import bracket_tokens
from seqmill.tasks.common.documents import describe_texts
from seqmill.tasks.common.language_model_start import (
    start_as_language_model,
    with_language_model_start,
)
from seqmill.tasks.common.transformer import TransformerSettings
from seqmill.tasks.encoder.bert.examples import MaskedExamples
from seqmill.tasks.encoder.bert.masking import Masker
from seqmill.tasks.encoder.bert.predictor import BertPredictor, HeadlessBertPredictor
from seqmill.tasks.encoder.bert.reading import find_corpus, make_segments
from seqmill.tasks.encoder.bert.recipe import BertRecipe
from seqmill.tasks.encoder.predictor import EncoderPredictor
from seqmill.tasks.encoder.special_tokens import SpecialTokens
from seqmill.tasks.encoder.task import EncoderTask
from seqmill.utils.errors import InputError
from seqmill.utils.hardware import Hardware
from seqmill.utils.messages import counted, log


class BertSettings(TransformerSettings):
    """The settings that a BERT stores in its `config.json`."""

    markers: SpecialTokens
    next_sentence: bool  # Whether the model has the head for next-sentence prediction.
    has_head: bool = True  # A hub encoder without its MLM head can only embed, or be fine-tuned.


class Bert(EncoderTask, CorpusStartTask):
    """Masked language modelling (MLM), with or without next-sentence prediction (NSP)."""

    recipe_type = BertRecipe
    settings_type = BertSettings
    hub_head = "masked"
    default_length = 128
    metrics: Mapping[str, bool] = {
        "loss": False,
        "mlm_loss": False,
        "mlm_accuracy": True,
        "nsp_loss": False,
        "nsp_accuracy": True,
    }
    stored: BertSettings

    def __init__(self, settings: dict[str, Any], tokenizer: Tokenizer) -> None:
        super().__init__(settings, tokenizer)
        losses = ("mlm_loss", "nsp_loss") if self.stored.next_sentence else ("mlm_loss",)
        self.objective = dict.fromkeys(losses, 1.0)

    @classmethod
    def setup(cls, recipe: BertRecipe, cache: Path, origin: Self | None) -> Setup:
        """Read the documents or shards as masked examples, and configure the encoder."""
        recipe = _with_next_sentence(recipe, origin)
        if recipe.data.vocabulary and not (origin or recipe.tokenizer.path):
            shard_vocabulary = recipe.data.vocabulary
            recipe = recipe.changed(
                {"tokenizer.path": shard_vocabulary, "tokenizer.vocab_size": None}
            )
        max_length = cls._resolve_max_length(recipe, origin)
        pairs = bool(recipe.loss.next_sentence)

        corpus = training_corpus(recipe.data, find_corpus, cache)
        has_shards = isinstance(corpus.first, NpzShards)
        if has_shards and not (origin or recipe.tokenizer.path):
            raise InputError("data.vocabulary is missing; name the shards' vocabulary file")
        tokenizer = cls._choose_tokenizer(recipe, corpus, cache, origin)
        special_tokens = origin.stored.markers if origin else SpecialTokens.of(tokenizer)
        if has_shards:
            find_shards = partial(find_corpus, vocabulary=(tokenizer, special_tokens))
            corpus = training_corpus(recipe.data, find_shards, cache)
        store = open_store(corpus, tokenizer, cache)
        segments = make_segments(
            store, special_tokens, max_length, pairs, recipe.data.short_share, recipe.seed
        )
        masker = Masker(recipe.mask, tokenizer, special_tokens.mask, segments.tokens)
        train = MaskedExamples(segments, special_tokens, masker, pairs, recipe.log.accuracy)

        recipe, settings = cls._resolve_config(recipe, origin, tokenizer, len(segments.tokens))
        config = settings["transformer"]
        if isinstance(config, TransformerConfig):  # This adds the MLM head, if `origin` has none.
            settings["transformer"] = config.model_copy(update={"output_bias": True})
        task = cls(settings | {"markers": special_tokens, "next_sentence": pairs}, tokenizer)
        if has_shards:
            log.info(f"Data: {counted(len(train), 'example')} of {train.sizes.sum():,} tokens")
        else:
            log.info(describe_texts(TokenizedDocuments(store), len(train), max_length, tokenizer))
        unused = {"data.short_share": "on shards, which are cut already"} if has_shards else {}
        setup = Setup(task, recipe, train, unused)
        return with_language_model_start(setup) if cls._builds_plain_models() else setup

    def start_from_corpus(
        self, model: Any, recipe: BertRecipe, inputs: Iterable[PackedBatch]
    ) -> None:
        """Give like embeddings to the tokens that have like neighbours in these batches."""
        start_as_language_model(model.embedding.weight, map(_unmasked, inputs), recipe.seed)

    @property
    def predicts_tokens(self) -> bool:
        """Whether the model has an MLM head, which hub models for other work have lost."""
        if isinstance(self.config, TransformerConfig):
            return self.config.output_bias
        return self.stored.has_head

    def validation(self, recipe: BertRecipe) -> MaskedExamples:
        """Return validation sequences with fixed masks, or raise if the model has no MLM head."""
        if not self.predicts_tokens:
            raise InputError(
                "this model has no head for masked tokens; it can embed, or be a model.init"
            )
        special_tokens = self.stored.markers
        pairs = self.stored.next_sentence
        find = partial(find_corpus, vocabulary=(self.tokenizer, special_tokens))
        store = tokenize_in_memory(validation_corpus(recipe, find), self.tokenizer)
        max_length = self._validation_length(recipe)
        segments = make_segments(store, special_tokens, max_length, pairs, short_share=0, seed=0)
        masker = Masker(recipe.mask, self.tokenizer, special_tokens.mask, segments.tokens)
        limit = recipe.valid.max_examples
        return MaskedExamples(segments, special_tokens, masker, pairs, limit=limit)

    def losses(self, model: EncoderModel, inputs: PackedBatch) -> Sums:
        """Return the loss and the number of right answers, for MLM and for any NSP."""
        losses = model(inputs).losses
        objectives = {"mlm": losses["targets"]}
        if self.stored.next_sentence:
            objectives["nsp"] = losses["labels"]
        sums = {f"{name}_loss": entropy.loss for name, entropy in objectives.items()}
        return sums | {f"{name}_accuracy": entropy.correct for name, entropy in objectives.items()}

    def phases(self, recipe: BertRecipe) -> list[Phase]:
        """Return one step, whose batches may be filled up to fixed shapes."""
        return [Phase(self.losses, self.objective, takes_filler=True)]

    def finalize_metrics(self, means: dict[str, float]) -> dict[str, float]:
        """Add `loss`, which is the sum of the objectives' mean losses."""
        means = means | {"loss": sum(means[name] for name in self.objective)}
        return {name: means[name] for name in self.metrics if name in means}

    def samples(
        self, model: Any, examples: MaskedExamples, outputs: list[Any], hardware: Hardware
    ) -> list[Sample]:
        """Return a few texts, with the model's guesses at the masked tokens and with the truth."""
        return [
            self._make_sample(
                model, hardware.to_device(examples.batch(np.array([index]), None).inputs)
            )
            for index in range(min(SAMPLES, len(examples)))
        ]

    def predictor(self, models: Sequence[Any], hardware: Hardware) -> EncoderPredictor:
        """Return a predictor that embeds lines, and fills blanks if the model has an MLM head."""
        predictor_type = BertPredictor if self.predicts_tokens else HeadlessBertPredictor
        return predictor_type(models, self.tokenizer, hardware, self.stored.markers)

    def _build_transformer(self, config: TransformerConfig) -> MaskedLm:
        """Build a masked language model, with a next-sentence head if the task trains one."""
        return MaskedLm(config, self.stored.next_sentence)

    @classmethod
    def _hub_settings(cls, pretrained: Pretrained) -> dict[str, Any]:
        """Return a hub model's special tokens, and which of the pre-training heads it has."""
        layers = ("dense", "pooler", "next_sentence")
        has_both_heads = all(pretrained.has_weight(f"heads.{layer}.weight") for layer in layers)
        return {
            "markers": SpecialTokens.of(pretrained.tokenizer),
            "next_sentence": has_both_heads,
            "has_head": pretrained.has_head,
        }

    def _make_sample(self, model: EncoderModel, batch: PackedBatch) -> Sample:
        """Return the one example of a batch as text, filled by the model and by the true tokens."""
        assert batch.rows is not None and batch.targets is not None
        rows = batch.rows[: len(batch.targets)]
        states = model(PackedBatch(batch.tokens, batch.layout, rows=rows)).states
        fillings = {"Guessed": model.log_probs(states).argmax(1), "True": batch.targets}
        texts = {}
        for heading, filling in fillings.items():
            ids = batch.tokens.index_put((rows,), filling).tolist()
            texts[heading] = bracket_tokens(self.tokenizer, ids, rows.tolist())
        return Sample(texts)


def _unmasked(batch: PackedBatch) -> Tensor:
    """Return a batch's tokens as they were before masking."""
    assert batch.rows is not None and batch.targets is not None
    return batch.tokens.index_put((batch.rows[: len(batch.targets)],), batch.targets)


def _with_next_sentence(recipe: BertRecipe, origin: Bert | None) -> BertRecipe:
    """Fill in `loss.next_sentence`, and raise if it suits neither the model nor `valid.metric`."""
    recipe = recipe.filled({"loss.next_sentence": origin is None or origin.stored.next_sentence})
    if origin and origin.stored.hub and recipe.loss.next_sentence:
        model_type = origin.stored.hub.config["model_type"]
        if model_type != "bert" or not isinstance(origin.config, TransformerConfig):
            raise InputError(f"loss.next_sentence: this {model_type} model has no such head")
    if recipe.valid.metric.startswith("nsp") and not recipe.loss.next_sentence:
        raise InputError(f"valid.metric={recipe.valid.metric} needs loss.next_sentence=true")
    return recipe

"""`task=causal_lm`: a decoder that predicts each next token of a document."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from seqmill.core.results import Prompt, best_text
from seqmill.core.task import SAMPLES, Phase, Sample, Setup, Sums
from seqmill.data.documents import TokenizedDocuments
from seqmill.data.splits import training_corpus, validation_corpus
from seqmill.data.store import open_store, tokenize_in_memory
from seqmill.data.tokenizers.base import Tokenizer
from seqmill.decode.options import GenerationOptions
from seqmill.hub.pretrained import Pretrained
from seqmill.metrics.text import perplexity
from seqmill.models.protocols import DecoderModel
from seqmill.nn.batch import PackedBatch
from seqmill.tasks.causal_lm.predictor import CausalLmPredictor
from seqmill.tasks.causal_lm.recipe import CausalLmRecipe
from seqmill.tasks.causal_lm.validation import StridedWindows, Windowing, running_text
from seqmill.tasks.causal_lm.windows import Windows
from seqmill.tasks.common.documents import DocumentDataSection, describe_texts
from seqmill.tasks.common.shape import TransformerSection
from seqmill.tasks.common.transformer import HubTransformerTask, TransformerSettings
from seqmill.utils.hardware import Hardware
from seqmill.utils.messages import log
from seqmill.utils.numbers import (
    TokenId,
)

_SAMPLE_TOKENS = 30  # The longest continuation that the report shows.
_SAMPLE_TOP_K = 20


class CausalLmSettings(TransformerSettings):
    """The settings that a language model's folder stores."""

    start: TokenId  # The token from which a document's first token is predicted.
    starts_prompts: bool = True  # Whether `start` also goes before a prompt. In GPT-2 it does not.


class CausalLm(HubTransformerTask):
    """A left-to-right language model, such as GPT-2 or Llama."""

    recipe_type = CausalLmRecipe
    settings_type = CausalLmSettings
    hub_head = "causal"
    default_length = 256
    metrics: Mapping[str, bool] = dict.fromkeys(("loss", "perplexity", "bits_per_byte"), False)
    stored: CausalLmSettings

    @classmethod
    def setup(cls, recipe: CausalLmRecipe, cache: Path, origin: Self | None) -> Setup:
        """Tokenise the training documents, cut them into windows, and configure the model."""
        recipe = recipe.filled({"data.document": "block"})
        corpus = training_corpus(recipe.data, DocumentDataSection.documents, cache)
        max_length = cls._resolve_max_length(recipe, origin)
        tokenizer = cls._choose_tokenizer(recipe, corpus, cache, origin)
        texts = TokenizedDocuments(open_store(corpus, tokenizer, cache))
        recipe, settings = cls._resolve_config(recipe, origin, tokenizer, len(texts.tokens))
        start_settings = origin.settings if origin else {"start": tokenizer.eos}
        task = cls(start_settings | settings, tokenizer)
        train = Windows(texts, task.stored.start, tokenizer.eos, max_length)
        log.info(describe_texts(texts, len(train), max_length, tokenizer))
        return Setup(task, recipe, train)

    def validation(self, recipe: CausalLmRecipe) -> StridedWindows:
        """Return the validation text in strided windows, and say by which protocol it is scored.

        A hub model knows nothing of our documents, so by default it is scored as its library does.
        """
        max_length = self._validation_length(recipe)
        if self.stored.hub and recipe.data.valid.given and recipe.data.document is None:
            corpus = validation_corpus(recipe, running_text)
            start = self.stored.start if self.stored.starts_prompts else None
            windowing = Windowing.of_running_text(start, max_length, recipe.valid.overlap)
        else:
            corpus = validation_corpus(recipe, DocumentDataSection.documents)
            windowing = Windowing.of_documents(
                self.stored.start, self.tokenizer.eos, max_length, recipe.valid.overlap
            )
        texts = TokenizedDocuments(tokenize_in_memory(corpus, self.tokenizer))
        windows = StridedWindows(texts, windowing, recipe.valid.max_examples)
        log.info(windows.describe())
        return windows

    def losses(self, model: DecoderModel, inputs: PackedBatch) -> Sums:
        """Return the cross-entropy in nats, and in bits for validation to divide by its bytes."""
        loss, nll, _ = model(inputs).losses["targets"]
        return {"loss": loss, "bits_per_byte": nll / math.log(2)}

    def phases(self, recipe: CausalLmRecipe) -> list[Phase]:
        """Return one step, whose batches may be filled up to fixed shapes."""
        return [Phase(self.losses, self.objective, takes_filler=True)]

    def finalize_metrics(self, means: dict[str, float]) -> dict[str, float]:
        """Return the mean loss and its perplexity, followed by the other means."""
        return {"loss": means["loss"], "perplexity": perplexity(means["loss"])} | means

    def samples(
        self, model: DecoderModel, examples: StridedWindows, outputs: list[Any], hardware: Hardware
    ) -> list[Sample]:
        """Return sampled continuations of the beginnings of the first few windows."""
        new_tokens = min(_SAMPLE_TOKENS, self.max_length // 2)
        prompt_tokens = new_tokens // 3 + 1
        prompts = [
            Prompt(number, self.tokenizer.decode(ids[:prompt_tokens]))
            for number, ids in enumerate(examples.first_texts(SAMPLES), 1)
        ]
        options = GenerationOptions(sample=True, top_k=_SAMPLE_TOP_K, max_length=new_tokens)
        predictor = self.predictor([model], hardware)
        predictor.generation = None  # No setting of a hub model may stop its training.
        results = predictor.generate(prompts, options)
        return [
            Sample({"Prompt": prompt.source, "Sampled continuation": best_text(result.outputs)})
            for prompt, result in zip(prompts, results, strict=True)
        ]

    def predictor(self, models: Sequence[DecoderModel], hardware: Hardware) -> CausalLmPredictor:
        """Return a predictor that continues and scores text with these models."""
        stored = self.stored
        return CausalLmPredictor(
            models, self.tokenizer, hardware, stored.start, stored.starts_prompts, stored.hub
        )

    @classmethod
    def _architecture(cls, section: TransformerSection, tokenizer: Tokenizer) -> dict[str, Any]:
        """Return a decoder that has no biases, as Llama, unless it has LayerNorm, as GPT-2."""
        has_biases = section.norm == "layer"
        return {
            "encoder_layers": 0,
            "decoder_layers": section.layers,
            "scale_embedding": section.positions == "sinusoidal",
            **dict.fromkeys(("qkv_bias", "attention_out_bias", "ffn_bias"), has_biases),
        }

    @classmethod
    def _hub_settings(cls, pretrained: Pretrained) -> dict[str, Any]:
        """Choose the start token: the one that the tokenizer puts first, or else BOS or EOS."""
        tokenizer = pretrained.tokenizer
        leading = tokenizer.special_token_template()[0]
        candidates = (leading, pretrained.provenance.special_token_id("bos"), tokenizer.eos)
        start = next(token for token in candidates if token in tokenizer.special_ids)
        return {"start": start, "starts_prompts": leading is not None}

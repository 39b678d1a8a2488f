"""`task=causal_lm`: a decoder that predicts each next token of a document."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import NonNegativeInt
from torch import Tensor

from seqmill.core.results import Hypothesis, Prompt, Scored, best_text
from seqmill.core.task import SAMPLES, Sample, Setup
from seqmill.data.documents import Texts
from seqmill.data.splits import training_corpus, validation_corpus
from seqmill.data.store import open_store, tokenize_in_memory
from seqmill.data.tokenizers.base import Tokenizer
from seqmill.decode.options import LENGTH_OPTIONS, STEP_OPTIONS, GenerationOptions
from seqmill.hub.pretrained import Pretrained
from seqmill.models.transformer import Transformer
from seqmill.nn.layered import PipelineLayer
from seqmill.tasks.causal_lm.predictor import Continuer
from seqmill.tasks.causal_lm.recipe import CausalLmRecipe
from seqmill.tasks.causal_lm.windows import ValidWindows, WindowInputs, Windows
from seqmill.tasks.common.documents import DocumentDataSection, describe_texts, synthetic_text
from seqmill.tasks.common.parts import Side, transformer_parts
from seqmill.tasks.common.shape import TransformerSection
from seqmill.tasks.common.transformer import (
    Network,
    TransformerSettings,
    TransformerTask,
    perplexity,
)
from seqmill.utils.hardware import Hardware
from seqmill.utils.messages import log

_SAMPLE_TOKENS = 30


class CausalLmSettings(TransformerSettings):
    start: NonNegativeInt  # What a document's first token is predicted from.
    starts_prompts: bool = True  # Whether a prompt is given it too. GPT-2's are not.


class CausalLm(TransformerTask):
    recipe_type, settings_type, kind, default_length = (
        CausalLmRecipe,
        CausalLmSettings,
        "causal",
        256,
    )
    metrics: ClassVar[Mapping[str, bool]] = dict.fromkeys(
        ("loss", "perplexity", "bits_per_byte"), False
    )
    stored: CausalLmSettings

    @classmethod
    def setup(cls, recipe: CausalLmRecipe, cache: Path, origin: Self | None) -> Setup:
        corpus = training_corpus(recipe.data, DocumentDataSection.documents, cache)
        max_length = cls._max_length(recipe, origin)
        tokenizer = cls._tokenizer(recipe, corpus, cache, origin)
        texts = Texts(open_store(corpus, tokenizer, cache))
        recipe, settings = cls._settle(recipe, origin, tokenizer, len(texts.tokens))
        task = cls((origin.settings if origin else {"start": tokenizer.eos}) | settings, tokenizer)
        train = Windows(texts, task.stored.start, tokenizer.eos, max_length)
        log.info(describe_texts(texts, len(train), max_length, tokenizer))
        return Setup(task, recipe, train)

    @classmethod
    def synthetic(cls, lengths: Sequence[int], lines: Callable[[int], str]) -> dict[str, Any]:
        return synthetic_text(lengths, lines)

    @classmethod
    def _architecture(cls, model: TransformerSection, tokenizer: Tokenizer) -> dict[str, Any]:
        """Llama's, or with layer norm GPT-2's."""
        biases = dict.fromkeys(
            ("qkv_bias", "attention_out_bias", "ffn_bias"), model.norm == "layer"
        )
        scaled = model.positions == "sinusoidal"
        return {
            "encoder_layers": 0,
            "decoder_layers": model.layers,
            "scale_embedding": scaled,
            **biases,
        }

    @classmethod
    def _hub_settings(cls, pretrained: Pretrained) -> dict[str, Any]:
        lead, tokenizer = pretrained.tokenizer.special_token_template()[0], pretrained.tokenizer
        start = next(
            x
            for x in (lead, pretrained.provenance.special_token_id("bos"), tokenizer.eos)
            if x in tokenizer.special_ids
        )
        return {"start": start, "starts_prompts": lead is not None}

    def validation(self, recipe: CausalLmRecipe) -> ValidWindows:
        texts = Texts(
            tokenize_in_memory(
                validation_corpus(recipe, DocumentDataSection.documents), self.tokenizer
            )
        )
        max_length, limit = self._max_length(recipe, self), recipe.valid.max_examples
        return ValidWindows(texts, self.stored.start, self.tokenizer.eos, max_length, limit)

    def losses(self, model: Network, inputs: WindowInputs) -> dict[str, Tensor]:
        return self._head(model, model.decode(inputs.previous, inputs.layout), inputs)

    def _parts(self, model: Transformer) -> list[PipelineLayer]:
        sides: list[Side] = [lambda inputs: (inputs.previous, inputs.layout)]
        return transformer_parts(model, sides, partial(self._head, model), model.output_modules)

    def _head(self, model: Network, states: Tensor, inputs: WindowInputs) -> dict[str, Tensor]:
        loss, nll, _ = model.cross_entropy(states, inputs.target, 0.0)
        return {"loss": loss, "bits_per_byte": nll / math.log(2)}

    def finalize_metrics(self, means: dict[str, float]) -> dict[str, float]:
        return {"loss": means["loss"], "perplexity": perplexity(means["loss"])} | means

    def samples(
        self, model: Any, examples: ValidWindows, outputs: list[Any], hardware: Hardware
    ) -> list[Sample]:
        length = min(_SAMPLE_TOKENS, self.length // 2)
        texts = [
            self.tokenizer.decode(ids[: length // 3 + 1]) for ids in examples.openings(SAMPLES)
        ]
        prompts = [Prompt(number, text) for number, text in enumerate(texts, 1)]
        found = self.generate(
            [model], prompts, GenerationOptions(sample=True, top_k=20, max_length=length), hardware
        )
        pairs = zip(texts, map(best_text, found), strict=True)
        return [Sample({"Prompt": text, "Sampled continuation": rest}) for text, rest in pairs]

    def generate(
        self,
        models: Sequence[Any],
        prompts: Sequence[Prompt],
        options: GenerationOptions,
        hardware: Hardware,
    ) -> list[list[Hypothesis]]:
        return self.generator(models, options, hardware).generate(prompts)

    def score(
        self,
        models: Sequence[Any],
        prompts: Sequence[Prompt],
        options: GenerationOptions,
        hardware: Hardware,
    ) -> list[Scored]:
        return self.generator(models, options, hardware).score(prompts)

    def generator(
        self, models: Sequence[Network], options: GenerationOptions, hardware: Hardware
    ) -> Continuer:
        options.allow("task=causal_lm", "unknown_penalty", *STEP_OPTIONS, *LENGTH_OPTIONS)
        stored = self.stored
        return Continuer(
            models, self.tokenizer, hardware, options, stored.start, stored.starts_prompts
        )

"""`task=songnet`: a language model that writes to a template."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from pydantic import PositiveInt
from torch import Tensor

from seqmill.core.results import Hypothesis, Prompt, Scored
from seqmill.core.task import SAMPLES, Sample, Setup
from seqmill.data.sequences import Ids
from seqmill.data.splits import training_corpus, validation_corpus
from seqmill.data.store import open_store, tokenize_in_memory
from seqmill.data.tokenizers.base import Tokenizer
from seqmill.data.tokenizers.words import Unit, WordTokenizer, count_words
from seqmill.decode.options import STEP_OPTIONS, GenerationOptions
from seqmill.models.config import TransformerConfig
from seqmill.models.songnet import SongNetModel
from seqmill.nn.layered import PipelineLayer
from seqmill.tasks.common.shape import TransformerSection
from seqmill.tasks.common.transformer import (
    TransformerSettings,
    TransformerTask,
    describe_vocabulary,
    perplexity,
)
from seqmill.tasks.songnet import measures
from seqmill.tasks.songnet.constraints import Lexicon
from seqmill.tasks.songnet.examples import TrainingPoems, ValidPoems, marks_of
from seqmill.tasks.songnet.forms import PoemInputs
from seqmill.tasks.songnet.notation import parse_poem
from seqmill.tasks.songnet.parts import songnet_parts
from seqmill.tasks.songnet.predictor import Writer
from seqmill.tasks.songnet.reading import SPECIAL_TOKENS, Poems, Prose, read_vocabulary
from seqmill.tasks.songnet.recipe import PoemDataSection, SongNetRecipe
from seqmill.tasks.songnet.rhymes import end_words, rhyming
from seqmill.tasks.songnet.softmax import with_softmax
from seqmill.tasks.songnet.templates import FREE, Verses
from seqmill.utils.errors import InputError
from seqmill.utils.hardware import Hardware
from seqmill.utils.messages import counted, log


class SongNetSettings(TransformerSettings):
    cutoffs: tuple[PositiveInt, ...] = ()  # Of an adaptive softmax.
    smoothing: float = 0.0


class SongNet(TransformerTask):
    recipe_type, settings_type, default_length, decodes = SongNetRecipe, SongNetSettings, 300, True
    metrics: ClassVar[Mapping[str, bool]] = dict.fromkeys(
        ("loss", "nll", "perplexity"), False
    ) | dict.fromkeys(("accuracy", *measures.NAMES), True)
    stored: SongNetSettings
    tokenizer: WordTokenizer

    def __init__(self, settings: dict[str, Any], tokenizer: Tokenizer) -> None:
        super().__init__(settings, tokenizer)
        if not isinstance(tokenizer, WordTokenizer):
            raise ValueError("the model needs a list of words or characters")
        self._lexicons: dict[torch.device, Lexicon] = {}

    @classmethod
    def setup(cls, recipe: SongNetRecipe, cache: Path, origin: Self | None) -> Setup:
        section, max_length = recipe.tokenizer, cls._max_length(recipe, origin)
        inherited = section.inherited(origin.tokenizer if origin else None, recipe.model.init)
        unit = inherited.unit if inherited else section.unit
        unit = (
            unit
            or Poems.of(next(iter(recipe.data.members("train").values())), "train").usual_unit()
        )
        corpus = training_corpus(recipe.data, partial(_corpus, unit, max_length), cache)
        counts = partial(count_words, corpus, unit, cache)
        vocabulary = section.vocabulary(SPECIAL_TOKENS, unit, inherited, counts, read_vocabulary)
        store, limits = open_store(corpus, vocabulary, cache), (recipe.data.min_length, max_length)
        train = TrainingPoems(store, marks_of(vocabulary), limits, recipe.data.reveal)

        recipe, settings = cls._settle(recipe, origin, vocabulary, int(train.sizes.sum()))
        recipe = with_softmax(recipe, vocabulary.size, [*origin.stored.cutoffs] if origin else None)
        settings |= {"cutoffs": recipe.model.cutoffs or [], "smoothing": recipe.loss.smoothing}
        task = cls(settings, vocabulary)
        log.info(
            f"Data: {counted(len(train), 'poem')} of {counted(int(train.sizes.sum()), 'token')}"
            f"{describe_vocabulary(store, vocabulary)} {unit.replace('spaces', 'words')}"
        )
        return Setup(task, recipe.filled({"tokenizer.unit": unit}), train)

    @classmethod
    def _architecture(cls, model: TransformerSection, tokenizer: Tokenizer) -> dict[str, Any]:
        stacks = {"encoder_layers": 0, "decoder_layers": model.layers}
        scaled = model.positions == "sinusoidal"
        return stacks | {"scale_embedding": scaled, "embedding_norm": True, "output_bias": True}

    def _build(self, config: TransformerConfig) -> SongNetModel:
        return SongNetModel(config, list(self.stored.cutoffs))

    def validation(self, recipe: SongNetRecipe) -> ValidPoems:
        section, max_length = recipe.valid, self._max_length(recipe, self)
        corpus = validation_corpus(recipe, partial(_corpus, self.tokenizer.unit, max_length))
        store = tokenize_in_memory(corpus, self.tokenizer)
        poems = ValidPoems(store, self.tokenizer, max_length, section.marks, section.max_examples)
        try:
            for template in poems.templates:
                rhyming(end_words(template.verses))
        except InputError as error:
            if section.rhyme or section.metric.startswith("rhyme"):
                raise
            log.warning(f"rhyme is not measured: {error}")
            poems.measures_rhyme = False
        return poems

    def losses(self, model: SongNetModel, inputs: PoemInputs) -> dict[str, Tensor]:
        states = model.write(inputs.previous, inputs.layout, inputs.templates)
        return self._head(model, states, inputs)

    def _parts(self, model: SongNetModel) -> list[PipelineLayer]:
        return songnet_parts(model, partial(self._head, model))

    def _head(self, model: SongNetModel, states: Tensor, inputs: PoemInputs) -> dict[str, Tensor]:
        loss, nll, hits = model.cross_entropy(states, inputs.target, self.stored.smoothing)
        return {"loss": loss, "nll": nll, "accuracy": hits}

    def finalize_metrics(self, means: dict[str, float]) -> dict[str, float]:
        means = means | {"perplexity": perplexity(means["nll"])}
        return {name: means[name] for name in self.metrics if name in means}

    def predict(
        self, model: Any, examples: ValidPoems, ids: Ids, recipe: SongNetRecipe, hardware: Hardware
    ) -> list[Verses]:
        rhyme, top_k = recipe.valid.rhyme, recipe.valid.top_k
        held = rhyme or recipe.valid.constrain
        options = GenerationOptions(
            sample=True, top_k=top_k, seed=recipe.seed, constrain=held, rhyme=rhyme
        )
        writer = self._writer([model], options, hardware)
        templates = [examples.templates[n] for n in ids]
        return [*map(writer.verses, templates, (found[0] for found in writer.find(templates)))]

    def judge(self, examples: ValidPoems, outputs: list[Verses]) -> dict[str, float]:
        references = [template.verses for template in examples.templates]
        scores = measures.f1("format", measures.format_overlap, outputs, references)
        if examples.measures_rhyme:
            scores |= measures.f1("rhyme", measures.rhyme_overlap, outputs, references)
        return scores | measures.distinct(outputs)

    def reports(self, examples: ValidPoems, outputs: list[Verses]) -> dict[str, str]:
        poems = ("".join(f"{self.tokenizer.join(x)}\n" for x in verses) for verses in outputs)
        return {"txt": "\n".join(poems)}

    def samples(
        self, model: Any, examples: ValidPoems, outputs: list[Verses], hardware: Hardware
    ) -> list[Sample]:
        pairs = zip((x.verses for x in examples.templates), outputs[:SAMPLES], strict=False)
        texts = (["\n".join(map(self.tokenizer.join, poem)) for poem in pair] for pair in pairs)
        return [Sample({"Form of": given, "Written": written}) for given, written in texts]

    def generate(
        self,
        models: Sequence[Any],
        prompts: Sequence[Prompt],
        options: GenerationOptions,
        hardware: Hardware,
    ) -> list[list[Hypothesis]]:
        return self._writer(models, options, hardware).generate(prompts)

    def score(
        self,
        models: Sequence[Any],
        prompts: Sequence[Prompt],
        options: GenerationOptions,
        hardware: Hardware,
    ) -> list[Scored]:
        return self._writer(models, options, hardware).score(prompts)

    def text_in(self, prompt: Prompt) -> str:
        verses = parse_poem(prompt.source).verses if prompt.source.strip() else []
        return "".join(x for x in "\n".join(verses) if x not in FREE)

    def _writer(
        self, models: Sequence[Any], options: GenerationOptions, hardware: Hardware
    ) -> Writer:
        options.allow("task=songnet", "constrain", "rhyme", "rhyme_scheme", *STEP_OPTIONS)
        if (device := hardware.device) not in self._lexicons:
            self._lexicons[device] = Lexicon(self.tokenizer, device)
        return Writer(models, self.tokenizer, self._lexicons[device], hardware, options)


def _corpus(unit: Unit, max_length: int, data: PoemDataSection, split: str) -> Poems:
    if data.kind == "poems":
        return Poems.of(data, split)
    return Prose.of(data, split, unit=unit, max_length=max_length)

"""`task=seq2seq`: an encoder-decoder Transformer trained by teacher forcing."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, NonNegativeInt, PositiveInt
from torch import Tensor

from seqmill.data.binarised import Binarised
from seqmill.data.corpus import Corpus
from seqmill.data.sequences import Ids
from seqmill.data.store import open_store
from seqmill.data.tokenizer import Tokenizer
from seqmill.data.vocabulary import check_agrees, obtain_tokenizer
from seqmill.decode.metrics import text_scores
from seqmill.decode.output import Hypothesis, Prompt, Scored
from seqmill.decode.search import Search
from seqmill.errors import InputError
from seqmill.hardware import Hardware
from seqmill.messages import counted, log
from seqmill.models.transformer import Transformer, TransformerConfig
from seqmill.nn.loss import projected_cross_entropy
from seqmill.tasks.base import Part, Setup, Task
from seqmill.tasks.parts import Side, transformer_parts
from seqmill.tasks.seq2seq.generation import Generator, Limits
from seqmill.tasks.seq2seq.pairs import PairInputs, ValidPairs, training_pairs
from seqmill.tasks.seq2seq.recipe import Seq2SeqRecipe

_DEFAULT_MAX_LENGTH = 1024
_LENGTH_RATIO = 2
_LENGTH_MARGIN = 10


class Stored(BaseModel):
    """The task's part of a model folder's `config.json`."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    transformer: TransformerConfig
    smoothing: float
    # An output has at most `length_ratio` x source tokens + `length_slack` tokens.
    length_ratio: NonNegativeInt
    length_slack: NonNegativeInt
    # A source's and a target's limits, where an imported model has lower ones than `max_length`.
    side_lengths: tuple[PositiveInt, PositiveInt] | None = None


class Seq2Seq(Task):
    recipe_type = Seq2SeqRecipe
    decodes = True
    metrics: ClassVar[Mapping[str, bool]] = {
        "chrf": True,
        "bleu": True,
        "loss": False,
        "nll": False,
        "perplexity": False,
    }

    def __init__(self, settings: dict[str, Any], tokenizer: Tokenizer) -> None:
        super().__init__(settings, tokenizer)
        self.stored = Stored.model_validate(settings)
        self.config = self.stored.transformer
        sizes = self.config.vocab_size, self.config.source_vocab_size or self.config.vocab_size
        for size, own in zip(sizes, (tokenizer, tokenizer.source), strict=True):
            if size != own.size:
                raise ValueError(f"the model has {size} pieces and its tokenizer {own.size}")

    @classmethod
    def setup(cls, recipe: Seq2SeqRecipe, cache: Path, origin: Self | None) -> Setup:
        corpus = _corpus("train", recipe)
        valid = _corpus("valid", recipe) if recipe.data.valid.given else None
        max_length = _max_length(recipe, origin.config if origin else None)
        # Cheap checks first, since tokenising a large corpus takes minutes.
        if origin or recipe.model.width or recipe.model.preset:
            recipe.model.resolved(0, origin.config if origin else None)
        for _ in valid or ():
            pass
        if origin is None:
            tokenizer = obtain_tokenizer(recipe.tokenizer, corpus, cache)
        else:
            tokenizer = origin.tokenizer
            if recipe.model.init is not None:
                check_agrees(recipe.tokenizer, tokenizer)
        corpus.check_tokenizer(tokenizer)
        store = open_store(corpus, tokenizer, cache)
        train = training_pairs(store, tokenizer.eos, max_length)
        model = recipe.model.resolved(int(train.sizes.sum()), origin.config if origin else None)
        assert model.layers is not None

        # Search may go a little beyond anything that the training pairs needed.
        overshoot = int((train.sizes - _LENGTH_RATIO * train.source_sizes).max()) + _LENGTH_RATIO
        slack = max(0, overshoot) + _LENGTH_MARGIN
        if origin is None:
            config = model.config(
                vocab_size=tokenizer.size,
                source_vocab_size=None if tokenizer.source is tokenizer else tokenizer.source.size,
                max_length=max_length,
                encoder_layers=model.layers,
                decoder_layers=model.layers,
            )
        else:
            config = model.adapt(origin.config, max_length)
        stored = Stored(
            transformer=config,
            smoothing=recipe.loss.smoothing,
            length_ratio=_LENGTH_RATIO,
            length_slack=max(slack, origin.stored.length_slack if origin else 0),
        )
        task = cls(stored.model_dump(), tokenizer)
        if recipe.loss.per == "sentence":
            task.objective = {"sentence_loss": 1.0}

        choices = {"data.max_length": max_length}
        if not (recipe.tokenizer.path or recipe.model.init or isinstance(corpus, Binarised)):
            choices["tokenizer.vocab_size"] = tokenizer.size
        recipe = recipe.model_copy(update={"model": model}).filled(choices)
        valid_pairs = task.validation(recipe) if valid else None

        total = sum(len(column.tokens) for column in store.columns)
        unknown = "" if tokenizer.unk is None else f", {store.unknown / total:.3%} of them unknown"
        log.info(
            f"Data: {counted(len(train), 'pair')} of {train.source_sizes.sum():,} source and "
            f"{train.sizes.sum():,} target tokens{unknown}; a vocabulary of {tokenizer.size:,}"
        )
        return Setup(task, recipe, train, valid_pairs)

    def validation(self, recipe: Seq2SeqRecipe) -> ValidPairs:
        corpus = _corpus("valid", recipe)
        corpus.check_tokenizer(self.tokenizer)
        return ValidPairs(corpus, self.tokenizer, self.config.max_length, recipe.valid.max_examples)

    def build_model(self) -> Transformer:
        return Transformer(self.config)

    def initialise(self, model: Transformer, recipe: Seq2SeqRecipe) -> None:
        model.initialise(recipe.seed, zero_branches=recipe.optim.name == "muon")

    def losses(self, model: Transformer, inputs: PairInputs) -> dict[str, Tensor]:
        memory = model.encode(inputs.source, inputs.source_layout)
        return self._head(
            model, model.decode(inputs.previous, inputs.target_layout, memory), inputs
        )

    def parts(self, model: Transformer) -> list[Part]:
        sides: list[Side] = [
            lambda inputs: (inputs.source, inputs.source_layout),
            lambda inputs: (inputs.previous, inputs.target_layout),
        ]
        return transformer_parts(model, sides, partial(self._head, model), [model.projection])

    def _head(self, model: Transformer, states: Tensor, inputs: PairInputs) -> dict[str, Tensor]:
        loss, nll = projected_cross_entropy(
            states, model.output_weight, inputs.target, self.stored.smoothing
        )
        return {"loss": loss, "nll": nll, "sentence_loss": loss}

    def summarise(self, means: dict[str, float]) -> dict[str, float]:
        nll = means["nll"]
        return {"loss": means["loss"], "nll": nll, "perplexity": math.exp(min(nll, 700))}

    def predict(
        self,
        model: Transformer,
        examples: ValidPairs,
        ids: Ids,
        recipe: Seq2SeqRecipe,
        hardware: Hardware,
    ) -> list[str]:
        generator = self.generator([model], Search(beam=recipe.valid.beam), hardware)
        found = generator.find([examples.sources[index] for index in ids])
        return [generator.text(own[0]) if own else "" for own in found]

    def judge(self, examples: ValidPairs, outputs: list[str]) -> dict[str, float]:
        return text_scores(outputs, examples.references)

    def generate(
        self, models: Sequence[Any], prompts: Sequence[Prompt], search: Search, hardware: Hardware
    ) -> list[list[Hypothesis]]:
        return self.generator(models, search, hardware).generate(prompts)

    def score(
        self, models: Sequence[Any], prompts: Sequence[Prompt], search: Search, hardware: Hardware
    ) -> list[Scored]:
        return self.generator(models, search, hardware).score(prompts)

    def generator(
        self, models: Sequence[Transformer], search: Search, hardware: Hardware
    ) -> Generator:
        stored, shortest = self.stored, min(model.config.max_length for model in models)
        source, target = (min(n, shortest) - 1 for n in stored.side_lengths or (shortest, shortest))
        limits = Limits(source, target, stored.length_ratio, stored.length_slack)
        return Generator(models, self.tokenizer, hardware, search, limits)


def _corpus(split: str, recipe: Seq2SeqRecipe) -> Corpus:
    key, files = f"data.{split}", getattr(recipe.data, split)
    if files.path and (binarised := Binarised.at(key, files.path, split)):
        return binarised
    return Corpus.find(key, files, recipe.data.columns.model_dump(), recipe.data.encoding)


def _max_length(recipe: Seq2SeqRecipe, origin: TransformerConfig | None) -> int:
    if origin is None:
        return recipe.data.max_length or _DEFAULT_MAX_LENGTH
    if origin.positions == "learned" and recipe.data.max_length not in (None, origin.max_length):
        raise InputError(
            f"data.max_length={recipe.data.max_length}, but the weights that the run starts from "
            f"have {origin.max_length} learned positions"
        )
    return recipe.data.max_length or origin.max_length

"""`task=seq2seq`: an encoder-decoder Transformer trained by teacher forcing."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor

from seqmill.data.binarised import Binarised
from seqmill.data.corpus import Corpus
from seqmill.data.sequences import Ids
from seqmill.data.store import open_store
from seqmill.data.tokenizer import Tokenizer
from seqmill.decode.metrics import ROUGES, Rouge, text_scores
from seqmill.decode.output import Hypothesis, Prompt, Scored
from seqmill.decode.search import VERSE_OPTIONS, Search
from seqmill.errors import InputError
from seqmill.hardware import Hardware
from seqmill.hub.pretrained import Pretrained
from seqmill.messages import counted, log
from seqmill.models.transformer import Transformer
from seqmill.tasks.base import Part, Setup
from seqmill.tasks.parts import Side, transformer_parts
from seqmill.tasks.seq2seq.frame import Frame, Framing, hub_framing
from seqmill.tasks.seq2seq.generation import Generator, Limits
from seqmill.tasks.seq2seq.pairs import PairInputs, ValidPairs, training_pairs
from seqmill.tasks.seq2seq.recipe import PairDataSection, Seq2SeqRecipe
from seqmill.tasks.shape import TransformerSection
from seqmill.tasks.transformer import (
    Network,
    TransformerSettings,
    TransformerTask,
    describe_vocabulary,
    perplexity,
)

_LENGTH_RATIO, _LENGTH_MARGIN, _HUB_LENGTH_SLACK = 2, 10, 50


class Stored(TransformerSettings):
    smoothing: float
    # An output has at most `length_ratio` x source tokens + `length_slack` tokens.
    length_ratio: NonNegativeInt
    length_slack: NonNegativeInt
    # A source's and a target's limits, where they are lower than the model's `max_length`.
    side_lengths: tuple[PositiveInt, PositiveInt] | None = None
    framing: Framing = Framing()


class Seq2Seq(TransformerTask):
    recipe_type, settings_type, kind, default_length = Seq2SeqRecipe, Stored, "seq2seq", 1024
    decodes = needs_references = True
    metrics: ClassVar[Mapping[str, bool]] = dict.fromkeys(
        ("chrf", "bleu", *ROUGES), True
    ) | dict.fromkeys(("loss", "nll", "perplexity"), False)
    stored: Stored

    @classmethod
    def setup(cls, recipe: Seq2SeqRecipe, cache: Path, origin: Self | None) -> Setup:
        framing = (origin.stored.framing if origin else Framing()).under(recipe.data)
        splits = ["train", *["valid"] * recipe.data.valid.given]
        corpora = [_corpus(split, recipe, framing.source_prefix or "") for split in splits]
        max_length = cls._max_length(recipe, origin)
        tokenizer = cls._tokenizer(recipe, corpora, cache, origin)
        frame = framing.frame(tokenizer, bool(origin and origin.stored.hub))
        corpora[0].check_tokenizer(tokenizer)
        store = open_store(corpora[0], tokenizer, cache)
        train = training_pairs(store, frame, max_length)
        recipe, settings = cls._settle(recipe, origin, tokenizer, int(train.sizes.sum()))

        # Search may go a little beyond anything that the training pairs needed.
        overshoot = int((train.sizes - _LENGTH_RATIO * train.source_sizes).max()) + _LENGTH_RATIO
        slack = max(0, overshoot) + _LENGTH_MARGIN
        settings |= {
            "smoothing": recipe.loss.smoothing,
            "length_ratio": _LENGTH_RATIO,
            "length_slack": max(slack, origin.stored.length_slack if origin else 0),
            "side_lengths": (max_length, max_length),
            "framing": framing,
        }
        task = cls(settings, tokenizer)
        if recipe.loss.per == "sentence":
            task.objective = {"sentence_loss": 1.0}
        valid = task.validation(recipe) if corpora[1:] else None
        log.info(
            f"Data: {counted(len(train), 'pair')} of {train.source_sizes.sum():,} source and "
            f"{train.sizes.sum():,} target tokens{describe_vocabulary(store, tokenizer)}"
        )
        return Setup(task, recipe, train, valid)

    @classmethod
    def _architecture(cls, model: TransformerSection, tokenizer: Tokenizer) -> dict[str, Any]:
        source = None if tokenizer.source is tokenizer else tokenizer.source.size
        return dict.fromkeys(("encoder_layers", "decoder_layers"), model.layers) | {
            "source_vocab_size": source
        }

    @classmethod
    def _hub_settings(cls, pretrained: Pretrained) -> dict[str, Any]:
        lengths = {"length_ratio": _LENGTH_RATIO, "length_slack": _HUB_LENGTH_SLACK}
        return {"smoothing": 0.0, "framing": hub_framing(pretrained), **lengths}

    @property
    def length(self) -> int:
        return min(self.stored.side_lengths or [self.config.max_length])

    def validation(self, recipe: Seq2SeqRecipe) -> ValidPairs:
        frame = self._frame(recipe.data)
        corpus = _corpus("valid", recipe, frame.prefix)
        corpus.check_tokenizer(self.tokenizer)
        max_length = max(self.stored.side_lengths or [self.config.max_length])
        pairs = ValidPairs(corpus, self.tokenizer, frame, max_length, recipe.valid.max_examples)
        if recipe.valid.metric in ROUGES:
            pairs.wants_rouge = bool(Rouge())  # Now is the time to find its library missing.
        return pairs

    def losses(self, model: Network, inputs: PairInputs) -> dict[str, Tensor]:
        memory = model.encode(inputs.source, inputs.source_layout)
        return self._head(
            model, model.decode(inputs.previous, inputs.target_layout, memory), inputs
        )

    def _parts(self, model: Transformer) -> list[Part]:
        sides: list[Side] = [
            lambda inputs: (inputs.source, inputs.source_layout),
            lambda inputs: (inputs.previous, inputs.target_layout),
        ]
        return transformer_parts(model, sides, partial(self._head, model), model.output_modules)

    def _head(self, model: Network, states: Tensor, inputs: PairInputs) -> dict[str, Tensor]:
        loss, nll, _ = model.cross_entropy(states, inputs.target, self.stored.smoothing)
        return {"loss": loss, "nll": nll, "sentence_loss": loss}

    def summarise(self, means: dict[str, float]) -> dict[str, float]:
        return {"loss": means["loss"], "nll": means["nll"], "perplexity": perplexity(means["nll"])}

    def predict(
        self,
        model: Network,
        examples: ValidPairs,
        ids: Ids,
        recipe: Seq2SeqRecipe,
        hardware: Hardware,
    ) -> list[str]:
        generator = self.generator(
            [model], Search(beam=recipe.valid.beam), hardware, examples.frame
        )
        found = generator.find([examples.sources[index] for index in ids])
        return [generator.text(own[0]) if own else "" for own in found]

    def judge(self, examples: ValidPairs, outputs: list[str]) -> dict[str, float]:
        scores = text_scores(outputs, examples.references)
        if examples.wants_rouge:
            (rouge := Rouge()).add(outputs, examples.references)
            scores |= rouge.result()
        return scores

    def generate(
        self, models: Sequence[Any], prompts: Sequence[Prompt], search: Search, hardware: Hardware
    ) -> list[list[Hypothesis]]:
        search.refuse("seq2seq", "blank", *VERSE_OPTIONS)
        return self.generator(models, search, hardware).generate(prompts)

    def score(
        self, models: Sequence[Any], prompts: Sequence[Prompt], search: Search, hardware: Hardware
    ) -> list[Scored]:
        return self.generator(models, search, hardware).score(prompts)

    def generator(
        self,
        models: Sequence[Network],
        search: Search,
        hardware: Hardware,
        frame: Frame | None = None,
    ) -> Generator:
        stored, frame = self.stored, frame or self._frame(search)
        shortest = min(model.config.max_length for model in models)
        sides = zip(stored.side_lengths or (shortest, shortest), frame.leads, strict=True)
        source, target = (min(most, shortest) - 1 - lead for most, lead in sides)
        limits = Limits(source, target, stored.length_ratio, stored.length_slack)
        return Generator(models, self.tokenizer, hardware, search, limits, frame)

    def _frame(self, given: PairDataSection | Search) -> Frame:
        return self.stored.framing.under(given).frame(self.tokenizer, bool(self.stored.hub))


def _corpus(split: str, recipe: Seq2SeqRecipe, prefix: str) -> Corpus:
    key, files = f"data.{split}", getattr(recipe.data, split)
    if files.path and (binarised := Binarised.at(key, files.path, split)):
        if prefix:
            raise InputError(f"data.source_prefix needs text, and {key} holds fairseq's tokens")
        return binarised
    corpus = Corpus.find(key, files, recipe.data.columns.model_dump(), recipe.data.encoding)
    return replace(corpus, prefix=prefix)

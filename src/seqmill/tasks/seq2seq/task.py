"""`task=seq2seq`: an encoder-decoder Transformer trained by teacher forcing."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor

from seqmill.core.results import Hypothesis, Prompt, Scored
from seqmill.core.task import PipelineLayer, Sample, Setup
from seqmill.data.binarised import Binarised
from seqmill.data.corpus import Corpus, reading_of
from seqmill.data.sequences import Ids
from seqmill.data.splits import training_corpus, validation_corpus
from seqmill.data.store import open_store
from seqmill.data.tokenizers.base import Tokenizer
from seqmill.decode.options import LENGTH_OPTIONS, PAIR_OPTIONS, STEP_OPTIONS, GenerationOptions
from seqmill.hub.pretrained import Pretrained
from seqmill.metrics.text import ROUGES, Rouge, text_scores
from seqmill.models.hf_model import HfModel
from seqmill.models.transformer import Transformer
from seqmill.tasks.common.parts import Side, transformer_parts
from seqmill.tasks.common.transformer import (
    Network,
    TransformerSettings,
    TransformerTask,
    describe_vocabulary,
    perplexity,
)
from seqmill.tasks.seq2seq.pairs import PairInputs, Pairs, ValidPairs, training_pairs
from seqmill.tasks.seq2seq.predictor import Generator, Limits
from seqmill.tasks.seq2seq.recipe import PairDataSection, Seq2SeqRecipe
from seqmill.tasks.seq2seq.rewards import BUILT_IN as REWARDS
from seqmill.tasks.seq2seq.rewards import Reward, reward_named
from seqmill.tasks.seq2seq.samples import attention_of, samples_of
from seqmill.tasks.seq2seq.self_critical import OF_PAIRS, POLICY, SelfCritical
from seqmill.tasks.seq2seq.template import (
    PairTemplate,
    TemplateSettings,
    hub_template_settings,
    tag_token,
)
from seqmill.utils import rng
from seqmill.utils.errors import InputError
from seqmill.utils.hardware import Hardware
from seqmill.utils.messages import counted, log

_LENGTH_RATIO, _LENGTH_MARGIN, _HUB_LENGTH_SLACK = 2, 10, 50
_REWARDS, _POLICY_SHARE, _POLICY_RATE = OF_PAIRS[:2], 0.99, 1e-4


class Seq2SeqSettings(TransformerSettings):
    smoothing: float
    # An output has at most `length_ratio` x source tokens + `length_slack` tokens.
    length_ratio: NonNegativeInt
    length_slack: NonNegativeInt
    # A source's and a target's limits, where they are lower than the model's `max_length`.
    side_lengths: tuple[PositiveInt, PositiveInt] | None = None
    framing: TemplateSettings = TemplateSettings()
    reward: Literal["rougeL", "chrf", "bleu"] | None = (
        None  # Only a built-in one is kept, since a file may name no code.
    )


class Seq2Seq(TransformerTask):
    recipe_type, settings_type, kind, default_length = (
        Seq2SeqRecipe,
        Seq2SeqSettings,
        "seq2seq",
        1024,
    )
    decodes = needs_references = True
    metrics: ClassVar[Mapping[str, bool]] = dict.fromkeys(
        ("chrf", "bleu", *ROUGES, *_REWARDS), True
    ) | dict.fromkeys(("loss", "nll", "perplexity"), False)
    stored: Seq2SeqSettings
    _reward: Reward | None = None  # While it trains self-critically.
    _spare_places = 0  # How many more positions than tokens its decoder needs.

    @classmethod
    def setup(cls, recipe: Seq2SeqRecipe, cache: Path, origin: Self | None) -> Setup:
        reward = reward_named(recipe.loss.reward) if recipe.loss.reward else None
        if not reward and recipe.valid.metric in _REWARDS:
            raise InputError(f"valid.metric={recipe.valid.metric} needs loss.reward")
        if reward:
            recipe = recipe.filled({"loss.policy": _POLICY_SHARE})
        if recipe.loss.policy:
            recipe = recipe.filled({"optim.name": "adamw"})
            recipe = recipe.filled(
                {"optim.lr": _POLICY_RATE if recipe.optim.name == "adamw" else None}
            )
            if not recipe.model.init:
                log.warning(
                    "self-critical training learns little from random weights; set model.init"
                )
        kept = recipe.loss.reward if recipe.loss.reward in REWARDS else None
        task, recipe, train = cls._read_pairs(recipe, cache, origin, {"reward": kept})
        by_pair, share = recipe.loss.per == "sentence", recipe.loss.policy or 0.0
        task.objective = {"sentence_loss" if by_pair else "loss": 1 - share}
        if share and task.stored.framing.target_tag is None and train.template.prefix_lengths[1]:
            raise InputError("self-critical training takes one target_tag for all its corpora")
        if share:
            task._reward, task.why_whole = reward, "self-critical training decodes in each update"
            train.by_token += (POLICY,)
            train.by_pair += (*OF_PAIRS, "sentence_policy")
            task.objective = {**task.objective, "sentence_policy" if by_pair else POLICY: share}
        return Setup(task, recipe, train)

    @classmethod
    def synthetic(cls, lengths: Sequence[int], lines: Callable[[int], str]) -> dict[str, Any]:
        sides = {
            "data.train.source": lines(lengths[0] - 1),
            "data.train.target": lines(lengths[-1] - 1),
        }
        return sides | {"data.max_length": max(lengths) + cls._spare_places + 2}  # Room for tags.

    @classmethod
    def _read_pairs(
        cls, recipe: Any, cache: Path, origin: Any, own: dict[str, Any]
    ) -> tuple[Self, Any, Pairs]:
        """The task, its recipe and its training pairs. `own` are further settings to store."""
        inherited = origin.stored.framing if origin else TemplateSettings()
        each = [inherited.under(view) for view in recipe.data.members("train").values()]
        framing = TemplateSettings.of_all(each)
        corpus = training_corpus(recipe.data, partial(_corpus, framing.source_prefix or ""), cache)
        max_length = cls._max_length(recipe, origin)
        listed = (
            x for own in recipe.data.train.corpora or () for x in (own.source_tag, own.target_tag)
        )
        tags = sorted({*map(tag_token, filter(None, listed))})
        tokenizer = cls._tokenizer(recipe, corpus, cache, origin, tags)
        templates = [own.template(tokenizer, bool(origin and origin.stored.hub)) for own in each]
        corpus.check_tokenizer(tokenizer)
        store = open_store(corpus, tokenizer, cache)
        train = training_pairs(
            store, templates, max_length, cls._spare_places, recipe.data.max_ratio
        )
        recipe, settings = cls._settle(recipe, origin, tokenizer, int(train.sizes.sum()))

        # Search may go a little beyond anything that the training pairs needed.
        source_sizes = train.source_sizes()
        overshoot = int((train.sizes - _LENGTH_RATIO * source_sizes).max()) + _LENGTH_RATIO
        slack = max(0, overshoot) + _LENGTH_MARGIN
        settings |= {
            "smoothing": recipe.loss.smoothing,
            "length_ratio": _LENGTH_RATIO,
            "length_slack": max(slack, origin.stored.length_slack if origin else 0),
            "side_lengths": (max_length, max_length),
            "framing": framing,
        }
        log.info(
            f"Data: {counted(len(train), 'pair')} of {source_sizes.sum():,} source and "
            f"{train.sizes.sum():,} target tokens{describe_vocabulary(store, tokenizer)}"
        )
        return cls(settings | own, tokenizer), recipe, train

    @classmethod
    def _architecture(cls, model: Any, tokenizer: Tokenizer) -> dict[str, Any]:
        source = None if tokenizer.source is tokenizer else tokenizer.source.size
        depths = {
            "encoder_layers": model.layers,
            "decoder_layers": model.decoder_layers or model.layers,
        }
        return depths | {"source_vocab_size": source}

    @classmethod
    def _hub_settings(cls, pretrained: Pretrained) -> dict[str, Any]:
        lengths = {"length_ratio": _LENGTH_RATIO, "length_slack": _HUB_LENGTH_SLACK}
        return {"smoothing": 0.0, "framing": hub_template_settings(pretrained), **lengths}

    @property
    def length(self) -> int:
        return min(self.stored.side_lengths or [self.config.max_length])

    def validation(self, recipe: Seq2SeqRecipe) -> ValidPairs:
        pairs = self._valid_pairs(recipe)
        if name := recipe.loss.reward or self.stored.reward:
            pairs.reward = reward_named(name)
        return pairs

    def _valid_pairs(self, recipe: Any) -> ValidPairs:
        template = self._template(recipe.data)
        corpus = validation_corpus(recipe, partial(_corpus, template.prefix))
        corpus.check_tokenizer(self.tokenizer)
        max_length = max(self.stored.side_lengths or [self.config.max_length])
        pairs = ValidPairs(
            corpus,
            self.tokenizer,
            template,
            max_length,
            recipe.valid.max_examples,
            self._spare_places,
        )
        if recipe.valid.metric in ROUGES:
            pairs.wants_rouge = bool(Rouge())  # Now is the time to find its library missing.
        return pairs

    def losses(self, model: Network, inputs: PairInputs) -> dict[str, Tensor]:
        memory = model.encode(inputs.source, inputs.source_layout)
        sums = self._head(
            model, model.decode(inputs.previous, inputs.target_layout, memory), inputs
        )
        if self._reward and model.training:
            generator = self.generator(
                [model], GenerationOptions(), Hardware(inputs.source.device, "fp32")
            )
            sums |= SelfCritical(generator, self._reward).losses(inputs)
            sums["sentence_policy"] = sums[POLICY]
        return sums

    def _parts(self, model: Transformer) -> list[PipelineLayer]:
        if self._reward:
            return []
        sides: list[Side] = [
            lambda inputs: (inputs.source, inputs.source_layout),
            lambda inputs: (inputs.previous, inputs.target_layout),
        ]
        return transformer_parts(model, sides, partial(self._head, model), model.output_modules)

    def _head(self, model: Network, states: Tensor, inputs: PairInputs) -> dict[str, Tensor]:
        loss, nll, _ = model.cross_entropy(states, inputs.target, self.stored.smoothing)
        return {"loss": loss, "nll": nll, "sentence_loss": loss}

    def finalize_metrics(self, means: dict[str, float]) -> dict[str, float]:
        usual = {"loss": means["loss"], "nll": means["nll"], "perplexity": perplexity(means["nll"])}
        if POLICY not in means:
            return usual
        likelihood, policy = self.objective.values()
        usual["loss"] = likelihood * means["loss"] + policy * means[POLICY]
        own = {"likelihood_loss": means["loss"]} | {x: means[x] for x in (POLICY, *_REWARDS)}
        return usual | own | {"sampled_log_prob": means["log_prob"] / means["sampled_tokens"]}

    def predict(
        self,
        model: Network,
        examples: ValidPairs,
        ids: Ids,
        recipe: Seq2SeqRecipe,
        hardware: Hardware,
    ) -> list[list[str]]:
        """Each pair's output; and with a reward, its greedy output and a sample."""
        options = GenerationOptions(beam=recipe.valid.beam)
        generator = self.generator([model], options, hardware, examples.template)
        found = generator.find([examples.sources[index] for index in ids])
        texts = [[generator.text(own[0]) if own else ""] for own in found]
        if examples.reward:
            critic = SelfCritical(generator, examples.reward)
            inputs = hardware.to_device(examples.batch(ids, None).inputs)
            for own, pair in zip(texts, critic.outputs(inputs, rng.mix("valid", ids)), strict=True):
                own += map(generator.text, pair)
        return texts

    def judge(self, examples: ValidPairs, outputs: list[list[str]]) -> dict[str, float]:
        (best, *others), references = zip(*outputs, strict=True), examples.references
        scores = text_scores(best, references)
        if examples.wants_rouge:
            (rouge := Rouge()).add(best, references)
            scores |= rouge.result()
        if examples.reward:
            for name, texts in zip(_REWARDS, others, strict=True):
                scores[name] = sum(map(examples.reward, texts, references)) / len(texts)
        return scores

    def samples(
        self, model: Any, examples: Any, outputs: list[list[str]], hardware: Hardware
    ) -> list[Sample]:
        found = samples_of(examples, [own[0] for own in outputs], self.tokenizer)
        if found and not isinstance(model, HfModel):
            generator = self.generator([model], GenerationOptions(), hardware, examples.template)
            attention = attention_of(generator, examples.sources[0], outputs[0][0])
            found[0] = found[0]._replace(attention=attention)
        return found

    def generate(
        self,
        models: Sequence[Any],
        prompts: Sequence[Prompt],
        options: GenerationOptions,
        hardware: Hardware,
    ) -> list[list[Hypothesis]]:
        options.allow(
            "task=seq2seq", "unknown_penalty", *STEP_OPTIONS, *LENGTH_OPTIONS, *PAIR_OPTIONS
        )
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
        self,
        models: Sequence[Network],
        options: GenerationOptions,
        hardware: Hardware,
        template: PairTemplate | None = None,
    ) -> Generator:
        stored, template = self.stored, template or self._template(options)
        shortest = min(model.config.max_length for model in models)
        sides = zip(
            stored.side_lengths or (shortest, shortest), template.prefix_lengths, strict=True
        )
        source, target = (min(most, shortest) - 1 - lead for most, lead in sides)
        limits = Limits(source, target, stored.length_ratio, stored.length_slack)
        return Generator(models, self.tokenizer, hardware, options, limits, template)

    def _template(self, given: PairDataSection | GenerationOptions) -> PairTemplate:
        return self.stored.framing.under(given).template(self.tokenizer, bool(self.stored.hub))


def _corpus(prefix: str, data: PairDataSection, split: str) -> Corpus:
    key, files = f"data.{split}", getattr(data, split)
    if files.path and (binarised := Binarised.at(key, files.path, split)):
        if prefix:
            raise InputError(f"data.source_prefix needs text, and {key} holds fairseq's tokens")
        return binarised
    corpus = Corpus.find(key, files, data.columns.model_dump(), reading_of(data))
    return replace(corpus, prefix=prefix)

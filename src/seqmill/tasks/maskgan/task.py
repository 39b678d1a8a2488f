"""`task=maskgan`: a generator that fills blanks, with its discriminator and its critic."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from seqmill.core.results import Hypothesis, Prompt
from seqmill.core.task import SAMPLES, Phase, Sample, Setup
from seqmill.data.documents import Documents
from seqmill.data.sequences import Ids
from seqmill.data.splits import training_corpus, validation_corpus
from seqmill.data.store import open_store, tokenize_in_memory
from seqmill.data.tokenizers.base import Tokenizer
from seqmill.decode.options import STEP_OPTIONS, GenerationOptions
from seqmill.models.maskgan import MaskGanModel
from seqmill.tasks.common import generation
from seqmill.tasks.common.blanks import MASKS, Blanks, Window, marked
from seqmill.tasks.common.documents import TextDataSection, synthetic_text
from seqmill.tasks.common.shape import TransformerSection
from seqmill.tasks.common.transformer import (
    TransformerSettings,
    TransformerTask,
    describe_vocabulary,
    perplexity,
)
from seqmill.tasks.maskgan.examples import OF_BLANKS, OF_TOKENS, Blanked, BlankInputs
from seqmill.tasks.maskgan.game import Game
from seqmill.tasks.maskgan.measures import Trial, measure
from seqmill.tasks.maskgan.recipe import BlankSection, GanSection, MaskGanRecipe
from seqmill.utils.errors import InputError
from seqmill.utils.hardware import Hardware
from seqmill.utils.messages import counted, log

_GENERATOR_RATE, _JUDGE_RATE, _SHOWN = 1e-4, 1e-3, 3


class MaskGanSettings(TransformerSettings):
    game: GanSection
    mask: BlankSection = BlankSection()


class MaskGan(TransformerTask):
    recipe_type, settings_type, default_length, decodes = MaskGanRecipe, MaskGanSettings, 32, True
    metrics: ClassVar[Mapping[str, bool]] = {"loss": False, "perplexity": False}
    objective: Mapping[str, float] = {"nll": 1.0}
    why_whole = "MaskGAN's networks are trained in turn, on samples"
    stored: MaskGanSettings
    _rates = 1.0, 1.0  # The discriminator's and the critic's, over the generator's.

    def __init__(self, settings: dict[str, Any], tokenizer: Tokenizer) -> None:
        super().__init__(settings, tokenizer)
        if (mask := tokenizer.id_of(*MASKS)) is None:
            raise ValueError(f"its vocabulary has no {MASKS[0]}")
        self._mask, self.keeps_last = mask, bool(self.stored.game.adversarial)
        banned = sorted(
            {
                *tokenizer.special_ids,
                mask,
                tokenizer.eos if tokenizer.unk is None else tokenizer.unk,
            }
        )
        self.game = Game(self.stored.game, tokenizer.eos, banned)

    @classmethod
    def setup(cls, recipe: MaskGanRecipe, cache: Path, origin: Self | None) -> Setup:
        recipe = origin._with_own_blanks(recipe) if origin else recipe
        corpus = training_corpus(recipe.data, _lines, cache)
        tokenizer = cls._tokenizer(recipe, corpus, cache, origin, MASKS[:1])
        tokenizer = (
            tokenizer.adding([], MASKS[:1]) if tokenizer.id_of(*MASKS) is None else tokenizer
        )
        store = open_store(corpus, tokenizer, cache)
        recipe = _with_rates(recipe.filled({"loss.adversarial": recipe.model.init is not None}))
        tokens = len(store.columns[0].tokens)
        recipe, settings = cls._settle(recipe, origin, tokenizer, tokens)
        task, optim = (
            cls(settings | {"game": recipe.loss, "mask": recipe.mask}, tokenizer),
            recipe.optim,
        )
        if recipe.loss.adversarial and not (origin and origin.stored.game.adversarial):
            _warn_of_new_judges(recipe)
        if optim.lr and optim.discriminator_lr and optim.critic_lr:
            task._rates = optim.discriminator_lr / optim.lr, optim.critic_lr / optim.lr
        rollouts = recipe.loss.rollouts if recipe.loss.adversarial else 1
        train = Blanked(store, task._mask, recipe.mask, cls._max_length(recipe, task), rollouts)
        log.info(
            f"Data: {counted(len(train), 'sequence')} of {counted(tokens, 'token')}"
            f"{describe_vocabulary(store, tokenizer)}; training "
            + ("adversarially" if recipe.loss.adversarial else "the generator by likelihood")
        )
        return Setup(task, recipe, train)

    @classmethod
    def synthetic(cls, lengths: Sequence[int], lines: Callable[[int], str]) -> dict[str, Any]:
        return synthetic_text(lengths, lines)

    @classmethod
    def _architecture(cls, model: TransformerSection, tokenizer: Tokenizer) -> dict[str, Any]:
        return {"encoder_layers": model.layers, "decoder_layers": model.layers, "output_bias": True}

    def _build(self, config: Any) -> Any:
        return MaskGanModel(config, bool(self.stored.game.adversarial))

    def inherit(self, model: Any, weights: Iterable[tuple[str, Tensor]]) -> None:
        """A new discriminator or critic starts as a copy of the generator, with a head of zeros."""
        given = dict(weights)
        for name, value in model.state_dict().items():
            twin = "generator." + name.partition(".")[2]
            given.setdefault(name, given.get(twin, torch.zeros_like(value)))
        super().inherit(model, given.items())

    def validation(self, recipe: MaskGanRecipe) -> Blanked:
        recipe = self._with_own_blanks(recipe)
        store, length = (
            tokenize_in_memory(validation_corpus(recipe, _lines), self.tokenizer),
            self._max_length(recipe, self),
        )
        return Blanked(store, self._mask, recipe.mask, length, 1, recipe.valid.max_examples)

    def _with_own_blanks(self, recipe: MaskGanRecipe) -> MaskGanRecipe:
        """The `mask.*` keys that a recipe leaves out are those that the model was trained with."""
        given = recipe.mask.model_dump(exclude_unset=True)
        mask = self.stored.mask.model_dump() | ({"tokens": None} if "rate" in given else {}) | given
        return recipe.model_copy(update={"mask": BlankSection.model_validate(mask)})

    def losses(self, model: MaskGanModel, inputs: BlankInputs) -> dict[str, Tensor]:
        return self.game.likelihood(model, inputs)

    def phases(self) -> list[Phase]:
        if not self.stored.game.adversarial:
            return super().phases()
        game, (first, last) = self.game, self._rates
        return [
            Phase(game.discriminator, dict.fromkeys(OF_TOKENS, 0.5), "discriminator", first),
            Phase(game.generator, {"policy_loss": 1.0}, "generator"),
            Phase(game.critic, {"critic_loss": 1.0}, "critic", last),
        ]

    def finalize_metrics(self, means: dict[str, float]) -> dict[str, float]:
        """`loss` is the generator's on the true tokens; or if that is frozen, the others' sum."""
        own = {name: means[name] for name in (*OF_TOKENS, *OF_BLANKS[1:]) if name in means}
        if "nll" not in means:
            return {"loss": sum(own.values())} | own
        return {"loss": means["nll"], "perplexity": perplexity(means["nll"])} | own

    def predict(
        self, model: Any, examples: Blanked, ids: Ids, recipe: Any, hardware: Hardware
    ) -> list[Trial]:
        game, inputs = self.game, hardware.to_device(examples.batch(ids, None).inputs)
        filled, layout = game.rollout(model, inputs, "generator"), inputs.layout
        counts = (layout.grid(inputs.blanks) & layout.real).sum(1).tolist()
        columns = [x.split(examples.sizes[ids].tolist()) for x in (inputs.text, filled)]
        columns.append(layout.positions[inputs.rows].split(counts))
        if self.stored.game.adversarial:
            real, fake = (game.rewards(model, inputs, x) for x in (inputs.text, filled))
            figures = (
                real,
                fake,
                game.returns(fake, inputs),
                game.values(model, inputs, filled, layout),
            )
            columns += [x.split(counts) for x in figures]
        else:
            columns += [[filled[:0]] * len(ids)] * 4
        return [Trial(*(x.tolist() for x in own)) for own in zip(*columns, strict=True)]

    def judge(self, examples: Blanked, outputs: list[Any]) -> dict[str, float]:
        return measure([Trial(*own) for own in outputs], self.stored.game.discount)

    def reports(self, examples: Blanked, outputs: list[Any]) -> dict[str, str]:
        """Each sequence and its fill, with the blanks in brackets."""
        lines = ["\t".join(self._marked(own).values()) for own in outputs]
        for line in lines[:_SHOWN]:
            log.info("Filled: %s", line.partition("\t")[2])
        return {"tsv": "".join(f"{line}\n" for line in lines)}

    def samples(
        self, model: Any, examples: Blanked, outputs: list[Any], hardware: Hardware
    ) -> list[Sample]:
        return [Sample(self._marked(own)) for own in outputs[:SAMPLES]]

    def generate(
        self,
        models: Sequence[Any],
        prompts: Sequence[Prompt],
        options: GenerationOptions,
        hardware: Hardware,
    ) -> list[list[Hypothesis]]:
        options.allow("task=maskgan", "blank", *STEP_OPTIONS)
        guesses = [partial(self._guess, model, hardware) for model in models]
        room = min(model.config.max_length for model in models)
        blanks = Blanks(guesses, self.tokenizer, self._mask, self.config.vocab_size, room, hardware)
        return blanks.fill(prompts, options)

    def _guess(self, model: MaskGanModel, hardware: Hardware, windows: Sequence[Window]) -> Tensor:
        blanked, layout = generation.packed([x.blanked for x in windows], hardware)
        previous = blanked.new_tensor(
            [n for x in windows for n in (self.game.start, *x.filled[:-1])]
        )
        rows = layout.bounds[:-1] + blanked.new_tensor([x.place for x in windows])
        return model.generator.log_probs(model.generator.read(blanked, previous, layout, rows))

    def _marked(self, output: Any) -> dict[str, str]:
        trial = Trial(*output)
        texts = {"True": trial.text, "Filled": trial.filled}
        return {name: marked(self.tokenizer, ids, trial.places) for name, ids in texts.items()}


def _lines(data: TextDataSection, split: str) -> Documents:
    return Documents(*data.corpus_fields(split), one_a_line=False, sentences=True)


def _warn_of_new_judges(recipe: MaskGanRecipe) -> None:
    if "generator" not in (recipe.model.freeze or ()):
        log.warning(
            "the discriminator is untrained, so the generator's first rewards are noise; "
            "start from a run with model.init and model.freeze=generator"
        )


def _with_rates(recipe: MaskGanRecipe) -> MaskGanRecipe:
    optim = recipe.optim
    if not recipe.loss.adversarial:
        if optim.discriminator_lr or optim.critic_lr:
            raise InputError("optim.discriminator_lr and optim.critic_lr need loss.adversarial")
        return recipe
    if recipe.valid.patience or optim.schedule == "plateau":
        key = "valid.patience" if recipe.valid.patience else "optim.schedule=plateau"
        raise InputError(f"{key} needs a metric that improves, and a GAN has none")
    rates = dict.fromkeys(("optim.discriminator_lr", "optim.critic_lr"), _JUDGE_RATE)
    return recipe.filled(rates | {"optim.name": "adamw", "optim.lr": _GENERATOR_RATE})

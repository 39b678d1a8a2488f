"""`task=maskgan`: a generator that fills blanks, with its discriminator and its critic."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from seqmill.core.task import SAMPLES, Phase, Sample, Setup, Sums
from seqmill.data.documents import Documents
from seqmill.data.splits import training_corpus, validation_corpus
from seqmill.data.store import open_store, tokenize_in_memory
from seqmill.data.tokenizers.base import Tokenizer
from seqmill.metrics.text import perplexity
from seqmill.models.config import TransformerConfig
from seqmill.models.maskgan import MaskGanModel
from seqmill.tasks.common.blanks import MASKS
from seqmill.tasks.common.documents import TextDataSection
from seqmill.tasks.common.shape import TransformerSection
from seqmill.tasks.common.transformer import (
    TransformerSettings,
    TransformerTask,
    describe_vocabulary,
)
from seqmill.tasks.maskgan.evaluation import FillEvaluator, bracketed_texts
from seqmill.tasks.maskgan.examples import (
    SUMS_OVER_BLANKS,
    SUMS_OVER_TOKENS,
    BlankedLines,
    BlankInputs,
)
from seqmill.tasks.maskgan.game import Game
from seqmill.tasks.maskgan.predictor import MaskGanPredictor
from seqmill.tasks.maskgan.recipe import BlankSettings, GanSection, MaskGanRecipe
from seqmill.utils.errors import InputError
from seqmill.utils.hardware import Hardware
from seqmill.utils.messages import counted, log

_ADVERSARIAL_DEFAULTS = {
    "optim.discriminator_lr": 1e-3,
    "optim.critic_lr": 1e-3,
    "optim.name": "adamw",
    "optim.lr": 1e-4,
}
_RATE_KEYS = {
    "generator": "optim.lr",
    "discriminator": "optim.discriminator_lr",
    "critic": "optim.critic_lr",
}


class MaskGanSettings(TransformerSettings):
    """The settings that a MaskGAN's folder stores."""

    game: GanSection  # The recipe's `loss.*` keys.
    mask: BlankSettings = BlankSettings()


class MaskGan(TransformerTask):
    """Filling the blanks in text, by likelihood and then against a discriminator."""

    recipe_type = MaskGanRecipe
    settings_type = MaskGanSettings
    default_length = 32
    metrics: Mapping[str, bool] = {"loss": False, "perplexity": False}
    objective: Mapping[str, float] = {"nll": 1.0}
    stored: MaskGanSettings

    def __init__(self, settings: dict[str, Any], tokenizer: Tokenizer) -> None:
        super().__init__(settings, tokenizer)
        mask = tokenizer.id_of(*MASKS)
        if mask is None:
            raise ValueError(f"its vocabulary has no {MASKS[0]}")
        self._mask = mask
        unknown = tokenizer.eos if tokenizer.unk is None else tokenizer.unk
        banned = sorted({*tokenizer.special_ids, mask, unknown})
        self._game = Game(self.stored.game, tokenizer.eos, banned)
        if self.stored.game.adversarial:
            self.metrics = {}  # No metric of a GAN improves steadily, so its last model is kept.

    @classmethod
    def setup(cls, recipe: MaskGanRecipe, cache: Path, origin: Self | None) -> Setup:
        """Tokenise the lines, and configure training by likelihood or against a discriminator."""
        recipe = _with_adversarial_defaults(recipe, origin)
        blanks = recipe.mask.resolved(origin.stored.mask if origin else BlankSettings())
        recipe = recipe.filled({f"mask.{key}": value for key, value in blanks})
        corpus = training_corpus(recipe.data, _open_lines, cache)
        tokenizer = cls._choose_tokenizer(recipe, corpus, cache, origin, MASKS[:1])
        if tokenizer.id_of(*MASKS) is None:
            tokenizer = tokenizer.with_added_tokens([], MASKS[:1])
        store = open_store(corpus, tokenizer, cache)
        tokens = len(store.columns[0].tokens)

        recipe, settings = cls._resolve_config(recipe, origin, tokenizer, tokens)
        task = cls(settings | {"game": recipe.loss, "mask": blanks}, tokenizer)
        is_adversarial = recipe.loss.adversarial
        max_length = cls._resolve_max_length(recipe, task)
        rollouts = recipe.loss.rollouts if is_adversarial else 1
        train = BlankedLines(store, task._mask, blanks, max_length, rollouts)
        method = "adversarially" if is_adversarial else "the generator by likelihood"
        log.info(
            f"Data: {counted(len(train), 'sequence')} of {counted(tokens, 'token')}"
            f"{describe_vocabulary(store, tokenizer)}; training {method}"
        )
        return Setup(task, recipe, train, _rates_of_frozen_networks(recipe))

    def validation(self, recipe: MaskGanRecipe) -> BlankedLines:
        """Return the validation lines with blanks, and with one rollout each."""
        blanks = recipe.mask.resolved(self.stored.mask)
        store = tokenize_in_memory(validation_corpus(recipe, _open_lines), self.tokenizer)
        max_length = self._validation_length(recipe)
        limit = recipe.valid.max_examples
        return BlankedLines(store, self._mask, blanks, max_length, rollouts=1, limit=limit)

    def inherit(self, model: nn.Module, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Load the weights. A new discriminator or critic is the generator with a zero head."""
        inherited = dict(weights)
        for name, value in model.state_dict().items():
            in_generator = "generator." + name.partition(".")[2]
            inherited.setdefault(name, inherited.get(in_generator, torch.zeros_like(value)))
        super().inherit(model, inherited.items())

    def losses(self, model: MaskGanModel, inputs: BlankInputs) -> Sums:
        """Return the generator's negative log-likelihood, which also validates a GAN."""
        return self._game.likelihood_losses(model, inputs)

    def phases(self, recipe: MaskGanRecipe) -> list[Phase]:
        """Return one step on the likelihood, or else a step for each of the three networks."""
        if not self.stored.game.adversarial:
            reason = "MaskGAN runs its generator apart from the model that holds it"
            return [Phase(self.losses, self.objective, needs_whole_model=reason)]
        optim = recipe.optim
        assert optim.lr and optim.discriminator_lr and optim.critic_lr  # `setup` fills them in.
        game = self._game
        delay = optim.generator_delay or 0
        phases = [
            Phase(
                game.discriminator_losses,
                dict.fromkeys(SUMS_OVER_TOKENS, 0.5),
                "discriminator",
                optim.discriminator_lr / optim.lr,
            ),
            Phase(game.generator_losses, {"policy_loss": 1.0}, "generator", delay=delay),
            Phase(game.critic_losses, {"critic_loss": 1.0}, "critic", optim.critic_lr / optim.lr),
        ]
        reason = "MaskGAN's networks are trained in turn, on samples"
        return [phase._replace(needs_whole_model=reason) for phase in phases]

    def finalize_metrics(self, means: dict[str, float]) -> dict[str, float]:
        """Log the generator's NLL as `loss`, or if the generator is frozen, the others' sum."""
        names = (*SUMS_OVER_TOKENS, *SUMS_OVER_BLANKS)
        adversarial = {name: means[name] for name in names if name in means and name != "nll"}
        if "nll" not in means:
            return {"loss": sum(adversarial.values())} | adversarial
        return {"loss": means["nll"], "perplexity": perplexity(means["nll"])} | adversarial

    def evaluator(self, examples: BlankedLines, recipe: MaskGanRecipe) -> FillEvaluator:
        """Return an evaluator that samples and measures fills for these lines."""
        return FillEvaluator(examples, self.tokenizer, self.stored.game.discount)

    def samples(
        self, model: MaskGanModel, examples: BlankedLines, outputs: list[Any], hardware: Hardware
    ) -> list[Sample]:
        """Return the first few sequences, each beside its sampled fill."""
        return [Sample(bracketed_texts(self.tokenizer, output)) for output in outputs[:SAMPLES]]

    def predictor(self, models: Sequence[MaskGanModel], hardware: Hardware) -> MaskGanPredictor:
        """Return a predictor that fills blanks with these models' generators."""
        return MaskGanPredictor(models, self.tokenizer, hardware, self._game, self._mask)

    @classmethod
    def _architecture(cls, section: TransformerSection, tokenizer: Tokenizer) -> dict[str, Any]:
        """Return the config fields of two stacks of equal depth, with an output bias."""
        layers = section.layers
        return {"encoder_layers": layers, "decoder_layers": layers, "output_bias": True}

    def _build_transformer(self, config: TransformerConfig) -> MaskGanModel:
        """Build the generator, and the discriminator and critic if training is adversarial."""
        return MaskGanModel(config, bool(self.stored.game.adversarial))


def _open_lines(data: TextDataSection, split: str) -> Documents:
    """Return `data.train` or `data.valid` as a corpus with a row for each line."""
    return Documents(*data.corpus_fields(split), one_per_line=False, sentences=True)


def _rates_of_frozen_networks(recipe: MaskGanRecipe) -> dict[str, str]:
    """Return the keys that give a frozen network a learning rate of the user's, with reasons."""
    values = recipe.flat()
    return {
        key: f"while model.freeze holds the {network}"
        for network, key in _RATE_KEYS.items()
        if network in (recipe.model.freeze or ()) and values[key] != _ADVERSARIAL_DEFAULTS[key]
    }


def _with_adversarial_defaults(recipe: MaskGanRecipe, origin: MaskGan | None) -> MaskGanRecipe:
    """Decide `loss.adversarial`, refuse keys that contradict it, and fill in a GAN's optimiser."""
    recipe = recipe.filled({"loss.adversarial": recipe.model.init is not None})
    optim = recipe.optim
    if not recipe.loss.adversarial:
        if optim.discriminator_lr or optim.critic_lr or optim.generator_delay:
            raise InputError(
                "optim.discriminator_lr, optim.critic_lr and optim.generator_delay need "
                "loss.adversarial"
            )
        return recipe.filled({"optim.generator_delay": 0})
    if origin is None:
        raise InputError(
            "loss.adversarial: a generator learns nothing from the fills of random weights; "
            "train it by likelihood first, and name that run as model.init"
        )
    if recipe.valid.patience or optim.schedule == "plateau":
        key = "valid.patience" if recipe.valid.patience else "optim.schedule=plateau"
        raise InputError(f"{key} needs a metric that improves, and a GAN has none")
    frozen = recipe.model.freeze or ()
    has_discriminator = origin.stored.game.adversarial
    if "discriminator" in frozen and not has_discriminator:
        raise InputError("model.freeze holds the discriminator, which model.init lacks")
    if has_discriminator or "generator" in frozen:
        recipe = recipe.filled({"optim.generator_delay": 0})
    return recipe.filled(_ADVERSARIAL_DEFAULTS)

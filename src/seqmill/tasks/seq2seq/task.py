"""`task=seq2seq`: an encoder-decoder that is trained by teacher forcing."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from seqmill.core.task import CorpusStartTask, Evaluator, Phase, Sample, Setup, Sums
from seqmill.data.tokenizers.base import Tokenizer
from seqmill.hub.generation import generation_settings
from seqmill.hub.pretrained import Pretrained
from seqmill.metrics.conventions import DECIDING_LINES, BleuTokenizer, Conventions
from seqmill.metrics.text import ROUGES, perplexity
from seqmill.models.protocols import EncoderDecoderModel
from seqmill.nn.batch import PackedBatch
from seqmill.tasks.common.transformer import HubTransformerTask
from seqmill.tasks.seq2seq.defaults import with_small_corpus_defaults
from seqmill.tasks.seq2seq.evaluation import PairEvaluator, attention_picture, pair_samples
from seqmill.tasks.seq2seq.pair_task import LENGTH_RATIO, PairTask
from seqmill.tasks.seq2seq.pairs import Pairs, ValidPairs
from seqmill.tasks.seq2seq.predictor import Seq2SeqPredictor
from seqmill.tasks.seq2seq.recipe import Seq2SeqRecipe
from seqmill.tasks.seq2seq.rewards import BUILT_IN_REWARDS, reward_named
from seqmill.tasks.seq2seq.self_critical import (
    REWARD_METRICS,
    RewardEvaluator,
    SelfCritical,
    SelfCriticalPairs,
    policy_metrics,
)
from seqmill.tasks.seq2seq.settings import Seq2SeqSettings
from seqmill.tasks.seq2seq.start import start_as_translator
from seqmill.tasks.seq2seq.template import hub_template_settings
from seqmill.utils.errors import InputError
from seqmill.utils.hardware import Hardware
from seqmill.utils.messages import log

_HUB_LENGTH_SLACK = 50  # A hub model's training pairs are unknown, so its limit is generous.
_POLICY_SHARE = 0.99
_POLICY_LR = 1e-4


class Seq2Seq(PairTask, HubTransformerTask, CorpusStartTask):
    """Translation, summarisation, and whatever else maps one text to another."""

    recipe_type = Seq2SeqRecipe
    settings_type = Seq2SeqSettings
    hub_head = "seq2seq"
    metrics: Mapping[str, bool] = {
        **dict.fromkeys(("chrf", "bleu", *ROUGES, *REWARD_METRICS), True),
        **dict.fromkeys(("loss", "nll", "perplexity"), False),
    }

    @classmethod
    def setup(cls, recipe: Seq2SeqRecipe, cache: Path, origin: Self | None) -> Setup:
        """Read the training pairs, for maximum likelihood or for self-critical training."""
        recipe = _with_reward_defaults(recipe, is_trained=origin is not None)
        pairs_type = SelfCriticalPairs if recipe.loss.policy else Pairs
        recipe, settings, tokenizer, pairs = cls._read_training_pairs(
            recipe, cache, origin, pairs_type
        )
        if recipe.loss.reward in BUILT_IN_REWARDS:
            settings["reward"] = recipe.loss.reward
        if recipe.loss.reward == "bleu":
            settings["reward_tokenizer"] = _reward_tokenizer(pairs, tokenizer, recipe)
        task = cls(settings, tokenizer)
        has_several_tags = task.stored.framing.target_tag is None and pairs.template.target_offset
        if recipe.loss.policy and has_several_tags:
            raise InputError("self-critical training takes one target_tag for all its corpora")
        setup = Setup(task, recipe, pairs)
        if not cls._builds_plain_models():
            return setup
        return with_small_corpus_defaults(setup, recipe, pairs)

    def validation(self, recipe: Seq2SeqRecipe) -> ValidPairs:
        """Return the validation pairs, tokenised with the model's tokenizer."""
        return self._read_validation_pairs(recipe)

    def start_from_corpus(
        self, model: Any, recipe: Seq2SeqRecipe, inputs: Iterable[PackedBatch]
    ) -> None:
        """Set a new Transformer's weights from the co-occurrences and links in these pairs."""
        start_as_translator(model, inputs, recipe.seed)

    def losses(self, model: EncoderDecoderModel, inputs: PackedBatch) -> Sums:
        """Return the label-smoothed loss, to divide by tokens or sentences, and the plain NLL."""
        output = model(inputs._replace(label_smoothing=self.stored.smoothing))
        loss, nll, _ = output.losses["targets"]
        return {"loss": loss, "nll": nll, "sentence_loss": loss}

    def phases(self, recipe: Seq2SeqRecipe) -> list[Phase]:
        """Return one step, on the likelihood alone or with a self-critical policy loss."""
        per_sentence = recipe.loss.per == "sentence"
        if recipe.loss.reward and recipe.loss.policy:
            reward = reward_named(recipe.loss.reward, self.stored.reward_tokenizer)
            objective = SelfCritical(self.losses, self.predictor, reward, recipe.loss.policy)
            return [objective.phase(per_sentence)]
        term = "sentence_loss" if per_sentence else "loss"
        return [Phase(self.losses, {term: 1.0}, takes_filler=True)]

    def finalize_metrics(self, means: dict[str, float]) -> dict[str, float]:
        """Return the loss, the NLL, its perplexity, and any metrics of self-critical training."""
        nll = means["nll"]
        metrics = {"loss": means["loss"], "nll": nll, "perplexity": perplexity(nll)}
        return metrics | policy_metrics(means)

    def evaluator(self, examples: ValidPairs, recipe: Seq2SeqRecipe) -> Evaluator:
        """Return an evaluator of decoded outputs, which also measures any reward."""
        reward = recipe.loss.reward or self.stored.reward
        hub = self.stored.hub
        beam = recipe.valid.beam or (generation_settings(hub).get("num_beams", 1) if hub else 1)
        if reward:
            return RewardEvaluator(examples, recipe.valid, reward, beam)
        return PairEvaluator(examples, recipe.valid, beam=beam)

    def samples(
        self, model: Any, examples: ValidPairs, outputs: list[list[str]], hardware: Hardware
    ) -> list[Sample]:
        """Return a few outputs beside their references, the first with its attention."""
        first, *others = pair_samples(examples, outputs, self.tokenizer)
        attention = attention_picture(self.predictor([model], hardware), examples, outputs[0][0])
        return [first._replace(attention=attention), *others]

    def predictor(self, models: Sequence[Any], hardware: Hardware) -> Seq2SeqPredictor:
        """Return a predictor that decodes and scores targets with these encoder-decoders."""
        return Seq2SeqPredictor(models, self.tokenizer, hardware, self.stored)

    @classmethod
    def _hub_settings(cls, pretrained: Pretrained) -> dict[str, Any]:
        """Return a hub model's template and output length limits, with no label smoothing."""
        return {
            "smoothing": 0.0,
            "framing": hub_template_settings(pretrained),
            "length_ratio": LENGTH_RATIO,
            "length_slack": _HUB_LENGTH_SLACK,
        }


def _reward_tokenizer(pairs: Pairs, tokenizer: Tokenizer, recipe: Seq2SeqRecipe) -> BleuTokenizer:
    """Choose the tokenizer of a reward of BLEU for a whole run, from evenly spaced targets."""
    spaced = range(0, len(pairs), len(pairs) // DECIDING_LINES + 1)
    targets = [tokenizer.decode(pairs.target[pairs.row(index)].tolist()) for index in spaced]
    chosen = Conventions.of(targets, recipe.valid.language).bleu_tokenizer
    log.info(f"The reward is BLEU with the tokenizer {chosen}")
    return chosen


def _with_reward_defaults(recipe: Seq2SeqRecipe, is_trained: bool) -> Seq2SeqRecipe:
    """Check `loss.reward`, and fill in the gentle optimiser that self-critical training needs."""
    if not recipe.loss.reward:
        if recipe.valid.metric in REWARD_METRICS:
            raise InputError(f"valid.metric={recipe.valid.metric} needs loss.reward")
        return recipe
    reward_named(recipe.loss.reward)  # Refuse a bad name before any data is read.
    recipe = recipe.filled({"loss.policy": _POLICY_SHARE})
    if not recipe.loss.policy:
        return recipe
    if not is_trained:
        raise InputError(
            "loss.reward: self-critical training learns nothing from the samples of random "
            "weights; train without it first, and name that run as model.init"
        )
    recipe = recipe.filled({"optim.name": "adamw"})
    return recipe.filled({"optim.lr": _POLICY_LR}) if recipe.optim.name == "adamw" else recipe

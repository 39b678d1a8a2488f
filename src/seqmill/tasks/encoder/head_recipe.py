"""The recipe keys and the defaults of the tasks that put a head of labels on an encoder."""

from typing import Any, NamedTuple

from seqmill.core.examples import Examples
from seqmill.models.classifier import is_output_weight
from seqmill.models.config import TransformerConfig
from seqmill.recipe.schema import OptimSection, TrainSection
from seqmill.recipe.section import setting
from seqmill.tasks.common.transformer import TransformerRecipe, TransformerTask
from seqmill.tasks.encoder.shape import EncoderModelSection
from seqmill.utils.numbers import Factor

_WIDTHS = (256, 1536)  # An encoder beyond these has the learning rate of the nearer one.
_HEAD_LR = 1e-3
_MOST_HEAD_LR_FACTOR = 50  # A user who sets a very low rate wants the head to change little too.
_SMALL_BATCH = 16
_UPDATES = 600  # Fine-tuning takes the number of epochs that comes nearest to this many updates.
_MOST_EPOCHS = 10
_MOST_TOKENS_FOR_FREEZING = 2_000_000


class HeadOptimSection(OptimSection):
    """The `optim.*` keys of a task whose head has a learning rate of its own."""

    head_lr: Factor | None = setting(
        None,
        "Peak learning rate of the layer that gives the labels' logits. Default: `lr`, or more "
        "with `model.init` and AdamW.",
    )

    def lr_factors(self, parameters: list[str]) -> dict[str, float]:
        """Return `head_lr / lr` for the output layer's parameters, and 1 for the others."""
        factor = self.head_lr / self.lr if self.head_lr and self.lr else 1.0
        return {name: factor if is_output_weight(name) else 1.0 for name in parameters}


class HeadRecipe(TransformerRecipe):
    """The recipe of a `HeadTask`."""

    model: EncoderModelSection = EncoderModelSection()
    optim: HeadOptimSection = HeadOptimSection()


class FineTuning(NamedTuple):
    """The figures in which the tasks' defaults for fine-tuning differ."""

    lr_at_width_768: float
    large_batch_from: int  # With this many examples or more, a batch has twice as many.
    fewest_epochs: int

    def defaults(
        self,
        recipe: HeadRecipe,
        origin: TransformerTask | None,
        train: Examples,
        has_pairs: bool = False,
    ) -> dict[str, Any]:
        """Return the defaults of a run with `model.init`. Any other's are the engine's."""
        if origin is None or not recipe.model.init:
            return {}
        tokens = int(train.sizes.sum())
        return {
            **self._learning_rates(recipe.optim, origin.config.width),
            **self._batch_and_epochs(recipe.train, len(train), tokens),
            # Even an empty list is filled in, since a resumed run must not choose again.
            "model.freeze": _frozen_layers(recipe, origin, tokens, has_pairs),
        }

    def _learning_rates(self, section: HeadOptimSection, width: int) -> dict[str, Any]:
        """Return AdamW's rates, of which the encoder's falls with the square of its width."""
        if section.name not in (None, "adamw"):
            return {}
        lr = self.lr_at_width_768 * (768 / min(max(width, _WIDTHS[0]), _WIDTHS[1])) ** 2
        head_lr = min(_HEAD_LR, _MOST_HEAD_LR_FACTOR * (section.lr or _HEAD_LR))
        rates = {"optim.lr": lr, "optim.head_lr": head_lr}
        return {"optim.name": "adamw"} | {key: float(f"{x:.2g}") for key, x in rates.items()}

    def _batch_and_epochs(
        self, section: TrainSection, examples: int, tokens: int
    ) -> dict[str, int]:
        """Return a batch size, and the epochs that suit it or the one that the user chose."""
        defaults = {}
        if section.batch_tokens:
            updates_per_epoch = tokens / section.batch_tokens
        else:
            usual = _SMALL_BATCH * (2 if examples >= self.large_batch_from else 1)
            defaults["train.batch_examples"] = usual
            updates_per_epoch = examples / (section.batch_examples or usual)
        if not section.steps:
            epochs = round(_UPDATES / updates_per_epoch)
            defaults["train.epochs"] = min(max(epochs, self.fewest_epochs), _MOST_EPOCHS)
        return defaults


def _frozen_layers(
    recipe: HeadRecipe, origin: TransformerTask, tokens: int, has_pairs: bool
) -> list[str]:
    """Return the embeddings and the lowest third of a hub encoder's blocks, or else nothing.

    A small corpus teaches those little, and they cost a third of each update or more. They are
    left to learn from a large corpus, if the model gains tokens or positions, and under LoRA.
    For pairs only the tokens' embeddings are frozen, since even the lowest blocks have to learn
    to match one text with the other.
    """
    config = origin.config
    if not (origin.stored.hub and isinstance(config, TransformerConfig)):
        return []
    grows = recipe.tokenizer.extends or (recipe.data.max_length or 0) > config.max_length
    if grows or recipe.model.lora.rank or tokens > _MOST_TOKENS_FOR_FREEZING:
        return []
    if has_pairs:
        return ["embedding"]
    tables = ["embedding", "encoder.positions", "encoder.embedding_norm"]
    tables += ["encoder.segments"] if config.segments else []
    return tables + [f"encoder.blocks.{number}" for number in range(config.encoder_layers // 3)]

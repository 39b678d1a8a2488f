"""What the tasks share whose model is our Transformer, or one of transformers' in its place."""

import math
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, ConfigDict
from torch import Tensor, nn

from seqmill.core.registry import FOR_HUB_MODELS
from seqmill.core.task import PipelineLayer, Task
from seqmill.data.corpus import Corpus
from seqmill.data.store import TokenStore
from seqmill.data.tokenizers.base import JsonTokenizer, Tokenizer
from seqmill.data.tokenizers.vocabulary import check_agrees, choose_tokenizer
from seqmill.hub.pretrained import Pretrained, Provenance
from seqmill.models.config import TransformerConfig
from seqmill.models.convs2s import ConvBlock, ConvConfig, ConvS2S
from seqmill.models.hf_model import HfConfig, HfModel
from seqmill.models.transformer import Transformer
from seqmill.nn.blocks import Block
from seqmill.recipe.schema import Recipe
from seqmill.tasks.common.shape import Config, TransformerSection
from seqmill.tasks.common.warm_start import load_and_resize
from seqmill.utils.errors import InputError
from seqmill.utils.messages import log

R = TypeVar("R", bound="TransformerRecipe")
Network = Transformer | HfModel | ConvS2S
_MOST_INHERITED_LENGTH = 1024
_EPOCHS_WITHOUT_DROPOUT = 2  # So few cannot be learnt by heart, and dropout only slows them.
_FINE_TUNING_RATE_AT_WIDTH_512, _FINE_TUNING_EPOCHS = 1e-4, 3


class TransformerRecipe(Recipe):
    model: TransformerSection


class TransformerSettings(BaseModel):
    """The task's part of a model folder's `config.json`."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    transformer: Config
    hub: Provenance | None = None


class TransformerTask(Task):
    settings_type: ClassVar[type[TransformerSettings]]
    default_length: ClassVar[int]

    def __init__(self, settings: dict[str, Any], tokenizer: Tokenizer) -> None:
        self.stored: Any = self.settings_type.model_validate(settings)
        super().__init__(self.stored.model_dump(mode="json"), tokenizer)
        self.config: Config = self.stored.transformer
        if isinstance(self.config, HfConfig):
            self.why_whole = "transformers runs this one"
        elif isinstance(self.config, ConvConfig):
            self.why_whole = "a ConvS2S's layers read more than the one before them"
        source = getattr(self.config, "source_vocab_size", None) or self.config.vocab_size
        for size, own in ((self.config.vocab_size, tokenizer), (source, tokenizer.source)):
            # Hub models often round their tables up.
            if size < own.size or (size > own.size and not self.stored.hub):
                raise ValueError(f"the model has {size} pieces and its tokenizer {own.size}")

    @classmethod
    def from_hub(cls, pretrained: Pretrained) -> Self:
        if pretrained.kind != cls.kind:
            name = FOR_HUB_MODELS[pretrained.kind]
            raise InputError(f"{pretrained.location} is a model for task={name}, and not this task")
        shared = {"transformer": pretrained.config, "hub": pretrained.provenance}
        return cls(shared | cls._hub_settings(pretrained), pretrained.tokenizer)

    @property
    def length(self) -> int:
        """The most tokens that any of its sequences may have."""
        return self.config.max_length

    def build_model(self) -> Network:
        if isinstance(self.config, HfConfig):
            return HfModel(self.config)
        return (
            ConvS2S(self.config)
            if isinstance(self.config, ConvConfig)
            else self._build(self.config)
        )

    def initialise(self, model: Transformer, recipe: Recipe) -> None:
        model.initialise(recipe.seed, zero_branches=recipe.optim.name == "muon")

    def inherit(self, model: nn.Module, weights: Iterable[tuple[str, Tensor]]) -> None:
        load_and_resize(model, weights)

    def recompute(self, model: Network) -> None:
        return model.recompute() if isinstance(model, HfModel) else super().recompute(model)

    def _blocks(self, model: Transformer) -> list[nn.Module]:
        return [module for module in model.modules() if isinstance(module, Block | ConvBlock)]

    def parts(self, model: Network) -> list[PipelineLayer]:
        return self._parts(model) if isinstance(model, Transformer) else []

    @classmethod
    def _hub_settings(cls, pretrained: Pretrained) -> dict[str, Any]:
        """The settings that are this task's own."""
        return {}

    def _parts(self, model: Any) -> list[PipelineLayer]:
        return []

    def _build(self, config: TransformerConfig) -> Transformer:
        return Transformer(config)

    @classmethod
    def _max_length(cls, recipe: Recipe, origin: Self | None) -> int:
        wanted = recipe.data.max_length
        if origin is None:
            return wanted or cls.default_length
        most = origin.config.max_length
        if origin.config.bounded and (wanted or 0) > most:
            raise InputError(
                f"data.max_length={wanted}, but the weights that the run starts from have only "
                f"{most} positions"
            )
        return wanted or (min(most, _MOST_INHERITED_LENGTH) if origin.stored.hub else most)

    @classmethod
    def _tokenizer(
        cls,
        recipe: TransformerRecipe,
        corpus: Corpus,
        cache: Path,
        origin: Self | None,
        tags: Sequence[str] = (),
    ) -> Tokenizer:
        if origin or recipe.model.width or recipe.model.preset:
            recipe.model.resolved(0, origin.config if origin else None)  # Cheap checks first.
        if origin and recipe.model.init and not recipe.tokenizer.extends:
            check_agrees(recipe.tokenizer, origin.tokenizer)
        return choose_tokenizer(recipe, corpus, cache, origin.tokenizer if origin else None, tags)

    @classmethod
    def _settle(
        cls, recipe: R, origin: Self | None, tokenizer: Tokenizer, tokens: int
    ) -> tuple[R, dict[str, Any]]:
        """The recipe with this task's choices, and the settings that all these tasks have."""
        max_length = cls._max_length(recipe, origin)
        if origin is None and (recipe.train.epochs or math.inf) <= _EPOCHS_WITHOUT_DROPOUT:
            recipe = recipe.filled({"model.dropout": 0.0})
        model = recipe.model.resolved(tokens, origin.config if origin else None)
        choices: dict[str, Any] = {"data.max_length": max_length}
        if origin is None:
            sizes = {"vocab_size": tokenizer.size, "max_length": max_length}
            config: Config = model.config(**sizes, **cls._architecture(model, tokenizer))
        else:
            config = model.adapt(origin.config, tokenizer.size, max_length)
        if hub := origin and origin.stored.hub:
            choices["optim.name"] = "adamw"
            if recipe.optim.name in (None, "adamw"):
                rate = _FINE_TUNING_RATE_AT_WIDTH_512 * 512 / config.width
                choices["optim.lr"] = float(f"{rate:.2g}")
            if recipe.train.steps is None:
                choices["train.epochs"] = _FINE_TUNING_EPOCHS
        given = recipe.tokenizer.path or recipe.model.init or recipe.tokenizer.extends
        if not given and isinstance(tokenizer, JsonTokenizer):
            choices["tokenizer.vocab_size"] = tokenizer.size
        if isinstance(config, HfConfig) and config.dropout != 0:
            log.info(
                "transformers runs this model and draws its dropout, so other processes or "
                "micro-batches make another run, unless model.dropout=0"
            )
        recipe = recipe.model_copy(update={"model": model}).filled(choices)
        return recipe, {"transformer": config, "hub": hub}

    @classmethod
    @abstractmethod
    def _architecture(cls, model: TransformerSection, tokenizer: Tokenizer) -> dict[str, Any]:
        """The fields of a new model's `TransformerConfig` that no recipe key sets."""


def describe_vocabulary(store: TokenStore, tokenizer: Tokenizer) -> str:
    """How a line about the data's tokens ends."""
    total = sum(len(column.tokens) for column in store.columns[: store.corpus.text_columns])
    unknown = (
        "" if tokenizer.unk is None else f", {store.unknown / max(1, total):.3%} of them unknown"
    )
    return f"{unknown}; a vocabulary of {tokenizer.size:,}"


def perplexity(nll: float) -> float:
    return math.exp(min(nll, 700))

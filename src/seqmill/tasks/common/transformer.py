"""What the tasks share whose model is a Transformer, ours or transformers', or a ConvS2S."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, ConfigDict
from torch import Tensor, nn

from seqmill.core.registry import FOR_HUB_MODELS
from seqmill.core.task import HubTask, Task
from seqmill.data.corpus import Corpus
from seqmill.data.store import TokenStore
from seqmill.data.tokenizers.base import Tokenizer
from seqmill.data.tokenizers.json_tokenizer import JsonTokenizer
from seqmill.data.tokenizers.vocabulary import check_inherited_tokenizer, choose_tokenizer
from seqmill.hub.generation import ending_at
from seqmill.hub.pretrained import Pretrained, Provenance
from seqmill.models.config import TransformerConfig
from seqmill.models.convs2s import ConvConfig, ConvS2S
from seqmill.models.hf_model import HfConfig, HfModel
from seqmill.models.transformer import Transformer
from seqmill.recipe.schema import Recipe
from seqmill.tasks.common.shape import ModelConfig, TransformerSection
from seqmill.tasks.common.warm_start import load_and_resize
from seqmill.utils.errors import InputError
from seqmill.utils.messages import log

TaskRecipe = TypeVar("TaskRecipe", bound="TransformerRecipe")
_LONGEST_DEFAULT_FOR_HUB_MODELS = 1024  # Some declare far more positions than fit in memory.


class TransformerRecipe(Recipe):
    """The recipe of a task whose `model.*` keys describe a Transformer."""

    model: TransformerSection


class TransformerSettings(BaseModel):
    """The settings that every such task stores in a model folder's `config.json`."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    transformer: ModelConfig
    hub: Provenance | None = None  # Set if the weights descend from a model of the hub.


class TransformerTask(Task):
    """A task that chooses its tokenizer and its model's shape in the usual way.

    A subclass's `setup` reads its corpus, calls `_choose_tokenizer`, makes its examples, and then
    calls `_resolve_config` with their number of tokens.
    """

    settings_type: ClassVar[type[TransformerSettings]]
    default_length: ClassVar[int]  # The default `data.max_length` of a new model.

    def __init__(self, settings: dict[str, Any], tokenizer: Tokenizer) -> None:
        """Validate the settings, and raise a `ValueError` if the tokenizer does not fit them."""
        self.stored: Any = self.settings_type.model_validate(settings)
        super().__init__(self.stored.model_dump(mode="json"), tokenizer)
        self.config: ModelConfig = self.stored.transformer
        # The special tokens' ids can be checked only now that the vocabulary's size is known.
        self.settings_type.model_validate(self.settings, context=self.config.vocab_size)
        source_rows = getattr(self.config, "source_vocab_size", None) or self.config.vocab_size
        for rows, side in ((self.config.vocab_size, tokenizer), (source_rows, tokenizer.source)):
            # Models of the hub often round their tables up.
            if rows < side.size or (rows > side.size and not self.stored.hub):
                raise ValueError(f"the model has {rows} pieces and its tokenizer {side.size}")

    @property
    def max_length(self) -> int:
        """The most tokens that any one sequence of this model may have."""
        return self.config.max_length

    def build_model(self) -> Any:
        """Build the transformers model, ConvS2S or Transformer that the config describes."""
        match self.config:
            case HfConfig():
                return HfModel(self.config)
            case ConvConfig():
                return ConvS2S(self.config)
            case _:
                return self._build_transformer(self.config)

    def initialise(self, model: Any, recipe: Recipe) -> None:
        """Draw the weights from the seed, starting the residual branches at zero for Muon."""
        model.initialise(recipe.seed, zero_branches=recipe.optim.name == "muon")

    def inherit(self, model: nn.Module, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Load existing weights, and start each new token at the mean of the old ones."""
        load_and_resize(model, weights)

    def _build_transformer(self, config: TransformerConfig) -> nn.Module:
        """Build this task's variant of our own Transformer."""
        return Transformer(config)

    @classmethod
    def _builds_plain_models(cls) -> bool:
        """Return whether the models are those that the defaults know, and no subclass's own."""
        return cls.build_model is TransformerTask.build_model

    @classmethod
    @abstractmethod
    def _architecture(cls, section: Any, tokenizer: Tokenizer) -> dict[str, Any]:
        """Return the fields of a new model's config that depend on the task, such as its stacks."""

    @classmethod
    def _resolve_max_length(cls, recipe: Recipe, origin: "TransformerTask | None") -> int:
        """Return `data.max_length` or its default, and refuse more than `origin` can learn."""
        requested = recipe.data.max_length
        if origin is None:
            return requested or cls.default_length
        positions = origin.config.max_length
        if requested is None:
            return (
                min(positions, _LONGEST_DEFAULT_FOR_HUB_MODELS) if origin.stored.hub else positions
            )
        # Our own tables of learnt positions can grow.
        is_fixed = isinstance(origin.config, HfConfig) or getattr(origin.config, "windowed", False)
        if is_fixed and requested > positions:
            raise InputError(
                f"data.max_length={requested}, but the weights that the run starts from have only "
                f"{positions} positions"
            )
        return requested

    def _validation_length(self, recipe: Recipe) -> int:
        """Return the length at which to validate, and refuse more than this model can take."""
        length = self._resolve_max_length(recipe, self)
        if self.config.bounded and length > self.config.max_length:
            raise InputError(
                f"data.max_length={length}, but the model has only {self.config.max_length} "
                "positions"
            )
        return length

    @classmethod
    def _choose_tokenizer(
        cls,
        recipe: TransformerRecipe,
        corpus: Corpus,
        cache: Path,
        origin: "TransformerTask | None",
        tags: Sequence[str] = (),
    ) -> Tokenizer:
        """Return the origin's tokenizer, the one the recipe names, or one learnt from `corpus`.

        A learnt one gets `tags` as special tokens.
        """
        if origin or recipe.model.width or recipe.model.preset:
            # Refuse an impossible shape now, since learning a vocabulary can take minutes.
            recipe.model.resolved(0, origin.config if origin else None)
        if origin and recipe.model.init and not recipe.tokenizer.extends:
            check_inherited_tokenizer(recipe.tokenizer, origin.tokenizer)
        return choose_tokenizer(recipe, corpus, cache, origin.tokenizer if origin else None, tags)

    @classmethod
    def _resolve_config(
        cls, recipe: TaskRecipe, origin: "TransformerTask | None", tokenizer: Tokenizer, tokens: int
    ) -> tuple[TaskRecipe, dict[str, Any]]:
        """Decide the model's shape, for a corpus of this many tokens.

        Returns the recipe with those keys filled in, and the fields of `TransformerSettings`.
        """
        max_length = cls._resolve_max_length(recipe, origin)
        if origin is None and recipe.train.has_few_epochs:
            recipe = recipe.filled({"model.dropout": 0.0})
        section = recipe.model.resolved(tokens, origin.config if origin else None)
        if origin is None:
            architecture = cls._architecture(section, tokenizer)
            config = section.new_config(
                vocab_size=tokenizer.size, max_length=max_length, **architecture
            )
        else:
            config = section.adapted_config(origin.config, tokenizer.size, max_length)
        if isinstance(config, HfConfig) and config.dropout != 0:
            log.info(
                "transformers runs this model and draws its dropout, so other processes or "
                "micro-batches make another run, unless model.dropout=0"
            )
        defaults = {"data.max_length": max_length}
        is_learnt = not (recipe.tokenizer.path or recipe.model.init or recipe.tokenizer.extends)
        if is_learnt and isinstance(tokenizer, JsonTokenizer):
            defaults["tokenizer.vocab_size"] = tokenizer.size
        recipe = recipe.model_copy(update={"model": section}).filled(defaults)
        hub = origin.stored.hub if origin else None
        # A chat model's own end tokens may lack the one that this run teaches it.
        return recipe, {"transformer": config, "hub": hub and ending_at(hub, tokenizer.eos)}


class HubTransformerTask(TransformerTask, HubTask):
    """A `TransformerTask` that can also run and fine-tune models of the Hugging Face hub."""

    @classmethod
    def from_hub(cls, pretrained: Pretrained) -> Self:
        """Return the task for a hub model, or raise if its head belongs to another task."""
        if pretrained.kind != cls.hub_head:
            name = FOR_HUB_MODELS[pretrained.kind]
            raise InputError(f"{pretrained.location} is a model for task={name}, and not this task")
        shared = {"transformer": pretrained.config, "hub": pretrained.provenance}
        return cls(shared | cls._hub_settings(pretrained), pretrained.tokenizer)

    @classmethod
    @abstractmethod
    def _hub_settings(cls, pretrained: Pretrained) -> dict[str, Any]:
        """Return the stored settings that this task adds, for a pretrained model as it stands."""


def describe_vocabulary(store: TokenStore, tokenizer: Tokenizer) -> str:
    """Return the end of a message about some tokens: the share unknown, and the vocabulary size."""
    size = f"; a vocabulary of {tokenizer.size:,}"
    if tokenizer.unk is None:
        return size
    return f", {unknown_share(store):.3%} of them unknown{size}"


def unknown_share(store: TokenStore) -> float:
    """Return the share of the tokens of a corpus's texts that are the unknown token."""
    tokens = sum(len(column.tokens) for column in store.columns[: store.corpus.text_columns])
    return store.unknown / max(1, tokens)

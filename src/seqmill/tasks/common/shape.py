"""The `model.*` keys of the tasks that train a Transformer, and how they become a shape."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import Field, PositiveInt

from seqmill.models.config import Positions, TransformerConfig, check_heads
from seqmill.models.convs2s import ConvConfig
from seqmill.models.hf_model import HfConfig
from seqmill.nn.blocks import Activation, Norm, NormPlace
from seqmill.nn.dropout import MAX_WIDTH
from seqmill.recipe.schema import ModelSection
from seqmill.recipe.section import Rate, setting
from seqmill.utils.errors import InputError

Config = TransformerConfig | HfConfig | ConvConfig
PresetName = Literal["tiny", "small", "medium", "base", "big"]
Width = Annotated[int, Field(ge=2, le=MAX_WIDTH)]

_DROPOUT = {"dropout": 0.1, "attention_dropout": 0.0, "activation_dropout": 0.0}
_SIZES = ("layers", "width", "heads", "ffn")
_PARTS = ("norm", "norm_place", "positions", "activation", "tie_output")


class Preset(NamedTuple):
    layers: int
    width: int
    heads: int
    ffn: int
    tokens: float  # The least corpus that it is chosen for.


class TransformerSection(ModelSection):
    presets: ClassVar[Mapping[PresetName, Preset]]
    standard: ClassVar[
        Mapping[str, Any]
    ] = {}  # Where the task's parts are not `TransformerConfig`'s.

    preset: PresetName | None = setting(None, "Sets the next four keys. Default: from the data.")
    layers: PositiveInt | None = setting(None, "Blocks in each stack.")
    width: Width | None = setting(None, "Width of the embeddings and the blocks.")
    heads: PositiveInt | None = setting(None, "Attention heads; must divide `width`.")
    ffn: Width | None = setting(None, "Hidden width of the feed-forward layers.")
    norm: Norm | None = setting(None, "Default: the task's.")
    norm_place: NormPlace | None = setting(None, "Around each sub-layer. Default: the task's.")
    positions: Positions | None = setting(None, "Default: the task's.")
    activation: Activation | None = setting(None, "Default: the task's.")
    tie_output: bool | None = setting(None, "Project with the embedding matrix. Default: true.")
    dropout: Rate | None = setting(
        None,
        "On embeddings and sub-layer outputs. Default: 0.1; 0 for up to 2 epochs from scratch.",
    )
    attention_dropout: Rate | None = setting(None, "Takes a slower attention path. Default: 0.")
    activation_dropout: Rate | None = setting(None, "Inside feed-forward layers. Default: 0.")

    def resolved(self, tokens: int, origin: Config | None) -> Self:
        """Every key filled in: as given, else by the preset, the origin, or the corpus size."""
        if isinstance(origin, HfConfig):
            fixed = ("preset", *_SIZES, *_PARTS, "attention_dropout", "activation_dropout")
            if given := [name for name in fixed if getattr(self, name) is not None]:
                raise InputError(
                    f"model.{given[0]} cannot be set for a model that transformers runs"
                )
            return self
        if isinstance(origin, ConvConfig):
            raise InputError("model.init is a ConvS2S, which only task=seq2seq can start from")
        section = self
        if origin is None:
            fitting = [name for name, preset in self.presets.items() if tokens >= preset.tokens]
            section = section.filled({"preset": fitting[-1]})
        if section.preset is not None:
            section = section.filled(dict(zip(_SIZES, self.presets[section.preset], strict=False)))
        if origin is not None:
            return section._inherit(origin)
        usual = {name: TransformerConfig.model_fields[name].default for name in _PARTS}
        section = section.filled(usual | dict(self.standard) | _DROPOUT)
        assert section.width and section.heads and section.positions
        try:
            check_heads(section.width, section.heads, section.positions)
        except ValueError as error:
            raise InputError(str(error)) from None
        return section

    def config(self, **rest: Any) -> Config:
        """The architecture of a resolved section, given what only its task knows."""
        return TransformerConfig(
            **self.model_dump(include={*_SIZES[1:], *_PARTS, *_DROPOUT}), **rest
        )

    def adapt(self, origin: Config, vocab_size: int, max_length: int) -> Config:
        """The architecture of some weights, with what a new run may change."""
        changes = self.model_dump(include=set(_DROPOUT), exclude_none=True)
        changes["vocab_size"] = max(origin.vocab_size, vocab_size)
        changes["max_length"] = max(origin.max_length, max_length)
        return origin.model_copy(update=changes)

    def _inherit(self, origin: TransformerConfig) -> Self:
        fixed = {name: getattr(origin, name) for name in (*_SIZES[1:], *_PARTS)}
        fixed["layers"] = origin.encoder_layers or origin.decoder_layers
        for name, value in fixed.items():
            if getattr(self, name) not in (None, value):
                preset = f" under model.preset={self.preset}" if self.preset else ""
                raise InputError(
                    f"model.{name} would be {getattr(self, name)}{preset}, "
                    f"but the weights that the run starts from have {value}"
                )
        return self.filled(fixed | {name: getattr(origin, name) for name in _DROPOUT})

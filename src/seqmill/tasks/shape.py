"""The `model.*` keys of the tasks that train a Transformer, and how they become a shape."""

from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt

from seqmill.errors import InputError
from seqmill.models.transformer import Positions, TransformerConfig, check_heads
from seqmill.nn.blocks import Activation, Norm, NormPlace
from seqmill.nn.dropout import MAX_WIDTH
from seqmill.recipe.schema import ModelSection, Rate, setting

Preset = Literal["tiny", "small", "medium", "base", "big"]
Width = Annotated[int, Field(ge=2, le=MAX_WIDTH)]

PRESETS: dict[Preset, dict[str, Any]] = {
    "tiny": {"layers": 2, "width": 128, "heads": 4, "ffn": 512},
    "small": {"layers": 3, "width": 256, "heads": 4, "ffn": 1024},
    "medium": {"layers": 6, "width": 512, "heads": 4, "ffn": 1024},
    "base": {"layers": 6, "width": 512, "heads": 8, "ffn": 2048},
    "big": {"layers": 6, "width": 1024, "heads": 16, "ffn": 4096},
}
_PRESET_FROM_TOKENS: dict[Preset, float] = {
    "tiny": 0,
    "small": 1.5e5,
    "medium": 3e6,
    "base": 3e7,
    "big": 3e8,
}
_DROPOUT = {"dropout": 0.1, "attention_dropout": 0.0, "activation_dropout": 0.0}
_PARTS = ("norm", "norm_place", "positions", "activation", "tie_output")


class TransformerSection(ModelSection):
    preset: Preset | None = setting(None, "Sets the next four keys. Default: from the data.")
    layers: PositiveInt | None = setting(None, "Blocks in each stack.")
    width: Width | None = setting(None, "Width of the embeddings and the blocks.")
    heads: PositiveInt | None = setting(None, "Attention heads; must divide `width`.")
    ffn: Width | None = setting(None, "Hidden width of the feed-forward layers.")
    norm: Norm | None = setting(None, "Default: `layer`.")
    norm_place: NormPlace | None = setting(None, "Around each sub-layer. Default: `pre`.")
    positions: Positions | None = setting(None, "Default: `sinusoidal`.")
    activation: Activation | None = setting(None, "Default: `relu`.")
    tie_output: bool | None = setting(None, "Project with the embedding matrix. Default: true.")
    dropout: Rate | None = setting(None, "On embeddings and sub-layer outputs. Default: 0.1.")
    attention_dropout: Rate | None = setting(None, "Takes a slower attention path. Default: 0.")
    activation_dropout: Rate | None = setting(None, "Inside feed-forward layers. Default: 0.")

    def resolved(self, tokens: int, origin: TransformerConfig | None) -> "TransformerSection":
        """Every key filled in: as given, else by the preset, the origin, or the corpus size."""
        section = self
        if origin is None:
            fitting = [name for name, least in _PRESET_FROM_TOKENS.items() if tokens >= least]
            section = section.filled({"preset": fitting[-1]})
        if section.preset is not None:
            section = section.filled(PRESETS[section.preset])
        if origin is not None:
            section = section._inherit(origin)
        standard = {name: TransformerConfig.model_fields[name].default for name in _PARTS}
        section = section.filled(standard | _DROPOUT)
        assert section.width and section.heads and section.positions
        try:
            check_heads(section.width, section.heads, section.positions)
        except ValueError as error:
            raise InputError(str(error)) from None
        return section

    def config(self, **rest: int | None) -> TransformerConfig:
        """The architecture of a resolved section, given what only its task knows."""
        return TransformerConfig(**self.model_dump(exclude={"init", "preset", "layers"}), **rest)

    def adapt(self, origin: TransformerConfig, max_length: int) -> TransformerConfig:
        """The architecture of some weights, with what a new run may change."""
        changes = self.model_dump(include=set(_DROPOUT)) | {"max_length": max_length}
        return origin.model_copy(update=changes)

    def _inherit(self, origin: TransformerConfig) -> "TransformerSection":
        fixed = {name: getattr(origin, name) for name in ("width", "heads", "ffn", *_PARTS)}
        fixed["layers"] = origin.decoder_layers or origin.encoder_layers
        for name, value in fixed.items():
            if getattr(self, name) not in (None, value):
                raise InputError(
                    f"model.{name} would be {getattr(self, name)}, "
                    f"but the weights that the run starts from have {value}"
                )
        return self.filled(fixed | {name: getattr(origin, name) for name in _DROPOUT})

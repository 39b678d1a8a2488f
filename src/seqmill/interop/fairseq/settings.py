"""The settings of a fairseq checkpoint that its weights do not show."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from torch import Tensor

from seqmill.hub.families import FAIRSEQ_SPARE_POSITIONS
from seqmill.recipe.parse import suggestion
from seqmill.recipe.section import Fraction
from seqmill.utils.errors import InputError
from seqmill.utils.numbers import (
    Rows,
    Size,
)
from seqmill.utils.problems import first_problem


class FairseqSettings(BaseModel):
    """The overridable flags that an import needs, with fairseq's names and defaults."""

    arch: str = ""
    source_lang: str | None = None
    target_lang: str | None = None
    encoder_layers: str | int = ""  # An `fconv` has a list of layers, as text.
    decoder_layers: str | int = ""
    encoder_attention_heads: Size = 8
    decoder_attention_heads: Size = 8
    encoder_normalize_before: bool = False
    decoder_normalize_before: bool = False
    activation_fn: str = "relu"
    no_scale_embedding: bool = False
    no_token_positional_embeddings: bool = False
    cross_self_attention: bool = False
    max_source_positions: Rows = 1024
    max_target_positions: Rows = 1024
    dropout: Fraction = 0.1
    attention_dropout: Fraction = 0.0
    activation_dropout: Fraction = 0.0
    label_smoothing: Fraction = 0.0

    def side_lengths(self, weights: Mapping[str, Tensor]) -> tuple[int, int]:
        """Return the most tokens in a source and in a target, which learnt positions also limit."""

        def limit(side: str, declared: int) -> int:
            """Return a side's declared length limit, lowered to fit any learnt positions."""
            table = weights.get(f"{side}.embed_positions.weight")
            if table is None:
                return declared
            return min(declared, len(table) - FAIRSEQ_SPARE_POSITIONS)

        source_length = limit("encoder", self.max_source_positions)
        target_length = limit("decoder", self.max_target_positions)
        return source_length, target_length


def resolve_settings(
    stored: Mapping[str, Any], overrides: Mapping[str, Any], path: Path
) -> FairseqSettings:
    """Return the settings that the checkpoint at `path` stores, under the user's overrides."""
    overrides = {key.replace("-", "_"): value for key, value in overrides.items()}
    for key in overrides:
        if key not in FairseqSettings.model_fields:
            hint = suggestion(key, FairseqSettings.model_fields)
            raise InputError(f"{key} cannot be overridden{hint or '; see docs/fairseq.md'}")
    # Some releases of fairseq store these two under other names.
    aliases = {"arch": stored.get("_name", ""), "activation_dropout": stored.get("relu_dropout", 0)}
    try:
        return FairseqSettings.model_validate({**aliases, **stored, **overrides})
    except ValidationError as error:
        raise InputError(f"{path}: {first_problem(error)}") from error

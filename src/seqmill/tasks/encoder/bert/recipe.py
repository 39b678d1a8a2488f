"""The recipe keys of `task=bert`."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

from pydantic import Field, PositiveInt

from seqmill.recipe.schema import LogSection, Recipe, ValidSection
from seqmill.recipe.section import Name, Rate, Section, setting
from seqmill.tasks.common.documents import DocumentDataSection
from seqmill.tasks.common.shape import Preset, PresetName, TransformerSection
from seqmill.tasks.common.transformer import TransformerRecipe


class BertDataSection(DocumentDataSection):
    short_share: Rate = setting(0.1, "The share of training sequences that aim at a random length.")
    vocabulary: Name | None = setting(
        None, "The vocabulary that `.npz` shards were made with. Default: the model's."
    )


class BertModelSection(TransformerSection):
    presets: ClassVar[Mapping[PresetName, Preset]] = {
        "tiny": Preset(2, 128, 4, 512, 0),
        "small": Preset(4, 256, 4, 1024, 5e5),
        "medium": Preset(8, 512, 8, 2048, 3e7),
        "base": Preset(12, 768, 12, 3072, 3e8),
        "big": Preset(24, 1024, 16, 4096, 3e9),
    }
    standard: ClassVar[Mapping[str, Any]] = {
        "norm_place": "post",
        "positions": "learned",
        "activation": "gelu",
    }


class MaskSection(Section):
    rate: Annotated[float, Field(gt=0, le=1)] = setting(0.15, "The share of tokens to predict.")
    max_predictions: PositiveInt = setting(80, "The most in one sequence.")
    whole_word: bool = setting(False, "Choose all of a word's pieces, or none.")


class BertLossSection(Section):
    next_sentence: bool | None = setting(
        None,
        "Also predict whether a second text follows. Default: true, unless `model.init` cannot.",
    )


class BertValidSection(ValidSection):
    metric: Name = setting(
        "mlm_loss",
        "Chooses the best model: `loss`, `mlm_loss`, `mlm_accuracy`, `nsp_loss` or `nsp_accuracy`.",
    )


class BertLogSection(LogSection):
    accuracy: bool = setting(True, "Log accuracies in training too.", free=True)


class BertRecipe(TransformerRecipe):
    data: BertDataSection = BertDataSection()
    model: BertModelSection = BertModelSection()
    valid: BertValidSection = BertValidSection()
    log: BertLogSection = BertLogSection()
    mask: MaskSection = MaskSection()
    loss: BertLossSection = BertLossSection()

    evaluation_keys: ClassVar[tuple[str, ...]] = (
        *Recipe.evaluation_keys,
        *("data.document", "data.max_length", "data.vocabulary", "mask."),
    )

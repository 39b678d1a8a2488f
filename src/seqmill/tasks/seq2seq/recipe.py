"""The recipe keys of `task=seq2seq`."""

from collections.abc import Mapping
from typing import ClassVar, Literal

from pydantic import PositiveInt

from seqmill.recipe.schema import DataSection, Name, Rate, Recipe, Section, ValidSection, setting
from seqmill.tasks.shape import Preset, PresetName, TransformerSection
from seqmill.tasks.transformer import TransformerRecipe


class ColumnsSection(Section):
    source: Name = setting(
        "source", "A TSV header, a TSV column number from 1, or a JSON field (`a.b`).", free=True
    )
    target: Name = setting("target", "The same for the target.", free=True)


class PairDataSection(DataSection):
    columns: ColumnsSection = ColumnsSection()
    source_prefix: str | None = setting(None, "Text to put before every source, as T5 expects.")
    source_tag: Name | None = setting(None, "A marker that begins every source: its language.")
    target_tag: Name | None = setting(None, "The same for every target.")


class PairModelSection(TransformerSection):
    presets: ClassVar[Mapping[PresetName, Preset]] = {
        "tiny": Preset(2, 128, 4, 512, 0),
        "small": Preset(3, 256, 4, 1024, 1.5e5),
        "medium": Preset(6, 512, 4, 1024, 3e6),
        "base": Preset(6, 512, 8, 2048, 3e7),
        "big": Preset(6, 1024, 16, 4096, 3e8),
    }


class LossSection(Section):
    smoothing: Rate = setting(0.1, "Label smoothing.")
    per: Literal["token", "sentence"] = setting(
        "token", "What an update's summed loss is divided by. Logs are always per token."
    )


class DecodingValidSection(ValidSection):
    metric: Name = setting(
        "chrf",
        "Chooses the best model: `chrf`, `bleu`, `rouge1`, `rouge2`, `rougeL`, `loss`, `nll` or "
        "`perplexity`.",
    )
    beam: PositiveInt = setting(1, "Beam for the metrics of text; 1 is greedy search.")


class Seq2SeqRecipe(TransformerRecipe):
    data: PairDataSection = PairDataSection()
    model: PairModelSection = PairModelSection()
    valid: DecodingValidSection = DecodingValidSection()
    loss: LossSection = LossSection()

    evaluation_keys: ClassVar[tuple[str, ...]] = (
        *Recipe.evaluation_keys,
        *("valid.beam", "valid.metric", "data.source_", "data.target_tag"),
    )

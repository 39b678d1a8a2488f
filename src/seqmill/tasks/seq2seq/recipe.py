"""The recipe keys of `task=seq2seq`."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from seqmill.models.convs2s import ConvConfig
from seqmill.recipe.data import CorpusSection
from seqmill.recipe.schema import Recipe, ValidSection
from seqmill.recipe.section import Name, Rate, Section, setting
from seqmill.tasks.common.shape import Config, Preset, PresetName, TransformerSection
from seqmill.tasks.common.transformer import TransformerRecipe
from seqmill.tasks.seq2seq.conv_shape import conv_choices, conv_config
from seqmill.utils.errors import InputError


class ColumnsSection(Section):
    source: Name = setting(
        "source",
        "A table's column, by its name or its number from 1; or a nested field, as `a.b`.",
        free=True,
    )
    target: Name = setting("target", "The same for the target.", free=True)


class PairDataSection(CorpusSection):
    columns: ColumnsSection = ColumnsSection()
    source_prefix: str | None = setting(None, "Text to put before every source, as T5 expects.")
    source_tag: Name | None = setting(None, "A marker that begins every source: its language.")
    target_tag: Name | None = setting(None, "The same for every target.")
    max_ratio: Annotated[float, Field(ge=1)] | None = setting(
        None, "Leave out training pairs in which a side has over this times the other's tokens."
    )


class PairModelSection(TransformerSection):
    presets: ClassVar[Mapping[PresetName, Preset]] = {
        "tiny": Preset(2, 128, 4, 512, 0),
        "small": Preset(3, 256, 4, 1024, 1.5e5),
        "medium": Preset(6, 512, 4, 1024, 3e6),
        "base": Preset(6, 512, 8, 2048, 3e7),
        "big": Preset(6, 1024, 16, 4096, 3e8),
    }

    decoder_layers: PositiveInt | None = setting(None, "Blocks in the decoder. Default: `layers`.")

    def resolved(self, tokens: int, origin: Config | None) -> Self:
        if origin and self.decoder_layers not in (None, getattr(origin, "decoder_layers", None)):
            raise InputError("model.decoder_layers is not that of the weights in model.init")
        return super().resolved(tokens, origin)


class EitherModelSection(PairModelSection):
    architecture: Literal["transformer", "convs2s"] | None = setting(
        None, "Default: `transformer`, or that of `model.init`."
    )
    encoder: Name | None = setting(
        None, "ConvS2S's layers, as `COUNTxCHANNELS:KERNEL`, such as `9x512:3,2x1024:1`."
    )
    decoder: Name | None = setting(None, "The same for its decoder.")

    def resolved(self, tokens: int, origin: Config | None) -> Self:
        usual = "convs2s" if isinstance(origin, ConvConfig) else "transformer"
        if origin and self.architecture not in (None, usual):
            raise InputError(
                f"model.architecture={self.architecture}, but the run starts from {usual}"
            )
        if (self.architecture or usual) == "convs2s":
            if self.decoder_layers:
                raise InputError("model.decoder_layers is for a Transformer; set model.decoder")
            sizes = [name for name, preset in self.presets.items() if tokens >= preset.tokens]
            conv = origin if isinstance(origin, ConvConfig) else None
            return self.filled(conv_choices(self.flat(), sizes[-1], conv))
        if self.encoder or self.decoder:
            raise InputError("model.encoder and model.decoder are for model.architecture=convs2s")
        return super().resolved(tokens, origin)

    def config(self, **rest: Any) -> Config:
        if self.architecture != "convs2s":
            return super().config(**rest)
        return conv_config(
            self.flat(), rest["vocab_size"], rest["source_vocab_size"], rest["max_length"]
        )


class SmoothedSection(Section):
    smoothing: Rate = setting(0.1, "Label smoothing.")


class LossSection(SmoothedSection):
    per: Literal["token", "sentence"] = setting(
        "token", "What an update's summed loss is divided by. Logs are always per token."
    )
    reward: Name | None = setting(
        None, "Train self-critically, for `rougeL`, `chrf`, `bleu` or your `module:function`."
    )
    policy: Annotated[float, Field(ge=0, le=1)] | None = setting(
        None, "The policy loss's share of the objective. Default: 0.99 with a reward."
    )

    @model_validator(mode="after")
    def _has_reward(self) -> Self:
        if self.policy and not self.reward:
            raise ValueError("loss.policy needs loss.reward, such as rougeL")
        return self


class DecodingValidSection(ValidSection):
    metric: Name = setting(
        "chrf",
        "Chooses the best model: `chrf`, `bleu`, `rouge1`, `rouge2`, `rougeL`, `loss`, `nll`, "
        "`perplexity`, or with `loss.reward` `greedy_reward` or `sampled_reward`.",
    )
    beam: PositiveInt = setting(1, "Beam for the metrics of text; 1 is greedy search.")


class Seq2SeqRecipe(TransformerRecipe):
    data: PairDataSection = PairDataSection()
    model: EitherModelSection = EitherModelSection()
    valid: DecodingValidSection = DecodingValidSection()
    loss: LossSection = LossSection()

    evaluation_keys: ClassVar[tuple[str, ...]] = (
        *Recipe.evaluation_keys,
        *("valid.beam", "valid.metric", "data.source_", "data.target_tag", "loss.reward"),
    )
    code_keys: ClassVar[tuple[str, ...]] = (*Recipe.code_keys, "loss.reward")

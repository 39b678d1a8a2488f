"""The recipe keys of `task=seq2seq`, and those that `task=mask_predict` shares with it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from seqmill.models.convs2s import ConvConfig
from seqmill.recipe.pairs import PairDataSection
from seqmill.recipe.schema import Recipe, ValidSection
from seqmill.recipe.section import Fraction, Language, Name, Section, setting
from seqmill.recipe.start import StartSection
from seqmill.tasks.common.shape import ModelConfig, Preset, PresetName, TransformerSection
from seqmill.tasks.common.transformer import TransformerRecipe
from seqmill.tasks.seq2seq.conv_shape import conv_config, conv_defaults, fewest_conv_parameters
from seqmill.utils.errors import InputError
from seqmill.utils.numbers import (
    Candidates,
    Layers,
)

_SYNTHETIC_SPARE_POSITIONS = 3  # Room for language tags, and for Mask-Predict's start token.


class PairModelSection(TransformerSection):
    """The `model.*` keys of an encoder-decoder Transformer."""

    presets: ClassVar[Mapping[PresetName, Preset]] = {
        "tiny": Preset(2, 128, 4, 512, 0),
        "small": Preset(3, 256, 4, 1024, 1.5e5),
        "medium": Preset(6, 512, 4, 1024, 3e6),
        "base": Preset(6, 512, 8, 2048, 3e7),
        "big": Preset(6, 1024, 16, 4096, 3e8),
    }

    decoder_layers: Layers | None = setting(
        None, "Number of Transformer blocks in the decoder. Default: `model.layers`."
    )

    def resolved(self, tokens: int, origin: ModelConfig | None) -> Self:
        """Fill in the unset keys, or raise if `decoder_layers` contradicts the origin's."""
        if origin and self.decoder_layers not in (None, getattr(origin, "decoder_layers", None)):
            raise InputError("model.decoder_layers is not that of the weights in model.init")
        return super().resolved(tokens, origin)


class Seq2SeqModelSection(PairModelSection, StartSection):
    """The `model.*` keys of a Transformer or a ConvS2S."""

    work_for_each_start_token = 2**23  # Aligning words costs far more than counting neighbours.

    architecture: Literal["transformer", "convs2s"] | None = setting(
        None, "The kind of encoder-decoder. Default: `transformer`, or that of `model.init`."
    )
    encoder: Name | None = setting(
        None,
        "Layers of a ConvS2S's encoder, as `COUNTxCHANNELS:KERNEL`, such as `9x512:3,2x1024:1`.",
    )
    decoder: Name | None = setting(
        None, "Layers of a ConvS2S's decoder, as `COUNTxCHANNELS:KERNEL`, such as `3x256:3`."
    )

    def fewest_parameters(self) -> int:
        """Return a lower bound on the size of a Transformer or a ConvS2S."""
        if self.architecture == "convs2s":
            return fewest_conv_parameters(self.flat())
        return super().fewest_parameters()

    def resolved(self, tokens: int, origin: ModelConfig | None) -> Self:
        """Fill in the keys of a Transformer or a ConvS2S, and refuse those of the other."""
        conv_origin = origin if isinstance(origin, ConvConfig) else None
        inherited = "convs2s" if conv_origin else "transformer"
        if origin and self.architecture not in (None, inherited):
            raise InputError(
                f"model.architecture={self.architecture}, but the run starts from {inherited}"
            )
        if (self.architecture or inherited) == "convs2s":
            if self.decoder_layers:
                raise InputError("model.decoder_layers is for a Transformer; set model.decoder")
            return self.filled(conv_defaults(self.flat(), self.preset_for(tokens), conv_origin))
        if self.encoder or self.decoder:
            raise InputError("model.encoder and model.decoder are for model.architecture=convs2s")
        return super().resolved(tokens, origin)

    def new_config(self, **task_fields: Any) -> ModelConfig:
        """Return a new ConvS2S's or Transformer's config, according to `architecture`."""
        if self.architecture != "convs2s":
            return super().new_config(**task_fields)
        sizes = [task_fields[name] for name in ("vocab_size", "source_vocab_size", "max_length")]
        return conv_config(self.flat(), *sizes)


class PairLossSection(Section):
    """The `loss.*` keys of any model of pairs."""

    smoothing: Fraction = setting(0.1, "Label smoothing of the cross-entropy loss.")


class Seq2SeqLossSection(PairLossSection):
    """The `loss.*` keys of likelihood and of self-critical training."""

    per: Literal["token", "sentence"] = setting(
        "token",
        "Divide an update's loss by its tokens or its sentences. Logs are always per token.",
    )
    reward: Name | None = setting(
        None,
        "Train self-critically, with this reward: `rougeL`, `chrf`, `bleu` or `module:function`.",
    )
    policy: Annotated[float, Field(ge=0, le=1)] | None = setting(
        None, "The policy loss's share of the objective. Default: 0.99 if there is a reward."
    )

    @model_validator(mode="after")
    def _check_policy_has_reward(self) -> Self:
        """Raise if `loss.policy` is set without a reward."""
        if self.policy and not self.reward:
            raise ValueError("loss.policy needs loss.reward, such as rougeL")
        return self


class PairValidSection(ValidSection):
    """The `valid.*` keys of any model of pairs."""

    language: Language | None = setting(
        None,
        "The code of the targets' language, such as `zh`, which chooses the tokenizers of BLEU and "
        "ROUGE. Default: they follow from the script of each set's references.",
    )


class Seq2SeqValidSection(PairValidSection):
    """The `valid.*` keys of a model that is validated by its translations."""

    metric: Name = setting(
        "chrf",
        "The metric that chooses the best model: `chrf`, `bleu`, `rouge1`, `rouge2`, `rougeL`, "
        "`rougeLsum`, `loss`, `nll`, `perplexity`, or with `loss.reward` `greedy_reward` or "
        "`sampled_reward`.",
    )
    beam: Candidates | None = setting(
        None, "Beam size in validation; 1 is greedy search. Default: 1, or a hub model's own."
    )


class PairRecipe(TransformerRecipe):
    """The keys that every task on sentence pairs has."""

    data: PairDataSection = PairDataSection()
    model: PairModelSection = PairModelSection()
    loss: PairLossSection = PairLossSection()
    valid: PairValidSection = PairValidSection()

    evaluation_keys: ClassVar[tuple[str, ...]] = (
        *Recipe.evaluation_keys,
        *("valid.beam", "valid.language", "valid.metric", "data.source_", "data.target_tag"),
    )

    @classmethod
    def synthetic_data(
        cls, lengths: Sequence[int], write_lines: Callable[[int], str]
    ) -> dict[str, Any]:
        """Return settings that train on random sources and targets of the given lengths."""
        return {
            "data.train.source": write_lines(lengths[0] - 1),
            "data.train.target": write_lines(lengths[-1] - 1),
            "data.max_length": max(lengths) + _SYNTHETIC_SPARE_POSITIONS,
        }


class Seq2SeqRecipe(PairRecipe):
    """The recipe of `task=seq2seq`."""

    model: Seq2SeqModelSection = Seq2SeqModelSection()
    valid: Seq2SeqValidSection = Seq2SeqValidSection()
    loss: Seq2SeqLossSection = Seq2SeqLossSection()

    evaluation_keys: ClassVar[tuple[str, ...]] = (*PairRecipe.evaluation_keys, "loss.reward")
    code_keys: ClassVar[tuple[str, ...]] = (*Recipe.code_keys, "loss.reward")

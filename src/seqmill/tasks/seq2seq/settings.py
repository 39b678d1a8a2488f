"""What a model of sentence pairs stores beside its weights."""

from typing import Literal

from pydantic import NonNegativeInt, PositiveInt

from seqmill.tasks.common.transformer import TransformerSettings
from seqmill.tasks.seq2seq.template import TemplateSettings


class Seq2SeqSettings(TransformerSettings):
    """The stored settings of an encoder-decoder."""

    smoothing: float
    # By default an output has at most `length_ratio` x source tokens + `length_slack` tokens.
    length_ratio: NonNegativeInt
    length_slack: NonNegativeInt
    # The limits of a source and of a target, where they are lower than the model's `max_length`.
    side_lengths: tuple[PositiveInt, PositiveInt] | None = None
    framing: TemplateSettings = TemplateSettings()
    # Only a built-in reward is kept, since a stored file may name no code.
    reward: Literal["rougeL", "chrf", "bleu"] | None = None

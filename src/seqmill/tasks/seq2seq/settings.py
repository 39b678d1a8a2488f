"""What a model of sentence pairs stores beside its weights."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from seqmill.hub.pretrained import Provenance
from seqmill.metrics.conventions import BleuTokenizer
from seqmill.tasks.common.transformer import TransformerSettings
from seqmill.tasks.seq2seq.template import TemplateSettings
from seqmill.utils.errors import InputError
from seqmill.utils.numbers import (
    Probability,
    Rows,
    RowsOrZero,
)

SOURCES_KEY = "training_sources"  # A key of an export's `config.json`, which transformers ignores.
_TRANSLATORS = ("marian", "m2m_100", "mbart", "fsmt")


class SourceSurvey(BaseModel):
    """What a model's training sources were like. The defaults stand for knowing nothing."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    single_sentences: bool = False  # If so, an input is translated a sentence at a time.
    cut: bool = False  # Whether some were cut to fit, in which case a long input may be too.
    language: str | None = None  # The language whose rules found their sentences, if just one.
    usual_length: Rows | None = None  # Only one in a hundred had more tokens.
    has_leads: bool = False  # Whether their text began with a tag or an instruction.


class Seq2SeqSettings(TransformerSettings):
    """The stored settings of an encoder-decoder."""

    smoothing: Probability
    # By default an output has at most `length_ratio` x source tokens + `length_slack` tokens.
    length_ratio: RowsOrZero
    length_slack: RowsOrZero
    # The limits of a source and of a target, where they are lower than the model's `max_length`.
    side_lengths: tuple[Rows, Rows] | None = None
    framing: TemplateSettings = TemplateSettings()
    # Only a built-in reward is kept, since a stored file may name no code.
    reward: Literal["rougeL", "chrf", "bleu"] | None = None
    reward_tokenizer: BleuTokenizer = "13a"  # What a reward of BLEU divides training texts by.
    sources: SourceSurvey | None = None  # Only a run of seqmill's own records this.

    @property
    def source_survey(self) -> SourceSurvey:
        """What is known of the training sources, from the run's record or the hub's settings."""
        return self.sources or (_hub_survey(self.hub) if self.hub else SourceSurvey())

    @property
    def may_want_single_sentences(self) -> bool:
        """Whether the model lacks a record of its sources, and may be a translator of sentences."""
        if self.sources or self.hub is None:
            return self.sources is None
        config = self.hub.config
        return config["model_type"] in _TRANSLATORS and SOURCES_KEY not in config


def _hub_survey(hub: Provenance) -> SourceSurvey:
    """Return the record in an export of seqmill's own, or what another hub model's kind implies."""
    if SOURCES_KEY not in hub.config:
        return SourceSurvey(cut=_is_summariser(hub))
    try:
        return SourceSurvey.model_validate(hub.config[SOURCES_KEY])
    except ValidationError:
        raise InputError(
            f"{SOURCES_KEY} in the model's config.json is damaged; delete it"
        ) from None


def _is_summariser(hub: Provenance) -> bool:
    """Return whether a hub model was made to summarise, for which articles are always cut."""
    tasks = list(hub.config.get("task_specific_params") or ())
    has_minimum_length = bool(hub.generation.get("min_length") or hub.config.get("min_length"))
    is_pegasus = "pegasus" in hub.config["model_type"]
    return tasks == ["summarization"] or has_minimum_length or is_pegasus

"""The options of generating and scoring, which are declared and checked here alone.

Their names are public, both as command-line options and as keyword arguments. Each description is
the option's line in `--help`.
"""

import math
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from seqmill.utils.errors import InputError

Engine = Literal["seqmill", "ctranslate2", "ctranslate2-int8"]
SubwordMarks = Literal["bpe", "sentencepiece"]

# Groups of options, from which each predictor lists those that it honours.
COMMON_OPTIONS = ("beam", "nbest", "batch_size")
LENGTH_OPTIONS = ("min_length", "max_length", "max_length_ratio")
SAMPLING_OPTIONS = ("sample", "temperature", "top_k", "top_p", "seed")
LEFT_TO_RIGHT_OPTIONS = (*COMMON_OPTIONS, *SAMPLING_OPTIONS, "length_penalty", "no_repeat", "mbr")
TEMPLATE_OPTIONS = ("source_prefix", "source_tag", "target_tag")


def _option(default: Any, description: str, **limits: Any) -> Any:
    """Declare an option, with pydantic's limits on its value."""
    return Field(default, description=description, **limits)


class GenerationOptions(BaseModel):
    """How a model searches for its outputs. Use `checked` for values that come from a user."""

    model_config = ConfigDict(frozen=True, extra="forbid", strict=True)

    beam: int = _option(
        5, "Beam size; 1 is greedy search. Mask-Predict tries this many lengths.", ge=1
    )
    nbest: int = _option(1, "Number of outputs to write for each input line.", ge=1)
    length_penalty: float = _option(
        1.0, "A hypothesis's score is divided by its length to this power.", ge=-10, le=10
    )
    unknown_penalty: float = _option(
        0.0,
        "Subtract this from the unknown token's log-probability; inf forbids the token.",
        gt=-math.inf,
    )
    min_length: int = _option(1, "Minimum number of tokens in an output.", ge=0)
    max_length: int | None = _option(
        None, "Maximum number of tokens in an output. By default the model decides.", ge=0
    )
    max_length_ratio: float | None = _option(
        None,
        "Allow an output this many tokens for each source token, on top of a fixed maximum length.",
        ge=0,
        lt=math.inf,
    )
    no_repeat: int = _option(0, "Forbid any n-gram of this many tokens to occur twice.", ge=0)
    sample: bool = _option(False, "Sample outputs at random instead of searching.")
    temperature: float = _option(1.0, "Divide the logits by this temperature.", ge=1e-3, le=1e3)
    top_k: int | None = _option(None, "Sample only among this many likeliest tokens.", ge=1)
    top_p: float | None = _option(
        None,
        "Sample only among the fewest likeliest tokens whose probabilities add up to this.",
        gt=0,
        le=1,
    )
    seed: int = _option(1, "Random seed for sampling.", ge=0)
    mbr: bool = _option(
        False, "Rank the beam, or as many samples, by minimum Bayes risk under chrF."
    )
    prefix_tokens: int = _option(
        0, "Begin each output with this many tokens of its reference.", ge=0
    )
    alignment: bool = _option(False, "Add the source token that each token attends to most.")
    replace_unknown: bool = _option(
        False, "Replace each unknown token with the source word that it attends to most."
    )
    dictionary: Mapping[str, str] | None = _option(
        None, "Translate the source words that replace unknown tokens by this dictionary."
    )
    remove_marks: SubwordMarks | None = _option(
        None, "Join subwords into words, by BPE's `@@ ` marks or by SentencePiece's."
    )
    source_prefix: str | None = _option(
        None, "Put this text before each source, instead of the model's own prefix."
    )
    source_tag: str | None = _option(None, "Language tag of the source, if not the model's own.")
    target_tag: str | None = _option(None, "Language tag of the target, if not the model's own.")
    blank: str | None = _option(
        None, "Text that marks a blank for BERT or MaskGAN to fill, instead of [MASK] or <mask>."
    )
    constrain: bool = _option(True, "Force a SongNet poem to follow its template.")
    rhyme: bool = _option(False, "Force a SongNet poem to rhyme where its template does.")
    rhyme_scheme: str | None = _option(
        None, "Force a SongNet poem to rhyme by this scheme, such as ABAB."
    )
    passes: int = _option(10, "Maximum number of Mask-Predict's refinement passes.", ge=1)
    history: bool = _option(False, "Add Mask-Predict's tokens at each pass to the output.")
    batch_size: int = _option(64, "Number of lines to search at once.", ge=1)

    @classmethod
    def checked(cls, values: Mapping[str, Any], spell: Callable[[str], str] = str) -> Self:
        """Build options from a user's values, or raise an `InputError` that names the bad one.

        `spell` turns a field's name into the name that the user knows, such as `--top-k`.
        """
        for name in values:
            if name not in cls.model_fields:
                known = ", ".join(cls.model_fields)
                raise InputError(f"there is no search option {name}; they are: {known}")
        try:
            return cls.model_validate(values, context=spell)
        except ValidationError as error:
            problem = error.errors()[0]
            reason = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
            if problem["loc"]:
                reason = f"{spell(str(problem['loc'][0]))} {reason}, not {problem['input']!r}"
            raise InputError(reason) from None

    def refuse_unsupported(self, supported: Collection[str], user: str) -> None:
        """Raise if an option outside `supported` is set. `user` names what would ignore it."""
        for name, field in type(self).model_fields.items():
            if name not in supported and getattr(self, name) != field.default:
                raise InputError(f"the option {name.replace('_', '-')} is not for {user}")

    @property
    def candidates(self) -> int:
        """The number of outputs to find. Keeping the best of several samples would bias them."""
        return self.nbest if self.sample and not self.mbr else self.beam

    @field_validator("*", mode="before")
    @classmethod
    def _unwrap_numpy_scalar(cls, value: Any) -> Any:
        """Accept NumPy's numbers and booleans, which strict validation would refuse."""
        return value.item() if getattr(value, "shape", None) == () else value

    @field_validator("blank")
    @classmethod
    def _check_blank(cls, blank: str | None) -> str | None:
        """Raise if the text that marks a blank is only white space."""
        if blank is not None and not blank.strip():
            raise ValueError("should hold more than white space")
        return blank

    @field_validator("rhyme_scheme")
    @classmethod
    def _check_rhyme_scheme(cls, scheme: str | None) -> str | None:
        """Raise unless the rhyme scheme consists of letters and hyphens, with optional spaces."""
        if scheme is not None and not re.fullmatch(r" *[A-Za-z-][A-Za-z -]*", scheme):
            raise ValueError("should have a letter for each verse, or - for none, as in ABAB")
        return scheme

    @model_validator(mode="after")
    def _check_combinations(self, info: ValidationInfo) -> Self:
        """Refuse options that contradict one another."""
        spell = info.context or str
        if (self.rhyme or self.rhyme_scheme) and not self.constrain:
            raise ValueError(
                f"{spell('rhyme')} and {spell('rhyme_scheme')} cannot be enforced with "
                f"{spell('constrain')} off"
            )
        if self.nbest > self.candidates:
            raise ValueError(
                f"{spell('nbest')} ({self.nbest}) cannot be larger than "
                f"{spell('beam')} ({self.beam})"
            )
        if not self.sample and (self.top_k or self.top_p):
            raise ValueError(
                f"{spell('top_k')} and {spell('top_p')} apply to sampling; "
                f"turn {spell('sample')} on too"
            )
        if self.dictionary is not None and not self.replace_unknown:
            raise ValueError(
                f"{spell('dictionary')} is for replacing unknown tokens; "
                f"turn {spell('replace_unknown')} on too"
            )
        fixed_limit = None if self.max_length_ratio else self.max_length
        if fixed_limit is not None and self.min_length > fixed_limit:
            raise ValueError(
                f"{spell('min_length')} ({self.min_length}) is above "
                f"{spell('max_length')} ({fixed_limit})"
            )
        return self

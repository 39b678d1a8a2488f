"""The settings of a search. Their names are public, as options and as keyword arguments."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any, Literal, Self

from seqmill.utils.errors import InputError

Engine = Literal["seqmill", "ctranslate2", "ctranslate2-int8"]
Marks = Literal["bpe", "sentencepiece"]

# The options that need a source and a target.
PAIR_OPTIONS = ["prefix_tokens", "alignment", "replace_unknown", "remove_marks"]
PAIR_OPTIONS += ["source_prefix", "source_tag", "target_tag", "dictionary"]
LENGTH_OPTIONS = ["min_length", "max_length", "max_length_ratio"]
# Those of any search from left to right.
STEP_OPTIONS = [
    "length_penalty",
    "no_repeat",
    "sample",
    "temperature",
    "top_k",
    "top_p",
    "seed",
    "mbr",
]
_GENERAL = ("beam", "nbest", "batch_size")
# The least value of each whole number.
_WHOLE = {"beam": 1, "nbest": 1, "batch_size": 1, "min_length": 0, "max_length": 0}
_WHOLE |= {"no_repeat": 0, "top_k": 1, "seed": 0, "prefix_tokens": 0, "passes": 1}
_TEXTS = ("source_prefix", "source_tag", "target_tag", "blank", "rhyme_scheme")
_SCHEME = r" *[A-Za-z-][A-Za-z -]*"
_REAL = {
    "length_penalty": ("a number from -10 to 10", lambda x: abs(x) <= 10),
    "unknown_penalty": ("a number, or inf", lambda x: x > -math.inf),
    "max_length_ratio": ("a number, 0 or more", lambda x: 0 <= x < math.inf),
    "temperature": ("a number from 0.001 to 1000", lambda x: 1e-3 <= x <= 1e3),
    "top_p": ("a number above 0, and at most 1", lambda x: 0 < x <= 1),
}


@dataclass(frozen=True)
class GenerationOptions:
    beam: int = 5
    nbest: int = 1
    batch_size: int = 64
    length_penalty: float = 1.0
    unknown_penalty: float = 0.0
    min_length: int = 1
    max_length: int | None = None
    max_length_ratio: float | None = None
    no_repeat: int = 0
    sample: bool = False
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float | None = None
    seed: int = 1
    mbr: bool = False
    prefix_tokens: int = 0
    alignment: bool = False
    replace_unknown: bool = False
    dictionary: Mapping[str, str] | None = None
    remove_marks: Marks | None = None
    source_prefix: str | None = None
    source_tag: str | None = None
    target_tag: str | None = None
    blank: str | None = None
    constrain: bool = True
    rhyme: bool = False
    rhyme_scheme: str | None = None
    passes: int = 10
    history: bool = False

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> Self:
        known = [field.name for field in fields(cls)]
        for name in options.keys() - known:
            raise InputError(f"there is no search option {name}; they are: {', '.join(known)}")
        return cls(**options)

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is None and getattr(GenerationOptions, name) is None:
                continue
            if name in _WHOLE and not (isinstance(value, Integral) and int(value) >= _WHOLE[name]):
                raise InputError(
                    f"{name} must be a whole number, {_WHOLE[name]} or more, not {value!r}"
                )
            if name in _REAL and not (isinstance(value, Real) and _REAL[name][1](value)):
                raise InputError(f"{name} must be {_REAL[name][0]}, not {value!r}")
            if name in _TEXTS and not isinstance(value, str):
                raise InputError(f"{name} must be a text, not {value!r}")
        if self.blank is not None and not self.blank.strip():
            raise InputError("blank must hold more than white space")
        if self.rhyme_scheme is not None and not re.fullmatch(_SCHEME, self.rhyme_scheme):
            raise InputError("rhyme_scheme has a letter for each verse, or - for none, as in ABAB")
        if (self.rhyme or self.rhyme_scheme) and not self.constrain:
            raise InputError("rhyme and rhyme_scheme cannot be enforced with constrain off")
        if self.nbest > self.candidates:
            raise InputError(f"nbest ({self.nbest}) cannot be larger than beam ({self.beam})")
        if not self.sample and (self.top_k or self.top_p):
            raise InputError("top_k and top_p apply to sampling; turn sample on too")
        if self.dictionary is not None and not self.replace_unknown:
            raise InputError("dictionary is for replacing unknowns; turn replace_unknown on too")
        if self.remove_marks not in (None, "bpe", "sentencepiece"):
            raise InputError(f"remove_marks is bpe or sentencepiece, not {self.remove_marks!r}")
        if self.max_length is not None and not self.max_length_ratio:  # noqa: SIM102
            if self.min_length > self.max_length:
                raise InputError(
                    f"min_length ({self.min_length}) is above max_length ({self.max_length})"
                )

    def allow(self, searcher: str, *names: str) -> None:
        """Raise if an option is set that is not among these, or among those of every task."""
        for name, value in vars(self).items():
            if name not in (*names, *_GENERAL) and value != getattr(GenerationOptions, name):
                raise InputError(f"the option {name.replace('_', '-')} is not for {searcher}")

    @property
    def candidates(self) -> int:
        """How many outputs to find. Keeping the best of several samples would bias them."""
        return self.nbest if self.sample and not self.mbr else self.beam

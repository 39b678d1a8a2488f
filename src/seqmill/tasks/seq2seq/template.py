"""What surrounds a pair's texts: a prefix, language tags, and the decoder's first input."""

import re
from collections.abc import Sequence
from typing import NamedTuple, Self

from pydantic import BaseModel, ConfigDict, NonNegativeInt

from seqmill.data.tokenizers.base import Tokenizer, hf_tokenizer_settings
from seqmill.hub.pretrained import Pretrained
from seqmill.recipe.parse import suggestion
from seqmill.utils.errors import InputError
from seqmill.utils.messages import first_few

# NLLB's, M2M100's and mBART's, which begin both sides; and Marian's, which begin the source.
LANGUAGE_TAG = re.compile(r"[a-z]{3}_[A-Z][a-z]{3}|__[a-z]{2,3}__|[a-z]{2}_[A-Z]{2}")
_MARIAN_TAG = re.compile(r">>.+<<")
PREFIX_KEY = "source_prefix"  # In an export's `config.json`. transformers only carries it along.


class PairTemplate(NamedTuple):
    start: int
    eos: int
    prefix: str = ""
    source_tag: int | None = None
    target_tag: int | None = None

    @property
    def prefix_lengths(self) -> tuple[int, int]:
        """How many tokens go before a source, and before a target."""
        return int(self.source_tag is not None), int(self.target_tag is not None)

    @property
    def prompt(self) -> list[int]:
        """What the decoder is given before it writes."""
        return [self.start] if self.target_tag is None else [self.start, self.target_tag]


class TemplateSettings(BaseModel):
    """The recipe keys and search options that choose a `Frame`."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    start: NonNegativeInt | None = None  # The decoder's first input. Default: the end marker.
    source_prefix: str | None = None
    source_tag: str | None = None
    target_tag: str | None = None
    # Those of a model that was trained with several, of which one must be chosen.
    source_tags: tuple[str, ...] = ()
    target_tags: tuple[str, ...] = ()

    @classmethod
    def of_all(cls, each: Sequence[Self]) -> Self:
        """That of a model which is trained with all of these."""
        own: dict[str, object] = {}
        for key in ("source_tag", "target_tag"):
            tags = [*dict.fromkeys(getattr(framing, key) for framing in each)]
            if tags[1:] and None in tags:
                raise InputError(f"data.train: every corpus needs a {key}, since one has it")
            own |= {key: None, f"{key}s": tuple(tags)} if tags[1:] else {}
        return each[0].model_copy(update=own)

    def under(self, given: object) -> Self:
        own = {name: getattr(given, name, None) for name in type(self).model_fields}
        return self.model_copy(update={name: x for name, x in own.items() if x is not None})

    def template(self, tokenizer: Tokenizer, multilingual: bool) -> PairTemplate:
        for side in ("source", "target"):
            if (tags := getattr(self, f"{side}_tags")) and not getattr(self, f"{side}_tag"):
                raise _needs_tag(side, tags)
        return PairTemplate(
            tokenizer.eos if self.start is None else self.start,
            tokenizer.eos,
            self.source_prefix or "",
            _find_tag(tokenizer.source, "source", self.source_tag, multilingual),
            _find_tag(tokenizer, "target", self.target_tag, multilingual),
        )


def tag_token(tag: str) -> str:
    """A tag's spelling in a new vocabulary, where `de` may also be a piece of text."""
    return f"__{tag}__" if tag[0].isalnum() else tag


def _needs_tag(side: str, tags: Sequence[str]) -> InputError:
    option, some = f"data.{side}_tag or --{side}-tag", first_few(tags[:3], len(tags))
    return InputError(f"this model needs a language, by {option}: one of {some}")


def _find_tag(tokenizer: Tokenizer, side: str, name: str | None, multilingual: bool) -> int | None:
    """`multilingual` models that have language tags of a known form must be given one."""
    if name is None and not multilingual:
        return None
    special_ids = sorted(tokenizer.special_ids)
    tags = dict(zip(tokenizer.pieces(special_ids), special_ids, strict=True))
    if name is None:
        forms = [LANGUAGE_TAG, *[_MARIAN_TAG] * (side == "source")]
        languages = [tag for tag in tags if any(form.fullmatch(tag) for form in forms)]
        if len(languages) > 1:
            raise _needs_tag(side, languages)
        return None
    for spelling in (name, f"__{name}__", f">>{name}<<"):
        if spelling in tags:
            return tags[spelling]
    raise InputError(
        f"the vocabulary has no tag {name} for data.{side}_tag or --{side}-tag "
        "(tokenizer.add_tags makes new ones)" + suggestion(name, tags)
    )


def hub_template_settings(pretrained: Pretrained) -> TemplateSettings:
    """The settings that give a hub model the inputs that transformers would give it."""
    tokenizer, provenance = pretrained.tokenizer, pretrained.provenance
    markers = tokenizer.special_token_template()
    place = markers.index(None)
    before, after = [x for x in markers[:place] if x is not None], markers[place + 1 :]
    usual = len(before) < 2 and after in ([], [tokenizer.eos])
    # NLLB's files may keep an older order than its tokenizer uses.
    if not usual and provenance.config["model_type"] != "m2m_100":
        raise InputError(f"{pretrained.location} puts markers around a text in an unsupported way")
    lead = "".join(tokenizer.pieces([x for x in before if x in tokenizer.special_ids]))
    lead = "" if LANGUAGE_TAG.fullmatch(lead) else lead  # A language is never assumed.
    forced, start = (
        provenance.special_token_id("forced_bos"),
        provenance.special_token_id("decoder_start"),
    )
    target = lead if lead == "<s>" else None
    if forced is not None and forced in tokenizer.special_ids:
        (target,) = tokenizer.pieces([forced])
    return TemplateSettings(
        start=provenance.special_token_id("bos") if start is None else start,
        source_tag=hf_tokenizer_settings(tokenizer.hf_tokenizer_files).get("src_lang")
        or lead
        or None,
        target_tag=target,
        source_prefix=provenance.config.get(PREFIX_KEY) or None,
    )

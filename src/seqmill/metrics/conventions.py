"""Choosing, from a corpus's references, how its scores divide text into tokens.

The choice never depends on the outputs, so two models' scores on one corpus can be compared.
"""

import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self

import regex

from seqmill.decode.languages import guess_language, language_of_tag
from seqmill.utils.scripts import UNSPACED_ALPHABETS, has_unspaced_script, main_script

BleuTokenizer = Literal["13a", "zh", "char", "intl"]  # None of these downloads or installs more.
DECIDING_LINES = 1000  # The references of a corpus's first so many lines decide for all of it.

_BY_SCRIPT: dict[str, BleuTokenizer] = {
    "Han": "zh",
    "Tibetan": "intl",  # This divides at the dot between syllables.
    **dict.fromkeys(("Japanese", "Hangul", *UNSPACED_ALPHABETS), "char"),
}
_CHINESE = "zh zho cmn yue lzh wuu"
_BY_CHARACTER = "ja jpn ko kor th tha lo lao km khm my mya"
_BY_LANGUAGE: dict[str, BleuTokenizer] = {
    **dict.fromkeys(("bo", "bod", "dz", "dzo"), "intl"),
    **dict.fromkeys(_CHINESE.split(), "zh"),
    **dict.fromkeys(_BY_CHARACTER.split(), "char"),
}
_ETHIOPIC_WORDSPACE = regex.compile(r"\p{L}፡(?=\p{L})")
_LATIN = regex.compile(r"\p{Latin}+")
_LATIN_PHRASE = regex.compile(r"\b\p{Ll}+ \p{Ll}+ \p{Ll}+\b")  # Names alone make no such phrase.
_WORD = regex.compile(r"[\p{L}\p{M}]+")
_ENGLISH_WORDS = ("the", "and", "of", "with", "that", "this", "is", "are", "was", "for", "from")


@dataclass(frozen=True)
class Conventions:
    """What the scores of one corpus take for a token and for a sentence."""

    bleu_tokenizer: BleuTokenizer
    is_english: bool  # If so, ROUGE has `rouge-score`'s own words, which are only of a to z.
    sentence_language: str  # The language whose abbreviations end no sentence.
    is_decomposed: bool  # Whether the references were saved in NFD, and are scored in NFC.

    @classmethod
    def of(cls, references: Sequence[str], language: str | None = None) -> Self:
        """Return the conventions of a language's tag, or else of these references' script."""
        text = "\n".join(references)
        is_decomposed = unicodedata.is_normalized("NFD", text) and not _is_composed(text)
        if language is None:
            tokenizer = _tokenizer_of_script(references)
            return cls(tokenizer, _is_english(references), guess_language(text), is_decomposed)
        code = language_of_tag(language) or regex.split("[-_]", language)[0]
        return cls(_BY_LANGUAGE.get(code, "13a"), code == "en", code, is_decomposed)

    def prepared(self, text: str) -> str:
        """Return an output or a reference in the form in which it is scored."""
        return unicodedata.normalize("NFC", text) if self.is_decomposed else text


def _is_composed(text: str) -> bool:
    """Return whether a text is in Unicode's composed form."""
    return unicodedata.is_normalized("NFC", text)


def _tokenizer_of_script(references: Sequence[str]) -> BleuTokenizer:
    """Return sacreBLEU's usual tokenizer, unless that cannot find the words of these texts."""
    text = "\n".join(references)
    if 2 * sum(map(has_unspaced_script, references)) > len(references):
        # Technical Chinese may have more letters in Latin names than characters of its own.
        text = "\n".join(x if _LATIN_PHRASE.search(x) else _LATIN.sub("", x) for x in references)
    if len(_ETHIOPIC_WORDSPACE.findall(text)) > text.count(" "):
        return "intl"
    return _BY_SCRIPT.get(main_script([text]), "13a")


def _is_english(references: Sequence[str]) -> bool:
    """Return whether texts are in Latin letters, with no more accented words than English ones."""
    others = [reference for reference in references if not reference.isascii()]
    if any(main_script([reference]) != "Latin" for reference in others):
        return False
    words = Counter(word for text in references for word in _WORD.findall(text.lower()))
    accented = sum(count for word, count in words.items() if not word.isascii())
    return accented <= sum(words[word] for word in _ENGLISH_WORDS)

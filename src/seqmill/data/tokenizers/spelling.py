"""Giving a model each input in the Unicode form that its vocabulary was learnt from.

`ü` may be stored as one character or as two, and looks the same. A model knows only one of them.
"""

import unicodedata
from collections import Counter
from collections.abc import Iterable
from typing import Literal

import regex

# These are accents, the letters of Hangul's syllables, and the voicing marks of kana.
_PART_OF_DECOMPOSED = regex.compile(r"[\u0300-\u036f\u1160-\u11ff\u3099\u309a]")


class Spelling:
    """One spelling for all the texts that are canonically equivalent."""

    def __init__(self, texts: Iterable[str]) -> None:
        """Take the text of each of a vocabulary's tokens."""
        texts = [text for text in texts if not text.isascii()]
        decomposed = [text for text in texts if unicodedata.is_normalized("NFD", text)]
        in_parts = sum(bool(_PART_OF_DECOMPOSED.search(text)) for text in decomposed)
        is_decomposed = in_parts > len(texts) - len(decomposed)
        self._form: Literal["NFC", "NFD"] = "NFD" if is_decomposed else "NFC"
        # Much is in neither form: Hindi's `ज़` as one character, Arabic's shadda before a vowel.
        counts = Counter(
            text[start : start + size]
            for text in texts
            for size in (1, 2)
            for start in range(len(text) - size + 1)
        )
        self._preferred: dict[str, str] = {}
        for variant, count in counts.most_common():
            normal = unicodedata.normalize(self._form, variant)
            is_smallest = len(variant) == 1 or all(map(self._is_normal, variant))
            if is_smallest and count > counts[normal] and not normal.isascii():
                self._preferred.setdefault(normal, variant)

    def of(self, text: str) -> str:
        """Return a text as the vocabulary spells it."""
        text = unicodedata.normalize(self._form, text)
        for normal, variant in self._preferred.items():
            text = text.replace(normal, variant)
        return text

    def _is_normal(self, text: str) -> bool:
        """Return whether a text is in the vocabulary's normal form."""
        return unicodedata.is_normalized(self._form, text)

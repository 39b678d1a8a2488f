"""Finding targets that are their source untranslated.

Names, numbers and code are rightly the same on both sides, and so are many words of close
languages. So a copy is a fault only if the corpus shows that its words are usually translated.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence

from seqmill.tools.clean.sample import Pair, Words
from seqmill.utils.scripts import has_unspaced_script

_LEAST_SHARED = 0.8  # A pair is a copy if each side has this share of its words on the other.
_SURPRISE = 6.0  # A copy is rejected if keeping all its words costs this many nats,
_USUALLY_KEPT = 0.4  # and if its words are on average kept less often than this.
_MOST_KEPT_UNSEEN = 0.2  # This is assumed of a word until the corpus says otherwise.
_IMAGINED_WORDS = 20  # That assumption counts as this many words.
_WORD_BYTES = 12  # A longer run of letters, as in a script without spaces, counts as several words.


class Copies:
    """How often each word of a corpus stands on both sides of its pair."""

    def __init__(self, words: Sequence[Words]) -> None:
        self._seen: Counter[str] = Counter()
        self._kept: Counter[str] = Counter()
        for pair in words:
            if not _is_copy(pair):
                self._seen.update({*pair.source, *pair.target})
                self._kept.update(pair.shared)
        # Words that were seen once are the best guide to those that never were. A word that is
        # translated is seen as two.
        once = [word for word, count in self._seen.items() if count == 1]
        kept = sum(word in self._kept for word in once)
        chances = kept + (len(once) - kept) / 2
        self._unseen = (kept + _IMAGINED_WORDS * _MOST_KEPT_UNSEEN) / (chances + _IMAGINED_WORDS)

    def is_untranslated(self, pair: Pair, words: Words) -> bool:
        """Return whether a pair is a copy, of words that should have been translated."""
        # A single word, a path or an identifier is often right as it is.
        if not _is_copy(words) or not (" " in pair[0] or has_unspaced_script(pair[0])):
            return False
        surprise = count = 0.0
        for word in sorted(words.shared):
            weight = _weight(word)
            chance = (self._kept[word] + self._unseen) / (self._seen[word] + 1)
            surprise -= weight * math.log(chance)
            count += weight
        return surprise > max(_SURPRISE, -count * math.log(_USUALLY_KEPT))


def _is_copy(pair: Words) -> bool:
    """Return whether the two sides of a pair have nearly the same words."""
    return bool(pair.shared) and all(
        _count(filter(pair.shared.__contains__, side)) >= _LEAST_SHARED * _count(side)
        for side in (pair.source, pair.target)
    )


def _count(words: Iterable[str]) -> float:
    """Return the length of a side in words. An identifier in ASCII is one, however long it is."""
    return sum(1 if word.isascii() else _weight(word) for word in words)


def _weight(word: str) -> float:
    """Return how many words one run of letters stands for."""
    return max(1, len(word.encode()) / _WORD_BYTES)

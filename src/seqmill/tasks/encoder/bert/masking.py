"""Which tokens are predicted, and what the model sees in their place. Every draw is keyed."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from seqmill.data.sequences import Ids
from seqmill.data.tokenizers.base import Tokenizer
from seqmill.tasks.encoder.bert.recipe import MaskSection
from seqmill.utils import rng


class Masked(NamedTuple):
    tokens: Ids  # As the model sees them.
    rows: Ids  # Those to predict, in rising order.
    targets: Ids


class Masker:
    def __init__(self, section: MaskSection, tokenizer: Tokenizer, mask: int) -> None:
        self._section, self._mask = section, mask
        self._words = np.setdiff1d(np.arange(tokenizer.size), list(tokenizer.special_ids))
        self._continues = np.zeros(tokenizer.size, bool)
        if section.whole_word:
            firsts = (tokenizer.decode_onward([n])[:1] for n in self._words.tolist())
            self._continues[self._words] = [x.isalnum() or x == "\ufffd" for x in firsts]

    def apply(self, tokens: Ids, text: NDArray[np.bool_], bounds: Ids, noise: rng.Keys) -> Masked:
        """`text` is false at markers, `bounds` part the sequences, and `noise` keys each token."""
        order, starts = rng.mix("order", noise), ~self._continues[tokens] | ~np.roll(text, 1)
        chosen = []
        for begin, end in pairwise(bounds.tolist()):
            places = begin + np.flatnonzero(text[begin:end])
            quota = max(1, round(self._section.rate * (end - begin)))
            quota = min(quota, self._section.max_predictions)
            chosen += _choose(places, starts[places], order[places], quota)
        rows = np.sort(np.array(chosen, np.int64))
        fate = rng.mix("fate", noise[rows]) % np.uint64(10)
        random = self._words[rng.mix("word", noise[rows]) % np.uint64(len(self._words))]
        seen = tokens.copy()
        seen[rows] = np.select([fate < 8, fate == 8], [self._mask, random], tokens[rows])
        return Masked(seen, rows, tokens[rows])


def _choose(places: Ids, starts: NDArray[np.bool_], order: rng.Keys, quota: int) -> list[int]:
    """Take words in random order, passing over any that would exceed the quota.

    A word that could never fit, as in a script without spaces, counts as its single tokens.
    """
    sizes = np.diff(np.flatnonzero(starts), append=len(starts))
    firsts = np.flatnonzero(starts | np.repeat(sizes > quota, sizes))
    sizes, chosen = np.diff(firsts, append=len(starts)), list[int]()
    for word in np.argsort(order[firsts], kind="stable").tolist():
        if len(chosen) + sizes[word] <= quota:
            chosen += places[firsts[word] :][: sizes[word]].tolist()
            if len(chosen) == quota:
                break
    return chosen

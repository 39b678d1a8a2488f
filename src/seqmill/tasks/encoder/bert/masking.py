"""Which tokens are predicted, and what the model sees in their place. Every draw is keyed."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from seqmill.data.sequences import Ids
from seqmill.data.tokenizers.base import Tokenizer
from seqmill.tasks.encoder.bert.recipe import MaskSection
from seqmill.tasks.encoder.bert.words import WordStarts
from seqmill.utils import rng


class Masked(NamedTuple):
    """Packed sequences after masking."""

    tokens: Ids  # The ids as the model sees them.
    rows: Ids  # The tokens to predict, in rising order.
    targets: Ids  # The original ids at those rows.


class Masker:
    """BERT's masking: of the chosen tokens, 80% are masked, 10% replaced at random and 10% kept."""

    def __init__(
        self,
        section: MaskSection,
        tokenizer: Tokenizer,
        mask_id: int,
        corpus_tokens: NDArray[np.integer],
    ) -> None:
        """Take the tokens of the corpus that is to be masked, whose script says what a word is."""
        self._section = section
        self._mask_id = mask_id
        self._text_ids = np.setdiff1d(np.arange(tokenizer.size), list(tokenizer.special_ids))
        self._word_starts = WordStarts(tokenizer, corpus_tokens) if section.whole_word else None

    def apply(
        self, tokens: Ids, is_text: NDArray[np.bool_], bounds: Ids, token_keys: rng.Keys
    ) -> Masked:
        """Choose and mask tokens in each of the packed sequences that `bounds` divides.

        `is_text` is false at the special tokens, and `token_keys` has a random key for each token.
        """
        priorities = rng.mix("order", token_keys)
        begins_word = ~np.roll(is_text, 1)
        chosen = []
        for start, end in pairwise(bounds.tolist()):
            words = self._word_starts
            begins_word[start:end] |= words.of(tokens[start:end]) if words else True
            text_rows = start + np.flatnonzero(is_text[start:end])
            quota = max(1, round(self._section.rate * (end - start)))
            quota = min(quota, self._section.max_predictions)
            chosen += _choose_words(text_rows, begins_word[text_rows], priorities[text_rows], quota)
        rows = np.sort(np.array(chosen, np.int64))

        decile = rng.mix("fate", token_keys[rows]) % np.uint64(10)
        draws = rng.mix("word", token_keys[rows]) % np.uint64(len(self._text_ids))
        replacements = [self._mask_id, self._text_ids[draws]]
        corrupted = tokens.copy()
        corrupted[rows] = np.select([decile < 8, decile == 8], replacements, tokens[rows])
        return Masked(corrupted, rows, tokens[rows])


def _choose_words(
    rows: Ids, begins_word: NDArray[np.bool_], priorities: rng.Keys, quota: int
) -> list[int]:
    """Return up to `quota` of one sequence's rows, as whole words in the order of `priorities`.

    A word that would exceed the quota is passed over. One that could never fit counts as its
    single tokens.
    """
    word_lengths = np.diff(np.flatnonzero(begins_word), append=len(rows))
    word_starts = np.flatnonzero(begins_word | np.repeat(word_lengths > quota, word_lengths))
    word_lengths = np.diff(word_starts, append=len(rows))
    chosen: list[int] = []
    for word in np.argsort(priorities[word_starts], kind="stable").tolist():
        if len(chosen) + word_lengths[word] <= quota:
            start = word_starts[word]
            chosen += rows[start : start + word_lengths[word]].tolist()
            if len(chosen) == quota:
                break
    return chosen

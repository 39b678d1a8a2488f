"""How well poems keep the form and rhyme of their references, and how varied they are."""

from collections.abc import Callable, Sequence
from itertools import chain, combinations, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from seqmill.tasks.songnet.reading import is_punctuation
from seqmill.tasks.songnet.rhymes import end_words, group_by_rhyme, is_chinese
from seqmill.tasks.songnet.templates import Verses

METRIC_NAMES = [
    f"{name}_{average}"
    for name in ("format_f1", "rhyme_f1", "distinct1", "distinct2")
    for average in ("macro", "micro")
]


class Overlap(NamedTuple):
    """The counts from which one poem's precision and recall follow."""

    in_both: int
    in_output: int
    in_reference: int


def format_overlap(output: Verses, reference: Verses) -> Overlap:
    """Count the verses whose length and punctuation are those of the same reference verse."""

    def shape(verse: list[str]) -> tuple[int, list[str]]:
        """Return a verse's length and its punctuation marks."""
        return len(verse), list(filter(is_punctuation, verse))

    pairs = zip(output, reference, strict=False)
    agreeing = sum(shape(verse) == shape(expected) for verse, expected in pairs)
    return Overlap(agreeing, len(output), len(reference))


def rhyme_overlap(output: Verses, reference: Verses) -> Overlap:
    """Count the pairs of verses that rhyme, or in Chinese the verses that have the main rhyme."""
    size = 1 if any(map(is_chinese, end_words(reference))) else 2

    def rhyming_verses(verses: Verses) -> set[tuple[int, ...]]:
        """Return each combination of `size` verse numbers that share a rhyme."""
        groups = group_by_rhyme(end_words(verses))
        return {numbers for group in groups for numbers in combinations(group, size)}

    in_output = rhyming_verses(output)
    in_reference = rhyming_verses(reference)
    return Overlap(len(in_output & in_reference), len(in_output), len(in_reference))


def f1(
    name: str,
    overlap: Callable[[Verses, Verses], Overlap],
    outputs: Sequence[Verses],
    references: Sequence[Verses],
) -> dict[str, float]:
    """Return `NAME_f1_macro` and `NAME_f1_micro`, from the `overlap` of each pair of poems.

    Macro is from the poems' mean precision and recall, and micro from their pooled counts. A poem
    does not count if neither it nor its reference has anything to agree on.
    """
    counts = np.array(list(map(overlap, outputs, references)), float).reshape(-1, 3)
    counts = counts[counts.any(1)]
    return {
        f"{name}_f1_macro": _f1_of_means(counts),
        f"{name}_f1_micro": _f1_of_means(counts.sum(0, keepdims=True)),
    }


def _f1_of_means(counts: NDArray[np.float64]) -> float:
    """Return the F1 of the mean precision and recall of `[rows, 3]` `Overlap` counts."""
    precision, recall = (counts[:, :1] / counts[:, 1:].clip(1)).sum(0) / max(1, len(counts))
    return float(2 * precision * recall / (precision + recall or 1))


def distinct(outputs: Sequence[Verses]) -> dict[str, float]:
    """Return the share of words, and of bigrams within a verse, that are distinct.

    Macro is the mean over poems, and micro pools them. Punctuation is left out.
    """
    poems = [
        [[piece for piece in verse if not is_punctuation(piece)] for verse in verses]
        for verses in outputs
    ]
    scores = {}
    for size, ngrams_of in ((1, zip), (2, pairwise)):
        by_poem = [[ngram for verse in verses for ngram in ngrams_of(verse)] for verses in poems]
        pooled = list(chain.from_iterable(by_poem))
        scores[f"distinct{size}_macro"] = _mean_distinct_share(by_poem)
        scores[f"distinct{size}_micro"] = _mean_distinct_share([pooled])
    return scores


def _mean_distinct_share(lists: Sequence[Sequence[tuple[str, ...]]]) -> float:
    """Return the mean, over the lists that have any n-grams, of the share that are distinct."""
    shares = [len(set(ngrams)) / len(ngrams) for ngrams in lists if ngrams]
    return sum(shares) / max(1, len(shares))

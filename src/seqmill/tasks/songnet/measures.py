"""How well poems keep the form and rhyme of their references, and how varied they are."""

from collections.abc import Callable, Sequence
from itertools import combinations, pairwise

import numpy as np

from seqmill.tasks.songnet.reading import is_mark
from seqmill.tasks.songnet.rhymes import end_words, is_chinese, rhyming
from seqmill.tasks.songnet.templates import Verses

Overlap = tuple[int, int, int]  # What agrees, what the output has, and what the reference has.
NAMES = [
    f"{name}_{how}"
    for name in ("format_f1", "rhyme_f1", "distinct1", "distinct2")
    for how in ("macro", "micro")
]


def format_overlap(output: Verses, reference: Verses) -> Overlap:
    """A verse agrees with the one in its place if their lengths and their punctuation do."""

    def shape(verse: list[str]) -> tuple[int, list[str]]:
        return len(verse), [*filter(is_mark, verse)]

    agreeing = sum(shape(a) == shape(b) for a, b in zip(output, reference, strict=False))
    return agreeing, len(output), len(reference)


def rhyme_overlap(output: Verses, reference: Verses) -> Overlap:
    """In Chinese, of the verses that have the poem's main rhyme; else of the pairs that rhyme."""
    size = 1 if any(map(is_chinese, end_words(reference))) else 2
    ours, theirs = (
        {x for group in rhyming(end_words(verses)) for x in combinations(group, size)}
        for verses in (output, reference)
    )
    return len(ours & theirs), len(ours), len(theirs)


def f1(
    name: str,
    overlap: Callable[[Verses, Verses], Overlap],
    outputs: Sequence[Verses],
    references: Sequence[Verses],
) -> dict[str, float]:
    """Macro is from the poems' mean precision and recall, and micro from their pooled counts.

    A poem does not count if neither it nor its reference has anything to agree on.
    """
    table = np.array([*map(overlap, outputs, references)], float).reshape(-1, 3)
    table = table[table.any(1)]
    scores = {}
    for how, rows in (("macro", table), ("micro", table.sum(0, keepdims=True))):
        precision, recall = (rows[:, :1] / rows[:, 1:].clip(1)).sum(0) / max(1, len(rows))
        scores[f"{name}_f1_{how}"] = float(2 * precision * recall / (precision + recall or 1))
    return scores


def distinct(outputs: Sequence[Verses]) -> dict[str, float]:
    """Different n-grams over all n-grams, without punctuation: a poem's mean, and pooled."""
    words = [[[x for x in verse if not is_mark(x)] for verse in verses] for verses in outputs]
    scores = {}
    for size, grams_of in ((1, zip), (2, pairwise)):
        each = [[gram for verse in verses for gram in grams_of(verse)] for verses in words]
        for how, lists in (("macro", each), ("micro", [[x for own in each for x in own]])):
            shares = [len(set(own)) / len(own) for own in lists if own]
            scores[f"distinct{size}_{how}"] = sum(shares) / max(1, len(shares))
    return scores

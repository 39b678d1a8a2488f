"""Measuring a pair against its corpus: its lengths, its characters and its word alignment."""

import math
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import tokenizers
from tokenizers import models, pre_tokenizers, trainers

from seqmill.data.alignment.model import Floats, WordAlignment, relative_positions
from seqmill.data.sequences import Sequences
from seqmill.tools.clean.characters import CharacterModel, Characters
from seqmill.tools.clean.sample import Pair

# This column of the measures has the evidence of word alignment, in nats for each token.
MEAN_EVIDENCE = 0

_ORDER = 4
_MERGES_BY_ROOT_OF_BYTES = 3  # A larger sample can learn the translations of longer pieces.
_MOST_CACHED_CHARACTERS = 2**20
_VERY_UNLIKELY = -7  # A character with a lower log-probability is out of place.


class Texts(NamedTuple):
    """Some pairs as subwords and as character n-grams, with an entry for each side."""

    tokens: list[Sequences]
    characters: list[Characters]


class Subwords:
    """One BPE vocabulary for both sides, which also divides a script that has no spaces."""

    def __init__(self, pairs: Sequence[Pair]) -> None:
        self._bpe = tokenizers.Tokenizer(models.BPE())
        self._bpe.pre_tokenizer = pre_tokenizers.Whitespace()
        texts = [text.lower() for pair in pairs for text in pair]
        everything = "".join(texts)
        merges = int(_MERGES_BY_ROOT_OF_BYTES * math.sqrt(len(everything.encode())))
        size = len(set(everything)) + merges
        trainer = trainers.BpeTrainer(vocab_size=size, min_frequency=3, show_progress=False)
        self._bpe.train_from_iterator(texts, trainer)
        self.size: int = self._bpe.get_vocab_size()
        self._cache: dict[str, tuple[int, ...]] = {}
        self._cached_characters = 0

    def read(self, pairs: Sequence[Pair]) -> Texts:
        """Return some pairs as they are measured. Subwords have no case, and no unknown letter."""
        sides = [[pair[0] for pair in pairs], [pair[1] for pair in pairs]]
        return Texts(list(map(self._encode, sides)), [Characters(x, _ORDER) for x in sides])

    def _encode(self, texts: Sequence[str]) -> Sequences:
        """Return some texts' subwords. Looking words up is several times as fast as encoding."""
        if self._cached_characters > _MOST_CACHED_CHARACTERS:
            self._cache, self._cached_characters = {}, 0
        words = [text.lower().split() for text in texts]
        new = list(set(chain(*words)).difference(self._cache))
        encodings = self._bpe.encode_batch_fast(new)
        self._cache.update(zip(new, (tuple(x.ids) for x in encodings), strict=True))
        self._cached_characters += sum(map(len, new))
        look_up = self._cache.__getitem__
        return Sequences.of([list(chain(*map(look_up, text))) for text in words])


class Norms:
    """What the pairs of a corpus are like."""

    def __init__(self, parts: Sequence[Texts], vocabulary_size: int) -> None:
        sources, targets = (
            Sequences.joined([part.tokens[side] for part in parts]) for side in (0, 1)
        )
        self._alignment = WordAlignment.learn(sources, targets, vocabulary_size)
        self._spelling = [
            CharacterModel.of([part.characters[side] for part in parts]) for side in (0, 1)
        ]

    def measure(self, texts: Texts) -> Floats:
        """Return `[pairs, measures]`, in which no pair's measures depend on another's."""
        evidence = self._alignment.evidence(*texts.tokens)
        columns, totals = [], []
        for side in (0, 1):
            total, *others = _alignment_measures(evidence[side], texts.tokens[side])
            totals.append(total)
            columns += [*others, *_spelling_measures(self._spelling[side], texts.characters[side])]
        source_length, target_length = (text.lengths for text in texts.characters)
        ratio = np.log(target_length / source_length)
        usual_ratio = math.log(self._spelling[1].characters / self._spelling[0].characters)
        length = np.sqrt(source_length * target_length)
        # The ratio of a longer pair's lengths strays less (Gale and Church 1993).
        stray = (ratio - usual_ratio) * np.sqrt(length)
        columns += [np.log(length), ratio, stray, np.abs(stray)]
        tokens = np.maximum(1, texts.tokens[0].lengths() + texts.tokens[1].lengths())
        return np.stack([sum(totals) / tokens, sum(totals), *columns], 1, dtype=np.float32)


def _alignment_measures(evidence: Floats, text: Sequences) -> list[np.ndarray]:
    """Return the total evidence of each text, and how it is spread over its tokens."""
    lengths = text.lengths()
    tokens = np.maximum(lengths, 1)
    owners = np.repeat(np.arange(len(text)), lengths)
    thirds = 3 * owners + (3 * relative_positions(lengths)).astype(int)
    # What a cut has lost lies at the start or the end of the other side, and matches nothing.
    start, middle, end = np.bincount(thirds, evidence, 3 * len(text)).reshape(-1, 3).T
    total = start + middle + end
    matched = np.bincount(owners, evidence > 1, len(text))
    spread = [part / np.sqrt(tokens) for part in (start, middle, end)]
    return [total, *spread, total / tokens, matched / tokens, np.log(tokens)]


def _spelling_measures(model: CharacterModel, text: Characters) -> list[np.ndarray]:
    """Return how likely the characters of each text are, and its way of starting and ending."""
    alone, in_context = model.log_probs(text)
    in_context = np.maximum(in_context, 2 * _VERY_UNLIKELY)
    return [
        np.log(text.means(text.codes == ord(" ")) + 1 / text.lengths),
        text.means(alone),
        text.means(in_context),
        text.means(in_context < _VERY_UNLIKELY),
        in_context[text.ends - text.lengths],
        in_context[text.ends - 1],
    ]

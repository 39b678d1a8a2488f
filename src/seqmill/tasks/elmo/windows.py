"""Sentences as windows. In each direction, every word and one end a sentence is a target once.

The text is cut at sentence ends into passages. The backward direction reads each passage's mirror
image, so a window has as many targets in one direction as in the other.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from seqmill.core.examples import Batch, Examples
from seqmill.data.sampling.batch_sampler import batch_bounds
from seqmill.data.sequences import Ids, spans
from seqmill.data.store import TokenStore
from seqmill.data.tokenizers.words import WordTokenizer
from seqmill.models.elmo import SENTENCE_END, SENTENCE_START, ElmoConfig, Spelling
from seqmill.nn.sampled_softmax import Candidates, Draw
from seqmill.utils import rng

_PASSAGE_TOKENS = 1024
_draw = lru_cache(4)(Draw.of)  # One serves all of an update's micro-batches.


class WindowInputs(NamedTuple):
    words: Tensor  # What the input layer takes, for each distinct word.
    inputs: Tensor  # [2, time, rows]: which of them.
    real: Tensor | None  # [time, rows]: false beyond a row's end; None if none ends early.
    cells: Tensor  # [tokens]: the real ones among time x rows.
    targets: Tensor  # [2, tokens]
    dropout_keys: Tensor | None  # [time x rows]
    candidates: Candidates | None  # For a sampled softmax.


def word_inputs(ids: Ids, lexicon: WordTokenizer, config: ElmoConfig) -> tuple[Tensor, Tensor]:
    """What the input layer takes for each distinct word, and which of them each id is.

    `lexicon` is the model's vocabulary followed by the text's other words, which a character CNN
    reads although the softmax does not know them.
    """
    distinct, which = np.unique(ids, return_inverse=True)
    if config.characters is None:
        words = torch.from_numpy(known(distinct, config))
    else:
        marks: dict[int, Spelling] = {
            WordTokenizer.start: [SENTENCE_START],
            WordTokenizer.eos: [SENTENCE_END],
        }
        pairs = zip(distinct.tolist(), lexicon.pieces(distinct.tolist()), strict=True)
        words = config.characters.spell([marks.get(n) or x.encode() for n, x in pairs])
    return words, torch.from_numpy(which.reshape(ids.shape))


def known(ids: Ids, config: ElmoConfig) -> Ids:
    return np.where(ids < config.vocab_size, ids, WordTokenizer.unk)


class Passages(Examples):
    """For evaluation, each passage is an example, which is read from a state of zero."""

    store: TokenStore

    def __init__(
        self,
        store: TokenStore,
        lexicon: WordTokenizer,
        config: ElmoConfig,
        window: int,
        limit: int | None = None,
    ) -> None:
        (column,), self.digest = store.columns, store.digest
        self.store, self._lexicon, self._config = store, lexicon, config
        bounds = column.ends[batch_bounds(column.lengths()[:limit], _PASSAGE_TOKENS, None)]
        # For each example, its first target, and its passage's first and last.
        self._places, self._firsts, self._lasts = bounds[:-1], bounds[:-1], bounds[1:] - 1
        self.sizes = np.diff(bounds).astype(np.int32)
        # No activations are kept, so as many passages can share a pass as windows can in training.
        self.costs = np.minimum(self.sizes, window)

    def batch(self, ids: Ids, key: int | None) -> Batch:
        inputs = self._inputs(ids, key)
        return Batch(inputs, dict.fromkeys(("loss", "forward", "backward"), len(inputs.cells)))

    def row(self, index: int) -> int:
        return int(self.store.columns[0].ends.searchsorted(self._places[index], "right")) - 1

    def _inputs(self, ids: Ids, key: int | None) -> WindowInputs:
        tokens, lengths = self.store.columns[0].tokens, self.sizes[ids]
        time = np.arange(lengths.max())[:, None]
        real, ahead = time < lengths, self._places[ids] + np.minimum(time, lengths - 1)
        behind = self._firsts[ids] + self._lasts[ids] - ahead
        # The stream has an end after each sentence, which also stands for the next one's start.
        # Place -1 is the last of those ends.
        before, onward, after, back = (
            tokens[places].astype(np.int64) for places in (ahead - 1, ahead, behind, behind - 1)
        )
        before, back = (
            np.where(x == WordTokenizer.eos, WordTokenizer.start, x) for x in (before, back)
        )
        words, inputs = word_inputs(np.stack((before, after)), self._lexicon, self._config)
        dropout_keys = None if key is None else rng.mix(key, ids, time).view(np.int64).ravel()
        return WindowInputs(
            words,
            inputs,
            None if real.all() else torch.from_numpy(real),
            torch.from_numpy(np.flatnonzero(real)),
            torch.from_numpy(known(np.stack((onward[real], back[real])), self._config)),
            None if dropout_keys is None else torch.from_numpy(dropout_keys),
            None,
        )


class Windows(Passages):
    """For training, a passage is a run of windows, which follow one another along a lane."""

    def __init__(
        self,
        store: TokenStore,
        lexicon: WordTokenizer,
        config: ElmoConfig,
        window: int,
        samples: int,
    ) -> None:
        super().__init__(store, lexicon, config, window)
        counts, self._samples = -(-self.sizes.astype(np.int64) // window), samples
        self.runs = np.cumsum([0, *counts])
        self._firsts, self._lasts = (np.repeat(x, counts) for x in (self._firsts, self._lasts))
        self._places = self._firsts + window * spans(np.zeros_like(counts), counts)
        self.sizes = self.costs = np.minimum(self._lasts + 1 - self._places, window).astype(
            np.int32
        )

    def batch(self, ids: Ids, key: int | None) -> Batch:
        if not self._samples or key is None:
            return super().batch(ids, key)
        inputs, draw = self._inputs(ids, key), _draw(self._samples, self._config.vocab_size, key)
        candidates = draw.candidates(inputs.targets.numpy().ravel())
        return Batch(inputs._replace(candidates=candidates), {"loss": len(inputs.cells)})

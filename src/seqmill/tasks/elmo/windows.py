"""Sentences as examples. In each direction, every word and sentence boundary is a target once.

The text is cut at sentence ends into passages. The backward direction reads each passage's mirror
image, so a window has as many targets in one direction as in the other.

A lexicon is the model's vocabulary followed by the text's other words, which a character CNN reads
although the softmax does not know them.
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
from seqmill.models.elmo import SENTENCE_END, SENTENCE_START, ElmoConfig, Spelling, WordGrid
from seqmill.nn.sampled_softmax import Candidates, NegativeSamples
from seqmill.utils import rng

_PASSAGE_TOKENS = 1024
_SPECIAL_SPELLINGS: dict[int, Spelling] = {
    WordTokenizer.start: [SENTENCE_START],
    WordTokenizer.eos: [SENTENCE_END],
}
_draw_negatives = lru_cache(4)(
    NegativeSamples.of
)  # One draw serves all of an update's micro-batches.


class WindowInputs(NamedTuple):
    """What a biLM reads in one batch, and what it is to predict."""

    grid: WordGrid
    cells: Tensor  # [tokens]: the indices of the real tokens in the flattened [time, rows] grid
    targets: Tensor  # [2, tokens]: the next token in each direction
    candidates: Candidates | None = None  # These are set if the softmax is sampled.


def build_grid(ids: Ids, lexicon: WordTokenizer, config: ElmoConfig) -> WordGrid:
    """Turn `[2, time, rows]` ids of a lexicon into a biLM's input, which lists each word once."""
    distinct, indices = np.unique(ids, return_inverse=True)
    if config.characters is None:
        words = torch.from_numpy(_to_vocabulary_ids(distinct, config))
    else:
        pairs = zip(distinct.tolist(), lexicon.pieces(distinct.tolist()), strict=True)
        spellings = [_SPECIAL_SPELLINGS.get(token) or word.encode() for token, word in pairs]
        words = config.characters.spell(spellings)
    return WordGrid(words, torch.from_numpy(indices.reshape(ids.shape)))


def _to_vocabulary_ids(ids: Ids, config: ElmoConfig) -> Ids:
    """Replace the ids of a lexicon that the model's vocabulary lacks with the unknown token's."""
    return np.where(ids < config.vocab_size, ids, WordTokenizer.unk)


class Passages(Examples):
    """The examples of evaluation, each a whole passage that is read from a state of zeros."""

    store: TokenStore

    def __init__(
        self,
        store: TokenStore,
        lexicon: WordTokenizer,
        config: ElmoConfig,
        window: int,
        limit: int | None = None,
    ) -> None:
        """Take the first `limit` sentences. `window` is the length of a training example."""
        self.store = store
        self.digest = store.digest
        self._lexicon = lexicon
        self._config = config
        (column,) = store.columns
        bounds = column.ends[batch_bounds(column.lengths()[:limit], _PASSAGE_TOKENS, None)]
        # These index the corpus's tokens: each example's first target, and its passage's first and
        # last.
        self._first_targets = bounds[:-1]
        self._passage_firsts = bounds[:-1]
        self._passage_lasts = bounds[1:] - 1
        self.sizes = np.diff(bounds).astype(np.int32)
        # No activations are kept, so as many passages can share a pass as windows can in training.
        self.costs = np.minimum(self.sizes, window)

    def batch(self, ids: Ids, key: int | None) -> Batch:
        """Gather these passages, and count their tokens for the loss in each direction."""
        inputs = self._gather(ids, key)
        return Batch(inputs, dict.fromkeys(("loss", "forward", "backward"), len(inputs.cells)))

    def row(self, index: int) -> int:
        """Return the row of `store` in which an example begins."""
        return int(self.store.columns[0].ends.searchsorted(self._first_targets[index], "right")) - 1

    def _gather(self, ids: Ids, key: int | None) -> WindowInputs:
        """Lay these examples side by side, with the inputs and targets of both directions."""
        lengths = self.sizes[ids]
        time = np.arange(lengths.max())[:, None]
        real = time < lengths
        # These [time, rows] indices are of the forward targets, and of their mirror images.
        indices = self._first_targets[ids] + np.minimum(time, lengths - 1)
        mirrored = self._passage_firsts[ids] + self._passage_lasts[ids] - indices
        tokens = self.store.columns[0].tokens
        forward_inputs = self._tokens_before(indices)
        forward_targets = tokens[indices].astype(np.int64)
        backward_inputs = tokens[mirrored].astype(np.int64)
        backward_targets = self._tokens_before(mirrored)

        grid = build_grid(np.stack((forward_inputs, backward_inputs)), self._lexicon, self._config)
        if not real.all():
            grid = grid._replace(real=torch.from_numpy(real))
        if key is not None:
            dropout_keys = rng.mix(key, ids, time).view(np.int64)
            grid = grid._replace(dropout_keys=torch.from_numpy(dropout_keys))
        targets = np.stack((forward_targets[real], backward_targets[real]))
        return WindowInputs(
            grid,
            cells=torch.from_numpy(np.flatnonzero(real)),
            targets=torch.from_numpy(_to_vocabulary_ids(targets, self._config)),
        )

    def _tokens_before(self, indices: Ids) -> Ids:
        """Return the corpus's token before each index, or the start token if a sentence begins."""
        # The EOS token after each sentence stands for the next one's start. Index -1 is one too.
        tokens = self.store.columns[0].tokens[indices - 1].astype(np.int64)
        return np.where(tokens == WordTokenizer.eos, WordTokenizer.start, tokens)


class Windows(Passages):
    """The examples of training. A passage's windows follow one another in one BPTT stream."""

    def __init__(
        self,
        store: TokenStore,
        lexicon: WordTokenizer,
        config: ElmoConfig,
        window: int,
        samples: int,
    ) -> None:
        """Cut passages into `window` tokens. With no negative `samples`, the softmax is full."""
        super().__init__(store, lexicon, config, window)
        self._samples = samples
        windows_per_passage = -(-self.sizes.astype(np.int64) // window)
        self.runs = np.cumsum([0, *windows_per_passage])
        self._passage_firsts = np.repeat(self._passage_firsts, windows_per_passage)
        self._passage_lasts = np.repeat(self._passage_lasts, windows_per_passage)
        numbers = spans(np.zeros_like(windows_per_passage), windows_per_passage)
        self._first_targets = self._passage_firsts + window * numbers
        targets_left = self._passage_lasts + 1 - self._first_targets
        self.sizes = self.costs = np.minimum(targets_left, window).astype(np.int32)

    def batch(self, ids: Ids, key: int | None) -> Batch:
        """Gather these windows, with the sampled softmax's candidates when training with one."""
        if not self._samples or key is None:
            return super().batch(ids, key)
        inputs = self._gather(ids, key)
        negatives = _draw_negatives(self._samples, self._config.vocab_size, key)
        candidates = negatives.candidates(inputs.targets.numpy().ravel())
        return Batch(inputs._replace(candidates=candidates), {"loss": len(inputs.cells)})

"""A biLM's vectors for lines of text."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from seqmill.core.pooling import Embedded, EmbeddingOptions
from seqmill.core.results import Prompt
from seqmill.data.sampling.batch_sampler import make_micro_batches
from seqmill.data.tokenizers.words import WordTokenizer
from seqmill.models.elmo import BiLm
from seqmill.tasks.elmo.windows import word_inputs
from seqmill.utils.hardware import Hardware

_BATCH_TOKENS = 2048


class Reader:
    """An `Embedder`. A layer is its two directions side by side; layer 0 is the input, twice."""

    def __init__(
        self, model: BiLm, vocabulary: WordTokenizer, pooling: EmbeddingOptions, hardware: Hardware
    ) -> None:
        self._model, self._vocabulary = model, vocabulary
        self._pooling, self._hardware = pooling, hardware
        self._state = torch.zeros(1, model.config.state_width, device=hardware.device)

    def __call__(self, prompts: Sequence[Prompt]) -> list[Embedded]:
        lines = [self._vocabulary.split(prompt.source) for prompt in prompts]
        lexicon = WordTokenizer(self._vocabulary.reserved, (), self._vocabulary.unit)
        if self._model.config.characters:
            lexicon = lexicon.adding(word for line in lines for word in line)
        else:
            lexicon = self._vocabulary
        ids, lengths = np.arange(len(lines)), np.array([len(line) + 2 for line in lines])
        found: dict[int, Embedded] = {}
        for batch in (
            ids[:, None] if self._pooling.carry else make_micro_batches(ids, lengths, _BATCH_TOKENS)
        ):
            layers = self._layers([lexicon.ids(lines[n]) for n in batch], lexicon)
            each = self._pooling.apply(layers, (lengths[batch] - 2).tolist())
            found |= {n: Embedded(lines[n], x) for n, x in zip(batch.tolist(), each, strict=True)}
        return [found[n] for n in range(len(lines))]

    def _layers(self, sentences: list[list[int]], lexicon: WordTokenizer) -> list[Tensor]:
        """Each layer's `[words, 2 x width]`, without the sentences' markers."""
        lengths = np.array([*map(len, sentences)])
        grid = np.full((2, lengths.max() + 2, len(sentences)), WordTokenizer.eos)
        for row, ids in enumerate(sentences):
            marked = [WordTokenizer.start, *ids, WordTokenizer.eos]
            grid[:, : len(marked), row] = marked, marked[::-1]
        rows, times = np.nonzero(np.arange(lengths.max()) < lengths[:, None])
        picks = [
            torch.from_numpy(x * len(sentences) + rows) for x in (times + 1, lengths[rows] - times)
        ]
        (words, inputs), picks = self._hardware.to_device(
            (word_inputs(grid, lexicon, self._model.config), picks)
        )
        halves, states = [], list(self._state.expand(len(sentences), -1).chunk(2, 1))
        vectors = self._model.embedding(words)[inputs]
        for side, direction in enumerate(self._model.directions):
            layers, states[side] = direction(vectors[side], states[side], None)
            halves.append([x.flatten(0, 1)[picks[side]].float() for x in (vectors[side], *layers)])
        if self._pooling.carry and lengths.any():
            self._state = torch.cat(states, 1)
        return [torch.cat(pair, 1) for pair in zip(*halves, strict=True)]

"""ELMo's bidirectional language model (Peters et al. 2018).

The two directions share the input layer and the softmax, and have LSTMs of their own.
"""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict, Field
from torch import Tensor, nn

from seqmill.nn.dropout import Dropout, seed_dropout
from seqmill.nn.logits import as_output
from seqmill.nn.lstm import ProjectedLstm
from seqmill.utils import limits, rng
from seqmill.utils.numbers import (
    Layers,
    LayersOrZero,
    MagnitudeOrZero,
    Probability,
    RowsOrZero,
    Size,
    Whole,
)

# The characters are the 256 bytes of UTF-8, and then these five.
SENTENCE_START = 256
SENTENCE_END = 257
_WORD_START = 258
_WORD_END = 259
_PADDING = 260
CHARACTERS = 261  # The size of the table of character embeddings.
_HIGHWAY_GATE_BIAS = -2.0  # A new highway layer mostly passes its input through.
Spelling = bytes | Sequence[int]  # A word as character ids.


class CharacterConfig(BaseModel):
    """The architecture of the character CNN."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    width: Size = 16  # The size of a character's embedding.
    # Each pair is a kernel size, and the number of filters that have it.
    filters: list[tuple[Size, Size]] = Field(min_length=1, max_length=limits.LAYERS)
    highways: LayersOrZero
    activation: Literal["relu", "tanh"] = "relu"
    # The most characters, with the word's start and end.
    word_length: Whole = Field(50, ge=3, le=limits.WORD_CHARACTERS)

    def spell(self, words: Sequence[Spelling]) -> Tensor:
        """Return `[words, characters]` ids, with only as much padding as can make a difference."""
        words = [word[: self.word_length - 2] for word in words]
        lengths = np.array([len(word) for word in words])
        widest_kernel = max(kernel for kernel, _ in self.filters)
        positions = np.arange(min(self.word_length, lengths.max() + 2 + widest_kernel))
        ids = np.where(positions == lengths[:, None] + 1, _WORD_END, _PADDING)
        ids[:, 0] = _WORD_START
        is_inside = (positions > 0) & (positions <= lengths[:, None])
        ids[is_inside] = [character for word in words for character in word]
        return torch.from_numpy(ids)


class ElmoConfig(BaseModel):
    """The architecture of a biLM. Stored models rely on the defaults: never change one."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    vocab_size: RowsOrZero  # This is 0 for the published weights, which have no softmax.
    characters: CharacterConfig | None  # Without a character CNN, each word has an embedding.
    layers: Layers
    width: Size
    cell: Size
    cell_clip: MagnitudeOrZero = 3.0
    output_clip: MagnitudeOrZero = 3.0
    skips: bool = True
    dropout: Probability = 0.0

    @property
    def state_width(self) -> int:
        """The number of values in one row's recurrent state, over both directions."""
        return 2 * self.layers * (self.cell + self.width)


class WordGrid(NamedTuple):
    """The input of a biLM: rows of words side by side, in each direction's order of reading."""

    # [distinct words, characters] for a character CNN, or else [distinct words] token ids
    words: Tensor
    indices: Tensor  # [2, time, rows]: which of those words each direction reads
    real: Tensor | None = None  # [time, rows]: false beyond a row's end, where its state stays
    dropout_keys: Tensor | None = None  # [time, rows]: None turns dropout off

    def split(self, steps: int) -> list["WordGrid"]:
        """Cut the grid along time, into grids of at most this many steps."""
        return [
            WordGrid(
                self.words,
                self.indices[:, start : start + steps],
                None if self.real is None else self.real[start : start + steps],
                None if self.dropout_keys is None else self.dropout_keys[start : start + steps],
            )
            for start in range(0, self.indices.shape[1], steps)
        ]


class BiLmOutput(NamedTuple):
    """The result of a biLM's forward pass."""

    layers: list[Tensor]  # Each is [2, time, rows, width], and the last is the top LSTM's.
    state: Tensor  # [rows, state_width]: the recurrent state after the last step


class Highway(nn.Module):
    """A highway layer (Srivastava et al. 2015), whose gate mixes its input and a transform."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.gate = nn.Linear(width, width)
        self.transform = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        """Map `[words, width]` vectors to new ones of that shape."""
        gate = self.gate(x).sigmoid()
        return gate * self.transform(x).relu() + (1 - gate) * x


class CharacterCnn(nn.Module):
    """The input layer that builds a word's vector from its characters."""

    def __init__(self, config: CharacterConfig, width: int) -> None:
        super().__init__()
        features = sum(count for _, count in config.filters)
        self.characters = nn.Embedding(CHARACTERS, config.width)
        self.filters = nn.ModuleList(
            nn.Conv1d(config.width, count, kernel) for kernel, count in config.filters
        )
        self.highways = nn.Sequential(*(Highway(features) for _ in range(config.highways)))
        self.projection = nn.Linear(features, width) if features != width else nn.Identity()
        self._activation = getattr(torch, config.activation)

    def forward(self, spellings: Tensor) -> Tensor:
        """Turn `[words, characters]` ids into `[words, width]` vectors."""
        x = self.characters(spellings).mT
        pooled = torch.cat([convolution(x).max(2).values for convolution in self.filters], 1)
        return self.projection(self.highways(self._activation(pooled)))


class Direction(nn.Module):
    """The stack of LSTMs that reads in one direction."""

    def __init__(self, config: ElmoConfig) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(
            ProjectedLstm(config.width, config.cell, config.cell_clip, config.output_clip)
            for _ in range(config.layers)
        )
        self.dropouts = nn.ModuleList(Dropout(config.dropout) for _ in range(config.layers + 1))
        self._skips = config.skips

    def forward(
        self, x: Tensor, state: Tensor, real: Tensor | None, dropout_keys: Tensor | None
    ) -> tuple[list[Tensor], Tensor]:
        """Read `[time, rows, width]` vectors, and return each LSTM's output and the new state.

        `real` and `dropout_keys` are those of a `WordGrid`.
        """
        flat_keys = None if dropout_keys is None else dropout_keys.flatten()

        def dropout(site: int, x: Tensor) -> Tensor:
            """Apply the dropout of one site to `[time, rows, width]` vectors."""
            return self.dropouts[site](x.flatten(0, 1), flat_keys).view_as(x)

        states = list(state.chunk(len(self.blocks), 1))
        layers = []
        x = dropout(0, x)
        for number, block in enumerate(self.blocks):
            output, states[number] = block(x, states[number], real)
            has_skip = self._skips and number > 0
            x = dropout(number + 1, output + x if has_skip else output)
            layers.append(x)
        return layers, torch.cat(states, 1)


class BiLm(nn.Module):
    """A forward and a backward LSTM language model. The task applies `softmax` to the top layer."""

    def __init__(self, config: ElmoConfig) -> None:
        super().__init__()
        self.config = config
        self.embedding = _build_input_layer(config)
        self.directions = nn.ModuleList(Direction(config) for _ in ("forward", "backward"))
        if config.vocab_size:
            self.softmax = nn.Linear(config.width, config.vocab_size)
            as_output(self.softmax)
        seed_dropout(self)

    def forward(
        self,
        grid: WordGrid,
        state: Tensor | None = None,
        *,
        all_layers: bool = False,
        steps_at_once: int | None = None,
    ) -> BiLmOutput:
        """Read a grid in both directions, from a `[rows, state_width]` state or else from zeros.

        The output has the top layer alone, or with `all_layers` the input layer and every LSTM.
        Without gradients, `steps_at_once` bounds the memory that long rows take.
        """
        if state is None:
            rows = grid.indices.shape[2]
            state = next(self.parameters()).new_zeros(rows, self.config.state_width)
        word_vectors = self.embedding(grid.words)
        if steps_at_once is None:
            return self._read_steps(grid, word_vectors, state, all_layers)
        layers_by_chunk = []
        for chunk in grid.split(steps_at_once):
            layers, state = self._read_steps(chunk, word_vectors, state, all_layers)
            layers_by_chunk.append(layers)
        return BiLmOutput([torch.cat(x, 1) for x in zip(*layers_by_chunk, strict=True)], state)

    @torch.no_grad()
    def initialise(self, seed: int) -> None:
        """Draw the weights at bilm-tf's scales, each from the seed and its own name."""
        for name, module in self.named_modules():
            generator = torch.Generator().manual_seed(rng.key(seed, "init", name))
            if isinstance(module, nn.Embedding):
                module.weight.uniform_(-1, 1, generator=generator)
            elif isinstance(module, nn.Linear | nn.Conv1d):
                if ".blocks." in name:
                    nn.init.xavier_uniform_(module.weight, generator=generator)
                else:
                    module.weight.normal_(0, module.weight[0].numel() ** -0.5, generator=generator)
                if module.bias is not None:
                    module.bias.fill_(_HIGHWAY_GATE_BIAS if name.endswith(".gate") else 0)
        if size := self.config.vocab_size:
            # Ids go by frequency, so the softmax can start at Zipf's law.
            zipf = (1 / torch.arange(1, size + 1)).log1p() / math.log1p(size)
            self.softmax.bias.copy_(zipf.log())

    def _read_steps(
        self, grid: WordGrid, word_vectors: Tensor, state: Tensor, all_layers: bool
    ) -> BiLmOutput:
        """Run both directions over a grid, given the `[distinct words, width]` input vectors."""
        inputs = nn.functional.embedding(grid.indices, word_vectors)
        layers_by_direction = []
        new_states = []
        for direction, x, half in zip(self.directions, inputs, state.chunk(2, 1), strict=True):
            layers, new_state = direction(x, half, grid.real, grid.dropout_keys)
            layers_by_direction.append([x, *layers] if all_layers else layers[-1:])
            new_states.append(new_state)
        stacked = [torch.stack(pair) for pair in zip(*layers_by_direction, strict=True)]
        return BiLmOutput(stacked, torch.cat(new_states, 1))


def _build_input_layer(config: ElmoConfig) -> nn.Module:
    """Build the character CNN, or else a table of word embeddings."""
    if config.characters is None:
        return nn.Embedding(config.vocab_size, config.width)
    return CharacterCnn(config.characters, config.width)

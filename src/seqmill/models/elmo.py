"""ELMo's bidirectional language model (Peters et al. 2018).

The two directions share the input layer and the softmax, and have LSTMs of their own.
"""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor, nn

from seqmill.nn.dropout import Dropout, name_sites
from seqmill.nn.logits import as_output
from seqmill.nn.lstm import ProjectedLstm
from seqmill.utils import rng

# The characters are UTF-8 bytes, and then these.
SENTENCE_START, SENTENCE_END, _WORD_START, _WORD_END, _PADDING = range(256, 261)
CHARACTERS = 261
_CARRY_BIAS = -2.0
Spelling = bytes | Sequence[int]


class CharacterConfig(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    width: PositiveInt = 16
    filters: list[tuple[PositiveInt, PositiveInt]] = Field(min_length=1)  # Spans, with counts.
    highways: NonNegativeInt
    activation: Literal["relu", "tanh"] = "relu"
    word_length: int = Field(50, ge=3)  # With the word's start and end.

    def spell(self, words: Sequence[Spelling]) -> Tensor:
        """`[words, places]`. Only as much padding is kept as can make a difference."""
        words = [word[: self.word_length - 2] for word in words]
        lengths = np.array([*map(len, words)])
        widest = max(span for span, _ in self.filters)
        places = np.arange(min(self.word_length, lengths.max() + 2 + widest))
        grid = np.where(places == lengths[:, None] + 1, _WORD_END, _PADDING)
        grid[:, 0] = _WORD_START
        grid[(places > 0) & (places <= lengths[:, None])] = [x for word in words for x in word]
        return torch.from_numpy(grid)


class ElmoConfig(BaseModel):
    """Stored models rely on the defaults: never change one."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    vocab_size: NonNegativeInt  # Published weights have no softmax, and so 0.
    characters: CharacterConfig | None  # Without them, each word has an embedding.
    layers: PositiveInt
    width: PositiveInt
    cell: PositiveInt
    cell_clip: NonNegativeFloat = 3.0
    output_clip: NonNegativeFloat = 3.0
    skips: bool = True
    dropout: float = 0.0

    @property
    def state_width(self) -> int:
        """Of one row, in both directions."""
        return 2 * self.layers * (self.cell + self.width)


class Highway(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gate, self.transform = nn.Linear(width, width), nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        gate = self.gate(x).sigmoid()
        return gate * self.transform(x).relu() + (1 - gate) * x


class CharacterCnn(nn.Module):
    """From `[words, places]` to `[words, width]`."""

    def __init__(self, config: CharacterConfig, width: int) -> None:
        super().__init__()
        features = sum(count for _, count in config.filters)
        self.characters = nn.Embedding(CHARACTERS, config.width)
        self.filters = nn.ModuleList(nn.Conv1d(config.width, n, span) for span, n in config.filters)
        self.highways = nn.Sequential(*(Highway(features) for _ in range(config.highways)))
        self.projection = nn.Linear(features, width) if features != width else nn.Identity()
        self._activation = getattr(torch, config.activation)

    def forward(self, spelt: Tensor) -> Tensor:
        x = self.characters(spelt).mT
        pooled = torch.cat([layer(x).max(2).values for layer in self.filters], 1)
        return self.projection(self.highways(self._activation(pooled)))


class Direction(nn.Module):
    def __init__(self, config: ElmoConfig) -> None:
        super().__init__()
        shape = config.width, config.cell, config.cell_clip, config.output_clip
        self.blocks = nn.ModuleList(ProjectedLstm(*shape) for _ in range(config.layers))
        self.dropouts = nn.ModuleList(Dropout(config.dropout) for _ in range(config.layers + 1))
        self._skips = config.skips

    def forward(
        self, x: Tensor, state: Tensor, real: Tensor | None, dropout_keys: Tensor | None = None
    ) -> tuple[list[Tensor], Tensor]:
        """Each layer's `[time, rows, width]`, and the new state. `noise` is `[time x rows]`."""

        def dropped(site: int, x: Tensor) -> Tensor:
            return self.dropouts[site](x.flatten(0, 1), dropout_keys).view_as(x)

        layers, states, x = [], list(state.chunk(len(self.blocks), 1)), dropped(0, x)
        for number, block in enumerate(self.blocks):
            output, states[number] = block(x, states[number], real)
            x = dropped(number + 1, output + x if self._skips and number else output)
            layers.append(x)
        return layers, torch.cat(states, 1)


class BiLm(nn.Module):
    def __init__(self, config: ElmoConfig) -> None:
        super().__init__()
        self.config, self.embedding = config, _input_layer(config)
        self.directions = nn.ModuleList(Direction(config) for _ in ("forward", "backward"))
        if config.vocab_size:
            self.softmax = as_output(nn.Linear(config.width, config.vocab_size))
        name_sites(self)

    @torch.no_grad()
    def initialise(self, seed: int) -> None:
        """bilm-tf's scales. The softmax starts at Zipf's law, since ids go by frequency."""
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
                    module.bias.fill_(_CARRY_BIAS if name.endswith(".gate") else 0)
        if size := self.config.vocab_size:
            zipf = (1 / torch.arange(1, size + 1)).log1p() / math.log1p(size)
            self.get_parameter("softmax.bias").copy_(zipf.log())


def _input_layer(config: ElmoConfig) -> nn.Module:
    if config.characters is None:
        return nn.Embedding(config.vocab_size, config.width)
    return CharacterCnn(config.characters, config.width)

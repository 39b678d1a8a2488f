"""The conditional masked language model of Mask-Predict (Ghazvininejad et al. 2019)."""

import torch
from torch import Tensor, nn

from seqmill.models.config import TransformerConfig
from seqmill.models.transformer import Transformer
from seqmill.nn.layout import Layout
from seqmill.nn.logits import as_output
from seqmill.nn.packed import Memory, PackedAttention

MASK = -1  # No token of the vocabulary, so that a real unknown is never taken for one.
OFFSETS = 256  # The classes of a target's length less its source's, around the middle one.


class MaskedDecoder(Transformer):
    causal = False

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__(config)
        self.mask, self.length = nn.Embedding(1, config.width), nn.Linear(config.width, OFFSETS)
        as_output(self.length)

    def embed(self, canvas: Tensor) -> Tensor:
        return torch.where(canvas[:, None] == MASK, self.mask.weight, self.embedding(canvas.relu()))

    def fill(self, canvas: Tensor, layout: Layout, memory: Memory, rows: Tensor) -> Tensor:
        """`[rows, width]`: the states from which those places are predicted."""
        return self.decoder(self.embed(canvas), PackedAttention(layout, memory), rows)

    def offsets(self, memory: Memory) -> Tensor:
        """`[sequences, OFFSETS]` logits, from the mean of the encoder's states."""
        real = memory.layout.real[:, :, None]
        return self.length((memory.layout.pad(memory.states) * real).sum(1) / real.sum(1))

"""An encoder with BERT's heads: masked tokens, and whether one text follows another."""

import torch
from torch import Tensor, nn

from seqmill.models.config import TransformerConfig
from seqmill.models.transformer import Transformer, norm_of
from seqmill.nn.blocks import ACTIVATIONS
from seqmill.nn.layout import Layout
from seqmill.nn.logits import as_output
from seqmill.nn.packed import PackedAttention
from seqmill.nn.positions import Sinusoids


class Encoder(Transformer):
    def read(self, tokens: Tensor, layout: Layout, rows: Tensor) -> Tensor:
        """`[rows, width]`: the final states of some tokens."""
        return self.encoder(self.embedding(tokens), PackedAttention(layout), rows)

    def layers(self, tokens: Tensor, layout: Layout) -> list[Tensor]:
        """`[tokens, width]` for the embeddings, and after each block."""
        return list(self.encoder.layers(self.embedding(tokens), PackedAttention(layout)))

    @torch.no_grad()
    def initialise(self, seed: int, zero_branches: bool) -> None:
        """Learned positions start as sinusoids.

        From random ones, a model predicts little but token frequencies until it has found out
        which positions are neighbours.
        """
        super().initialise(seed, zero_branches)
        config, table = self.config, self.encoder.positions
        if isinstance(table, nn.Embedding):
            waves = Sinusoids(config.width, "marian")(torch.arange(config.max_length))
            table.weight.copy_(waves * (2 / config.width) ** 0.5)
        if self.encoder.segments is not None:
            self.encoder.segments.weight.mul_(0.25)


class MaskedLm(Encoder):
    """The head for masked tokens exists if `config.output_bias` does."""

    def __init__(self, config: TransformerConfig, next_sentence: bool) -> None:
        super().__init__(config)
        self.heads = nn.ModuleDict()
        if config.output_bias:
            self.heads["dense"] = nn.Linear(config.width, config.width)
            self.heads["norm"] = norm_of(config)
        if next_sentence:
            self.heads["pooler"] = nn.Linear(config.width, config.width)
            self.heads["next_sentence"] = as_output(nn.Linear(config.width, 2))
        self._activation = ACTIVATIONS[config.activation.replace("swiglu", "gelu")]  # type: ignore[index]

    def guess(self, states: Tensor) -> Tensor:
        """From the states of masked tokens to those that the output matrix takes."""
        return self.heads["norm"](self._activation(self.heads["dense"](states)))

    def next_sentence(self, states: Tensor) -> Tensor:
        """From first tokens' states to `[sequences, 2]` logits: it follows, or it is random."""
        return self.heads["next_sentence"](self.heads["pooler"](states).tanh())

"""MaskGAN's three networks (Fedus et al. 2018).

Each encodes the text with its blanks, and then reads the filled text from left to right. The two
texts are aligned, so the decoder is also given the encoder's state of the place that it is at.
"""

import torch
from torch import Tensor, nn

from seqmill.models.config import TransformerConfig
from seqmill.models.transformer import Transformer
from seqmill.nn.attention import CrossAttention
from seqmill.nn.dropout import name_sites
from seqmill.nn.kv_cache import KVCache
from seqmill.nn.layout import Layout
from seqmill.nn.logits import as_output
from seqmill.nn.packed import PackedAttention


class Infiller(Transformer):
    def read(self, blanked: Tensor, tokens: Tensor, layout: Layout, rows: Tensor | None) -> Tensor:
        """The final states at `rows`, or everywhere. Each has seen `tokens` up to its own place."""
        memory = self.encode(blanked, layout)
        return self.decoder(
            self._inputs(tokens, memory.states), PackedAttention(layout, memory), rows
        )

    def _inputs(self, tokens: Tensor, aligned: Tensor) -> Tensor:
        return self.embedding(tokens) + aligned * self.config.width**-0.5


class Stepper:
    """An `Infiller` that is given its tokens one place at a time, for all sequences at once."""

    def __init__(self, model: Infiller, blanked: Tensor, layout: Layout) -> None:
        memory = model.encode(blanked, layout)
        readers = [layer for layer in model.decoder.modules() if isinstance(layer, CrossAttention)]
        self._model, self._cache = model, KVCache(memory, readers)
        self._aligned = iter(layout.grid(memory.states).unbind(1))

    def step(self, tokens: Tensor, rows: Tensor) -> Tensor:
        """The next place's states, in those sequences."""
        self._cache.advance(len(tokens), tokens.device)
        inputs = self._model._inputs(tokens, next(self._aligned))
        return self._model.decoder(inputs, self._cache, rows)


class Judge(Infiller):
    """It gives one number for each token."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__(config.model_copy(update={"tie_output": True, "output_bias": False}))
        self.verdict = as_output(nn.Linear(config.width, 1))


class Critic(Judge):
    def forward(self, blanked: Tensor, previous: Tensor, layout: Layout, rows: Tensor) -> Tensor:
        return self.verdict(self.read(blanked, previous, layout, rows))[:, 0].float()


class Discriminator(Judge):
    """The ideal one's logit is a sum over the fills so far, of how much likelier each is in real
    text than in the generator's. So this one has such a sum, of each fill's fit to its context."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__(config)
        self.fit = as_output(nn.Linear(config.width, config.width))

    def forward(
        self, blanked: Tensor, previous: Tensor, tokens: Tensor, layout: Layout, blanks: Tensor
    ) -> Tensor:
        states = self.read(blanked, previous, layout, None)
        fits = (self.fit(states) * self.embedding(tokens)).float().sum(1) * blanks
        so_far = (
            layout.grid(fits * self.config.width**-0.5).cumsum(1).flatten()[layout.cell_of_token]
        )
        return so_far + self.verdict(states)[:, 0].float()


class MaskGanModel(nn.Module):
    """Likelihood training has the generator alone."""

    def __init__(self, config: TransformerConfig, adversarial: bool) -> None:
        super().__init__()
        self.config, self.generator = config, Infiller(config)
        if adversarial:
            self.discriminator, self.critic = Discriminator(config), Critic(config)
        name_sites(self)

    @torch.no_grad()
    def initialise(self, seed: int, zero_branches: bool) -> None:
        for number, network in enumerate(self.children()):
            assert isinstance(network, Infiller)
            network.initialise(seed + number, zero_branches)

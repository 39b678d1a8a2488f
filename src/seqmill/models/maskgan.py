"""MaskGAN's three networks (Fedus et al. 2018).

Each encodes the text with its blanks, which is `batch.source`, and then reads the filled text from
left to right, which is `batch.tokens` shifted by one. The two texts are aligned, so the decoder is
also given the encoder's state of the position that it is at.
"""

import torch
from torch import Tensor, nn

from seqmill.models.config import TransformerConfig
from seqmill.models.transformer import Transformer
from seqmill.nn.batch import PackedBatch, PackedSequences
from seqmill.nn.dropout import seed_dropout
from seqmill.nn.kv_cache import KVCache
from seqmill.nn.layered import Activations
from seqmill.nn.logits import as_output
from seqmill.nn.packed import EncoderOutput


class Infiller(Transformer):
    """An encoder-decoder whose source and target have one length. By itself it is the generator."""

    def embed_inputs(self, batch: PackedBatch, encoded: Activations) -> Activations:
        """Return the decoder's inputs for these tokens, followed by the encoder output."""
        return self.decoder_inputs(batch.tokens, encoded[0]), *encoded

    def decoder_inputs(self, tokens: Tensor, aligned: Tensor) -> Tensor:
        """Embed `[tokens]` ids, and add the encoder's `[tokens, width]` states beside them."""
        return self.embedding(tokens) + aligned * self.config.width**-0.5


class InfillerState:
    """An `Infiller` part-way through reading a batch, one position of every sequence at a time."""

    def __init__(self, model: Infiller, blanked: PackedSequences) -> None:
        memory = model.encode(blanked)
        self._model = model
        self._cache = KVCache(model.decoder, memory, blanked.layout.longest)
        self._aligned = iter(blanked.layout.grid(memory.states).unbind(1))

    def step(self, tokens: Tensor, rows: Tensor) -> Tensor:
        """Append `[sequences]` tokens, and return the final states of the sequences in `rows`."""
        vectors = self._model.decoder_inputs(tokens, next(self._aligned))
        return self._cache.step(vectors).index_select(0, rows)


class _ScalarInfiller(Infiller):
    """An `Infiller` whose head gives one number for each token, and no logits."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__(config.model_copy(update={"tie_output": True, "output_bias": False}))
        self.verdict = as_output(nn.Linear(config.width, 1))


class Critic(_ScalarInfiller):
    """The value network, whose estimates are the baseline of the policy gradient."""

    @property
    def head_modules(self) -> list[nn.Module]:
        """The layer that turns each state into a value estimate."""
        return [self.verdict]

    def apply_head(
        self, states: Tensor, batch: PackedBatch, memory: EncoderOutput | None
    ) -> Tensor:
        """Return the `[rows]` expected returns."""
        return self.verdict(states)[:, 0].float()


class Discriminator(_ScalarInfiller):
    """The network that tells real tokens from the generator's.

    The ideal one's logit is a sum over the fills so far, of how much likelier each is in real text
    than in the generator's. So this one has such a sum, of each fill's fit to its context.
    """

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__(config)
        self.fit = as_output(nn.Linear(config.width, config.width))

    @property
    def head_modules(self) -> list[nn.Module]:
        """The modules that judge a token, including the embedding against which it is scored."""
        return [self.verdict, self.fit, self.embedding]

    def apply_head(
        self, states: Tensor, batch: PackedBatch, memory: EncoderOutput | None
    ) -> Tensor:
        """Return the `[tokens]` logits that each of `batch.targets` is real.

        `batch.extra` is `[tokens]`, and true at the blanks.
        """
        layout = batch.layout
        fits = (self.fit(states) * self.embedding(batch.targets)).float().sum(1) * batch.extra
        running_sums = layout.grid(fits * self.config.width**-0.5).cumsum(1)
        return running_sums.flatten()[layout.cell_of_token] + self.verdict(states)[:, 0].float()


class MaskGanModel(nn.Module):
    """The generator, with a discriminator and a critic if it is trained adversarially."""

    def __init__(self, config: TransformerConfig, adversarial: bool) -> None:
        super().__init__()
        self.config = config
        self.generator = Infiller(config)
        if adversarial:
            self.discriminator = Discriminator(config)
            self.critic = Critic(config)
        seed_dropout(self)

    @torch.no_grad()
    def initialise(self, seed: int, zero_branches: bool) -> None:
        """Initialise each network as `Transformer.initialise` does, from a seed of its own."""
        for number, network in enumerate(self.children()):
            assert isinstance(network, Infiller)
            network.initialise(seed + number, zero_branches)

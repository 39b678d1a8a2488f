"""One Transformer that serves as an encoder, a decoder, or both."""

from typing import Literal, Self

import torch
from pydantic import BaseModel, ConfigDict, NonNegativeInt, PositiveInt, model_validator
from torch import Tensor, nn

from seqmill import keys
from seqmill.nn.attention import CrossAttention, Scope, SelfAttention
from seqmill.nn.blocks import Activation, Block, FeedForward, Norm, NormPlace, Residual, make_norm
from seqmill.nn.cache import Cache
from seqmill.nn.dropout import Dropout, name_sites
from seqmill.nn.layout import Layout
from seqmill.nn.logits import projected_log_softmax
from seqmill.nn.packed import Memory, Packed, Watched
from seqmill.nn.positions import Sinusoids

Positions = Literal["sinusoidal", "learned", "rotary"]


class TransformerConfig(BaseModel):
    """The defaults are M2M100's architecture. Stored models rely on them: never change one."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    vocab_size: PositiveInt
    max_length: PositiveInt
    encoder_layers: NonNegativeInt
    decoder_layers: NonNegativeInt
    width: PositiveInt
    heads: PositiveInt
    ffn: PositiveInt
    norm: Norm = "layer"
    norm_place: NormPlace = "pre"
    positions: Positions = "sinusoidal"
    activation: Activation = "relu"
    tie_output: bool = True
    source_vocab_size: PositiveInt | None = None  # Gives the encoder embeddings of its own.
    scale_embedding: bool = True  # By the root of the width.
    embedding_norm: bool = False
    dropout: float = 0.0
    attention_dropout: float = 0.0
    activation_dropout: float = 0.0

    @model_validator(mode="after")
    def _possible(self) -> Self:
        check_heads(self.width, self.heads, self.positions)
        return self


def check_heads(width: int, heads: int, positions: Positions) -> None:
    if width % heads:
        raise ValueError(f"model.width ({width}) must be a multiple of model.heads ({heads})")
    if positions == "rotary" and width // heads % 2:
        raise ValueError(
            f"rotary positions need model.width / model.heads to be even, not {width // heads}"
        )


class Stack(nn.Module):
    """Token vectors to final states, both `[tokens, width]`."""

    def __init__(self, config: TransformerConfig, layers: int, causal: bool, cross: bool) -> None:
        super().__init__()
        self.scale = config.width**0.5 if config.scale_embedding else 1.0
        self.positions: nn.Module | None = None
        if config.positions == "sinusoidal":
            self.positions = Sinusoids(config.width)
        elif config.positions == "learned":
            self.positions = nn.Embedding(config.max_length, config.width)
        normed = config.embedding_norm
        self.embedding_norm = make_norm(config.norm, config.width) if normed else nn.Identity()
        self.dropout = Dropout(config.dropout)
        self.blocks = nn.ModuleList(_block(config, causal, cross) for _ in range(layers))
        pre_norm = config.norm_place == "pre"
        self.norm = make_norm(config.norm, config.width) if pre_norm else nn.Identity()

    def embed(self, vectors: Tensor, scope: Scope) -> Tensor:
        x = vectors * self.scale
        if self.positions is not None:
            x = x + self.positions(scope.positions)
        return self.dropout(self.embedding_norm(x), scope.noise)

    def forward(self, vectors: Tensor, scope: Scope) -> Tensor:
        x = self.embed(vectors, scope)
        for block in self.blocks:
            x = block(x, scope)
        return self.norm(x)


def _block(config: TransformerConfig, causal: bool, cross: bool) -> Block:
    width, heads, dropout = config.width, config.heads, config.attention_dropout
    rotary = config.positions == "rotary"
    layers: dict[str, nn.Module] = {
        "attention": SelfAttention(width, heads, dropout, causal, rotary)
    }
    if cross:
        layers["cross"] = CrossAttention(width, heads, dropout)
    layers["ffn"] = FeedForward(width, config.ffn, config.activation, config.activation_dropout)
    return Block(
        {
            name: Residual(layer, make_norm(config.norm, width), config.norm_place, config.dropout)
            for name, layer in layers.items()
        }
    )


class Transformer(nn.Module):
    """A stack of no layers is left out; the decoder has cross-attention if there is an encoder."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.config = config
        self.embedding = nn.Embedding(config.vocab_size, config.width)
        if config.source_vocab_size:
            self.source_embedding = nn.Embedding(config.source_vocab_size, config.width)
        if config.encoder_layers:
            self.encoder = Stack(config, config.encoder_layers, causal=False, cross=False)
        if config.decoder_layers:
            cross = config.encoder_layers > 0
            self.decoder = Stack(config, config.decoder_layers, causal=True, cross=cross)
        if not config.tie_output:
            self.output = nn.Embedding(config.vocab_size, config.width)
        name_sites(self)

    def embedding_of(self, stack: Stack) -> nn.Embedding:
        own = self.config.source_vocab_size and stack is self.encoder
        return self.source_embedding if own else self.embedding

    @property
    def projection(self) -> nn.Embedding:
        return self.embedding if self.config.tie_output else self.output

    @property
    def output_weight(self) -> Tensor:
        """`[vocabulary, width]`: final states times its transpose are the logits."""
        return self.projection.weight

    def encode(self, tokens: Tensor, layout: Layout) -> Memory:
        return Memory(self.encoder(self.embedding_of(self.encoder)(tokens), Packed(layout)), layout)

    def decode(self, tokens: Tensor, layout: Layout, memory: Memory | None = None) -> Tensor:
        """`[tokens, width]`: the state from which each token's successor is predicted."""
        return self.decoder(self.embedding(tokens), Packed(layout, memory))

    def log_probs(self, states: Tensor) -> Tensor:
        return projected_log_softmax(states, self.output_weight)

    def attention(self, tokens: Tensor, layout: Layout, memory: Memory) -> Tensor:
        """`[sequences, longest, longest source]`: the last layer's, averaged over its heads."""
        scope = Watched(layout, memory)
        self.decoder(self.embedding(tokens), scope)
        return scope.seen[-1]

    def begin(self, memory: Memory | None = None) -> "TransformerDecoding":
        return TransformerDecoding(self, memory)

    @torch.no_grad()
    def initialise(self, seed: int, zero_branches: bool) -> None:
        """Draw each matrix from the seed and its own name.

        With `zero_branches`, every block starts as the identity. Muon learns much faster from
        there and AdamW much slower.
        """
        for name, module in self.named_modules():
            generator = torch.Generator().manual_seed(keys.key(seed, "init", name))
            if isinstance(module, nn.Embedding):
                module.weight.normal_(0, self.config.width**-0.5, generator=generator)
            elif isinstance(module, nn.Linear):
                nn.init.xavier_uniform_(module.weight, generator=generator)
                module.bias.zero_()
                if zero_branches and name.endswith(".out"):
                    module.weight.zero_()
        if self.config.tie_output and self.config.decoder_layers:
            # A state that still resembles its input token would predict that very token, with a
            # logit near the root of the width. Mixed signs in the last norm cancel that.
            norms = [m for m in self.decoder.modules() if isinstance(m, nn.LayerNorm | nn.RMSNorm)]
            norms[-1].weight[1::2] = -1


class TransformerDecoding:
    """A `models.decoding.Decoding` with a key/value cache."""

    def __init__(self, model: Transformer, memory: Memory | None) -> None:
        readers = [layer for layer in model.decoder.modules() if isinstance(layer, CrossAttention)]
        self._model, self._cache = model, Cache(memory, readers)

    def step(self, tokens: Tensor) -> Tensor:
        self._cache.advance(len(tokens), tokens.device)
        states = self._model.decoder(self._model.embedding(tokens), self._cache)
        return self._model.log_probs(states)

    def select(self, hypotheses: Tensor, sentences: Tensor | None) -> None:
        self._cache.select(hypotheses, sentences)

"""One Transformer that serves as an encoder, a decoder, or both."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from seqmill.models.config import TransformerConfig
from seqmill.nn.attention import AttentionContext, CrossAttention, SelfAttention
from seqmill.nn.blocks import Block, FeedForward, Residual, make_norm
from seqmill.nn.dropout import Dropout, name_sites
from seqmill.nn.kv_cache import KVCache
from seqmill.nn.layout import Layout
from seqmill.nn.logits import projected_log_softmax
from seqmill.nn.loss import CrossEntropy, projected_cross_entropy
from seqmill.nn.packed import CaptureAttention, Memory, PackedAttention, Prefill
from seqmill.nn.positions import Rotary, Sinusoids
from seqmill.utils import rng


class Stack(nn.Module):
    """Token vectors to final states, both `[tokens, width]`."""

    def __init__(self, config: TransformerConfig, layers: int, causal: bool, cross: bool) -> None:
        super().__init__()
        self.scale = config.width**0.5 if config.scale_embedding else 1.0
        self.positions: nn.Module | None = None
        if config.positions == "sinusoidal":
            self.positions = Sinusoids(config.width, config.sinusoids)
        elif config.positions == "learned":
            self.positions = nn.Embedding(config.max_length, config.width)
        self.segments = nn.Embedding(config.segments, config.width) if config.segments else None
        self.embedding_norm = norm_of(config) if config.embedding_norm else nn.Identity()
        self.dropout = Dropout(config.dropout)
        self.blocks = nn.ModuleList(_block(config, causal, cross) for _ in range(layers))
        self.norm = norm_of(config) if config.norm_place == "pre" else nn.Identity()

    def embed(self, vectors: Tensor, context: AttentionContext) -> Tensor:
        x = vectors * self.scale
        if self.positions is not None:
            x = x + self.positions(context.positions)
        if self.segments is not None:
            single = context.segments is None or self.segments.num_embeddings == 1
            x = x + (self.segments.weight[0] if single else self.segments(context.segments))
        return self.dropout(self.embedding_norm(x), context.dropout_keys)

    def forward(
        self, vectors: Tensor, context: AttentionContext, rows: Tensor | None = None
    ) -> Tensor:
        """With `rows`, the final states of those tokens alone."""
        x = self.embed(vectors, context)
        *earlier, last = self.blocks
        for block in earlier:
            x = block(x, context)
        return self.norm(last(x, context, rows))

    def layers(self, vectors: Tensor, context: AttentionContext) -> Iterator[Tensor]:
        """The embeddings, and then each block's output. The last is the final states."""
        x = self.embed(vectors, context)
        for block in self.blocks:
            yield x
            x = block(x, context)
        yield self.norm(x)


def norm_of(config: TransformerConfig) -> nn.Module:
    return make_norm(config.norm, config.width, config.norm_eps)


def _block(config: TransformerConfig, causal: bool, cross: bool) -> Block:
    width, heads, dropout = config.width, config.self_attention, config.attention_dropout
    rotary = None
    if config.positions == "rotary":
        rotary = Rotary(heads.width, config.rotary_base, config.rotary_stretch)
    biases = config.qkv_bias, config.attention_out_bias
    layers: dict[str, nn.Module] = {
        "attention": SelfAttention(width, heads, dropout, causal, rotary, biases)
    }
    if cross:
        layers["cross"] = CrossAttention(width, config.heads, dropout)
    layers["ffn"] = FeedForward(
        width, config.ffn, config.activation, config.activation_dropout, config.ffn_bias
    )
    return Block(
        {
            name: Residual(layer, norm_of(config), config.norm_place, config.dropout)
            for name, layer in layers.items()
        }
    )


class Bias(nn.Module):
    """A bias of the logits, or none. It is a module so that a `Part` can name it."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(size)) if size else None


class Transformer(nn.Module):
    """A stack of no layers is left out; the decoder has cross-attention if there is an encoder."""

    reads_memory = False  # Whether it has even without one.
    causal = True  # Whether a token of the decoder sees only those before it.

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.config = config
        self.embedding = nn.Embedding(config.vocab_size, config.width)
        if config.source_vocab_size:
            self.source_embedding = nn.Embedding(config.source_vocab_size, config.width)
        if config.encoder_layers:
            self.encoder = Stack(config, config.encoder_layers, causal=False, cross=False)
        if config.decoder_layers:
            cross = config.encoder_layers > 0 or self.reads_memory
            self.decoder = Stack(config, config.decoder_layers, self.causal, cross)
        if not config.tie_output:
            self.output = nn.Embedding(config.vocab_size, config.width)
        self.logits = Bias(config.vocab_size * config.output_bias)
        name_sites(self)

    def embedding_of(self, stack: Stack) -> nn.Embedding:
        own = self.config.source_vocab_size and stack is self.encoder
        return self.source_embedding if own else self.embedding

    @property
    def projection(self) -> nn.Embedding:
        return self.embedding if self.config.tie_output else self.output

    @property
    def output_modules(self) -> list[nn.Module]:
        return [self.projection, self.logits]

    @property
    def output_weight(self) -> Tensor:
        """`[vocabulary, width]`: final states times its transpose are the logits."""
        return self.projection.weight

    def encode(self, tokens: Tensor, layout: Layout) -> Memory:
        return Memory(
            self.encoder(self.embedding_of(self.encoder)(tokens), PackedAttention(layout)), layout
        )

    def decode(self, tokens: Tensor, layout: Layout, memory: Memory | None = None) -> Tensor:
        """`[tokens, width]`: the state from which each token's successor is predicted."""
        return self.decoder(self.embedding(tokens), PackedAttention(layout, memory))

    def log_probs(self, states: Tensor) -> Tensor:
        return projected_log_softmax(states, self.output_weight, self.logits.bias)

    def cross_entropy(self, states: Tensor, targets: Tensor, smoothing: float) -> CrossEntropy:
        weight, bias = self.output_weight, self.logits.bias
        return projected_cross_entropy(states, weight, targets, smoothing, bias)

    def attention(self, tokens: Tensor, layout: Layout, memory: Memory) -> Tensor:
        """`[sequences, longest, longest source]`: the last layer's, averaged over its heads."""
        context = CaptureAttention(layout, memory)
        self.decoder(self.embedding(tokens), context)
        return context.seen[-1]

    def begin(
        self, memory: Memory | None = None, prompts: tuple[Tensor, Layout] | None = None
    ) -> "TransformerDecoderState":
        """The first step must be given each prompt's last token."""
        return TransformerDecoderState(self, memory, prompts)

    @torch.no_grad()
    def initialise(self, seed: int, zero_branches: bool) -> None:
        """Draw each matrix from the seed and its own name.

        With `zero_branches`, every block starts as the identity. Muon learns much faster from
        there and AdamW much slower.
        """
        for name, module in self.named_modules():
            generator = torch.Generator().manual_seed(rng.key(seed, "init", name))
            if isinstance(module, nn.Embedding):
                module.weight.normal_(0, self.config.width**-0.5, generator=generator)
            elif isinstance(module, nn.Linear):
                gain = 0.1 if hasattr(module, "is_output") else 1.0
                nn.init.xavier_uniform_(module.weight, gain, generator)
                if module.bias is not None:
                    module.bias.zero_()
                if zero_branches and name.endswith(".out"):
                    module.weight.zero_()
        if self.config.tie_output and self.config.decoder_layers:
            # A state that still resembles its input token would predict that very token, with a
            # logit near the root of the width. Mixed signs in the last norm cancel that.
            norms = [m for m in self.decoder.modules() if isinstance(m, nn.LayerNorm | nn.RMSNorm)]
            norms[-1].weight[1::2] = -1


class TransformerDecoderState:
    """A `models.decoding.Decoding` with a key/value cache."""

    def __init__(
        self, model: Transformer, memory: Memory | None, prompts: tuple[Tensor, Layout] | None
    ) -> None:
        readers = [layer for layer in model.decoder.modules() if isinstance(layer, CrossAttention)]
        self._model, self._cache = model, KVCache(memory, readers)
        if prompts is not None and prompts[1].longest > 1:
            tokens, context = prompts[0], Prefill(prompts[1], memory)
            model.decoder(model.embedding(tokens), context, rows=tokens[:0])
            self._cache.resume(context)

    def step(self, tokens: Tensor) -> Tensor:
        self._cache.advance(len(tokens), tokens.device)
        states = self._model.decoder(self._model.embedding(tokens), self._cache)
        return self._model.log_probs(states)

    def select(self, hypotheses: Tensor, sentences: Tensor | None) -> None:
        self._cache.select(hypotheses, sentences)

"""ConvS2S (Gehring et al. 2017), over packed `[tokens, width]` activations.

A convolution is a linear layer on each token's window, so training and decoding differ only in
their `Scope`: where the window's other tokens come from, and how the source is read.
"""

from typing import Literal, NamedTuple, Protocol

import torch
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt
from torch import Tensor, nn

from seqmill.models.transformer import OutputBias
from seqmill.nn.batch import ModelOutput, PackedBatch, PackedSequences
from seqmill.nn.dropout import Dropout, name_sites
from seqmill.nn.layout import Layout
from seqmill.nn.logits import as_output, projected_log_softmax
from seqmill.nn.loss import projected_cross_entropy
from seqmill.nn.normed import WeightNormLinear
from seqmill.nn.packed import Memory
from seqmill.nn.recompute import Recomputable
from seqmill.utils import rng

_HALF = 0.5**0.5  # Keeps the variance of a sum of two.


class ConvLayer(NamedTuple):
    channels: PositiveInt
    kernel: PositiveInt
    skip: NonNegativeInt = 1  # How many layers back its residual comes from; 0 is none.
    attends: bool = True  # In a decoder.


class ConvConfig(BaseModel):
    """Stored models rely on the defaults: never change one."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    architecture: Literal["convs2s"] = "convs2s"
    vocab_size: PositiveInt
    source_vocab_size: PositiveInt | None = None  # Gives the encoder embeddings of its own.
    max_length: PositiveInt
    width: PositiveInt  # Of the embeddings, the keys and the values.
    output_width: PositiveInt
    encoder: list[ConvLayer] = Field(min_length=1)
    decoder: list[ConvLayer] = Field(min_length=1)
    tie_output: bool = False
    dropout: float = 0.0

    @property
    def bounded(self) -> bool:
        return True


class ConvContext(Protocol):
    dropout_keys: Tensor | None
    positions: Tensor
    matrices: dict[WeightNormLinear, Tensor] | None

    def windows(self, block: "ConvBlock", x: Tensor) -> Tensor:
        """`[tokens, channels]` to `[tokens, kernel x channels]`, with zeros beyond a sequence."""

    def attend(self, queries: Tensor) -> Tensor:
        """`[tokens, width]` to the same."""


def _read(queries: Tensor, source: Tensor, real: Tensor) -> tuple[Tensor, Tensor]:
    """Contexts and weights, from `[sequences, length, width]` and the padded keys and values."""
    keys, values = source.chunk(2, -1)
    weights = (queries @ keys.mT).float().masked_fill(~real[:, None], -torch.inf).softmax(-1)
    return weights.to(values.dtype) @ values * real.sum(1)[:, None, None].sqrt(), weights


class _Whole:
    """The `Scope` of whole sequences. It keeps the weights of each attention."""

    matrices: dict[WeightNormLinear, Tensor] | None = None

    def __init__(self, layout: Layout, memory: Memory | None) -> None:
        self.dropout_keys, self.positions, self.seen = (
            layout.dropout_keys,
            layout.positions,
            list[Tensor](),
        )
        self._layout, self._memory = layout, memory
        self._source = memory and memory.layout.pad(memory.states)

    def windows(self, block: "ConvBlock", x: Tensor) -> Tensor:
        layout, parts = self._layout, []
        lengths = layout.real.sum(1)[layout.cell_of_token // layout.longest]
        for offset in range(-block.before, block.kernel - block.before):
            inside = (self.positions + offset >= 0) & (self.positions + offset < lengths)
            parts.append(x.roll(-offset, 0) * inside[:, None] if offset else x)
        return torch.cat(parts, 1)

    def attend(self, queries: Tensor) -> Tensor:
        assert self._memory is not None and self._source is not None
        contexts, weights = _read(self._layout.pad(queries), self._source, self._memory.layout.real)
        self.seen.append(weights.detach())
        return self._layout.unpad(contexts)


class ConvBlock(Recomputable):
    def __init__(
        self, layer: ConvLayer, earlier: list[int], config: ConvConfig, causal: bool
    ) -> None:
        """`earlier` are the channels of the stack's input, and of each block before this."""
        super().__init__()
        if layer.skip > len(earlier):
            raise ValueError("a residual reaches back beyond the first layer")
        channels, self.kernel, self.skip, attends = layer
        self.before = self.kernel - 1 if causal else (self.kernel - 1) // 2
        self.dropout = Dropout(config.dropout)
        self.convolution = WeightNormLinear(self.kernel * earlier[-1], 2 * channels)
        projects = self.skip and earlier[-self.skip] != channels
        self.projection = WeightNormLinear(earlier[-self.skip], channels) if projects else None
        self.query = WeightNormLinear(channels, config.width) if causal and attends else None
        self.context = WeightNormLinear(config.width, channels) if causal and attends else None

    def forward(
        self, x: Tensor, residual: Tensor, embedded: Tensor, context: ConvContext
    ) -> Tensor:
        windows = context.windows(self, self.dropout(x, context.dropout_keys))
        x = nn.functional.glu(self.convolution(windows, context.matrices))
        if self.query and self.context:
            contexts = context.attend((self.query(x, context.matrices) + embedded) * _HALF)
            x = (self.context(contexts, context.matrices) + x) * _HALF
        if self.projection:
            residual = self.projection(residual, context.matrices)
        return (x + residual) * _HALF if self.skip else x


class ConvStack(nn.Module):
    def __init__(self, config: ConvConfig, layers: list[ConvLayer], causal: bool) -> None:
        super().__init__()
        channels = [layers[0].channels, *(layer.channels for layer in layers)]
        self.positions = nn.Embedding(config.max_length, config.width)
        self.dropout, self.first = (
            Dropout(config.dropout),
            WeightNormLinear(config.width, channels[0]),
        )
        self.blocks = nn.ModuleList(
            ConvBlock(layer, channels[:n], config, causal) for n, layer in enumerate(layers, 1)
        )
        self.last = WeightNormLinear(channels[-1], config.output_width if causal else config.width)
        self._skips = [layer.skip for layer in layers]

    def forward(self, vectors: Tensor, context: ConvContext) -> tuple[Tensor, Tensor]:
        """The final states, and the embeddings with their positions."""
        embedded = self.dropout(vectors + self.positions(context.positions), context.dropout_keys)
        outputs = [self.first(embedded, context.matrices)]
        for block, skip in zip(self.blocks, self._skips, strict=True):
            outputs.append(block(outputs[-1], outputs[-skip], embedded, context))
        return self.last(outputs[-1], context.matrices), embedded


class ConvS2S(nn.Module):
    """It has the methods of an encoder-decoder `Transformer`."""

    def __init__(self, config: ConvConfig) -> None:
        super().__init__()
        self.config, self.embedding = config, nn.Embedding(config.vocab_size, config.width)
        if config.source_vocab_size:
            self.source_embedding = nn.Embedding(config.source_vocab_size, config.width)
        self.encoder = ConvStack(config, config.encoder, causal=False)
        self.decoder = ConvStack(config, config.decoder, causal=True)
        self.dropout = Dropout(config.dropout)
        if config.tie_output:
            self.logits = OutputBias(config.vocab_size)
        else:
            self.output = as_output(WeightNormLinear(config.output_width, config.vocab_size))
        name_sites(self)

    def forward(self, batch: PackedBatch) -> ModelOutput:
        """Encode the source, run the decoder by teacher forcing, and score any targets."""
        assert batch.source is not None
        context = _Whole(batch.layout, self.encode(batch.source))
        states, _ = self.decoder(self.embedding(batch.tokens), context)
        states = self.dropout(states, batch.layout.dropout_keys)
        if batch.targets is None:
            return ModelOutput(states, {})
        weight, bias = self.projection()
        loss = projected_cross_entropy(states, weight, batch.targets, batch.label_smoothing, bias)
        return ModelOutput(states, {"targets": loss})

    def encode(self, source: PackedSequences) -> Memory:
        """Run the encoder alone. The memory's states are the keys and the values, side by side."""
        tokens, layout = source
        table = self.source_embedding if self.config.source_vocab_size else self.embedding
        states, embedded = self.encoder(table(tokens), _Whole(layout, None))
        # Every attention sends a gradient here, so it is scaled down.
        share = 1 / (2 * max(1, sum(layer.attends for layer in self.config.decoder)))
        states = states.detach() + share * (states - states.detach())
        return Memory(torch.cat((states, (states + embedded) * _HALF), 1), layout)

    def projection(self) -> tuple[Tensor, Tensor | None]:
        if isinstance(output := getattr(self, "output", None), WeightNormLinear):
            return output.matrix(), output.bias
        return self.embedding.weight, self.logits.bias

    def log_probs(self, states: Tensor) -> Tensor:
        return projected_log_softmax(states, *self.projection())

    def cross_attention(self, batch: PackedBatch) -> Tensor:
        """Return `[sequences, longest target, longest source]` weights, averaged over layers."""
        assert batch.source is not None
        context = _Whole(batch.layout, self.encode(batch.source))
        self.decoder(self.embedding(batch.tokens), context)
        return torch.stack(context.seen).mean(0)

    def start_decoding(self, memory: Memory | None, prompts: PackedSequences) -> "ConvDecoderState":
        """Read all but the last token of each prompt. The prompts must be of one length."""
        assert memory is not None
        state = ConvDecoderState(self, memory)
        for tokens in prompts.layout.grid(prompts.tokens).T[:-1]:
            state.step(tokens)
        return state

    @torch.no_grad()
    def initialise(self, seed: int, zero_branches: bool) -> None:
        """The paper's scales, which keep the variance through dropout and the gated units."""
        kept = 1 - self.config.dropout
        variances = {"convolution": 4 * kept, "first": kept, "output": kept}
        for name, module in self.named_modules():
            generator = torch.Generator().manual_seed(rng.key(seed, "init", name))
            if isinstance(module, nn.Embedding):
                module.weight.normal_(0, 0.1, generator=generator)
            elif isinstance(module, WeightNormLinear):
                module.draw(variances.get(name.rpartition(".")[2], 1.0), generator)


class ConvDecoderState:
    """A `models.protocols.DecoderState`, and the `Scope` of its steps."""

    dropout_keys: Tensor | None = None
    matrices: dict[WeightNormLinear, Tensor] | None

    def __init__(self, model: ConvS2S, memory: Memory) -> None:
        self._model, self._projection, self.matrices = model, model.projection(), {}
        self._source, self._real = memory.layout.pad(memory.states), memory.layout.real
        self._past: dict[ConvBlock, Tensor] = {}  # Each one's last window.
        self.positions = memory.layout.positions.new_full((1,), -1)

    def step(self, tokens: Tensor) -> Tensor:
        self.positions = self.positions + 1
        states, _ = self._model.decoder(self._model.embedding(tokens), self)
        return projected_log_softmax(states, *self._projection)

    def select(self, hypotheses: Tensor, sentences: Tensor | None) -> None:
        self._past = {block: x.index_select(0, hypotheses) for block, x in self._past.items()}
        if sentences is not None:
            self._source, self._real = self._source[sentences], self._real[sentences]

    def windows(self, block: ConvBlock, x: Tensor) -> Tensor:
        if block not in self._past:
            self._past[block] = x.new_zeros(len(x), block.kernel * x.shape[1])
        self._past[block] = torch.cat((self._past[block][:, x.shape[1] :], x), 1)
        return self._past[block]

    def attend(self, queries: Tensor) -> Tensor:
        grouped = queries.unflatten(0, (len(self._source), -1))
        return _read(grouped, self._source, self._real)[0].flatten(0, 1)

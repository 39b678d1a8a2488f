"""The choices that a Transformer is composed of."""

from typing import Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from seqmill.nn.attention import Heads
from seqmill.nn.blocks import Activation, Norm, NormPlace
from seqmill.nn.positions import RopeScaling, SinusoidStyle

Positions = Literal["sinusoidal", "learned", "rotary"]


class TransformerConfig(BaseModel):
    """The architecture of a Transformer.

    The defaults are M2M100's. Stored models rely on them: never change one.
    """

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
    source_vocab_size: PositiveInt | None = None  # This gives the encoder embeddings of its own.
    scale_embedding: bool = True  # Whether token embeddings are multiplied by the width's root.
    embedding_norm: bool = False  # Whether the embeddings are normalised, as in BERT.
    norm_eps: PositiveFloat = 1e-5
    segments: NonNegativeInt = 0  # The number of rows in the table of segment embeddings.
    key_heads: PositiveInt | None = None  # Self-attention's key and value heads. Default: `heads`.
    head_width: PositiveInt | None = None  # Self-attention's head size. Default: `width` / `heads`.
    qkv_bias: bool = True
    attention_out_bias: bool = True
    ffn_bias: bool = True
    output_bias: bool = False
    sinusoids: SinusoidStyle = "fairseq"
    rotary_base: PositiveFloat = 1e4
    rotary_stretch: RopeScaling | None = None
    windowed: bool = False  # Whether its attention was trained to reach only `max_length` tokens.
    dropout: float = 0.0
    attention_dropout: float = 0.0
    activation_dropout: float = 0.0

    @property
    def self_attention(self) -> Heads:
        """The numbers of query heads and of key heads in self-attention, and their size."""
        width = self.head_width or self.width // self.heads
        return Heads(self.heads, self.key_heads or self.heads, width)

    @property
    def bounded(self) -> bool:
        """Whether further training cannot raise `max_length`."""
        return self.positions == "learned" or self.windowed

    @model_validator(mode="after")
    def _check_attention_shape(self) -> Self:
        """Raise if the heads do not fit the width, or the key heads do not divide the queries."""
        heads = self.self_attention
        total_width = heads.queries * heads.width if self.head_width else self.width
        check_heads(total_width, self.heads, self.positions)
        if heads.queries % heads.keys:
            raise ValueError(f"{heads.keys} heads of keys cannot serve {heads.queries} of queries")
        return self


def check_heads(width: int, heads: int, positions: Positions) -> None:
    """Raise a `ValueError` unless the heads divide the width, into an even size if rotary."""
    if width % heads:
        raise ValueError(f"model.width ({width}) must be a multiple of model.heads ({heads})")
    if positions == "rotary" and width // heads % 2:
        raise ValueError(
            f"rotary positions need model.width / model.heads to be even, not {width // heads}"
        )

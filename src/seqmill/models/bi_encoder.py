"""A bi-encoder: an encoder, a pooling of its states, and layers after that.

Its forward pass takes a batch from `pack_texts`, and returns `[texts, dimensions]` vectors in fp32.
"""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from seqmill.models.config import TransformerConfig
from seqmill.models.hf_model import HfConfig, HfModel
from seqmill.models.masked import Encoder
from seqmill.models.sentence import (
    DENSE_ACTIVATIONS,
    DenseConfig,
    LayerConfig,
    LayerNormConfig,
    PoolingMode,
    SentenceConfig,
)
from seqmill.nn.batch import PackedBatch, PackedSequences
from seqmill.nn.grouped import GroupedAttention, split_by_group
from seqmill.nn.layered import Activations
from seqmill.nn.layout import Layout, length_groups
from seqmill.nn.packed import EncoderOutput
from seqmill.utils.extras import require
from seqmill.utils.rng import Keys


class TextGroups(NamedTuple):
    """The `extra` of a batch whose texts are packed by rising length, in groups of like length."""

    groups: list[Layout]
    unpooled: Tensor  # [texts], as packed: the tokens at each one's start that are not pooled
    places: Tensor  # [texts], as given: where each is in the packed order
    identities: Any  # Only the loss reads this.


def pack_texts(
    texts: Sequence[NDArray[np.int64]],
    unpooled: Sequence[int],
    dropout_keys: Keys | None = None,
    identities: Any = None,
) -> PackedBatch:
    """Pack the ids of some texts, each of which has more tokens than it leaves `unpooled`."""
    lengths = np.array(list(map(len, texts)))
    order = np.argsort(lengths, kind="stable")

    def layout_of(numbers: NDArray[np.intp]) -> Layout:
        """Return the layout of the texts that have these numbers."""
        return Layout.of(lengths[numbers], None if dropout_keys is None else dropout_keys[numbers])

    groups = [layout_of(order[span]) for span in length_groups(lengths[order])]
    tokens = torch.from_numpy(np.concatenate([texts[number] for number in order]))
    skipped, places = torch.from_numpy(np.array(unpooled)[order]), torch.from_numpy(order.argsort())
    extra = TextGroups(groups, skipped, places, identities)
    return PackedBatch(tokens, layout_of(order), extra=extra)


class SentenceModel(Encoder):
    """Our own encoder, with the modules that turn its states into one vector for each text."""

    def __init__(self, config: TransformerConfig, sentence: SentenceConfig) -> None:
        super().__init__(config)
        self.sentence = sentence
        self.layers = nn.Sequential(*map(_build_layer, sentence.layers))

    @property
    def head_modules(self) -> list[nn.Module]:
        """The layers after the pooling."""
        return [self.layers]

    def apply_head(
        self, states: Tensor, batch: PackedBatch, memory: EncoderOutput | None
    ) -> Tensor:
        """Turn the `[tokens, width]` final states into each text's vector."""
        return sentence_vectors(self, states, batch.extra)

    def _run_block(
        self, block: nn.Module, is_last: bool, activations: Activations, batch: PackedBatch
    ) -> Activations:
        """Run a block, in whose attention a query is not padded to the length of a document."""
        return (block(activations[0], GroupedAttention(batch.layout, None, batch.extra.groups)),)


class HfSentenceModel(HfModel):
    """A transformers model without its head, and the modules that pool its states."""

    def __init__(self, config: HfConfig, sentence: SentenceConfig) -> None:
        super().__init__(config)
        self.sentence = sentence
        self.layers = nn.Sequential(*map(_build_layer, sentence.layers))

    def forward(self, batch: PackedBatch) -> Tensor:  # type: ignore[override]
        """Return each text's vector. Each group of texts is padded and run by itself."""
        parts = split_by_group(batch.tokens, batch.extra.groups)
        states = [self._run_headless(PackedSequences(*part), False)[-1] for part in parts]
        return sentence_vectors(self, torch.cat(states), batch.extra)

    def hidden_states(self, sequences: PackedSequences) -> list[Tensor]:
        """Return the `[tokens, width]` states of the embeddings and of each block."""
        return self._run_headless(sequences, with_hidden_states=True)

    def _auto_class(self, hf_config: Any) -> Any:
        """Return transformers' class that builds this model without a head."""
        return headless_class(hf_config)


BiEncoder = SentenceModel | HfSentenceModel


def sentence_vectors(model: BiEncoder, states: Tensor, texts: TextGroups) -> Tensor:
    """Turn packed `[tokens, ..., width]` states into `[texts, ..., dimensions]` in fp32."""
    config = model.sentence
    parts = split_by_group(states.float(), texts.groups)
    skips = texts.unpooled.split([len(group.real) for group in texts.groups])
    pooled = []
    for (packed, group), skipped in zip(parts, skips, strict=True):
        grid = group.pad(packed)
        modes = [_pool(grid, group.real, skipped, mode) for mode in config.pooling.modes]
        pooled.append(torch.cat(modes, -1).movedim(-2, 0))
    vectors: Tensor = model.layers(torch.cat(pooled).index_select(0, texts.places))
    return vectors[..., : config.dimensions].float()


def headless_class(config: Any) -> Any:
    """Return transformers' class for a config's model without a head, or for T5's encoder alone."""
    hf = require("transformers", f"a {config.model_type} model", "transformers")
    is_text_encoder = type(config) in hf.MODEL_FOR_TEXT_ENCODING_MAPPING
    return hf.AutoModelForTextEncoding if is_text_encoder else hf.AutoModel


class _Dense(nn.Module):
    """A dense layer, whose parameters have the names that sentence-transformers stores."""

    def __init__(self, config: DenseConfig) -> None:
        super().__init__()
        widths = config.in_features, config.out_features
        self.linear = nn.Linear(*widths, bias=config.bias)
        self.activation = DENSE_ACTIVATIONS[config.activation]()
        self.residual: nn.Module | None = None
        if config.use_residual:
            keeps_width = config.in_features == config.out_features
            self.residual = nn.Identity() if keeps_width else nn.Linear(*widths, bias=False)

    def forward(self, vectors: Tensor) -> Tensor:
        """Map `[..., in_features]` vectors to `[..., out_features]`."""
        output: Tensor = self.activation(self.linear(vectors))
        return output if self.residual is None else output + self.residual(vectors)


class _Normalize(nn.Module):
    """A layer that scales vectors to length 1."""

    def forward(self, vectors: Tensor) -> Tensor:
        """Scale `[..., width]` vectors, in fp32."""
        return nn.functional.normalize(vectors.float(), dim=-1)


def _build_layer(config: LayerConfig) -> nn.Module:
    """Build one of the layers that follow the pooling."""
    if isinstance(config, DenseConfig):
        return _Dense(config)
    if isinstance(config, LayerNormConfig):
        return nn.Sequential(OrderedDict(norm=nn.LayerNorm(config.dimension)))
    return _Normalize()


def _pool(grid: Tensor, is_real: Tensor, skipped: Tensor, mode: PoolingMode) -> Tensor:
    """Pool `[..., texts, longest, width]` states, less the padding and each text's first few."""
    positions = torch.arange(is_real.shape[1], device=grid.device)
    is_pooled = is_real & (positions >= skipped[:, None])
    counts = is_pooled.sum(1, keepdim=True)
    match mode:
        case "max":
            return grid.masked_fill(~is_pooled[..., None], -torch.inf).amax(-2)
        case "cls":
            weights = positions == skipped[:, None]
        case "lasttoken":
            weights = positions == skipped[:, None] + counts - 1
        case "mean":
            weights = is_pooled / counts
        case "mean_sqrt_len_tokens":
            weights = is_pooled / counts.sqrt()
        case "weightedmean":
            weights = is_pooled * (positions + 1)
            weights = weights / weights.sum(1, keepdim=True)
    return (grid * weights[..., None]).sum(-2)

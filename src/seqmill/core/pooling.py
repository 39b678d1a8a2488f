"""Which of a model's vectors stand for a line. The names are public, as options of `embed`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from seqmill.core.results import Prompt
from seqmill.utils.errors import InputError

Pooling = Literal["mean", "first", "none"]


class Embedded(NamedTuple):
    tokens: list[str]
    vectors: NDArray[np.float32]  # [layers, tokens, width], less the dimensions that are pooled


Embedder = Callable[[Sequence[Prompt]], list[Embedded]]


@dataclass(frozen=True)
class EmbeddingOptions:
    pooling: Pooling = "mean"
    layer: int | str = "top"  # Or `average`, `all`, or a number, of which 0 is the embeddings.
    normalise: bool = False
    carry: bool = False  # Whether a line starts from the state that the one before it left.

    def __post_init__(self) -> None:
        if self.pooling not in get_args(Pooling):
            raise InputError(f"pooling is mean, first or none, not {self.pooling!r}")
        if self.layer not in ("top", "average", "all") and not str(self.layer).isdecimal():
            raise InputError(f"layer is top, average, all or a number, not {self.layer!r}")

    def apply(self, layers: Sequence[Tensor], lengths: list[int]) -> list[NDArray[np.float32]]:
        """From each layer's `[tokens, width]` to each sequence's vectors."""
        if self.layer in ("average", "all"):
            chosen = torch.stack([layer.float() for layer in layers])
            chosen = chosen.mean(0) if self.layer == "average" else chosen
        elif (number := -1 if self.layer == "top" else int(self.layer)) < len(layers):
            chosen = layers[number].float()
        else:
            raise InputError(f"there is no layer {number}; this model has 0 to {len(layers) - 1}")
        each = list(chosen.cpu().split(lengths, -2))
        if self.pooling != "none":
            each = [x if self.pooling == "mean" else x[..., :1, :] for x in each]
            each = [x.mean(-2) if x.shape[-2] else x.sum(-2) for x in each]  # No tokens give zeros.
        if self.normalise:
            each = [torch.nn.functional.normalize(x, dim=-1) for x in each]
        return [x.numpy().copy() for x in each]

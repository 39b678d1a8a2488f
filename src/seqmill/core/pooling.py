"""The options of `embed`, which choose the vectors that stand for a line."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from seqmill.utils.errors import InputError

Pooling = Literal["mean", "first", "none"]


@dataclass(frozen=True)
class EmbeddingOptions:
    """Which layer's states to take, and how to pool them over a line's tokens."""

    pooling: Pooling = "mean"
    layer: int | str = "top"  # This may be `average`, `all`, or a number; 0 is the embeddings.
    normalise: bool = False
    carry: bool = False  # Whether a line starts from the state that the previous line left.

    def __post_init__(self) -> None:
        if self.pooling not in get_args(Pooling):
            raise InputError(f"pooling is mean, first or none, not {self.pooling!r}")
        if self.layer not in ("top", "average", "all") and not str(self.layer).isdecimal():
            raise InputError(f"layer is top, average, all or a number, not {self.layer!r}")
        for name in ("normalise", "carry"):
            if not isinstance(getattr(self, name), bool | np.bool_):
                raise InputError(f"{name} is True or False, not {getattr(self, name)!r}")

    @property
    def dimensions(self) -> int:
        """The number of dimensions of one line's vectors: the width, and any layers and tokens."""
        return 1 + int(self.layer == "all") + int(self.pooling == "none")

    def pool(self, layers: Sequence[Tensor], lengths: list[int]) -> list[NDArray[np.float32]]:
        """Turn each layer's packed `[tokens, width]` states into each sequence's vectors."""
        sequences = list(self._select_layer(layers).cpu().split(lengths, -2))
        if self.pooling == "first":
            sequences = [states[..., :1, :] for states in sequences]
        if self.pooling != "none":
            # A sequence without tokens gets zeros, which its sum is and its mean is not.
            sequences = [
                states.mean(-2) if states.shape[-2] else states.sum(-2) for states in sequences
            ]
        if self.normalise:
            sequences = [torch.nn.functional.normalize(vectors, dim=-1) for vectors in sequences]
        return [vectors.numpy().copy() for vectors in sequences]

    def _select_layer(self, layers: Sequence[Tensor]) -> Tensor:
        """Return `[tokens, width]` in fp32, or `[layers, tokens, width]` for `layer="all"`."""
        if self.layer in ("average", "all"):
            stacked = torch.stack([layer.float() for layer in layers])
            return stacked.mean(0) if self.layer == "average" else stacked
        number = -1 if self.layer == "top" else int(self.layer)
        if number >= len(layers):
            raise InputError(f"there is no layer {number}; this model has 0 to {len(layers) - 1}")
        return layers[number].float()

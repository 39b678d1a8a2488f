"""ELMo's learnt mixture of layers (Peters et al. 2018), for use in a downstream model."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

_EPS = 1e-12


class ScalarMix(nn.Module):
    """A learnt mixture: `gamma` times the layers' sum, weighted by the softmax of `weights`.

    It starts as their mean. With `normalise`, each layer is first brought to a mean of 0 and a
    variance of 1 over all the batch's real tokens and features, as in bilm-tf.
    """

    def __init__(self, layers: int, normalise: bool = False) -> None:
        super().__init__()
        self.weights = nn.Parameter(torch.zeros(layers))
        self.gamma = nn.Parameter(torch.ones(()))
        self.normalise = normalise

    def forward(self, layers: Tensor | Sequence[Tensor], mask: Tensor | None = None) -> Tensor:
        """Mix `[layers, ..., width]` into `[..., width]`. `mask` is `[...]`, false at padding."""
        x = layers if isinstance(layers, Tensor) else torch.stack(list(layers))
        if len(x) != len(self.weights):
            raise ValueError(f"expected {len(self.weights)} layers first, not {list(x.shape)}")
        if self.normalise:
            unpadded = (x if mask is None else x[:, mask.bool()]).flatten(1)
            variance, mean = torch.var_mean(unpadded, 1, correction=0)
            x = ((x.movedim(0, -1) - mean) * (variance + _EPS).rsqrt()).movedim(-1, 0)
        return torch.tensordot((self.gamma * self.weights.softmax(0)).to(x.dtype), x, 1)

    def penalty(self) -> Tensor:
        """Return the sum of the squared weights, which as a loss term keeps the mixture even."""
        return self.weights.square().sum()

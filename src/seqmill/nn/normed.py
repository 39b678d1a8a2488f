"""Weight normalisation (Salimans and Kingma 2016)."""

import torch
from torch import Tensor, nn


class WeightNormLinear(nn.Linear):
    """A linear layer whose rows take their direction from `weight` and their length from `gain`."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs)
        self.gain = nn.Parameter(torch.ones(outputs))

    def matrix(self) -> Tensor:
        """Return the effective `[outputs, inputs]` weights, `gain * weight / norm(weight)`."""
        return self.weight * (self.gain / self.weight.norm(dim=1).clamp_min(1e-12))[:, None]

    def forward(
        self, x: Tensor, matrices: "dict[WeightNormLinear, Tensor] | None" = None
    ) -> Tensor:
        """Apply the layer. `matrices` caches each layer's `matrix()` between decoding steps."""
        matrices = {} if matrices is None else matrices
        if self not in matrices:
            matrices[self] = self.matrix()
        return nn.functional.linear(x, matrices[self].to(self.weight.dtype), self.bias)

    @torch.no_grad()
    def draw(self, variance: float, generator: torch.Generator) -> None:
        """Initialise the weights so that inputs of unit variance give outputs of `variance`."""
        self.weight.normal_(0, (variance / self.in_features) ** 0.5, generator=generator)
        self.gain.copy_(self.weight.norm(dim=1))
        self.bias.zero_()

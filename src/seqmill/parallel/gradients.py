"""Gradients kept in one buffer, so that one collective combines them."""

from collections.abc import Sequence

from torch import Tensor, nn

_NORM_CHUNK = 2**18  # A longer sum of squares loses precision in fp32.


class GradientBuffer:
    """Every `.grad` is a view of it.

    So a parameter that a batch does not use has a gradient of zero, and a backward pass that is
    abandoned leaves nothing to repair. The DDP wrapper manages neither.
    """

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._parameters = parameters
        self._flat: Tensor | None = None

    @property
    def flat(self) -> Tensor:
        if self._flat is None:
            sizes = [parameter.numel() for parameter in self._parameters]
            self._flat = self._parameters[0].new_zeros(sum(sizes))
            for parameter, grad in zip(self._parameters, self._flat.split(sizes), strict=True):
                parameter.grad = grad.view_as(parameter)
        return self._flat

    def release(self) -> None:
        self._flat = None
        for parameter in self._parameters:
            parameter.grad = None

    def slice_for(self, rank: int, size: int) -> Tensor:
        """The part whose norm one of several equal holders answers for."""
        return self.flat.tensor_split(size)[rank]


def norm_of(tensors: Sequence[Tensor]) -> Tensor:
    return nn.utils.get_total_norm(
        [part for x in tensors for part in x.flatten().split(_NORM_CHUNK)]
    )

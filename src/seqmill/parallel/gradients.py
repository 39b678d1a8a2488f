"""Gradients kept in one buffer, so that few collectives combine them."""

from collections.abc import Sequence

from torch import Tensor, nn

from seqmill.parallel.group import ProcessGroup

_NORM_CHUNK_ELEMENTS = 2**18  # A longer sum of squares loses precision in fp32.


class GradientBuffer:
    """One flat tensor, of which each parameter's `.grad` is a view.

    So a parameter that a batch does not use has a gradient of zero, and a backward pass that is
    abandoned leaves nothing to repair. The DDP wrapper manages neither.
    """

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self.parameters = parameters
        self._flat: Tensor | None = None

    @property
    def flat(self) -> Tensor:
        """The gradients end to end, allocated as zeros on first use."""
        if self._flat is None:
            sizes = [parameter.numel() for parameter in self.parameters]
            self._flat = self.parameters[0].new_zeros(sum(sizes))
            for parameter, grad in zip(self.parameters, self._flat.split(sizes), strict=True):
                parameter.grad = grad.view_as(parameter)
        return self._flat

    def release(self) -> None:
        """Free the buffer until `flat` is next used."""
        self._flat = None
        for parameter in self.parameters:
            parameter.grad = None

    def local_slice(self, group: ProcessGroup) -> Tensor:
        """Return the slice whose norm this process computes, when all of `group` have a copy."""
        return self.flat.tensor_split(group.world_size)[group.rank]


def l2_norm(tensors: Sequence[Tensor]) -> Tensor:
    """Return the L2 norm of all the tensors' elements together, as a scalar."""
    chunks = [chunk for tensor in tensors for chunk in tensor.flatten().split(_NORM_CHUNK_ELEMENTS)]
    return nn.utils.get_total_norm(chunks)

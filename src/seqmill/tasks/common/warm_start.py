"""Starting from the weights of a model that may have a smaller vocabulary, or lack a head."""

from collections.abc import Iterable

from torch import Tensor, nn

from seqmill.utils.errors import InputError
from seqmill.utils.messages import first_few, log


def load_and_resize(model: nn.Module, weights: Iterable[tuple[str, Tensor]]) -> None:
    """Copy named weights into a model whose embeddings may have grown; warn of missing ones.

    A new token starts as the mean of the old ones, which keeps those in the same proportions.
    """
    unfilled = model.state_dict()
    frozen = {name for name, parameter in model.named_parameters() if not parameter.requires_grad}
    for name, old in weights:
        if name not in unfilled:
            continue
        new = unfilled.pop(name)
        grown_axes = [axis for axis in range(new.ndim) if new.shape[axis] != old.shape[axis]]
        if grown_axes and name in frozen:
            raise InputError(f"model.freeze holds {name}, where new tokens are learnt")
        for axis in grown_axes:
            new.copy_(old.mean(axis, keepdim=True))
        new[tuple(slice(size) for size in old.shape)] = old
    if unfilled:
        names = first_few(list(unfilled)[:3], len(unfilled))
        log.warning(f"model.init lacks {names}; they start afresh")

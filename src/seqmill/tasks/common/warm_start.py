"""Starting from the weights of a model that may have fewer tokens or positions, or lack a head."""

from collections.abc import Iterable

from torch import Tensor, nn

from seqmill.nn.learnt_positions import extend_positions, is_position_table
from seqmill.utils.errors import InputError
from seqmill.utils.messages import first_few, log


def load_and_resize(model: nn.Module, weights: Iterable[tuple[str, Tensor]]) -> None:
    """Copy named weights into a model whose embeddings may have grown, or whose head is new.

    A new token starts as the mean of the old ones, which keeps those in the same proportions. New
    positions are derived from the old ones.
    """
    unfilled = model.state_dict()
    frozen = {name for name, parameter in model.named_parameters() if not parameter.requires_grad}
    for name, old in weights:
        if name not in unfilled:
            continue
        new = unfilled.pop(name)
        grown_axes = [axis for axis in range(new.ndim) if new.shape[axis] != old.shape[axis]]
        if grown_axes and name in frozen:
            rows = "positions" if is_position_table(name) else "tokens"
            raise InputError(f"model.freeze holds {name}, where new {rows} are learnt")
        if is_position_table(name):
            new.copy_(extend_positions(old, len(new)))
            continue
        for axis in grown_axes:
            new.copy_(old.mean(axis, keepdim=True))
        new[tuple(slice(size) for size in old.shape)] = old
    if never_trained := sorted(frozen & unfilled.keys()):
        raise InputError(f"model.freeze holds {never_trained[0]}, which model.init lacks")
    if unfilled:
        names = first_few(list(unfilled)[:3], len(unfilled))
        log.info(f"model.init lacks {names}; they start afresh")

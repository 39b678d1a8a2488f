"""Starting from the weights of a model that may have a smaller vocabulary, or lack a head."""

from collections.abc import Iterable

from torch import Tensor, nn

from seqmill.utils.errors import InputError
from seqmill.utils.messages import first_few, log


def load_and_resize(model: nn.Module, weights: Iterable[tuple[str, Tensor]]) -> None:
    """A new token starts as the mean of the old ones, which leaves their odds as they were."""
    state = model.state_dict()
    frozen = {name for name, x in model.named_parameters() if not x.requires_grad}
    for name, value in weights:
        if (own := state.pop(name, None)) is not None:
            for axis in (n for n in range(own.ndim) if own.shape[n] != value.shape[n]):
                if name in frozen:
                    raise InputError(f"model.freeze holds {name}, where new tokens are learnt")
                own.copy_(value.mean(axis, keepdim=True))
            own[tuple(map(slice, value.shape))] = value
    if state:
        log.warning(f"model.init lacks {first_few(list(state)[:3], len(state))}; they start afresh")

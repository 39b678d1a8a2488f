"""Activation checkpointing, which saves memory by running blocks again in the backward pass."""

from functools import partial
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint

from seqmill.utils.errors import InputError


class Recomputable(nn.Module):
    """A block whose activations can be recomputed instead of kept."""

    def enable_recompute(self) -> None:
        """Make the backward pass run this block again."""
        # Dropout is keyed, so there is no random state to preserve.
        options: dict[str, Any] = {"use_reentrant": False, "preserve_rng_state": False}
        vars(self)["forward"] = partial(checkpoint, self.forward, **options)


def enable_recompute(model: nn.Module) -> None:
    """Turn on activation checkpointing in every block of a model."""
    blocks = [module for module in model.modules() if isinstance(module, Recomputable)]
    if not blocks:
        raise InputError(
            f"train.recompute: the model, {type(model).__name__}, has no blocks to recompute"
        )
    for block in blocks:
        block.enable_recompute()

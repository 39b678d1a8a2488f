"""`model.freeze`: leaving some parameters untrained."""

import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from torch import nn

from seqmill.utils.errors import InputError


def freeze(model: nn.Module, patterns: Sequence[str]) -> None:
    """Turn off the gradient of each parameter that one of the glob `patterns` matches.

    A pattern matches any run of whole parts of a dotted name, so `blocks.0` matches
    `encoder.blocks.0.norm.weight`.
    """
    parameters = dict(model.named_parameters())
    for pattern in patterns:
        matches = [name for name in parameters if fnmatchcase(f".{name}.", f"*.{pattern}.*")]
        if not matches:
            raise InputError(
                f"model.freeze: {pattern} matches no parameter; "
                f"the model has {_summarise_names(parameters)}"
            )
        for name in matches:
            parameters[name].requires_grad_(False)
    if patterns and not any(parameter.requires_grad for parameter in parameters.values()):
        raise InputError("model.freeze leaves nothing to train")


def _summarise_names(parameter_names: Iterable[str]) -> str:
    """Return the modules that these parameters are in, with numbered ones as `blocks.N`."""
    modules = (
        re.sub(r"\.\d+\..*", ".N", name).removesuffix(".weight").removesuffix(".bias")
        for name in parameter_names
    )
    return ", ".join(dict.fromkeys(modules))

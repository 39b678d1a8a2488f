"""`model.freeze`: leaving some parameters as they are."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

from torch import nn

from seqmill.utils.errors import InputError


def freeze(model: nn.Module, patterns: Sequence[str]) -> None:
    """A pattern matches any run of whole parts in a parameter's dotted name."""
    parameters = dict(model.named_parameters())
    for pattern in patterns:
        found = [x for x in parameters if fnmatchcase(f".{x}.", f"*.{pattern}.*")]
        if not found:
            names = (
                re.sub(r"\.\d+\..*", ".N", x).removesuffix(".weight").removesuffix(".bias")
                for x in parameters
            )
            some = ", ".join(dict.fromkeys(names))
            raise InputError(f"model.freeze: {pattern} matches no parameter; the model has {some}")
        for name in found:
            parameters[name].requires_grad_(False)
    if patterns and not any(parameter.requires_grad for parameter in parameters.values()):
        raise InputError("model.freeze leaves nothing to train")

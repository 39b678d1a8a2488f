"""A fairseq checkpoint of any age, as settings and weights under the names of release 0.12."""

import re
from pathlib import Path
from typing import Any

from torch import Tensor

from seqmill.utils.errors import InputError
from seqmill.utils.pickles import is_tensor, open_saved, unwrapped

# Bookkeeping, and the unused second copies that 0.12 keeps for its encoder's fast path.
_NOT_WEIGHTS = re.compile(
    r"\.version$|\._float_tensor$|\._linearized_weight$|^encoder\.layers\.\d+\.\w+_(weight|bias)$"
)
_OLD_NORMS = {"encoder": ["self_attn", "final"], "decoder": ["self_attn", "encoder_attn", "final"]}


def read_checkpoint(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Settings are named as fairseq's flags are, with underscores. Weights are fp32."""
    with open_saved(path) as saved:
        content = unwrapped(saved.content)
        if not isinstance(content, dict) or not isinstance(unwrapped(content.get("model")), dict):
            raise InputError(f"{path} is not a fairseq checkpoint: it holds no `model`")
        settings = _flat(content.get("args"))
        if not settings:
            sections = unwrapped(content.get("cfg")) or {}
            for name in ("criterion", "task", "model"):
                settings |= _flat(sections.get(name))
        weights = {
            name: saved.tensor(record).float()
            for name, record in unwrapped(content["model"]).items()
            if is_tensor(record) and not _NOT_WEIGHTS.search(name)
        }
    if not settings:
        raise InputError(f"{path} is not a fairseq checkpoint: it holds neither `args` nor `cfg`")
    return settings, {new: x for name, value in weights.items() for new, x in _modern(name, value)}


def _flat(section: Any, prefix: str = "") -> dict[str, Any]:
    """The plain values that are set. A newer `encoder.layers` is the older `encoder_layers`."""
    flat: dict[str, Any] = {}
    items = unwrapped(section)
    for name, item in items.items() if isinstance(items, dict) else ():
        value = unwrapped(item)
        if isinstance(value, dict) and not prefix:
            flat |= _flat(value, f"{name}_")
        elif isinstance(value, bool | int | float | str) and not str(value).startswith("${"):
            flat[f"{prefix}{name}"] = value
    return flat


def _modern(name: str, value: Tensor) -> list[tuple[str, Tensor]]:
    if name == "decoder.embed_out":
        return [("decoder.output_projection.weight", value)]
    if match := re.fullmatch(r"(.*)\.in_proj_(weight|bias)", name):
        parts = zip("qkv", value.chunk(3), strict=False)
        return [(f"{match[1]}.{letter}_proj.{match[2]}", part) for letter, part in parts]
    if match := re.fullmatch(r"((encoder|decoder)\.layers\.\d+)\.layer_norms\.(\d)\.(\w+)", name):
        for role in _OLD_NORMS[match[2]][int(match[3]) :][:1]:
            return [(f"{match[1]}.{role}_layer_norm.{match[4]}", value)]
    return [(name, value)]

"""Reading a fairseq checkpoint of any age, as settings and weights with release 0.12's names."""

import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from seqmill.hub.families import FAIRSEQ_SPARE_POSITIONS
from seqmill.utils.errors import InputError
from seqmill.utils.pickles import is_tensor, open_saved, unwrapped

SOURCE_EMBEDDING = "encoder.embed_tokens.weight"
TARGET_EMBEDDING = "decoder.embed_tokens.weight"
# These are bookkeeping, and the unused second copies that 0.12 keeps for its encoder's fast path.
_NOT_WEIGHTS = re.compile(
    r"\.version$|\._float_tensor$|\._linearized_weight$|^encoder\.layers\.\d+\.\w+_(weight|bias)$"
)
# Old checkpoints number a layer's norms in this order, where later ones name them.
_NUMBERED_NORMS = {
    "encoder": ["self_attn", "final"],
    "decoder": ["self_attn", "encoder_attn", "final"],
}


def read_checkpoint(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return a checkpoint's settings and its weights in fp32, without running its pickle.

    The settings are named as fairseq's flags are, with underscores.
    """
    with open_saved(path) as saved:
        content = unwrapped(saved.content)
        if not isinstance(content, dict) or not isinstance(unwrapped(content.get("model")), dict):
            raise InputError(f"{path} is not a fairseq checkpoint: it holds no `model`")
        settings = _flatten(content.get("args"))
        if not settings:  # Checkpoints that were configured by Hydra have sections.
            sections = unwrapped(content.get("cfg")) or {}
            for section in ("criterion", "task", "model"):
                settings |= _flatten(sections.get(section))
        weights: dict[str, Tensor] = {}
        for name, record in unwrapped(content["model"]).items():
            if is_tensor(record) and not _NOT_WEIGHTS.search(name):
                weights |= _upgrade_weight(name, saved.tensor(record).float())
    if not settings:
        raise InputError(f"{path} is not a fairseq checkpoint: it holds neither `args` nor `cfg`")
    return settings, weights


def convert_positions(table: Tensor, max_length: int) -> Tensor:
    """Drop the spare rows of fairseq's learnt positions, and cut or zero-pad to `max_length`."""
    table = table[FAIRSEQ_SPARE_POSITIONS:][:max_length]
    return torch.cat((table, table.new_zeros(max_length - len(table), *table.shape[1:])))


def _flatten(section: Any, prefix: str = "") -> dict[str, Any]:
    """Return a section's plain values, with a nested `encoder.layers` named `encoder_layers`.

    Unset values and Hydra's `${...}` references are left out.
    """
    items = unwrapped(section)
    if not isinstance(items, dict):
        return {}
    flat: dict[str, Any] = {}
    for name, item in items.items():
        value = unwrapped(item)
        if isinstance(value, dict) and not prefix:
            flat |= _flatten(value, f"{name}_")
        elif isinstance(value, bool | int | float | str) and not str(value).startswith("${"):
            flat[f"{prefix}{name}"] = value
    return flat


def _upgrade_weight(name: str, value: Tensor) -> dict[str, Tensor]:
    """Return what one stored tensor is in release 0.12: itself, renamed, or split in three."""
    if name == "decoder.embed_out":
        return {"decoder.output_projection.weight": value}
    if match := re.fullmatch(r"(.*)\.in_proj_(weight|bias)", name):
        attention, parameter = match.groups()
        thirds = zip("qkv", value.chunk(3), strict=False)
        return {f"{attention}.{letter}_proj.{parameter}": third for letter, third in thirds}
    if match := re.fullmatch(r"((encoder|decoder)\.layers\.\d+)\.layer_norms\.(\d)\.(\w+)", name):
        layer, side, number, parameter = match.groups()
        norms = _NUMBERED_NORMS[side]
        if int(number) < len(norms):
            return {f"{layer}.{norms[int(number)]}_layer_norm.{parameter}": value}
    return {name: value}

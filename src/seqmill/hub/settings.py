"""A family's `config.json` as our settings, and back."""

from typing import Any

from seqmill.hub.families import FAMILIES, Family
from seqmill.models.config import TransformerConfig
from seqmill.models.hf_model import HeadKind
from seqmill.nn.positions import Stretch

Settings = dict[str, Any]
_ACTIVATIONS = {"relu": "relu", "gelu": "gelu", "gelu_tanh": "gelu_new", "silu": "silu"}
_OUR_ACTIVATIONS = {theirs: ours for ours, theirs in _ACTIVATIONS.items()}
_OUR_ACTIVATIONS |= {"gelu_pytorch_tanh": "gelu_tanh", "swish": "silu"}
_STRETCH = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
_DROPOUT = {"dropout", "attention_dropout", "activation_dropout"}
# What the weights show, and not the settings.
_OF_WEIGHTS = {"source_vocab_size", "output_bias", "tie_output"}


class UnsupportedError(Exception):
    """Our Transformer cannot be this model, though transformers may know it."""


def read_settings(family: Family, stored: Settings) -> TransformerConfig:
    theirs = family.defaults | {key: x for key, x in stored.items() if x is not None}
    rope = theirs.get("rope_scaling") or theirs.get("rope_parameters") or {}
    theirs |= {key: x for key, x in rope.items() if key in ("rope_theta", "partial_rotary_factor")}
    theirs["rope_scaling"] = _stretch(rope)
    for key, value in (family.required | {"add_cross_attention": False}).items():
        if theirs.get(key, value) != value:
            raise UnsupportedError(f"{key} is {theirs[key]}")

    ours = dict(family.fixed)
    for name, keys in family.settings.items():
        values = [theirs[key] for key in keys.split(",") if key in theirs]
        if len(set(values)) > 1 and name not in _DROPOUT:
            raise UnsupportedError(f"{keys.replace(',', ' and ')} differ")
        ours |= {name: values[0]} if values else {}
    if "activation" in ours and "activation" in family.settings:
        if ours["activation"] not in _OUR_ACTIVATIONS:
            raise UnsupportedError(f"its activation is {ours['activation']}")
        ours["activation"] = _OUR_ACTIVATIONS[ours["activation"]]
    if isinstance(ours.get("width"), int):
        ours.setdefault("ffn", 4 * ours["width"])
    config = TransformerConfig(**ours)

    changes: Settings = {"max_length": config.max_length - _counted_positions(family)}
    if family.window and (window := stored.get(*family.window)):
        changes = {"max_length": min(config.max_length, window), "windowed": True}
    changes["source_vocab_size"] = None  # The weights show whether there are two tables.
    if config.key_heads == config.heads:
        changes["key_heads"] = None
    if config.head_width == config.width / config.heads:
        changes["head_width"] = None
    return config.model_copy(update=changes)


def write_settings(family: Family, config: TransformerConfig) -> Settings:
    heads, stretch = config.self_attention, config.rotary_stretch
    ours = config.model_dump() | {
        "max_length": config.max_length + _counted_positions(family),
        "activation": _ACTIVATIONS.get(config.activation, config.activation),
        "tie_output": config.tie_output and not config.source_vocab_size,
        "source_vocab_size": config.source_vocab_size or config.vocab_size,
        "key_heads": heads.keys,
        "head_width": heads.width,
        "rotary_stretch": stretch and dict(zip(_STRETCH, stretch, strict=True), rope_type="llama3"),
    }
    own = {key: ours[name] for name, keys in family.settings.items() for key in keys.split(",")}
    return own | family.exported


def revised(family: Family, stored: Settings, config: TransformerConfig) -> Settings:
    """A model's first settings, with the sizes that training may have raised."""
    before = read_settings(family, stored)
    sizes = {name: getattr(config, name) for name in ("vocab_size", "max_length")}
    old, new = (write_settings(family, x) for x in (before, before.model_copy(update=sizes)))
    changes = {key: value for key, value in new.items() if value != old[key]}
    if "decoder_vocab_size" in stored:
        changes["decoder_vocab_size"] = config.vocab_size
    return stored | changes


def model_type_for(kind: HeadKind, config: TransformerConfig) -> str | None:
    """The first family whose settings, read back, give the same model."""
    ignored = _DROPOUT | _OF_WEIGHTS
    for name, family in FAMILIES.items():
        try:
            if family.serves(kind):
                again = read_settings(family, write_settings(family, config))
                if again.model_dump(exclude=ignored) == config.model_dump(exclude=ignored):
                    return name
        except (UnsupportedError, ValueError):
            continue
    return None


def _counted_positions(family: Family) -> int:
    """RoBERTa's settings count the spare rows, and BART's do not."""
    return family.spare_positions if family.kind == "masked" else 0


def _stretch(rope: Settings) -> Stretch | None:
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "default":
        return None
    if kind != "llama3" or not all(key in rope for key in _STRETCH):
        raise UnsupportedError(f"its rotary positions are of the type {kind}")
    return Stretch(*(rope[key] for key in _STRETCH))

"""Converting between a family's `config.json` and a `TransformerConfig`."""

from typing import Any

from pydantic import TypeAdapter

from seqmill.hub.families import FAMILIES, Family
from seqmill.models.config import TransformerConfig
from seqmill.models.hf_model import HeadKind
from seqmill.nn.positions import RopeScaling
from seqmill.utils.numbers import Count

HfSettings = dict[str, Any]  # The content of a `config.json` in transformers' format.

_ACTIVATION_TO_HF = {"relu": "relu", "gelu": "gelu", "gelu_tanh": "gelu_new", "silu": "silu"}
_ACTIVATION_FROM_HF = {
    **{hf_name: name for name, hf_name in _ACTIVATION_TO_HF.items()},
    "gelu_pytorch_tanh": "gelu_tanh",
    "swish": "silu",
}
# The keys of Llama 3's rotary scaling, in the order of the fields of `RopeScaling`.
_STRETCH_KEYS = (
    "factor",
    "low_freq_factor",
    "high_freq_factor",
    "original_max_position_embeddings",
)
_DROPOUT_FIELDS = {"dropout", "attention_dropout", "activation_dropout"}
# These fields are decided by which weights a model has, and not by its `config.json`.
_FIELDS_FROM_WEIGHTS = {"source_vocab_size", "output_bias", "tie_output"}
_WINDOW: TypeAdapter[int] = TypeAdapter(Count)


class UnsupportedError(Exception):
    """The reason why seqmill's Transformer cannot run a model, which transformers still may."""


def read_settings(family: Family, stored: HfSettings) -> TransformerConfig:
    """Return the config that a `config.json` describes, or raise an `UnsupportedError`."""
    settings = _normalise(family, stored)
    for key, supported in (family.required | {"add_cross_attention": False}).items():
        if settings.get(key, supported) != supported:
            raise UnsupportedError(f"{key} is {settings[key]}")
    config = TransformerConfig(**_read_fields(family, settings))

    changes: dict[str, Any] = {
        "max_length": config.max_length - _counted_spare_positions(family),
        "source_vocab_size": None,  # The weights show whether there are two tables.
    }
    if family.window and (window := stored.get(*family.window)):
        # Within one window's length, sliding-window attention is ordinary attention.
        changes["max_length"] = min(config.max_length, _WINDOW.validate_python(window))
        changes["windowed"] = True
    # Values that equal their defaults are left unset, so that equal models have equal configs.
    if config.key_heads == config.heads:
        changes["key_heads"] = None
    if config.head_width == config.width / config.heads:
        changes["head_width"] = None
    return TransformerConfig(**dict(config) | changes)


def write_settings(family: Family, config: TransformerConfig) -> HfSettings:
    """Return a config as the keys of a family's `config.json`, less any that the family lacks."""
    fields = config.model_dump() | {
        "max_length": config.max_length + _counted_spare_positions(family),
        "activation": _ACTIVATION_TO_HF.get(config.activation, config.activation),
        "tie_output": config.tie_output and not config.source_vocab_size,
        "source_vocab_size": config.source_vocab_size or config.vocab_size,
        "encoder_heads": config.of_encoder.heads,
        "encoder_ffn": config.of_encoder.ffn,
        "key_heads": config.self_attention.keys,
        "head_width": config.self_attention.width,
    }
    if config.rotary_stretch:
        scaling = zip(_STRETCH_KEYS, config.rotary_stretch, strict=True)
        fields["rotary_stretch"] = dict(scaling, rope_type="llama3")
    settings = {
        key: fields[name] for name, keys in family.settings.items() for key in keys.split(",")
    }
    return settings | family.exported


def resized_settings(family: Family, stored: HfSettings, config: TransformerConfig) -> HfSettings:
    """Return a hub model's `config.json`, with the vocabulary, length and tying of `config`."""
    original = read_settings(family, stored)
    sizes = config.model_dump(include={"vocab_size", "max_length", "tie_output"})
    sizes["source_vocab_size"] = config.source_vocab_size
    before = write_settings(family, original)
    after = write_settings(family, original.model_copy(update=sizes))
    changes = {key: value for key, value in after.items() if value != before[key]}
    if "decoder_vocab_size" in stored:  # Marian repeats the size under this key.
        changes["decoder_vocab_size"] = config.vocab_size
    return stored | changes


def model_type_for(kind: HeadKind, config: TransformerConfig) -> str | None:
    """Return the first family with this head whose `config.json` reads back as the same config."""
    ignored = _DROPOUT_FIELDS | _FIELDS_FROM_WEIGHTS
    for model_type, family in FAMILIES.items():
        if not family.serves(kind):
            continue
        try:
            read_back = read_settings(family, write_settings(family, config))
        except (UnsupportedError, ValueError):
            continue
        if read_back.model_dump(exclude=ignored) == config.model_dump(exclude=ignored):
            return model_type
    return None


def _normalise(family: Family, stored: HfSettings) -> HfSettings:
    """Fill in a `config.json`'s defaults, and bring its rotary settings up to the top level."""
    settings = family.defaults | {key: value for key, value in stored.items() if value is not None}
    # Files written by transformers 4 have the first key, and later ones the second.
    rope = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
    for key in ("rope_theta", "partial_rotary_factor"):
        if key in rope:
            settings[key] = rope[key]
    settings["rope_scaling"] = _read_stretch(rope)
    return settings


def _read_fields(family: Family, settings: HfSettings) -> dict[str, Any]:
    """Return the fields of a `TransformerConfig`, by the family's `fixed` and `settings`."""
    fields = dict(family.fixed)
    for name, keys in family.settings.items():
        values = [settings[key] for key in keys.split(",") if key in settings]
        if any(value != values[0] for value in values) and name not in _DROPOUT_FIELDS:
            raise UnsupportedError(f"{keys.replace(',', ' and ')} differ")
        if values:
            fields[name] = values[0]
    if "activation" in fields and "activation" in family.settings:
        if str(fields["activation"]) not in _ACTIVATION_FROM_HF:
            raise UnsupportedError(f"its activation is {fields['activation']}")
        fields["activation"] = _ACTIVATION_FROM_HF[fields["activation"]]
    if isinstance(fields.get("width"), int):
        fields.setdefault("ffn", 4 * fields["width"])  # GPT-2 leaves it unset.
    return fields


def _read_stretch(rope: HfSettings) -> RopeScaling | None:
    """Return Llama 3's scaling of rotary positions, or None for none. Raise for any other kind."""
    rope_type = rope.get("rope_type", rope.get("type", "default"))
    if rope_type == "default":
        return None
    if rope_type != "llama3" or not all(key in rope for key in _STRETCH_KEYS):
        raise UnsupportedError(f"its rotary positions are of the type {rope_type}")
    return RopeScaling(*(rope[key] for key in _STRETCH_KEYS))


def _counted_spare_positions(family: Family) -> int:
    """Return the spare rows in `max_position_embeddings`. RoBERTa counts them; BART does not."""
    return family.spare_positions if family.kind == "masked" else 0

"""Converting the config and the weights of fairseq's `transformer` to those of seqmill's."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from seqmill.hub.families import FAIRSEQ_WEIGHTS
from seqmill.hub.weights import mapped_names
from seqmill.interop.fairseq.checkpoint import (
    SOURCE_EMBEDDING,
    TARGET_EMBEDDING,
    convert_positions,
)
from seqmill.interop.fairseq.settings import FairseqSettings
from seqmill.models.config import TransformerConfig
from seqmill.nn.blocks import Activation
from seqmill.utils.messages import first_few

_ACTIVATIONS: dict[str, Activation] = {
    "relu": "relu",
    "gelu": "gelu",
    "gelu_accurate": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
}
_OUTPUT_PROJECTION = "decoder.output_projection.weight"


def transformer_config(
    settings: FairseqSettings, weights: Mapping[str, Tensor]
) -> TransformerConfig:
    """Return a `transformer` checkpoint's config, or raise a `ValueError` if it is unsupported.

    Whatever the weights show is taken from them, since they cannot be out of date.
    """
    for flag in ("no_token_positional_embeddings", "cross_self_attention"):
        if getattr(settings, flag):
            raise ValueError(f"{flag} is not supported")
    if settings.activation_fn not in _ACTIVATIONS:
        raise ValueError(f"activation_fn={settings.activation_fn} is not supported")
    encoder = _stack_shape("encoder", settings, weights)
    target_embedding = weights[TARGET_EMBEDDING]
    is_shared = torch.equal(weights[SOURCE_EMBEDDING], target_embedding)
    return TransformerConfig(
        vocab_size=len(target_embedding),
        source_vocab_size=None if is_shared else len(weights[SOURCE_EMBEDDING]),
        max_length=max(settings.side_lengths(weights)),
        encoder_layers=_count_layers("encoder", weights),
        decoder_layers=_count_layers("decoder", weights),
        **_stack_shape("decoder", settings, weights),
        **{f"encoder_{name}": value for name, value in encoder.items()},
        activation=_ACTIVATIONS[settings.activation_fn],
        tie_output=torch.equal(weights.get(_OUTPUT_PROJECTION, target_embedding), target_embedding),
        scale_embedding=not settings.no_scale_embedding,
        embedding_norm="encoder.layernorm_embedding.weight" in weights,
        dropout=settings.dropout,
        attention_dropout=settings.attention_dropout,
        activation_dropout=settings.activation_dropout,
    )


def transformer_weights(
    weights: Mapping[str, Tensor], shapes: Mapping[str, torch.Size]
) -> dict[str, Tensor]:
    """Return a Transformer's parameters of these names and shapes, or raise a `ValueError`."""
    fairseq_names = {
        name: [aliases[0] for aliases in mapped_names(FAIRSEQ_WEIGHTS, name)] for name in shapes
    }
    # Every weight must find its place, or the model would silently be another.
    used = {name for names in fairseq_names.values() for name in names}
    if unused := sorted(weights.keys() - used - {SOURCE_EMBEDDING, _OUTPUT_PROJECTION}):
        raise ValueError(
            f"it has parts that are not supported: {first_few(unused[:3], len(unused))}"
        )
    if missing := sorted(used - weights.keys()):
        raise ValueError(f"it lacks {first_few(missing[:3], len(missing))}")
    state = {}
    for name, shape in shapes.items():
        value = torch.cat([weights[fairseq_name] for fairseq_name in fairseq_names[name]])
        if name.endswith("positions.weight"):
            value = convert_positions(value, shape[0])
        if value.shape != shape:
            raise ValueError(
                f"{fairseq_names[name][0]} does not have the shape of the other layers"
            )
        state[name] = value
    return state


def _stack_shape(
    side: str, settings: FairseqSettings, weights: Mapping[str, Tensor]
) -> dict[str, Any]:
    """Return the config's fields that the `encoder` or the `decoder` chooses for itself."""
    width = weights[f"{side}.embed_tokens.weight"].shape[-1]
    heads = getattr(settings, f"{side}_attention_heads")
    if width % heads:
        raise ValueError(f"{side}_attention_heads={heads} does not divide its width of {width}")
    return {
        "width": width,
        "heads": heads,
        "ffn": len(weights.get(f"{side}.layers.0.fc1.weight", ())),
        "norm_place": "pre" if getattr(settings, f"{side}_normalize_before") else "post",
        "positions": "learned" if f"{side}.embed_positions.weight" in weights else "sinusoidal",
    }


def _count_layers(side: str, weights: Mapping[str, Tensor]) -> int:
    """Return the number of layers that the `encoder` or the `decoder` has weights for."""
    return len({name.split(".")[2] for name in weights if name.startswith(f"{side}.layers.")})

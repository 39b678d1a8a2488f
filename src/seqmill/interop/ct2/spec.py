"""Describing seqmill's Transformer to CTranslate2 directly, so that transformers is not needed."""

from typing import Any

import torch
from torch import nn

from seqmill.models.config import TransformerConfig
from seqmill.models.transformer import Stack, Transformer

_ACTIVATIONS = {
    "relu": "RELU",
    "gelu": "GELU",
    "gelu_tanh": "GELUTanh",
    "silu": "SWISH",
    "swiglu": "SWISH",
}
_NORM_PARAMETERS = {"weight": "gamma", "bias": "beta"}


def build_spec(specs: Any, model: Transformer) -> Any:
    """Return a `TransformerSpec` that holds a model's weights. `specs` is `ctranslate2.specs`."""
    config = model.config
    encoder = config.of_encoder
    spec = specs.TransformerSpec(
        specs.TransformerEncoderSpec(config.encoder_layers, **_stack_options(specs, encoder)),
        specs.TransformerDecoderSpec(
            config.decoder_layers, alignment_heads=0, **_stack_options(specs, config)
        ),
    )
    spec.config.layer_norm_epsilon = config.norm_eps
    # Tied tables are cloned, since each use of them is quantised in place.
    spec.encoder.embeddings[0].weight = model.encoder_embedding.weight.clone()
    spec.decoder.embeddings.weight = model.embedding.weight
    spec.decoder.projection.weight = model.projection.weight.clone()
    if model.logits.bias is not None:
        spec.decoder.projection.bias = model.logits.bias
    _set_stack(spec.encoder, model.encoder, encoder)
    _set_stack(spec.decoder, model.decoder, config)
    return spec


def _stack_options(specs: Any, config: TransformerConfig) -> dict[str, Any]:
    """Return the arguments that the specs of an encoder and of a decoder both take."""
    options = {
        "num_heads": config.heads,
        "pre_norm": config.norm_place == "pre",
        "activation": specs.Activation[_ACTIVATIONS[config.activation]],
        "layernorm_embedding": config.embedding_norm,
        "ffn_glu": config.activation == "swiglu",
        "rms_norm": config.norm == "rms",
    }
    if config.positions == "rotary":  # A `rotary_dim` of 0 stands for the whole head.
        options |= {"rotary_dim": 0, "rotary_interleave": False, "rotary_base": config.rotary_base}
    return options


def _set_stack(spec: Any, stack: Stack, config: TransformerConfig) -> None:
    """Give the spec of an encoder or a decoder its positions, norms and blocks."""
    spec.scale_embeddings = config.scale_embedding
    if stack.positions is not None:
        spec.position_encodings.encodings = stack.positions(torch.arange(config.max_length))
    elif hasattr(spec, "position_encodings"):  # An encoder's spec has them even if it is rotary.
        spec.position_encodings.encodings = torch.zeros(config.max_length, config.width)
    if config.norm_place == "pre":
        _set_norm(spec.layer_norm, stack.norm)
    if config.embedding_norm:
        _set_norm(spec.layernorm_embedding, stack.embedding_norm)
    for block_spec, block in zip(spec.layer, stack.blocks, strict=True):
        _set_block(block_spec, block, is_gated=config.activation == "swiglu")


def _set_block(spec: Any, block: Any, is_gated: bool) -> None:
    """Give the spec of one block its attention and feed-forward weights."""
    attention = block.attention
    _set_norm(spec.self_attention.layer_norm, attention.norm)
    _set_linears(spec.self_attention.linear, attention.layer.qkv, attention.layer.out)
    if hasattr(block, "cross"):
        cross = block.cross
        _set_norm(spec.attention.layer_norm, cross.norm)
        _set_linears(spec.attention.linear, cross.layer.q, cross.layer.kv, cross.layer.out)
    ffn = block.ffn
    _set_norm(spec.ffn.layer_norm, ffn.norm)
    _set_linears([spec.ffn.linear_0, spec.ffn.linear_1], ffn.layer.up, ffn.layer.out)
    if is_gated:  # CTranslate2 keeps the gate and the value in separate layers.
        gate = spec.ffn.linear_0
        value = spec.ffn.linear_0_noact
        gate.weight, value.weight = (half.clone() for half in gate.weight.chunk(2))
        gate.bias, value.bias = (half.clone() for half in gate.bias.chunk(2))


def _set_norm(spec: Any, norm: nn.Module) -> None:
    """Give the spec of a norm its scale, and its bias if it has one."""
    for name, value in norm.state_dict().items():
        setattr(spec, _NORM_PARAMETERS[name], value)


def _set_linears(specs: list[Any], *layers: nn.Linear) -> None:
    """Give each spec the weight and the bias of the matching linear layer."""
    for spec, layer in zip(specs, layers, strict=True):
        spec.weight = layer.weight
        spec.bias = layer.bias

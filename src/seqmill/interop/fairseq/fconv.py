"""Converting the config and the weights of fairseq's `fconv` to those of seqmill's ConvS2S."""

import ast
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from seqmill.interop.fairseq.checkpoint import (
    SOURCE_EMBEDDING,
    TARGET_EMBEDDING,
    convert_positions,
)
from seqmill.interop.fairseq.settings import FairseqSettings
from seqmill.models.convs2s import ConvConfig, ConvLayer
from seqmill.utils.escaping import quoted
from seqmill.utils.messages import first_few

_MAX_LAYERS = 1000  # A list of layers comes from a file, and must not be able to fill the memory.
_TIED_OUTPUT = "decoder.fc3.weight"  # An untied output is weight-normalised, under other names.
# These parameters need only another name.
_RENAMED = {
    "embedding.weight": TARGET_EMBEDDING,
    "source_embedding.weight": SOURCE_EMBEDDING,
    "logits.bias": "decoder.fc3.bias",
}
# fairseq's name for each module of a block, with a place for the block's number.
_BLOCK_MODULES = {
    "convolution": "convolutions.{}",
    "projection": "projections.{}",
    "query": "attention.{}.in_projection",
    "context": "attention.{}.out_projection",
}


def fconv_config(settings: FairseqSettings, weights: Mapping[str, Tensor]) -> ConvConfig:
    """Return the config of an `fconv` checkpoint, or raise a `ValueError` if it is unsupported."""
    if "decoder.fc2.bias" not in weights:
        raise ValueError("an adaptive softmax is not supported")
    is_shared = torch.equal(weights[SOURCE_EMBEDDING], weights[TARGET_EMBEDDING])
    return ConvConfig(
        vocab_size=len(weights[TARGET_EMBEDDING]),
        source_vocab_size=None if is_shared else len(weights[SOURCE_EMBEDDING]),
        max_length=max(settings.side_lengths(weights)),
        width=weights[TARGET_EMBEDDING].shape[1],
        output_width=len(weights["decoder.fc2.bias"]),
        encoder=_read_stack("encoder", str(settings.encoder_layers), weights),
        decoder=_read_stack("decoder", str(settings.decoder_layers), weights),
        tie_output=_TIED_OUTPUT in weights,
        dropout=settings.dropout,
    )


def fconv_weights(
    weights: Mapping[str, Tensor], shapes: Mapping[str, torch.Size]
) -> dict[str, Tensor]:
    """Return a ConvS2S's parameters of these names and shapes, or raise a `ValueError`."""
    remaining = dict(weights)
    try:
        state = dict(_take_weights(remaining, shapes))
    except KeyError as error:
        raise ValueError(f"it lacks {error.args[0]}") from None
    # Every weight must find its place, or the model would silently be another.
    unused = sorted(remaining.keys() - {SOURCE_EMBEDDING, _TIED_OUTPUT})
    if unused:
        raise ValueError(
            f"it has parts that are not supported: {first_few(unused[:3], len(unused))}"
        )
    for name, shape in shapes.items():
        if state[name].shape != shape:
            raise ValueError(f"{name} does not fit the other layers")
    return state


def _read_stack(side: str, layer_list: str, weights: Mapping[str, Tensor]) -> list[ConvLayer]:
    """Return the layers of the `encoder` or the `decoder`.

    Their sizes come from the weights. Only the reach of each residual connection needs
    `layer_list`, which is the text of fairseq's `--encoder-layers` or `--decoder-layers`.
    """
    names = (f"{side}.convolutions.{n}.weight_v" for n in range(len(weights)))
    shapes = [weights[name].shape for name in names if name in weights]
    listed = _parse_layer_list(layer_list) if layer_list else [()] * len(shapes)
    if len(listed) != len(shapes) or not shapes:
        raise ValueError(f"{side}_layers lists {len(listed)} layers, and it has {len(shapes)}")
    layers = []
    for number, (shape, entry) in enumerate(zip(shapes, listed, strict=True)):
        kernel_size = shape[0]
        channels = shape[2] // 2  # The gated linear unit halves the convolution's outputs.
        residual = entry[2] if len(entry) > 2 else 1
        attends = side == "encoder" or f"{side}.attention.{number}.in_projection.bias" in weights
        layers.append(ConvLayer(channels, kernel_size, residual, attends))
    return layers


def _parse_layer_list(text: str) -> list[tuple[int, ...]]:
    """Parse a list of layers such as `[(512, 3)] * 9 + [(1024, 3)]`, which fairseq would `eval`."""
    try:
        layers = _evaluate(ast.parse(text.strip(), mode="eval").body)
        return [tuple(map(int, layer)) for layer in layers]
    except (SyntaxError, TypeError, ValueError, RecursionError):
        raise ValueError(
            f"{quoted(text)} is not a list of layers, such as [(512, 3)] * 20"
        ) from None


def _evaluate(node: ast.expr) -> Any:
    """Return the value of literals that are joined by `+` and repeated by `*`. Raise for others."""
    if not isinstance(node, ast.BinOp):
        return ast.literal_eval(node)
    left = _evaluate(node.left)
    right = _evaluate(node.right)
    if isinstance(node.op, ast.Add):
        return [*left, *right]
    count, items = (left, right) if isinstance(left, int) else (right, left)
    if not isinstance(node.op, ast.Mult) or count * len(items) > _MAX_LAYERS:
        raise ValueError
    return list(items) * count


def _take_weights(
    remaining: dict[str, Tensor], shapes: Mapping[str, torch.Size]
) -> Iterator[tuple[str, Tensor]]:
    """Yield each parameter in `shapes`, and remove from `remaining` the tensors that make it."""
    for name, shape in shapes.items():
        module = name.rpartition(".")[0]
        if name in _RENAMED:
            yield name, remaining.pop(_RENAMED[name])
        elif module.endswith(".positions"):
            table = remaining.pop(name.replace("positions", "embed_positions"))
            yield name, convert_positions(table, shape[0])
        elif name.endswith(".gain"):  # A weight-normalised module's three parameters go together.
            fairseq_module = _fairseq_module_name(module)
            gain = remaining.pop(f"{fairseq_module}.weight_g")
            direction = remaining.pop(f"{fairseq_module}.weight_v")
            matrix = _effective_matrix(gain, direction)
            yield name, matrix.norm(dim=1)
            yield f"{module}.weight", matrix
            yield f"{module}.bias", remaining.pop(f"{fairseq_module}.bias")


def _effective_matrix(gain: Tensor, direction: Tensor) -> Tensor:
    """Return the `[out, in]` matrix of a weight-normalised linear layer or convolution.

    A convolution's `direction` is `[kernel, in, out]`, and gives `[out, kernel * in]`.
    """
    # The oldest checkpoints normalise a convolution along other axes, which the gain's shape shows.
    axes = [axis for axis, size in enumerate(gain.shape) if size == 1]
    matrix = direction * gain / torch.linalg.vector_norm(direction, 2, axes, keepdim=True)
    return matrix.flatten(0, 1).T.contiguous() if matrix.ndim == 3 else matrix


def _fairseq_module_name(module: str) -> str:
    """Return fairseq's name for a weight-normalised module of ConvS2S."""
    match module.split("."):
        case [side, _, number, role]:
            return f"{side}.{_BLOCK_MODULES[role].format(number)}"
        case [side, "first"]:
            return f"{side}.fc1"
        case [side, _]:
            return f"{side}.fc2"
        case _:
            return "decoder.fc3"

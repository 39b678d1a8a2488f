"""The shape and the weights of fairseq's `fconv`, as those of our ConvS2S."""

import ast
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from seqmill.hub.families import FAIRSEQ_SPARE_POSITIONS
from seqmill.models.convs2s import ConvConfig, ConvLayer
from seqmill.utils.messages import first_few

_SOURCE, _TARGET = "encoder.embed_tokens.weight", "decoder.embed_tokens.weight"
_MOST_LAYERS = 1000


def fconv_config(
    layers: dict[str, str], weights: dict[str, Tensor], max_length: int, dropout: float
) -> ConvConfig:
    """The shape comes from the weights. Only the residuals need each side's stored `layers`."""

    def stack(side: str) -> list[ConvLayer]:
        names = (f"{side}.convolutions.{n}.weight_v" for n in range(len(weights)))
        shapes = [weights[name].shape for name in names if name in weights]
        listed = _listed(layers[side]) if layers[side] else [()] * len(shapes)
        if len(listed) != len(shapes) or not shapes:
            raise ValueError(f"{side}_layers lists {len(listed)} layers, and it has {len(shapes)}")
        attends = (
            f"{side}.attention.{n}.in_projection.bias" in weights for n in range(len(shapes))
        )
        return [
            ConvLayer(shape[2] // 2, shape[0], (*own[2:], 1)[0], reads or side == "encoder")
            for shape, own, reads in zip(shapes, listed, attends, strict=True)
        ]

    if "decoder.fc2.bias" not in weights:
        raise ValueError("an adaptive softmax is not supported")
    joint = torch.equal(weights[_SOURCE], weights[_TARGET])
    return ConvConfig(
        vocab_size=len(weights[_TARGET]),
        source_vocab_size=None if joint else len(weights[_SOURCE]),
        max_length=max_length,
        width=weights[_TARGET].shape[1],
        output_width=len(weights["decoder.fc2.bias"]),
        encoder=stack("encoder"),
        decoder=stack("decoder"),
        tie_output="decoder.fc3.weight" in weights,
        dropout=dropout,
    )


def _listed(text: str) -> list[tuple[int, ...]]:
    """What fairseq gave to `eval`: lists of tuples, added together and repeated."""

    def value(node: ast.expr) -> Any:
        if not isinstance(node, ast.BinOp):
            return ast.literal_eval(node)
        left, right = value(node.left), value(node.right)
        if isinstance(node.op, ast.Add):
            return [*left, *right]
        count, items = (left, right) if isinstance(left, int) else (right, left)
        if not isinstance(node.op, ast.Mult) or count * len(items) > _MOST_LAYERS:
            raise ValueError
        return [*items] * count

    try:
        return [tuple(map(int, own)) for own in value(ast.parse(text.strip(), mode="eval").body)]
    except (SyntaxError, TypeError, ValueError, RecursionError):
        raise ValueError(f"{text!r} is not a list of layers, such as [(512, 3)] * 20") from None


def fconv_weights(weights: dict[str, Tensor], wanted: dict[str, Tensor]) -> dict[str, Tensor]:
    """Every weight must find its place, or the model would silently be another."""
    left = dict(weights)
    try:
        converted = dict(_converted(left, wanted))
    except KeyError as error:
        raise ValueError(f"it lacks {error.args[0]}") from None
    if spare := sorted(left.keys() - {_SOURCE, "decoder.fc3.weight"}):
        raise ValueError(f"it has parts that are not supported: {first_few(spare[:3], len(spare))}")
    for name in (name for name, like in wanted.items() if converted[name].shape != like.shape):
        raise ValueError(f"{name} does not fit the other layers")
    return converted


def _converted(left: dict[str, Tensor], wanted: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    plain = {"embedding.weight": _TARGET, "source_embedding.weight": _SOURCE}
    plain["logits.bias"] = "decoder.fc3.bias"
    for ours, like in wanted.items():
        module = ours.rpartition(".")[0]
        if ours in plain:
            yield ours, left.pop(plain[ours])
        elif module.endswith(".positions"):
            table = left.pop(ours.replace("positions", "embed_positions"))
            table = table[FAIRSEQ_SPARE_POSITIONS:][: len(like)]
            yield ours, torch.cat((table, table.new_zeros(len(like) - len(table), table.shape[1])))
        elif ours.endswith(".gain"):
            gain, direction, bias = (
                left.pop(f"{_their_name(module)}.{x}") for x in ("weight_g", "weight_v", "bias")
            )
            # The oldest checkpoints normalise a convolution along other axes.
            axes = [axis for axis, size in enumerate(gain.shape) if size == 1]
            matrix = direction * gain / torch.linalg.vector_norm(direction, 2, axes, keepdim=True)
            matrix = matrix.flatten(0, 1).T.contiguous() if matrix.ndim == 3 else matrix
            yield from ((ours, matrix.norm(dim=1)), (f"{module}.weight", matrix))
            yield f"{module}.bias", bias


def _their_name(module: str) -> str:
    side, *rest = module.split(".")
    if len(rest) < 3:
        return f"{side}.{'fc1' if rest == ['first'] else 'fc2'}" if rest else "decoder.fc3"
    forms = {"convolution": "convolutions.{}", "projection": "projections.{}"}
    forms |= {"query": "attention.{}.in_projection", "context": "attention.{}.out_projection"}
    return f"{side}.{forms[rest[2]].format(rest[1])}"

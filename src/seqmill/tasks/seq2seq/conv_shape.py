"""How the `model.*` keys become the shape of a ConvS2S."""

import re
from itertools import groupby
from typing import Any

from seqmill.models.convs2s import ConvConfig, Layer
from seqmill.nn.dropout import MAX_WIDTH
from seqmill.utils.errors import InputError

_WMT = "9x512:3,4x1024:3,2x2048:1"
# Width, encoder and decoder. `small`, `base` and `big` have the layers of fairseq's
# fconv_iwslt_de_en, fconv and fconv_wmt_en_de.
_PRESETS = {
    "tiny": (128, "3x128:3", "2x128:3"),
    "small": (256, "4x256:3", "3x256:3"),
    "medium": (512, "8x512:3", "6x512:3"),
    "base": (512, "20x512:3", "20x512:3"),
    "big": (768, _WMT, _WMT),
}
_OWN = {"architecture", "init", "freeze", "preset", "layers", "width", "encoder", "decoder"}
_OWN |= {"tie_output", "dropout"}
_MOST_LAYERS = 1000


def conv_choices(given: dict[str, Any], usual: str, origin: ConvConfig | None) -> dict[str, Any]:
    """Values for the keys that are not given. `usual` is the preset that suits the corpus."""
    for key in (key for key, value in given.items() if value is not None and key not in _OWN):
        raise InputError(f"model.{key} is a Transformer's key, and this model is a ConvS2S")
    choices: dict[str, Any] = {"architecture": "convs2s", "tie_output": True, "dropout": 0.2}
    if preset := given["preset"] or (None if origin else usual):
        width, encoder, decoder = _PRESETS[preset]
        if given["width"] or given["layers"]:
            width, depths = given["width"] or width, [_layers("", x) for x in (encoder, decoder)]
            encoder, decoder = (f"{given['layers'] or len(x)}x{width}:3" for x in depths)
        choices |= {"preset": preset, "width": width, "encoder": encoder, "decoder": decoder}
    wanted = choices | {key: value for key, value in given.items() if value is not None}
    for key in {"encoder", "decoder"} & wanted.keys():
        wanted[key] = _written(_layers(key, wanted[key]))
    if origin is None:
        return choices
    fixed: dict[str, Any] = {"width": origin.width, "tie_output": origin.tie_output}
    fixed |= {key: _written(getattr(origin, key)) for key in ("encoder", "decoder")}
    wanted |= {"tie_output": given["tie_output"], "layers": given["layers"]}
    for key, value in (fixed | {"layers": len(origin.decoder)}).items():
        if wanted.get(key) not in (None, value) and not (key == "layers" and given["decoder"]):
            raise InputError(
                f"model.{key} would be {wanted[key]}, but the weights that the run starts from "
                f"have {value}"
            )
    return choices | fixed | {"dropout": origin.dropout}


def conv_config(
    keys: dict[str, Any], size: int, source_size: int | None, length: int
) -> ConvConfig:
    """From resolved keys."""
    return ConvConfig(
        vocab_size=size,
        source_vocab_size=source_size,
        max_length=length,
        output_width=keys["width"],
        encoder=_layers("encoder", keys["encoder"]),
        decoder=_layers("decoder", keys["decoder"]),
        **{key: keys[key] for key in ("width", "tie_output", "dropout")},
    )


def _layers(key: str, text: str) -> list[Layer]:
    layers = []
    for part in text.replace(" ", "").split(","):
        match = re.fullmatch(r"([1-9]\d*)x([1-9]\d*):([1-9]\d*)", part)
        if not match or int(match[1]) > _MOST_LAYERS or int(match[2]) > MAX_WIDTH:
            raise InputError(f"model.{key}={text}: write COUNTxCHANNELS:KERNEL, as in 4x256:3")
        layers += [Layer(int(match[2]), int(match[3]))] * int(match[1])
    return layers


def _written(layers: list[Layer]) -> str:
    runs = groupby(layers, lambda layer: f"{layer.channels}:{layer.kernel}")
    return ",".join(f"{len(list(alike))}x{shape}" for shape, alike in runs)

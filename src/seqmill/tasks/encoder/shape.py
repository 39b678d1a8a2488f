"""The `model.*` keys of an encoder, with BERT's sizes and components as their defaults."""

from collections.abc import Mapping
from typing import Any, ClassVar

from seqmill.tasks.common.shape import Preset, PresetName, TransformerSection


class EncoderModelSection(TransformerSection):
    """The `model.*` keys of a BERT-style encoder."""

    presets: ClassVar[Mapping[PresetName, Preset]] = {
        "tiny": Preset(2, 128, 4, 512, 0),
        "small": Preset(4, 256, 4, 1024, 5e5),
        "medium": Preset(8, 512, 8, 2048, 3e7),
        "base": Preset(12, 768, 12, 3072, 3e8),
        "big": Preset(24, 1024, 16, 4096, 3e9),
    }
    components: ClassVar[Mapping[str, Any]] = {
        "norm_place": "post",
        "positions": "learned",
        "activation": "gelu",
    }

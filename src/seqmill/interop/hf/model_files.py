"""A model's settings and weights, as the files of a stock transformers class."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors.torch import save_file

from seqmill.hub.families import FAMILIES
from seqmill.hub.settings import model_type_for, revised, write_settings
from seqmill.hub.weights import their_weights
from seqmill.models.config import TransformerConfig
from seqmill.tasks.common.transformer import TransformerTask
from seqmill.utils.files import write_json


def hf_model_type(task: TransformerTask) -> str:
    """The `model_type` that it came as or can leave as; or a ValueError."""
    config, tokenizer = task.config, task.tokenizer
    if task.stored.hub:
        return task.stored.hub.config["model_type"]
    assert isinstance(config, TransformerConfig) and task.kind is not None
    name = model_type_for(task.kind, config)
    if name is None:
        parts = config.model_dump(include={"norm", "norm_place", "positions", "activation"})
        shown = ", ".join(f"model.{name}={value}" for name, value in parts.items())
        normed = config.embedding_norm and task.kind == "seq2seq"
        raise ValueError(f"no stock class has {shown}" + " and normalised embeddings" * normed)
    if config.source_vocab_size and tokenizer.source is not tokenizer and name != "fsmt":
        raise ValueError(f"its class, {name}, has one vocabulary and this model two")
    return name


def write_hf_model(
    folder: Path,
    task: TransformerTask,
    model: Any,
    markers: Mapping[str, Any],
    stock_class: str | None,
) -> None:
    """`markers` are settings for a new `config.json`. `stock_class` replaces the family's usual."""
    config, name, hub = task.config, hf_model_type(task), task.stored.hub
    if not isinstance(config, TransformerConfig):
        model.inner.save_pretrained(folder)
        return
    family = FAMILIES[name]
    own = (
        revised(family, hub.config, config)
        if hub
        else write_settings(family, config) | dict(markers)
    )
    own = {key: value for key, value in own.items() if key not in ("torch_dtype", "_name_or_path")}
    own |= {
        "model_type": name,
        "architectures": [stock_class or family.stock_class],
        "dtype": "float32",
    }
    write_json(folder / "config.json", own)
    weights = their_weights(family, config, model.state_dict())
    save_file(
        {n: x.contiguous().clone() for n, x in weights.items()},
        folder / "model.safetensors",
        {"format": "pt"},
    )

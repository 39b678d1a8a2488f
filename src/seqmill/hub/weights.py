"""A family's weights as ours, and back."""

import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from seqmill.hub.families import Family
from seqmill.models.config import TransformerConfig
from seqmill.utils.errors import InputError
from seqmill.utils.files import read_json
from seqmill.utils.messages import first_few
from seqmill.utils.pickles import is_tensor, open_saved, unwrapped

_NOT_WEIGHTS = re.compile(r"\.(attn\.bias|masked_bias|inv_freq)$")


def their_names(table: Mapping[str, str], name: str) -> list[list[str]]:
    """The tensors that are stacked to make one of ours, each by all its names."""
    number = re.search(r"(?<=\.)\d+(?=\.)", name)
    general = name.replace(f".{number[0]}.", ".#.", 1) if number else name
    module, _, field = general.rpartition(".")
    entry, ending = (table[general], "") if general in table else (table.get(module), f".{field}")
    if entry is None:
        return []
    before, *rest = re.split("[{}]", entry.replace("#", number[0] if number else ""))
    stacked = [before + part + rest[1] for part in rest[0].split(",")] if rest else [before]
    return [[alias + ending for alias in part.split("|")] for part in stacked]


class StoredWeights:
    """The tensors in a folder, read when they are asked for."""

    def __init__(self, folder: Path, family: Family, location: str) -> None:
        self._family, self._location = family, location
        self._readers: dict[str, Callable[[], Tensor]] = {}
        for file in weight_files(folder, location):
            for name, read in _readers(file).items():
                name = re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", name))
                self._readers[name.removeprefix(family.prefix)] = read

    def has(self, name: str) -> bool:
        sources = self._sources(name)
        return bool(sources) and all(source in self._readers for source in sources)

    def get(self, name: str) -> Tensor:
        """One tensor, by our name."""
        if not self.has(name):
            missing = next(x for x in self._sources(name) if x not in self._readers)
            raise InputError(f"{self._location} does not fit its config.json: it lacks {missing}")
        parts = [self._readers[source]().float() for source in self._sources(name)]
        if _is_transposed(self._family, name, parts[0]):
            parts = [part.T for part in parts]
        if len({part.shape[1:] for part in parts}) > 1:
            raise InputError(
                f"{self._location}: {' and '.join(self._sources(name))} differ in shape"
            )
        value = torch.cat(parts) if len(parts) > 1 else parts[0]
        if name.endswith("positions.weight"):
            return value[self._family.spare_positions :]
        return value.flatten() if name == "logits.bias" else value

    def each(self, shapes: Mapping[str, torch.Size]) -> Iterator[tuple[str, Tensor]]:
        """Every block's weights must find their place, or the model would silently be another."""
        used = {source for name in shapes for source in self._sources(name)}
        spare = [x for x in self._readers.keys() - used if re.search(r"\.\d+\.", x)]
        if spare := sorted(name for name in spare if not _NOT_WEIGHTS.search(name)):
            raise InputError(
                f"{self._location} does not fit its config.json, which has no place for "
                f"{first_few(spare[:2], len(spare))}"
            )
        for name, shape in shapes.items():
            if (value := self.get(name)).shape != shape:
                raise InputError(
                    f"{self._location} does not fit its config.json: {self._sources(name)[0]} "
                    f"gives the shape {list(value.shape)} where {list(shape)} is needed"
                )
            yield name, value

    def _sources(self, name: str) -> list[str]:
        parts = [
            [x.removeprefix("/") for x in own] for own in their_names(self._family.weights, name)
        ]
        if name == "embedding.weight" and self._family.kind == "seq2seq":
            parts[0].append("encoder.embed_tokens.weight")  # Any one of tied tensors may be kept.
        return [next((x for x in own if x in self._readers), own[0]) for own in parts]


def their_weights(
    family: Family, config: TransformerConfig, ours: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    ours, theirs = dict(ours), {}
    if config.source_vocab_size or not config.tie_output:  # transformers then ties nothing.
        ours.setdefault("output.weight", ours["embedding.weight"])
        ours.setdefault("source_embedding.weight", ours["embedding.weight"])
    for name, value in ours.items():
        if not (parts := their_names(family.weights, name)):
            continue
        if name.endswith("positions.weight"):
            value = torch.nn.functional.pad(value, (0, 0, family.spare_positions, 0))
        grouped = ".qkv." in name and len(parts) == 3
        pieces = value.split(config.self_attention.rows) if grouped else value.chunk(len(parts))
        for names, piece in zip(parts, pieces, strict=True):
            piece = piece.T if _is_transposed(family, name, piece) else piece
            for alias in names:
                full = alias[1:] if alias.startswith("/") else family.prefix + alias
                theirs[full] = piece[None] if full == "final_logits_bias" else piece
    return theirs


def weight_files(folder: Path, location: str) -> list[Path]:
    for name in ("model.safetensors", "pytorch_model.bin"):
        if (folder / name).is_file():
            return [folder / name]
        if (index := folder / f"{name}.index.json").is_file():
            files = read_json(index).get("weight_map", {}).values()
            return [folder / Path(file).name for file in sorted(set(files))]
    raise InputError(f"{location} holds neither model.safetensors nor pytorch_model.bin")


def _is_transposed(family: Family, name: str, value: Tensor) -> bool:
    return family.transposed and ".blocks." in name and value.ndim == 2


def _readers(path: Path) -> dict[str, Callable[[], Tensor]]:
    if path.suffix != ".safetensors":
        with open_saved(path) as saved:
            items = unwrapped(saved.content).items()
            return {name: saved.tensor(item).detach for name, item in items if is_tensor(item)}
    try:
        file = safe_open(path, "pt")
    except (OSError, SafetensorError) as error:
        raise InputError(f"cannot read {path}: {error}") from error
    return {name: partial(file.get_tensor, name) for name in file.keys()}  # noqa: SIM118

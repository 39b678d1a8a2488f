"""`seqmill import elmo`: bilm-tf's `options.json` and HDF5 weights as a model folder."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import ValidationError
from torch import Tensor

from seqmill.core.model_folder import write_model
from seqmill.data.tokenizers.words import WordTokenizer
from seqmill.models.elmo import CHARACTERS, CharacterConfig, ElmoConfig
from seqmill.recipe.parse import explain
from seqmill.tasks.elmo.reading import SPECIAL_TOKENS
from seqmill.tasks.elmo.task import Elmo
from seqmill.utils.errors import InputError
from seqmill.utils.extras import require
from seqmill.utils.files import check_new_folder, read_json
from seqmill.utils.messages import log

Read = Callable[..., Tensor]  # From a data set's name and shape.


def import_elmo(weights: Path, options: Path, out: Path) -> None:
    check_new_folder(out)
    config, h5py = _config(options), require("h5py", "seqmill import elmo", "elmo")
    if not weights.is_file():
        raise InputError(f"there is no file {weights}")

    def read(name: str, *shape: int) -> Tensor:
        steps = name.split("/")
        # HDF5 can point into other files, which an import has no business reading.
        for depth in range(1, len(steps) + 1):
            if not isinstance(file.get("/".join(steps[:depth]), getlink=True), h5py.HardLink):
                raise InputError(f"{weights} does not fit {options}: it has no {name}")
        found = file[name]
        plain = isinstance(found, h5py.Dataset) and not (found.external or found.is_virtual)
        if not plain or found.dtype.kind != "f":
            raise InputError(f"{weights}: {name} is not an array of numbers in this file")
        if found.shape != shape:
            raise InputError(
                f"{weights} does not fit {options}: {name} is {found.shape} and should be {shape}"
            )
        unused.discard(name)
        return torch.from_numpy(found[()].astype(np.float32))

    try:
        with h5py.File(weights, "r") as file:
            names: list[str] = []
            file.visit(names.append)
            unused = {
                x for x in names if x.startswith(("CNN", "RNN")) and hasattr(file[x], "shape")
            }
            tensors = dict([*_input_layer(config, read), *_directions(config, read)])
    except (OSError, RuntimeError, KeyError) as error:
        raise InputError(f"{weights} cannot be read as HDF5: {error}") from error
    if unused:
        raise InputError(f"{weights} does not fit {options}: it also has {min(unused)}")
    task = Elmo({"elmo": config}, WordTokenizer(SPECIAL_TOKENS, (), "spaces"))
    write_model(out, "elmo", task, {name: x.contiguous() for name, x in tensors.items()})
    log.info(
        f"The model is in {out}: {config.layers + 1} layers of width {2 * config.width}, for "
        "seqmill embed"
    )


def _config(path: Path) -> ElmoConfig:
    options: Any = read_json(path)
    if "lstm" in options and "char_cnn" not in options:
        raise InputError(f"{path} has no char_cnn; only models that read characters are imported")
    try:
        cnn, lstm = options["char_cnn"], options["lstm"]
        characters = CharacterConfig(
            width=cnn["embedding"]["dim"],
            filters=cnn["filters"],
            highways=cnn.get("n_highway") or 0,
            activation=cnn["activation"],
            word_length=cnn["max_characters_per_token"],
        )
        return ElmoConfig(
            vocab_size=0,
            characters=characters,
            layers=lstm.get("n_layers", 1),
            width=lstm["projection_dim"],
            cell=lstm["dim"],
            cell_clip=lstm.get("cell_clip") or 0,
            output_clip=lstm.get("proj_clip") or 0,
            skips=lstm["use_skip_connections"],
            dropout=options.get("dropout", 0.1),
        )
    except KeyError as error:
        raise InputError(f"{path} has no {error.args[0]}, as ELMo's options do") from None
    except (TypeError, AttributeError):
        raise InputError(f"{path} is not laid out as ELMo's options are") from None
    except ValidationError as error:
        raise InputError(f"{path}: {explain(error)}") from None


def _input_layer(config: ElmoConfig, read: Read) -> Iterator[tuple[str, Tensor]]:
    cnn = config.characters
    assert cnn is not None
    yield "embedding.characters.weight", read("char_embed", CHARACTERS, cnn.width)
    for n, (span, count) in enumerate(cnn.filters):
        kernel = read(f"CNN/W_cnn_{n}", 1, span, cnn.width, count)
        yield f"embedding.filters.{n}.weight", kernel[0].permute(2, 1, 0)
        yield f"embedding.filters.{n}.bias", read(f"CNN/b_cnn_{n}", count)
    features = sum(count for _, count in cnn.filters)
    linears = {
        f"highways.{n}.{ours}": (f"CNN_high_{n}", theirs, features)
        for n in range(cnn.highways)
        for ours, theirs in (("gate", "carry"), ("transform", "transform"))
    }
    if features != config.width:
        linears["projection"] = "CNN_proj", "proj", config.width
    for ours, (group, name, outputs) in linears.items():
        yield f"embedding.{ours}.weight", read(f"{group}/W_{name}", features, outputs).T
        yield f"embedding.{ours}.bias", read(f"{group}/b_{name}", outputs)


def _directions(config: ElmoConfig, read: Read) -> Iterator[tuple[str, Tensor]]:
    width, cell = config.width, config.cell
    for side in range(2):
        for n in range(config.layers):
            ours = f"directions.{side}.blocks.{n}"
            theirs = f"RNN_{side}/RNN/MultiRNNCell/Cell{n}/LSTMCell"
            of_input, of_output = read(f"{theirs}/W_0", 2 * width, 4 * cell).chunk(2)
            yield f"{ours}.input.weight", of_input.T
            yield f"{ours}.recurrent.weight", of_output.T
            yield f"{ours}.input.bias", read(f"{theirs}/B", 4 * cell)
            if cell != width:
                yield f"{ours}.projection.weight", read(f"{theirs}/W_P_0", cell, width).T

"""`seqmill import elmo`: turning bilm-tf's `options.json` and HDF5 weights into a model folder."""

from collections.abc import Iterator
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


def import_elmo(weights: Path, options: Path, out: Path) -> None:
    """Write a new model folder at `out`, from bilm-tf's HDF5 file and its `options.json`."""
    check_new_folder(out)
    config = _read_options(options)
    h5py = require("h5py", "seqmill import elmo", "elmo")
    if not weights.is_file():
        raise InputError(f"there is no file {weights}")
    try:
        with h5py.File(weights, "r") as file:
            arrays = _Hdf5Arrays(h5py, file, weights, options)
            state = dict(_convert_character_cnn(config, arrays))
            state.update(_convert_lstms(config, arrays))
    except (OSError, RuntimeError, KeyError) as error:
        raise InputError(f"{weights} cannot be read as HDF5: {error}") from error
    arrays.check_all_read()
    task = Elmo({"elmo": config}, WordTokenizer(SPECIAL_TOKENS, (), "spaces"))
    write_model(out, "elmo", task, {name: value.contiguous() for name, value in state.items()})
    log.info(
        f"The model is in {out}: {config.layers + 1} layers of width {2 * config.width}, for "
        "seqmill embed"
    )


class _Hdf5Arrays:
    """The arrays in an open HDF5 file, each checked against the shape that the options imply."""

    def __init__(self, h5py: Any, file: Any, weights: Path, options: Path) -> None:
        """Take the library and the open file. The two paths are only for messages."""
        self._h5py = h5py
        self._file = file
        self._path = weights
        self._mismatch = f"{weights} does not fit {options}"
        names: list[str] = []
        file.visit(names.append)
        self._unread = {
            name
            for name in names
            if name.startswith(("CNN", "RNN")) and hasattr(file[name], "shape")
        }

    def read(self, name: str, *shape: int) -> Tensor:
        """Return an array in fp32, and raise unless it is in this very file and has this shape."""
        # HDF5 can point into other files, which an import has no business reading.
        components = name.split("/")
        for depth in range(1, len(components) + 1):
            link = self._file.get("/".join(components[:depth]), getlink=True)
            if not isinstance(link, self._h5py.HardLink):
                raise InputError(f"{self._mismatch}: it has no {name}")
        array = self._file[name]
        is_local = isinstance(array, self._h5py.Dataset) and not (
            array.external or array.is_virtual
        )
        if not is_local or array.dtype.kind != "f":
            raise InputError(f"{self._path}: {name} is not an array of numbers in this file")
        if array.shape != shape:
            raise InputError(f"{self._mismatch}: {name} is {array.shape} and should be {shape}")
        self._unread.discard(name)
        return torch.from_numpy(array[()].astype(np.float32))

    def check_all_read(self) -> None:
        """Raise if the file has weights that the options gave no place to."""
        if self._unread:
            raise InputError(f"{self._mismatch}: it also has {min(self._unread)}")


def _read_options(path: Path) -> ElmoConfig:
    """Return the config that bilm-tf's `options.json` describes, for a model with no softmax."""
    options: Any = read_json(path)
    if "lstm" in options and "char_cnn" not in options:
        raise InputError(f"{path} has no char_cnn; only models that read characters are imported")
    try:
        cnn = options["char_cnn"]
        lstm = options["lstm"]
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


def _convert_character_cnn(config: ElmoConfig, arrays: _Hdf5Arrays) -> Iterator[tuple[str, Tensor]]:
    """Yield the named weights of the character table, filters, highway layers and projection."""
    cnn = config.characters
    assert cnn is not None
    yield "embedding.characters.weight", arrays.read("char_embed", CHARACTERS, cnn.width)
    for n, (span, channels) in enumerate(cnn.filters):
        kernel = arrays.read(f"CNN/W_cnn_{n}", 1, span, cnn.width, channels)
        yield f"embedding.filters.{n}.weight", kernel[0].permute(2, 1, 0)
        yield f"embedding.filters.{n}.bias", arrays.read(f"CNN/b_cnn_{n}", channels)
    features = sum(channels for _, channels in cnn.filters)

    def linear(module: str, group: str, name: str, outputs: int) -> Iterator[tuple[str, Tensor]]:
        """Yield a linear layer's weight, transposed for PyTorch, and its bias."""
        yield f"embedding.{module}.weight", arrays.read(f"{group}/W_{name}", features, outputs).T
        yield f"embedding.{module}.bias", arrays.read(f"{group}/b_{name}", outputs)

    for n in range(cnn.highways):
        yield from linear(f"highways.{n}.gate", f"CNN_high_{n}", "carry", features)
        yield from linear(f"highways.{n}.transform", f"CNN_high_{n}", "transform", features)
    if features != config.width:
        yield from linear("projection", "CNN_proj", "proj", config.width)


def _convert_lstms(config: ElmoConfig, arrays: _Hdf5Arrays) -> Iterator[tuple[str, Tensor]]:
    """Yield the named weights of every LSTM layer, forward and then backward."""
    gates = 4 * config.cell
    for direction in range(2):
        for layer in range(config.layers):
            module = f"directions.{direction}.blocks.{layer}"
            group = f"RNN_{direction}/RNN/MultiRNNCell/Cell{layer}/LSTMCell"
            # TensorFlow has one matrix for the input and the previous output, in that order.
            from_input, from_output = arrays.read(f"{group}/W_0", 2 * config.width, gates).chunk(2)
            yield f"{module}.input.weight", from_input.T
            yield f"{module}.recurrent.weight", from_output.T
            yield f"{module}.input.bias", arrays.read(f"{group}/B", gates)
            if config.cell != config.width:
                projection = arrays.read(f"{group}/W_P_0", config.cell, config.width)
                yield f"{module}.projection.weight", projection.T

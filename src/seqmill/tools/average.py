"""`seqmill average`: the mean of the weights in a run's last checkpoints."""

from pathlib import Path

from safetensors.torch import load_file
from torch import Tensor

from seqmill.core.model_folder import CONFIG, WEIGHTS
from seqmill.core.registry import BUILT_IN, task_named_by_user
from seqmill.core.run_folder import RunFolder
from seqmill.core.table_layouts import stored_layouts
from seqmill.inference.run_columns import read_table_layouts
from seqmill.training.checkpoints import Checkpoints, is_intact, read_checkpoint
from seqmill.utils.errors import InputError
from seqmill.utils.files import check_new_folder, new_folder, read_json, write_json
from seqmill.utils.messages import counted, log
from seqmill.utils.tensors import LazyFullTensor, Tensors, write_tensors


def average_checkpoints(run: Path, last: int, out: Path) -> None:
    """Write a new model folder `out` with the mean weights of a run's `last` intact checkpoints."""
    check_new_folder(out)
    checkpoints = _find_last_checkpoints(run, last)
    means = _mean_weights(checkpoints)
    with new_folder(out) as tmp_path:
        for file in read_checkpoint(checkpoints[-1]).model_files():
            if file.name != WEIGHTS:
                (tmp_path / file.name).write_bytes(file.read_bytes())
        _add_table_layouts(tmp_path / CONFIG, checkpoints[-1])
        write_tensors(tmp_path / WEIGHTS, means)
    log.info(f"The mean of {', '.join(path.name for path in checkpoints)} is in {out}")


def _add_table_layouts(config_path: Path, checkpoint: Path) -> None:
    """Give a config the layouts that an older checkpoint has only in its recipe."""
    config = read_json(config_path)
    if "tables" not in config and config["task"] in BUILT_IN:
        layouts = read_table_layouts(checkpoint, task_named_by_user(config["task"]).recipe_type)
        write_json(config_path, config | stored_layouts(layouts))


def _find_last_checkpoints(run: Path, count: int) -> list[Path]:
    """Return a run's last `count` intact checkpoints, oldest first, or raise if it has fewer."""
    if not RunFolder(run).is_marked():
        raise InputError(f"{run} is not a run folder")
    checkpoints: list[Path] = []
    for path in reversed(Checkpoints(RunFolder(run).checkpoints).all()):
        if len(checkpoints) < count and is_intact(path):
            checkpoints.insert(0, path)
    if len(checkpoints) < count:
        raise InputError(
            f"{run} has {counted(len(checkpoints), 'whole checkpoint')}, and --last asks for "
            f"{count}; a run keeps more with checkpoint.keep"
        )
    return checkpoints


def _mean_weights(checkpoints: list[Path]) -> Tensors:
    """Average the checkpoints' weights in fp64. A tensor of integers keeps its last value."""
    sums: dict[str, Tensor] = {}
    for path in checkpoints:
        weights = load_file(path / WEIGHTS)
        for name, tensor in weights.items():
            sums[name] = tensor.double() + sums.get(name, 0)
    for name, tensor in weights.items():
        if tensor.is_floating_point():
            weights[name] = (sums[name] / len(checkpoints)).to(tensor.dtype)
    return {name: LazyFullTensor.of(tensor) for name, tensor in weights.items()}

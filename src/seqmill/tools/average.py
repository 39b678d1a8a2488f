"""`seqmill average`: the mean of the weights in a run's last checkpoints."""

from pathlib import Path

from safetensors.torch import load_file
from torch import Tensor

from seqmill.core.model_folder import WEIGHTS
from seqmill.core.run_folder import RunFolder
from seqmill.training.checkpoints import Checkpoints, is_intact, read_checkpoint
from seqmill.utils.errors import InputError
from seqmill.utils.files import check_new_folder, new_folder
from seqmill.utils.messages import counted, log
from seqmill.utils.tensors import LazyFullTensor, write_tensors


def average_checkpoints(run: Path, last: int, out: Path) -> None:
    check_new_folder(out)
    if not RunFolder(run).is_marked():
        raise InputError(f"{run} is not a run folder")
    paths: list[Path] = []
    for path in reversed(Checkpoints(RunFolder(run).checkpoints).all()):
        if len(paths) < last and is_intact(path):
            paths.insert(0, path)
    if len(paths) < last:
        raise InputError(
            f"{run} has {counted(len(paths), 'whole checkpoint')}, and --last asks for {last}; "
            "a run keeps more with checkpoint.keep"
        )
    sums: dict[str, Tensor] = {}
    for path in paths:
        weights = load_file(path / WEIGHTS)
        for name, value in weights.items():
            sums[name] = value.double() + sums.get(name, 0)
    means = {
        name: LazyFullTensor.of((sums[name] / last).to(x.dtype) if x.is_floating_point() else x)
        for name, x in weights.items()
    }
    with new_folder(out) as tmp_path:
        for file in read_checkpoint(paths[-1]).model_files():
            if file.name != WEIGHTS:
                (tmp_path / file.name).write_bytes(file.read_bytes())
        write_tensors(tmp_path / WEIGHTS, means)
    log.info(f"The mean of {', '.join(path.name for path in paths)} is in {out}")

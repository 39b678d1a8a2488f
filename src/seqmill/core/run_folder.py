"""The run folder: claiming it, and the files in it that are not checkpoints or logs."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from seqmill.core.model_folder import WEIGHTS
from seqmill.recipe.schema import Recipe
from seqmill.recipe.sources import to_yaml
from seqmill.utils.errors import InputError
from seqmill.utils.files import (
    atomic_write,
    check_format,
    checksum,
    is_temporary,
    read_json,
    remove_temporaries,
    write_json,
)

FORMAT = 1
RECIPE = "recipe.yaml"
_MARKER = "seqmill-run.json"
_LIMIT = "micro-tokens.json"
_LOCK = ".seqmill-lock"
# An empty folder may hold these: our lock, and what file systems and file managers leave.
_LITTER = {_LOCK, "lost+found", ".DS_Store", "Thumbs.db", ".gitkeep"}


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.cache = path / "cache"
        self.checkpoints = path / "checkpoints"
        self.model = path / "model"
        self.snapshots = path / "snapshots"
        self.validation = path / "validation"
        self.metrics = path / "metrics.jsonl"
        self.tensorboard = path / "tensorboard"
        self.trace = path / "trace.json"
        self.profile_trace = path / "profile-trace.json"
        self.recipe = path / RECIPE
        self.events = path / "events.jsonl"
        self.statistics = path / "statistics.json"
        self.samples = path / "samples.json"
        self.report = path / "report.html"

    def write_recipe(self, recipe: Recipe) -> None:
        with atomic_write(self.recipe) as tmp_path:
            tmp_path.write_text(to_yaml(recipe.model_dump()), encoding="utf-8")

    def limit_micro_tokens(self, layout: str, micro_tokens: int) -> None:
        """Leave word for the next processes of this layout, which ran out of memory."""
        with atomic_write(self.path / _LIMIT) as tmp_path:
            write_json(tmp_path, {layout: micro_tokens})

    def micro_token_limits(self) -> dict[str, int]:
        return read_json(self.path / _LIMIT) if (self.path / _LIMIT).exists() else {}

    def is_marked(self) -> bool:
        return (self.path / _MARKER).exists()

    def snapshot(self, step: int) -> Path:
        return self.snapshots / f"step-{step}"

    def write_validation_output(self, step: int, ending: str, text: str) -> None:
        self.validation.mkdir(exist_ok=True)
        with atomic_write(self.validation / f"step-{step}.{ending}") as tmp_path:
            tmp_path.write_bytes(text.encode())

    def publish(self, files: list[Path], model: Path) -> None:
        """Make a model folder a copy of these files. Within a run, only the weights ever differ."""
        if not model.exists():
            model.parent.mkdir(exist_ok=True)
            with atomic_write(model) as tmp_path:
                tmp_path.mkdir()
                for file in files:
                    shutil.copy(file, tmp_path)
            return
        for file in sorted(files, key=lambda file: file.name == WEIGHTS):
            copy = model / file.name
            if not copy.exists() or checksum(copy) != checksum(file):
                with atomic_write(copy) as tmp_path:
                    shutil.copy(file, tmp_path)


@contextmanager
def claim(path: Path) -> Iterator[RunFolder]:
    """Hold a new, empty or earlier run folder. A new run that is refused leaves nothing behind."""
    made = [folder for folder in (path, *path.parents) if not folder.exists()]
    lock = FileLock(path / _LOCK, timeout=0)
    try:
        _refuse_foreign(path)
        path.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise InputError(f"out={path} is in use by another seqmill command") from None
    except OSError as error:
        raise InputError(f"out={path} cannot be written: {error.strerror}") from error
    run = RunFolder(path)
    new = not run.is_marked()
    try:
        if new:
            with atomic_write(path / _MARKER) as tmp_path:
                write_json(tmp_path, {"format": FORMAT})
        check_format(read_json(path / _MARKER), FORMAT, path / _MARKER)
        for folder in (path, run.cache, run.checkpoints, run.model, run.snapshots, run.validation):
            remove_temporaries(folder)
        yield run
    except InputError:
        if new and not (path / RECIPE).exists():
            shutil.rmtree(run.cache, ignore_errors=True)
            # Anything else, such as a `data.cache` in here, must not look like a stranger's.
            if {item.name for item in path.iterdir()} <= {_MARKER, *_LITTER}:
                with suppress(OSError):
                    (path / _MARKER).unlink()
                    (path / _LOCK).unlink()
                    for folder in made:
                        folder.rmdir()
        raise
    finally:
        lock.release()


def _refuse_foreign(path: Path) -> None:
    if not path.exists() or (path / _MARKER).exists():
        return
    if not path.is_dir():
        raise InputError(f"out={path} is a file; name a new or empty folder")
    names = sorted(p.name for p in path.iterdir() if p.name not in _LITTER and not is_temporary(p))
    if names:
        raise InputError(
            f"out={path} holds files that are not a seqmill run, such as {names[0]}; "
            "name a new or empty folder"
        )

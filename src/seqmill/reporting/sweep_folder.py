"""A sweep's folder, and its record of what it asked of each run and how that run ended."""

from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field, StringConstraints, ValidationError

from seqmill.core.run_folder import RunFolder
from seqmill.reporting.contents import has_begun
from seqmill.reporting.summary import RunSummary, Texts
from seqmill.utils import limits
from seqmill.utils.errors import InputError
from seqmill.utils.files import atomic_write, read_json, write_json
from seqmill.utils.formats import StoredFormat
from seqmill.utils.numbers import Whole
from seqmill.utils.problems import first_problem

LENGTH_KEYS = ("train.steps", "train.epochs")
_FORMAT = StoredFormat()

# A run's name has a `=` and no separator, so it never leads out of the sweep's folder.
_RunName = Annotated[str, StringConstraints(pattern=r"^[^/\\:\x00]+=[^/\\:\x00]*$")]


class SweptRun(BaseModel):
    """One run of a sweep."""

    settings: Texts  # These are the settings that the sweep gives it.
    failure: str | None = None  # This says why its last attempt failed.
    # This is how it stood on finishing, which its folder no longer says once it trains for longer.
    result: RunSummary | None = None

    def was_lengthened(self, run: RunSummary) -> bool:
        """Return whether another command has asked this run for more updates than the sweep did."""
        return any(
            run.is_given(key) and float(run.settings[key]) > float(self.settings.get(key, 0))
            for key in LENGTH_KEYS
            if key in run.settings
        )

    def is_done(self, run: RunSummary) -> bool:
        """Return whether this run has finished, at the length that the sweep asks for."""
        lengths = {key: self.settings[key] for key in LENGTH_KEYS if key in self.settings}
        return run.state == "finished" and lengths.items() <= run.settings.items()


class SweepRecord(BaseModel):
    """The content of `seqmill-sweep.json`."""

    # Each process of every run has this many CPU threads, since their number changes the rounding.
    threads: Annotated[Whole, Field(ge=1, le=limits.WIDTH)] | None = None
    varied: list[str] = []  # These are the full keys that any command has varied, oldest first.
    runs: dict[_RunName, SweptRun] = {}  # Each is under the name of its folder.


def has_weights(path: Path) -> bool:
    """Return whether a run has saved anything. One that has not may start with any settings."""
    folder = RunFolder(path)
    return has_begun(path) and (folder.model.exists() or any(folder.checkpoints.glob("step-*")))


class SweepFolder:
    """The paths in a sweep's `out` folder, besides those of its runs."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.record = path / "seqmill-sweep.json"
        self.cache = path / "cache"
        self.logs = path / "logs"
        self.report = path / "report.html"

    def is_marked(self) -> bool:
        """Return whether the folder is a sweep's."""
        return self.record.is_file()

    def read(self) -> SweepRecord:
        """Return the sweep's record, which is empty if the folder is not a sweep's."""
        if not self.is_marked():
            return SweepRecord()
        try:
            return SweepRecord.model_validate(_FORMAT.upgrade(read_json(self.record), self.record))
        except ValidationError as error:
            raise InputError(f"{self.record}: {first_problem(error)}") from None

    def write(self, record: SweepRecord) -> None:
        """Replace the sweep's record, atomically."""
        with atomic_write(self.record) as tmp_path:
            write_json(tmp_path, {"format": _FORMAT.version} | record.model_dump(), 1)

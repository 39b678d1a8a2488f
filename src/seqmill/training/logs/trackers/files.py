"""What a run and its trackers' processes tell each other, most of it in `OUT/trackers`."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

from pydantic import BaseModel, ValidationError

from seqmill.utils.files import atomic_write

Stored = TypeVar("Stored", bound=BaseModel)
Outcome = Literal["finished", "stopped", "failed"]
# A tracker's process is ended once the run is over and it has done nothing for this long.
PATIENCE_SECONDS = 30.0


class TrackedRun(BaseModel):
    """A run as the trackers know it."""

    id: str
    name: str
    follows: str | None = None  # This is the id under which the folder was tracked before.
    fixed: dict[str, Any]  # These are the recipe's keys that decide the run.
    free: dict[str, Any]  # These are the keys that may change on resuming.
    fingerprint: str  # This is a hash of the fixed keys, the data and the run's length.
    times_lengthened: int  # The run has gone back this often, to train for longer.
    reached: int  # No command before the present one has logged a later update.


class SampleTable(BaseModel):
    """The samples of one validation."""

    columns: list[str]
    data: list[list[str]]


class Step(NamedTuple):
    """All that was logged about one update."""

    number: int
    metrics: dict[str, float]
    samples: SampleTable | None = None


class Ending(BaseModel):
    """The one message from a run to a tracker's process, which says that no more rows will come."""

    outcome: Outcome
    owes_validation: bool = False  # If so, the last step gets another row when the run resumes.
    best: dict[str, int | float] = {}  # This has the kept model's update and validation metrics.


class Receipt(BaseModel):
    """What one tracker held when it was last closed in good order."""

    id: str
    step: int = -1
    outcome: Outcome | None = None
    sessions: list[str] = []  # These are the folders that W&B has completed.


class TrackerFolder:
    """The files in `OUT/trackers`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.run = path / "run.json"

    def samples(self, step: int) -> Path:
        """Return the file with the `SampleTable` of the validation after an update."""
        return self.path / f"samples-{step}.json"

    def receipt_file(self, tracker: str) -> Path:
        """Return the file with a tracker's `Receipt`."""
        return self.path / f"{tracker}.json"

    def receipt(self, tracker: str, run: TrackedRun) -> Receipt:
        """Return a tracker's receipt for a run, which is empty if it has none."""
        stored = read(self.receipt_file(tracker), Receipt)
        return stored if stored and stored.id == run.id else Receipt(id=run.id)

    def lacking(self, trackers: Iterable[str], last_step: int) -> list[str]:
        """Return those of the trackers that do not have all of a run that has finished."""
        run = read(self.run, TrackedRun)
        receipts = {name: run and self.receipt(name, run) for name in trackers}
        whole = ("finished", last_step)
        return [name for name, x in receipts.items() if not x or (x.outcome, x.step) != whole]


def read(path: Path, kind: type[Stored]) -> Stored | None:
    """Return a file's content, or None if it is missing or damaged."""
    try:
        return kind.model_validate_json(path.read_bytes())
    except (FileNotFoundError, ValidationError):
        return None


def write(path: Path, content: BaseModel) -> None:
    """Replace a file, atomically."""
    path.parent.mkdir(exist_ok=True)
    with atomic_write(path) as tmp_path:
        tmp_path.write_text(content.model_dump_json(), "utf-8")

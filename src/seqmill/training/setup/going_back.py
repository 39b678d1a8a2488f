"""Taking a run's folder back to a checkpoint from before its decay, to train for longer.

What the shorter run made after that checkpoint is moved to `shorter/steps-N`, and nothing is
deleted. Every step can be repeated, and the run has gone back only with the last, which moves its
newest checkpoint. So after a crash, the longer command starts over and the shorter still resumes.
"""

import re
from pathlib import Path

from seqmill.core.run_folder import RunFolder
from seqmill.training.best_model import repair_best_model
from seqmill.training.checkpoints import Checkpoints
from seqmill.training.setup.prepare import PreparedRun
from seqmill.utils.files import atomic_copy, move


def go_back(run: PreparedRun, folder: RunFolder, checkpoints: Checkpoints) -> None:
    """Make the checkpoint that a run continues its newest, and set the later ones aside."""
    newest = checkpoints.newest
    assert newest is not None and run.checkpoint is not None
    aside = folder.shorter_run(newest.identity.total_steps)
    aside.path.mkdir(parents=True, exist_ok=True)

    if newest.state.has_the_runs_model:  # A crash may have kept it from being published.
        folder.publish(newest.model_files(), folder.model, newest.record)
    repair_best_model(folder, type(run.task), newest.state)
    if folder.model.is_dir():
        folder.publish(sorted(filter(Path.is_file, folder.model.iterdir())), aside.model)
    for file in (folder.metrics, folder.recipe):
        if file.is_file():
            atomic_copy(file, aside.path / file.name)

    checkpoints.reinstate(run.checkpoint, run.identity, run.state)
    for subfolder in (folder.validation, folder.snapshots, folder.checkpoints):
        for path in _entries_after(run.state.step, subfolder):
            move(path, aside.path / subfolder.name / path.name)


def _entries_after(step: int, folder: Path) -> list[Path]:
    """Return the files and folders that are named after later updates than `step`, oldest first."""
    matches = ((re.match(r"step-(\d+)(\.|$)", path.name), path) for path in folder.glob("step-*"))
    numbered = sorted((int(match[1]), path) for match, path in matches if match)
    return [path for number, path in numbered if number > step]

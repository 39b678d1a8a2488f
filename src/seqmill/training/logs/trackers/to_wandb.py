"""Sending a run to Weights & Biases."""

import os
import shutil
from pathlib import Path

from seqmill.training.logs.trackers.files import Ending, Receipt, Step, TrackedRun
from seqmill.utils.extras import require


class WandbTracker:
    """One session of a W&B run."""

    def __init__(self, run: TrackedRun, folder: Path, receipt: Receipt) -> None:
        """Begin or continue the run. The library keeps its own files in `folder/wandb`."""
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        os.environ.setdefault("WANDB_DATA_DIR", str(folder / "wandb"))  # Tables are staged here.
        os.environ.pop("WANDB_SERVICE", None)  # This would be the calling program's own session.
        self._wandb = require("wandb", "log.trackers=wandb", "wandb")
        # An offline session that was killed has lost an unknown number of its last steps. All that
        # it held is sent again, so it must not be synced as well.
        for session in (folder / "wandb").glob(f"offline-run-*-{run.id}*"):
            if session.name not in receipt.sessions:
                shutil.rmtree(session)
        settings = self._wandb.Settings(
            console="off",
            disable_git=True,
            disable_code=True,
            disable_job_creation=True,
            host="",
            use_dot_wandb=False,
            x_disable_meta=True,  # This has the command line, the paths and the user's name.
            x_save_requirements=False,
        )
        self._run = self._wandb.init(
            id=run.id,
            resume="allow",
            name=os.environ.get("WANDB_NAME") or run.name,
            project=os.environ.get("WANDB_PROJECT") or "seqmill",
            dir=folder,
            settings=settings,
        )
        self._run.config.update(run.fixed | run.free, allow_val_change=True)
        self._receipt = receipt
        self._last_step = max(receipt.step, self._run.step - 1)  # A server knows best, if online.
        self.place = self._run.url or f"offline, in {folder / 'wandb'}"

    def log(self, steps: list[Step]) -> None:
        """Send those of these steps that the run does not have."""
        for number, metrics, samples in steps:
            if number > self._last_step:
                table = {"samples": self._wandb.Table(**samples.model_dump())} if samples else {}
                self._run.log(metrics | table, step=number, commit=True)
                self._last_step = number

    def close(self, ending: Ending) -> Receipt:
        """End the session once everything is stored, and return what the run then holds."""
        sessions = [*self._receipt.sessions, Path(self._run.dir).parent.name]
        self._run.summary.update({f"best/{name}": value for name, value in ending.best.items()})
        self._run.finish(exit_code=int(ending.outcome == "failed"))
        return self._receipt.model_copy(update={"step": self._last_step, "sessions": sessions})

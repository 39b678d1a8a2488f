"""A tracked run that kills itself, for a process of `forks` to import."""

import os
import signal
import time
from contextlib import suppress
from pathlib import Path

import psutil

import seqmill
from seqmill.training.logs.trackers import logger


def train_until_killed(recipe, environment, step, with_senders):
    """Die after this update, once the trackers have the one before, which no checkpoint covers."""
    os.environ.clear()
    os.environ.update(environment)
    out = Path(recipe["out"])

    def is_sent():
        losses = "".join(x.read_text() for x in out.parent.glob("mlruns/*/*/metrics/train/loss"))
        tables = out.glob(f"trackers/wandb/*/files/media/table/samples_{step - 3}_*")
        return f" {step - 1}\n" in losses and any(tables)

    def on_row(self, row):
        deadline = time.monotonic() + 120
        while row["step"] == step and time.monotonic() < deadline:
            if is_sent():
                for child in psutil.Process().children(recursive=True) if with_senders else ():
                    with suppress(psutil.NoSuchProcess):
                        child.kill()
                os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(0.1)

    logger.TrackerLogger.on_row = on_row
    seqmill.train(recipe)

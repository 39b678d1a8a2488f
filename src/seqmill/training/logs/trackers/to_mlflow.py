"""Sending a run to MLflow."""

import json
import os
import re
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from seqmill.training.logs.trackers.files import Ending, Receipt, Step, TrackedRun
from seqmill.utils.extras import require
from seqmill.utils.files import fingerprint
from seqmill.utils.locks import locked_in_turn

_ID_TAG = "seqmill.id"
_STATUS = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}
_LONGEST_VALUE = 5000  # A server refuses a much longer parameter or tag.


class MlflowTracker:
    """A run in an MLflow store, which is found by a tag, and is asked which steps it has."""

    def __init__(self, run: TrackedRun, folder: Path, receipt: Receipt) -> None:
        """Begin or continue the run, in the store that MLflow's own settings name."""
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        self._client = _open_client()
        self._entities = require("mlflow.entities", "log.trackers=mlflow", "mlflow")
        self._receipt = receipt
        experiment = self._experiment()
        found = self._client.search_runs([experiment], f"tags.`{_ID_TAG}` = '{run.id}'")
        stored = (
            found[0]
            if found
            else self._client.create_run(experiment, tags={_ID_TAG: run.id}, run_name=run.name)
        )
        self._id = stored.info.run_id
        self._client.update_run(self._id, status="RUNNING")
        self._log_recipe(run, stored.data.params)
        # A kill can fall between two metrics of one step, so each has its own last step.
        self._last_steps = {
            name: max(metric.step for metric in self._client.get_metric_history(self._id, name))
            for name in stored.data.metrics
        }
        self._last_step = max(self._last_steps.values(), default=-1)
        self.place = f"run {self._id} of experiment {experiment}"

    def log(self, steps: list[Step]) -> None:
        """Send those figures of these steps that the run does not have."""
        now = round(1000 * time.time())
        new = []
        for number, metrics, samples in steps:
            named = ((_allowed(name), value) for name, value in metrics.items())
            missing = [(x, value) for x, value in named if number > self._last_steps.get(x, -1)]
            new += [self._entities.Metric(name, value, now, number) for name, value in missing]
            if samples and missing:
                self._client.log_dict(self._id, samples.model_dump(), f"samples/step-{number}.json")
            self._last_step = max(self._last_step, number)
        if new:
            self._client.log_batch(self._id, metrics=new, synchronous=True)

    def close(self, ending: Ending) -> Receipt:
        """Record how the run ended, and return what it then holds."""
        self._set_tags({f"best/{name}": value for name, value in ending.best.items()})
        self._client.set_terminated(self._id, _STATUS[ending.outcome])
        return self._receipt.model_copy(update={"step": self._last_step})

    def _experiment(self) -> str:
        """Return the id of the experiment that the environment names, or else of `seqmill`."""
        if given := os.environ.get("MLFLOW_EXPERIMENT_ID"):
            return given
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or "seqmill"
        try:
            return self._client.create_experiment(name)
        except Exception:  # Asking first would race with the other runs of a sweep.
            if experiment := self._client.get_experiment_by_name(name):
                return experiment.experiment_id
            raise

    def _log_recipe(self, run: TrackedRun, stored: Mapping[str, str]) -> None:
        """Send the recipe. A parameter can never change, so a key that may or did is a tag."""
        fixed = _as_texts(run.fixed)
        new = [self._entities.Param(key, text) for key, text in fixed.items() if key not in stored]
        self._client.log_batch(self._id, params=new, synchronous=True)
        self._set_tags(
            run.free | {x: text for x, text in fixed.items() if stored.get(x, text) != text}
        )

    def _set_tags(self, values: Mapping[str, Any]) -> None:
        """Set some tags, in place of any with the same names."""
        tags = [self._entities.RunTag(name, text) for name, text in _as_texts(values).items()]
        self._client.log_batch(self._id, tags=tags, synchronous=True)


def _open_client() -> Any:
    """Return MLflow's client. The first to open an SQLite store creates it, which takes seconds."""
    mlflow = require("mlflow", "log.trackers=mlflow", "mlflow")
    uri = mlflow.get_tracking_uri()
    if not uri.startswith("sqlite"):
        return mlflow.MlflowClient()
    # MLflow would let a second process, such as another run of a sweep, migrate it meanwhile.
    name = f"seqmill-mlflow-{fingerprint(uri, os.path.expanduser('~'))}"
    with locked_in_turn(Path(tempfile.gettempdir(), name)):
        return mlflow.MlflowClient()


def _as_texts(values: Mapping[str, Any]) -> dict[str, str]:
    """Return some values as texts, under names that MLflow takes."""
    return {
        _allowed(name): (x if isinstance(x, str) else json.dumps(x))[:_LONGEST_VALUE]
        for name, x in values.items()
    }


def _allowed(name: str) -> str:
    """Return a name without the signs that MLflow refuses, as `ndcg_at_20` for `ndcg@20`."""
    return re.sub(r"[^\w./ -]", "_", name.replace("@", "_at_"))

"""The real libraries, offline: W&B writes its own log, and MLflow a store of files."""

import json
import os
import signal
import struct
import sys
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import forks
import psutil
import pytest
from support import ONE_UPDATE, assert_same_run, poison, tamper
from tracking import train_until_killed

import seqmill
from seqmill.training.logs.trackers import logger, process, to_mlflow
from seqmill.training.logs.trackers.files import Receipt, Step, TrackedRun, TrackerFolder
from seqmill.training.logs.trackers.sender import send
from seqmill.training.logs.trackers.to_mlflow import MlflowTracker


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
        monkeypatch.delenv(name)
    for name, value in {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_CONFIG_DIR": tmp_path / "wandb-config",
        "WANDB_CACHE_DIR": tmp_path / "wandb-cache",
        "WANDB_X_DISABLE_STATS": "true",
        "MLFLOW_TRACKING_URI": (tmp_path / "mlruns").as_uri(),
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "MLFLOW_DISABLE_TELEMETRY": "true",
    }.items():
        monkeypatch.setenv(name, str(value))


def logged(run):
    """Each figure of metrics.jsonl that no clock decides, as its name, its step and its value."""
    rows = map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())
    figures = [(f"{x['split']}/{key}", x["step"], y) for x in rows for key, y in x.items()]
    return comparable(x for x in figures if not x[0].endswith(("/split", "/step")))


def comparable(figures):
    return sorted(x for x in figures if not x[0].endswith(("/seconds", "/memory_mb")))


def mlflow_runs():
    """Each run in the store with all of its figures, oldest first."""
    import mlflow

    client = mlflow.MlflowClient()
    experiment = client.get_experiment_by_name("seqmill").experiment_id
    found = []
    for run in client.search_runs([experiment], order_by=["attributes.start_time ASC"]):
        histories = (client.get_metric_history(run.info.run_id, x) for x in run.data.metrics)
        found.append((run, comparable((x.key, x.step, x.value) for y in histories for x in y)))
    return found


def wandb_records(path):
    """Read a `.wandb` file, which is a LevelDB log after a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, position, parts = path.read_bytes(), 7, b""
    while position < len(data):
        if (left := -position % 2**15) < 7:
            position += left
        _, length, kind = struct.unpack_from("<IHB", data, position)
        parts += data[position + 7 : position + 7 + length]
        position += 7 + length
        if kind in (1, 4):  # This is a whole record, or the last part of one.
            yield Record.FromString(parts)
            parts = b""


def items(fields):
    return {x.key or ".".join(x.nested_key): json.loads(x.value_json) for x in fields}


def test_after_kills_each_tracker_holds_each_step_once(recipe, tmp_path, unbroken, monkeypatch):
    recipe |= {"train.steps": 12, "valid.every": 4, "checkpoint.every": 4, "valid.max_examples": 2}
    reference, out = unbroken(), Path(recipe["out"])
    recipe["log.trackers"] = "wandb,mlflow"
    for step, with_senders in ((7, False), (11, True)):
        child = forks.fork(train_until_killed, recipe, dict(os.environ), step, with_senders)
        child.join()
        assert child.exitcode == -signal.SIGKILL
    run = seqmill.train(recipe, {"checkpoint.keep": 1})
    assert_same_run(out, reference)

    ((stored, figures),) = mlflow_runs()
    assert figures == logged(reference)
    assert (stored.info.run_name, stored.info.status) == ("run", "FINISHED")
    assert stored.data.params["model.width"] == "16" and stored.data.tags["checkpoint.keep"] == "1"
    assert float(stored.data.tags["best/loss"]) == run.metrics["loss"]
    samples = sorted(tmp_path.glob("mlruns/*/*/artifacts/samples/*"))
    assert {x.name for x in samples} == {"step-4.json", "step-8.json", "step-12.json"}
    assert json.loads(samples[0].read_text())["columns"] == ["Source", "Output", "Reference"]

    records = [
        x for y in sorted(out.glob("trackers/wandb/offline-*/*.wandb")) for x in wandb_records(y)
    ]
    assert len({x.run.run_id for x in records if x.HasField("run")}) == 1
    history = [items(x.history.item) for x in records if x.HasField("history")]
    assert [row["_step"] for row in history] == list(range(1, 13))
    figures = [(key, row["_step"], x) for row in history for key, x in row.items() if "/" in key]
    assert comparable(figures) == logged(reference)
    assert [x["_step"] for x in history if any(y.startswith("samples") for y in x)] == [4, 8, 12]
    config = items(field for x in records for field in x.config.update)
    assert config["model.width"] == 16 and config["data.train.source"] == "train.source"
    # The records of files name them on this machine, for `wandb sync` to find.
    sent = [x for x in records if x.WhichOneof("record_type") not in ("artifact", "files")]
    assert str(tmp_path) not in str([sent, stored.data])
    assert not {x.run.host for x in records} - {""}

    monkeypatch.setattr(logger, "SenderProcess", None)  # With nothing to send, none is started.
    before = sorted(out.glob("trackers/wandb/*"))
    assert seqmill.train(recipe).finished and sorted(out.glob("trackers/wandb/*")) == before


class SenderAtTheEnd:
    """Stands in for a tracker's process, to spare it the import of the library."""

    def __init__(self, tracker, folder, metrics):
        self._arguments = (tracker, TrackerFolder(folder), metrics)

    def end(self, ending):
        future = Future()
        future.set_result(ending)
        send(*self._arguments, future, lambda **_: None)

    restart_if_due = wait = kill = lambda *_: None


@pytest.fixture
def tracked(recipe, monkeypatch):
    monkeypatch.setattr(logger, "SenderProcess", SenderAtTheEnd)
    return recipe | {"log.trackers": "mlflow", "valid.max_examples": 2}


def test_a_run_that_goes_back_to_train_longer_is_a_new_tracked_run(tracked):
    shorter = logged(seqmill.train(tracked).path)
    seqmill.train(tracked, {"train.steps": 9} | ONE_UPDATE)
    longer = logged(seqmill.train(tracked, {"train.steps": 9}).path)
    (first, first_figures), (second, second_figures) = mlflow_runs()
    assert (first_figures, second_figures) == (shorter, longer) and not set(shorter) <= set(longer)
    assert (second.info.run_name, second.data.params["train.steps"]) == ("run (9 updates)", "9")
    assert second.data.tags["seqmill.follows"] == first.data.tags["seqmill.id"]


def test_a_run_that_goes_on_from_its_end_is_the_same_tracked_run(tracked):
    tracked |= {"optim.schedule": "constant", "optim.warmup": 1, "valid.every": 2}
    seqmill.train(tracked, {"train.steps": 2})
    out = seqmill.train(tracked, {"train.steps": 4}).path
    ((run, figures),) = mlflow_runs()
    assert figures == logged(out) and run.data.tags["train.steps"] == "4"


def test_a_run_that_fails_and_begins_again_with_other_settings_is_another(tracked, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(seqmill.TrainingError):
        tamper(patch, poison(range(3, 100)))
        seqmill.train(tracked)
    out = seqmill.train(tracked, {"optim.lr": 0.001}).path
    (failed, _), (_, figures) = mlflow_runs()
    assert failed.info.status == "FAILED" and figures == logged(out)


def test_a_finished_run_can_be_sent_afterwards(tracked):
    out = seqmill.train(tracked, {"log.trackers": None}).path
    seqmill.train(tracked)
    assert [figures for _, figures in mlflow_runs()] == [logged(out)]


def test_a_finished_sweep_can_be_sent_afterwards(tracked, sweeps_in_process, capsys):
    tracked["train.steps"] = 2
    first = seqmill.sweep(tracked, {"log.trackers": None}, vary={"seed": [1]})
    assert seqmill.sweep(tracked, vary={"seed": [1]}).rows == first.rows
    assert [figures for _, figures in mlflow_runs()] == [logged(first.best)]
    capsys.readouterr()
    seqmill.sweep(tracked, vary={"seed": [1]})
    assert "Done already: 1 of 1" in capsys.readouterr().err


@pytest.mark.parametrize("store", ["files", "sqlite"])
def test_mlflow_gets_names_that_it_takes_and_the_rest_of_a_step(store, tmp_path, monkeypatch):
    if store == "sqlite":
        pytest.importorskip("alembic", reason="MLflow's default store needs the `mlflow` extra")
        monkeypatch.delenv("MLFLOW_TRACKING_URI")
        monkeypatch.chdir(tmp_path)
    fields = {"fixed": {}, "free": {}, "fingerprint": "", "times_lengthened": 0, "reached": 0}
    run = TrackedRun(id="a", name="a", **fields)
    for metrics in ({"valid/ndcg@20": 0.5}, {"valid/ndcg@20": 0.5, "valid/chrf++": 9}):
        MlflowTracker(run, tmp_path, Receipt(id="a")).log([Step(3, metrics)])
    assert mlflow_runs()[0][1] == [("valid/chrf__", 3, 9), ("valid/ndcg_at_20", 3, 0.5)]


def test_two_runs_never_create_one_mlflow_database_at_once(tmp_path, monkeypatch):
    events = []

    def create():
        events.append("begins")
        time.sleep(0.1)
        events.append("ends")

    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr("mlflow.MlflowClient", create)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda _: to_mlflow._open_client(), range(2)))
    assert events == ["begins", "ends"] * 2


@pytest.mark.parametrize(
    ("library", "reason"),
    [
        ("import time; time.sleep(600)", "it took too long"),
        (
            "raise OSError('https://me:hunter2@localhost/x: sesame1')",
            "https://***@localhost/x: ***",
        ),
    ],
)
def test_a_tracker_that_hangs_or_fails_costs_only_a_warning(
    library, reason, recipe, tmp_path, monkeypatch, capsys
):
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken/wandb.py").write_text(library)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "broken"), prepend=os.pathsep)
    monkeypatch.setenv("WANDB_API_KEY", "sesame1")
    if "sleep" in library:
        monkeypatch.setattr(process, "PATIENCE_SECONDS", 1)
    others = psutil.Process().children()
    assert seqmill.train(recipe, {"log.trackers": "wandb", "train.steps": 2}).finished
    assert f"the same command sends the rest: {reason}" in capsys.readouterr().err
    assert psutil.Process().children() == others


def test_a_missing_library_is_refused_before_anything_is_made(recipe, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(seqmill.InputError, match="pip install wandb"):
        seqmill.train(recipe, {"log.trackers": "mlflow,wandb"})
    with pytest.raises(seqmill.InputError, match=r"log\.trackers.*wandb.*mlflow"):
        seqmill.train(recipe, {"log.trackers": "comet"})
    assert not Path(recipe["out"]).exists()

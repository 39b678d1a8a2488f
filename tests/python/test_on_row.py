"""The function that `seqmill.train` calls with each row of metrics, in one process and several."""

import json
import os
import signal
import subprocess
import time
from pathlib import Path

import forks
import psutil
import pytest
from groups import results, train_together
from support import assert_same_run, newest_checkpoint, number_pairs

import seqmill


class PrunedError(Exception):
    pass


def stored_rows(out):
    return list(map(json.loads, Path(out, "metrics.jsonl").read_text().splitlines()))


def test_it_gets_each_row_once_and_cannot_spoil_it(recipe):
    seen = []

    def on_row(row):
        seen.append(dict(row))
        assert stored_rows(recipe["out"])[-1] == row
        row.clear()

    for overrides in ({"train.minutes": 1e-9}, None, None):
        seqmill.train(recipe | {"train.steps": 3}, overrides, on_row=on_row)
    assert seen == stored_rows(recipe["out"]) and len(seen) == 4


def test_an_exception_saves_the_run_and_then_reaches_the_caller(recipe, unbroken):
    recipe |= {"train.steps": 4, "valid.every": 3}

    def on_row(row):
        if row["split"] == "valid":
            raise SystemExit

    with pytest.raises(SystemExit):
        seqmill.train(recipe, on_row=on_row)
    assert newest_checkpoint(recipe["out"]).name == "step-3"
    assert_same_run(seqmill.train(recipe).path, unbroken())


def test_it_must_be_a_function(recipe):
    with pytest.raises(seqmill.InputError, match="on_row should be a function, not list"):
        seqmill.train(recipe, on_row=[])


def train_through_mishaps(_, recipe):
    """Launch workers on a table. One is killed, and later `on_row` raises. Return what it saw."""
    subprocess.Popen = forks.WorkerPopen
    seen = []

    def on_row(row):
        seen.append(row | {"pid": os.getpid()})
        if len(seen) == 2:
            psutil.Process().children()[0].send_signal(signal.SIGKILL)
            time.sleep(0.1)  # Every row of those workers has then come.
        if "Resumed" in Path(recipe["out"], "events.jsonl").read_text():
            raise PrunedError

    with pytest.raises(PrunedError):
        seqmill.train(recipe, data={"train": number_pairs(60, 1)}, on_row=on_row)
    return [row["step"] for row in seen if row["pid"] == os.getpid()]


def test_several_processes_call_it_in_the_launcher_and_stop_for_it(recipe, tmp_path):
    recipe |= {"parallel.processes": 2, "train.steps": 10**5, "optim.warmup": 2}
    (steps,) = results(1, train_through_mishaps, recipe)
    assert steps == list(range(1, len(steps) + 1)) and len(steps) > 2
    rows = stored_rows(recipe["out"])
    assert newest_checkpoint(recipe["out"]).name == f"step-{len(rows)}" and len(rows) >= len(steps)
    train_together(recipe | {"out": str(tmp_path / "files")}, one_update=True)
    assert stored_rows(tmp_path / "files")[0]["loss"] == rows[0]["loss"]

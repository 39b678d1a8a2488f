import re

import pytest
from support import ONE_UPDATE, TOY_RECIPES, poison, rows, tamper

import seqmill
from seqmill.training import run
from seqmill.training.logs.caller import Caller
from seqmill.training.logs.fan_out import FanOutLogger, build_logger
from seqmill.training.logs.logger import RunLogger
from seqmill.training.logs.progress import ProgressDisplay


def messages_beginning(beginning, said):
    """Each such message, with its indented continuation lines."""
    return re.findall(rf"^{beginning}.*(?:\n  .*)*", said, re.MULTILINE)


@pytest.mark.parametrize("name", TOY_RECIPES)
def test_progress_and_validation_fit_100_columns_and_lose_no_metric(name, tmp_path, capsys):
    out = seqmill.train(TOY_RECIPES[name](tmp_path), {"train.steps": 1}).path
    said = capsys.readouterr().err
    (progress,) = messages_beginning("update 1/1  ", said)
    (validation,) = messages_beginning("Validation at update 1: ", said)
    (last,) = messages_beginning("Its validation[:,] ", said)
    assert max(map(len, f"{progress}\n{validation}\n{last}".splitlines())) <= 100
    assert re.search(r"  loss \S+  lr \S+  grad norm \S+  \S+ left$", progress.splitlines()[0])

    (train_row,), valid_row = rows(out, "train"), rows(out, "valid")[-1]
    train_names = list(train_row)
    for metric in train_names[3 : train_names.index("lr")]:
        assert f"  {metric} " in progress
    for metric in list(valid_row)[3:]:
        assert f" {metric} " in validation.lower()


def test_the_figures_of_a_very_long_run_fit_too(capsys):
    row = {"split": "train", "step": 10**9, "epoch": 12345.678, "loss": -1.234e-5, "lr": 1e-5}
    row |= {"grad_norm": 1.2e11, "clipped": 1, "memory_mb": 1e6, "seconds": 1, "updates": 1}
    row |= {"tokens": 10**9, "examples": 10**6} | {f"metric_{n}": 1 / 3 for n in range(20)}
    ProgressDisplay(0, 10**18, Caller()).print_row(row)
    first, *others = capsys.readouterr().err.splitlines()
    assert first.startswith("update 1,000,000,000/") and all(x.startswith("  ") for x in others)
    assert max(map(len, [first, *others])) <= 100


class Listener(RunLogger):
    def __init__(self):
        self.calls = []

    def on_start(self):
        self.calls.append("start")

    def on_row(self, row):
        self.calls.append(f"{row['split']} {row['step']}")

    def on_event(self, kind, text):
        self.calls.append(kind)

    def before_save(self):
        self.calls.append("save")

    def on_end(self):
        self.calls.append("end")

    def close(self):
        self.calls.append("close")


@pytest.fixture
def calls(monkeypatch):
    """What one more logger in the list hears."""
    listener = Listener()

    def with_listener(context, folder, caller):
        loggers = {"all": build_logger(context, folder, caller), "listener": listener}
        return FanOutLogger(loggers, folder)

    monkeypatch.setattr(run, "build_logger", with_listener)
    return listener.calls


def test_one_more_logger_hears_of_a_stopped_a_resumed_and_a_finished_run(recipe, calls):
    recipe |= {"train.steps": 3, "log.every": 2, "optim.schedule": "constant"}
    for overrides in (ONE_UPDATE, None, None):
        seqmill.train(recipe, overrides)
    assert calls == [
        *("start", "save", "end", "close"),
        *("start", "train 2", "train 3", "valid 3", "save", "end", "close"),
        *("end", "close"),
    ]


def test_one_more_logger_hears_of_a_failure(recipe, calls, monkeypatch):
    tamper(monkeypatch, poison(range(100)))
    with pytest.raises(seqmill.TrainingError):
        seqmill.train(recipe)
    assert calls == ["start", *["skipped"] * 9, "failed", "close"]

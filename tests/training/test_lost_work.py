"""A run writes only to a folder that it still owns, and outlives damage to what it has written."""

import json
import shutil
from pathlib import Path

import pytest
from support import ONE_UPDATE, assert_same_run, newest_checkpoint, snapshot, words, write_pairs

import seqmill
from seqmill import InputError, TrainingError
from seqmill.core.run_folder import claim
from seqmill.reporting.page import write_report
from seqmill.training import checkpoints
from seqmill.training import update as updating
from seqmill.training.logs import report
from seqmill.utils import ownership


def before_update(monkeypatch, number, action):
    """Call `action` once, just before the update with this number."""
    update = updating.update

    def interrupted(state, *arguments):
        if state.step + 1 == number:
            monkeypatch.setattr(updating, "update", update)
            action()
        return update(state, *arguments)

    monkeypatch.setattr(updating, "update", interrupted)


def state_in_report(run):
    return (Path(run) / "report.html").read_text().split("</small></h1>")[0].rpartition(", ")[2]


def zero_the_end(path):
    path.write_bytes(path.read_bytes()[:-200] + bytes(200))


def truncate(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


@pytest.mark.parametrize("log_every", [1, 100])
@pytest.mark.parametrize("fate", ["moved", "deleted"])
def test_a_run_that_lost_its_folder_leaves_its_successor_alone(
    recipe, unbroken, tmp_path, monkeypatch, fate, log_every
):
    recipe |= {"checkpoint.every": 2, "checkpoint.keep": 1, "log.every": log_every}
    out, successor = Path(recipe["out"]), {}

    def replace_the_run():
        out.rename(tmp_path / "moved") if fate == "moved" else shutil.rmtree(out)
        with monkeypatch.context() as patch:  # The successor is another process.
            patch.setattr(ownership, "_token_by_folder", {})
            seqmill.train(recipe, {"seed": 2, "train.steps": 2})
        successor.update(snapshot(out), names=sorted(out.rglob("*")))

    before_update(monkeypatch, 4, replace_the_run)
    with pytest.raises(TrainingError, match="moved, deleted or taken over"):
        seqmill.train(recipe)
    assert snapshot(out) | {"names": sorted(out.rglob("*"))} == successor
    if fate == "moved":
        assert_same_run(seqmill.train(recipe, {"out": tmp_path / "moved"}).path, unbroken())


def test_a_deleted_run_does_not_come_back(recipe, monkeypatch, cli):
    before_update(monkeypatch, 2, lambda: shutil.rmtree(recipe["out"]))
    result = cli("train", *words(recipe))
    assert result.status == 1 and "moved, deleted or taken over" in result.err
    assert not Path(recipe["out"]).exists()


@pytest.mark.parametrize(
    ("name", "harm"),
    [
        ("model.safetensors", zero_the_end),
        ("model.safetensors", truncate),
        ("tokenizer.json", truncate),
        ("config.json", Path.unlink),
    ],
)
def test_a_damaged_model_is_refused_and_then_restored_by_resuming(recipe, name, harm):
    model = seqmill.train(recipe | {"train.steps": 1}).path / "model"
    whole = snapshot(model)
    harm(model / name)
    with pytest.raises(InputError, match=name.partition(".")[0]):
        seqmill.load(model)
    seqmill.train(recipe | {"train.steps": 1})
    assert snapshot(model) == whole


@pytest.mark.parametrize("kept", [{"checkpoint.keep": 99}, {"valid.snapshots": True}, {}])
def test_an_earlier_best_model_is_restored_if_any_copy_is_left(recipe, tmp_path, capsys, kept):
    recipe |= write_pairs(tmp_path, "valid", [("one two", "QXZ KJY")])
    recipe |= {"valid.every": 10, "valid.metric": "loss", "train.steps": 40, "checkpoint.keep": 1}
    model = seqmill.train(recipe | kept).path / "model"
    whole = snapshot(model)
    assert whole[model / "model.safetensors"] != (
        (newest_checkpoint(model.parent) / "model.safetensors").read_bytes()
    )
    zero_the_end(model / "model.safetensors")
    capsys.readouterr()
    seqmill.train(recipe | kept)
    messages = capsys.readouterr().err
    if kept:
        assert snapshot(model) == whole and "has been restored" in messages
    else:
        assert "is damaged" in messages and "The best model" not in messages
        assert not model.exists() and (model.parent / "model-damaged-1/config.json").exists()


def test_no_damaged_or_unwritable_log_stops_training(recipe, unbroken, monkeypatch, capsys):
    recipe |= {"log.tensorboard": True, "valid.every": 2, "log.trace": "5"}
    out = seqmill.train(recipe, {"train.minutes": 1e-9}).path
    seqmill.train(recipe, ONE_UPDATE)
    for name in ("samples.json", "statistics.json", "events.jsonl", "report.html"):
        truncate(out / name)
    (out / "micro-tokens.json").write_text("{")
    shutil.rmtree(out / "tensorboard")
    (out / "tensorboard").touch()
    (out / "trace.json/taken").mkdir(parents=True)
    monkeypatch.setattr(report, "_SECONDS_BETWEEN_REPORTS", 0)
    capsys.readouterr()
    assert seqmill.train(recipe).finished and state_in_report(out) == "finished"
    assert capsys.readouterr().err.count("could not be written") == 2
    kinds = [json.loads(line)["kind"] for line in (out / "events.jsonl").read_text().splitlines()]
    assert kinds[-2:] == ["resumed", "finished"]
    del recipe["log.trace"]
    assert_same_run(out, unbroken())


def test_the_report_of_a_killed_run_tells_its_true_state(recipe, tmp_path, monkeypatch, cli):
    """Copying the folder gives what a SIGKILL at that moment would leave."""
    out, killed = Path(recipe["out"]), tmp_path / "killed"
    monkeypatch.setattr(report, "_SECONDS_BETWEEN_REPORTS", 0)
    with monkeypatch.context() as patch:
        patch.setattr(report.ReportLogger, "on_end", lambda _: shutil.copytree(out, killed))
        seqmill.train(recipe)
    assert state_in_report(killed).startswith("under way at 2")
    page = (killed / "report.html").read_bytes()
    with claim(killed):
        write_report([killed], killed / "report.html")
        assert state_in_report(killed).startswith("under way")
    (killed / ownership.OWNER_FILE).touch()
    assert cli("report", killed).status == 0 and state_in_report(killed) == "interrupted"
    (killed / "report.html").write_bytes(page)
    seqmill.train(recipe, {"out": killed})
    assert state_in_report(killed) == "finished" and not (killed / ownership.OWNER_FILE).exists()


@pytest.mark.parametrize("error", [OSError(28, "No space left on device"), ZeroDivisionError()])
def test_the_report_of_a_run_that_fails_says_so(recipe, monkeypatch, error):
    def fail(*_):
        raise error

    monkeypatch.setattr(checkpoints, "write_tensors", fail)
    with pytest.raises((TrainingError, ZeroDivisionError)):
        seqmill.train(recipe)
    assert state_in_report(recipe["out"]) == "failed"
    assert str(Path(recipe["out"]).parent) not in Path(recipe["out"], "report.html").read_text()

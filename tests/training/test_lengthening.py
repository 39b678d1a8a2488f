"""A run whose length is raised ends as one that was that long from the start."""

import json
import re
import shutil
from pathlib import Path

import pytest
from groups import LAYOUTS, train_together
from hypothesis import given
from hypothesis import strategies as st
from support import (
    ONE_UPDATE,
    assert_same_run,
    newest_checkpoint,
    poison,
    rows,
    snapshot,
    tamper,
    toy_recipe,
)

import seqmill
from seqmill import InputError
from seqmill.optim.schedules import Schedule
from seqmill.recipe.schema import Recipe
from seqmill.tasks.seq2seq.task import Seq2Seq
from seqmill.training.setup import defaults
from seqmill.utils import files, temporaries

WEIGHTS = "model/model.safetensors"


def quick(recipe):
    return recipe | {"optim.warmup": 1, "valid.metric": "loss", "data.max_length": 16}


@pytest.fixture
def recipe(recipe):
    return quick(recipe)


def assert_same_training(first, second):
    assert rows(first) == rows(second)
    for name in ("model.safetensors", "optimiser.safetensors"):
        ours, theirs = (newest_checkpoint(run) / name for run in (first, second))
        assert ours.read_bytes() == theirs.read_bytes()


def event_kinds(run):
    return [json.loads(line)["kind"] for line in Path(run, "events.jsonl").read_text().splitlines()]


def test_100_updates_raised_to_200_are_an_unbroken_200(recipe, unbroken, capsys):
    del recipe["optim.warmup"]
    recipe |= {"train.steps": 100, "log.every": 20, "train.batch_tokens": 20, "optim.name": "adamw"}
    seqmill.train(recipe)
    recipe["train.steps"] = 200
    capsys.readouterr()
    run = seqmill.train(recipe)
    messages = capsys.readouterr().err
    assert "Resuming after update 40" in messages and "an unbroken run" not in messages
    assert_same_run(run.path, unbroken())


@pytest.mark.parametrize("init", [None, "runs/first"])
def test_the_engines_defaults_change_only_with_the_digits_of_train_steps(init):
    def chosen(steps):
        recipe = Recipe().changed({"train.steps": steps, "model.init": init})
        interval = defaults.default_intervals(recipe, steps, 7)["valid.every"]
        return defaults.default_optimiser(recipe, steps, defaults.nn.Linear(8, 8)), interval

    assert chosen(100) == chosen(999) != chosen(1000) == chosen(9999)


@given(st.integers(1, 300), st.integers(1, 300), st.integers(0, 50), st.floats(0, 1))
def test_every_longer_run_passes_through_the_checkpoint(steps, more, warmup, share):
    shorter, longer = (Schedule("wsd", 1.0, warmup, n, share) for n in (steps, steps + more))
    assert longer.shared_steps(shorter, steps) >= (shorter.step_before_decay or 0)


def test_raising_epochs_names_the_values_of_the_same_unbroken_run(recipe, unbroken, capsys):
    del recipe["train.steps"], recipe["optim.warmup"]
    recipe |= {"train.epochs": 2, "optim.name": "adamw", "optim.average": 0.5}
    seqmill.train(recipe)
    recipe["train.epochs"] = 5
    capsys.readouterr()
    run = seqmill.train(recipe)
    kept = re.search("is the same with (.*)", capsys.readouterr().err)[1]
    recipe |= dict(setting.split("=") for setting in kept.split())
    assert kept == "model.dropout=0.0 optim.warmup=1"
    assert_same_run(run.path, unbroken())


def test_a_run_is_raised_in_its_decay_and_again_with_a_share_as_its_warm_up(recipe, unbroken):
    recipe |= {"optim.warmup": 0.3, "checkpoint.keep": 1, "train.fixed_shapes": True}
    for _ in range(4):
        seqmill.train(recipe, ONE_UPDATE)
    seqmill.train(recipe, {"train.steps": 10})
    run = seqmill.train(recipe, {"train.steps": 15})
    assert seqmill.train(recipe, {"train.steps": 15}) == run
    assert event_kinds(run.path).count("lengthened") == 2
    assert [path.name for path in (run.path / "before-decay").iterdir()] == ["step-6"]
    recipe |= {"train.steps": 15, "optim.warmup": 2}
    assert_same_run(run.path, unbroken())


def test_the_stored_recipe_takes_a_length_in_the_other_unit(recipe, unbroken):
    stored = seqmill.train(recipe).path / "recipe.yaml"
    recipe |= {"train.steps": None, "train.epochs": 3}
    assert_same_run(seqmill.train(stored, {"train.epochs": 3}).path, unbroken())


def test_skipped_batches_keep_the_order_of_the_data(recipe, unbroken, monkeypatch):
    def train_with_a_bad_batch(train):
        with monkeypatch.context() as patch:
            tamper(patch, poison({1, 4}))  # The second follows the update before the decay.
            return train()

    train_with_a_bad_batch(lambda: seqmill.train(recipe))
    recipe["train.steps"] = 10
    run = seqmill.train(recipe)
    assert sum(row["skipped"] for row in rows(run.path, "train")) == 2
    assert_same_run(run.path, train_with_a_bad_batch(unbroken))


def test_several_processes_go_back_together(recipe, tmp_path):
    recipe |= LAYOUTS["2-sharded"]
    train_together(recipe)
    recipe["train.steps"] = 8
    train_together(recipe)
    train_together(recipe | {"out": str(tmp_path / "unbroken")})
    assert_same_run(recipe["out"], tmp_path / "unbroken")


@pytest.mark.parametrize("validates", [True, False])
def test_the_shorter_runs_model_is_kept_until_it_is_beaten(recipe, unbroken, validates):
    if validates:
        recipe |= {"valid.every": 1, "valid.snapshots": True, "valid.patience": 2}
    else:
        del recipe["data.valid.source"], recipe["data.valid.target"], recipe["valid.metric"]
        recipe |= {"data.hold_out": 0}
    shorter = seqmill.train(recipe)
    model, logged = (shorter.path / WEIGHTS).read_bytes(), rows(shorter.path)
    recipe["train.steps"] = 10
    run = seqmill.train(recipe, ONE_UPDATE)
    assert (run.step, run.metrics) == (3, shorter.metrics)
    assert (run.path / WEIGHTS).read_bytes() == model
    aside = run.path / "shorter/steps-6"
    assert rows(aside) == logged and (aside / WEIGHTS).read_bytes() == model
    assert (aside / "checkpoints/step-6").is_dir() and not (run.path / "snapshots/step-4").exists()
    if validates:
        assert (aside / "snapshots/step-4").is_dir()
        assert "of the shorter run of 6 updates" in (run.path / "report.html").read_text()
    (run.path / WEIGHTS).write_bytes(b"")
    assert (seqmill.train(recipe, ONE_UPDATE).path / WEIGHTS).read_bytes() == model
    assert_same_run(seqmill.train(recipe).path, unbroken())


def test_a_model_that_is_never_beaten_outlasts_the_update_of_its_number(
    recipe, monkeypatch, capsys
):
    shorter = seqmill.train(recipe, {"checkpoint.every": 6})
    model = (shorter.path / WEIGHTS).read_bytes()
    monkeypatch.setattr(Seq2Seq, "finalize_metrics", lambda _, means: means | {"loss": 99.0})
    run = seqmill.train(recipe, {"checkpoint.every": 6, "train.steps": 8})
    assert rows(run.path, "valid")[-1]["loss"] > run.metrics["loss"] == shorter.metrics["loss"]
    assert (run.path / WEIGHTS).read_bytes() == model
    assert "No update beat the run of 6 updates" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "change", "message"),
    [
        ({"optim.schedule": "cosine"}, {}, "its cosine schedule lowers .* model.init="),
        ({}, "no checkpoint", r"checkpoint of update 2, .* is missing .* model.init="),
        ({}, {"seed": 2}, "seed was 1"),
        ({}, {"log.trace": 50}, "log.trace=50 has no effect"),
    ],
)
def test_a_refusal_leaves_the_run_as_it_was(recipe, settings, change, message):
    run = seqmill.train(recipe | settings)
    if isinstance(change, str):
        shutil.rmtree(run.path / "before-decay")
        change = {}
    before = snapshot(run.path)
    with pytest.raises(InputError, match=message):
        seqmill.train(recipe | settings, change | {"train.steps": 12})
    after = snapshot(run.path)
    assert after.items() >= before.items()
    assert all(path.is_relative_to(run.path / "cache") for path in after.keys() - before.keys())


def test_a_crash_at_any_rename_of_going_back_loses_nothing(tmp_path, monkeypatch):
    recipe = quick(toy_recipe(tmp_path, valid=1)) | {"data.cache": tmp_path / "cache"}
    recipe |= {"train.steps": 3, "checkpoint.every": 1, "valid.snapshots": True}
    shorter = seqmill.train(recipe)
    expected = seqmill.train(recipe, {"train.steps": 4, "out": tmp_path / "unbroken"}).path
    replace, copies = files.os.replace, []

    def copy_and_replace(old, new):
        """A copy of the folder is what a SIGKILL would leave, until the run has gone back."""
        if not copies or (copies[-1] / "checkpoints/step-3").exists():
            copies.append(shutil.copytree(shorter.path, tmp_path / f"killed-{len(copies)}"))
        replace(old, new)

    with monkeypatch.context() as patch:
        patch.setattr(files.os, "replace", copy_and_replace)
        seqmill.train(recipe, {"train.steps": 4})
    whole = snapshot(shorter.path / "shorter")
    assert len(copies) >= 8
    again = shutil.copytree(copies[-2], tmp_path / "again")
    assert seqmill.train(recipe, {"out": again}).metrics == shorter.metrics
    for out in (*copies, again):
        assert_same_training(seqmill.train(recipe, {"train.steps": 4, "out": out}).path, expected)
        assert not any(map(temporaries.is_temporary, out.rglob("*")))
        for path, content in whole.items():
            if path.suffix == ".safetensors":
                assert (out / path.relative_to(shorter.path)).read_bytes() == content
        assert event_kinds(out).count("lengthened") == 1

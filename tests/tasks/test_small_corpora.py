"""The weight decay and the epochs that a new translation model of a small corpus is given."""

import shutil
from pathlib import Path

import pytest
from support import ONE_UPDATE, assert_same_run, job_for, toy_recipe, with_start

import seqmill
from seqmill.recipe.sources import from_file
from seqmill.training.setup import defaults


@pytest.mark.parametrize(
    "settings",
    [
        {"train.batch_tokens": 40},
        {"train.batch_tokens": 20, "optim.lr": 0.05},
        {"train.batch_tokens": None, "train.batch_examples": 4},
    ],
)
def test_the_weights_remember_two_passes_at_any_batch_size_and_rate(settings, tmp_path):
    job = job_for(toy_recipe(tmp_path, train=1000) | settings)
    optim, sampler = job.recipe.optim, job.stages.stage_runs[0].sampler
    remembered_steps = 1 / (optim.lr * optim.weight_decay)
    assert remembered_steps == pytest.approx(2 * sampler.batches_per_epoch, rel=0.2)


@pytest.mark.parametrize(
    ("settings", "decay"),
    [
        ({}, 0.5),
        ({"optim.weight_decay": 0}, 0),
        ({"optim.name": "adamw"}, 0.01),
        ({"optim.schedule": "noam", "optim.lr": 0.5}, 0.01),
    ],
)
def test_the_decay_is_bounded_and_only_for_muons_own_rates(settings, decay, recipe):
    assert job_for(recipe | settings).recipe.optim.weight_decay == decay


def test_fine_tuning_keeps_the_usual_decay(recipe):
    assert job_for(with_start(recipe) | {"optim.name": "muon"}).recipe.optim.weight_decay == 0.01


def test_the_epochs_make_enough_updates_for_the_decay(tmp_path, monkeypatch):
    monkeypatch.setattr(defaults, "_EPOCHS", (1, 1000))  # So small a corpus would get the most.
    recipe = toy_recipe(tmp_path, train=1000) | {"train.steps": None, "train.batch_tokens": None}
    monkeypatch.setattr(defaults, "_STEPS_UNDER_STRONG_DECAY", 5000)
    assert job_for(recipe).stages.total_steps == pytest.approx(5000, rel=0.1)
    assert job_for(recipe | {"optim.name": "adamw"}).stages.total_steps < 2500


def test_a_run_resumes_with_the_decay_that_it_chose(recipe, unbroken, monkeypatch):
    expected = unbroken()
    seqmill.train(recipe, ONE_UPDATE)
    monkeypatch.setattr(defaults, "_MAX_WEIGHT_DECAY", 0.2)
    assert_same_run(seqmill.train(recipe).path, expected)


def test_a_run_of_the_release_keeps_its_decay(tmp_path, monkeypatch):
    stored = Path(__file__).parents[1] / "stored/format-1/seq2seq"
    monkeypatch.chdir(shutil.copytree(stored, tmp_path / "copy"))
    run = seqmill.train("run/recipe.yaml", {"optim.weight_decay": None})
    assert float(from_file(run.path / "recipe.yaml")["optim.weight_decay"]) == 0.01

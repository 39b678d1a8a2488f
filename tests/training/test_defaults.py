"""Who chooses each value, and the keys that would have no effect."""

import re
import shutil

import pytest
import yaml
from support import ONE_UPDATE, TOY_RECIPES, job_for, rows

import seqmill
from seqmill import InputError


def comments(run):
    """The comments in a run's recipe.yaml, by dotted key."""
    found, section = {}, ""
    for line in (run.path / "recipe.yaml").read_text().splitlines():
        if match := re.match(r"(\w+):", line):
            section = match[1]
        elif match := re.fullmatch(r"  (\w+): .*  # (.*)", line):
            found[f"{section}.{match[1]}"] = match[2]
    return found


def test_the_stored_recipe_says_who_chose_each_value_however_the_run_is_resumed(recipe):
    run = seqmill.train(recipe | {"optim.warmup": 2}, ONE_UPDATE)
    first = comments(run)
    assert first["model.dropout"] == first["data.max_length"] == "chosen by the task"
    assert first["optim.lr"] == first["train.micro_tokens"] == "chosen by the engine"
    assert not first.keys() & {"optim.warmup", "model.width", "optim.schedule", "train.epochs"}

    assert comments(seqmill.train(run.path / "recipe.yaml")) == first
    assert comments(seqmill.train(recipe | {"optim.warmup": 2}, ONE_UPDATE)) == first
    changed = comments(seqmill.train(run.path / "recipe.yaml", {"checkpoint.every": 7}))
    assert first.keys() - changed.keys() == {"checkpoint.every"}


def test_the_user_comes_before_the_task_and_the_task_before_the_engine(tmp_path):
    recipe = TOY_RECIPES["self-critical"](tmp_path)
    job = job_for(recipe)
    assert (job.recipe.optim.name, job.identity.chosen_by["optim.name"]) == ("adamw", "task")
    job = job_for(recipe | {"optim.name": "sgd"})
    assert job.recipe.optim.name == "sgd" and "optim.name" not in job.identity.chosen_by
    assert job.identity.chosen_by["optim.lr"] == "engine"


def test_stages_give_the_run_its_length(recipe):
    job = job_for(recipe | {"train.steps": None, "stages": [{"steps": 2}, {"steps": 3}]})
    assert (job.recipe.train.steps, job.identity.chosen_by["train.steps"]) == (5, "stages")


COSINE_STAGES = [{"steps": 3, "schedule": "cosine"}, {"schedule": "cosine"}]


@pytest.mark.parametrize(
    ("key", "value", "ignored_with", "used_with"),
    [
        ("optim.accumulator", 0.5, {}, {"optim.name": "adagrad"}),
        ("optim.momentum", 0.5, {"optim.name": "adamw"}, {}),
        ("optim.bias_correction", False, {"optim.name": "bertadam"}, {"optim.name": "lamb"}),
        ("optim.beta1", 0.5, {"optim.name": "sgd"}, {}),
        ("optim.beta2", 0.5, {"optim.name": "nag"}, {"optim.name": "adamw"}),
        ("optim.eps", 0.5, {"optim.name": "adagrad"}, {"optim.name": "lamb"}),
        ("optim.decay_share", 0.1, {"optim.schedule": "cosine"}, {}),
        (
            "optim.decay_share",
            0.1,
            {"stages": COSINE_STAGES},
            {"optim.schedule": "cosine", "stages": [{"steps": 1}, {"schedule": "wsd"}]},
        ),
        ("optim.shrink", 0.5, {}, {"optim.schedule": "anneal", "optim.anneal_from": 1}),
        ("optim.width", 99, {}, {"stages": [{"steps": 3}, {"schedule": "noam", "lr": 0.1}]}),
    ],
)
def test_a_key_is_refused_where_it_has_no_effect_and_acts_elsewhere(
    recipe, tmp_path, key, value, ignored_with, used_with
):
    recipe |= {"data.valid": None, "data.valid.source": None, "data.valid.target": None}
    with pytest.raises(InputError, match=f"^{key}={str(value).lower()} has no effect with"):
        seqmill.train(recipe | ignored_with | {key: value})
    assert not (tmp_path / "run").exists()
    usual = seqmill.train(recipe | used_with, {"out": tmp_path / "usual"})
    assert rows(seqmill.train(recipe | used_with | {key: value}).path) != rows(usual.path)


def test_the_optimiser_that_a_task_chooses_counts_too(tmp_path):
    with pytest.raises(InputError, match=r"momentum=0\.5 has no effect with optim\.name=adamw"):
        job_for(TOY_RECIPES["self-critical"](tmp_path) | {"optim.momentum": 0.5})


def test_a_key_at_its_default_is_never_refused(recipe):
    job_for(recipe | {"optim.name": "sgd", "optim.beta2": 0.98, "optim.accumulator": 1})


def test_every_epochs_validates_at_the_ends_of_epochs(recipe):
    recipe |= {"train.epoch_batches": 2, "train.steps": 9, "valid.every_epochs": 2}
    with pytest.raises(InputError, match=r"every_epochs=2 has no effect beside valid\.every=3"):
        seqmill.train(recipe, {"valid.every": 3})
    assert [row["step"] for row in rows(seqmill.train(recipe).path, "valid")] == [4, 8, 9]


def test_a_stored_recipe_can_be_varied_and_only_the_overrides_are_refused(recipe, tmp_path):
    recipe |= {"valid.every_epochs": 2, "optim.momentum": 0.5, "train.steps": 1}
    stored = seqmill.train(recipe).path / "recipe.yaml"
    copy = shutil.copy(stored, tmp_path / "mine.yaml")
    assert seqmill.train(copy, {"out": tmp_path / "copy"}).finished

    varied = {"out": tmp_path / "varied", "optim.name": "adamw", "train.batch_tokens": 30}
    for key in ("optim.momentum", "valid.every_epochs"):
        with pytest.raises(InputError, match=f"{key}=.* has no effect"):
            seqmill.train(stored, varied | {key: recipe[key]})
    for _ in range(2):
        run = seqmill.train(stored, varied)
    assert yaml.safe_load((run.path / "recipe.yaml").read_text())["optim"]["momentum"] == 0.9

"""Runs that would be useless, and keys that turn out to have no effect."""

import shutil

import pytest
from support import ONE_UPDATE, TOY_RECIPES, with_start, words

import seqmill
from seqmill import InputError

NO_VALIDATION = {"data.valid": None, "data.hold_out": 0}
TWO_STAGES = {"stages": [{"steps": 4, "lr": 0.01}, {"lr": 0.02}]}


@pytest.mark.parametrize(
    ("variant", "settings", "message"),
    [
        ("seq2seq", {"loss.reward": "chrf"}, "random weights"),
        ("seq2seq", NO_VALIDATION | {"optim.schedule": "plateau"}, "nothing to validate on"),
        ("seq2seq", {"optim.warmup": 7}, "warmup lasts 7 updates and the run only 6"),
        ("seq2seq", TWO_STAGES | {"optim.warmup": 3}, "optim.warmup .* stage 2 only 2"),
        ("seq2seq", {"optim.warmup": 5, "optim.cycle": "epoch"}, "and an epoch only"),
        ("seq2seq", TWO_STAGES | {"optim.lr": 0.1}, "optim.lr=0.1 has no effect when every"),
        ("seq2seq", {"valid.at": "2,7"}, "valid.at=2,7 has no effect after"),
        ("seq2seq", {"log.trace": "7,8"}, "log.trace=7,8 has no effect after"),
        ("seq2seq", {"optim.schedule": "anneal", "optim.anneal_from": 9}, "run's last epoch"),
        ("seq2seq", {"optim.epoch_decay": 0.5, "train.steps": 2}, "ends with its first epoch"),
        ("seq2seq", NO_VALIDATION | {"valid.beam": 4}, "valid.beam=4 has no effect in a run"),
        ("seq2seq", NO_VALIDATION | {"valid.every": 2}, "valid.every=2 has no effect in a run"),
        ("seq2seq", {"parallel.strategy": "sharded"}, "has no effect in one process"),
        ("maskgan", {"model.init": None}, "random weights"),
        ("maskgan", {"model.freeze": "discriminator"}, "which model.init lacks"),
        ("maskgan", {"model.freeze": "generator", "optim.lr": 0.1}, "holds the generator"),
        ("maskgan", {"optim.generator_delay": 6}, "never be trained"),
        ("maskgan", {"loss.adversarial": False, "loss.rollouts": 3}, "rollouts=3 has no effect"),
    ],
)
def test_it_is_refused_and_leaves_nothing(variant, settings, message, tmp_path):
    with pytest.raises(InputError, match=message):
        seqmill.train(TOY_RECIPES[variant](tmp_path), settings)
    assert not (tmp_path / "run").exists()


def test_a_recipe_for_several_processes_may_be_tried_in_one(recipe):
    recipe |= {"parallel.strategy": "sharded", "parallel.processes": 4, "train.steps": 1}
    assert seqmill.train(recipe, {"parallel.processes": 1}).finished


def test_a_recipe_may_be_tried_on_a_sample_that_spares_no_slice(recipe):
    assert seqmill.train(recipe, {"data.valid": None, "valid.every": 2, "train.steps": 1}).finished


def test_a_vocabulary_key_is_refused_beside_an_inherited_vocabulary(tmp_path):
    recipe = with_start(TOY_RECIPES["elmo"](tmp_path))
    with pytest.raises(InputError, match=r"min_count=3 has no effect when model\.init"):
        seqmill.train(recipe, {"tokenizer.min_count": 3})


def test_check_refuses_what_train_would(recipe, cli):
    result = cli("check", *words(recipe), "optim.warmup=7")
    assert result.status == 2 and "never reach its peak" in result.err


def test_a_run_that_began_so_resumes_and_only_a_new_value_is_refused(recipe, monkeypatch):
    recipe |= {"optim.warmup": 7, "valid.at": 9, "parallel.strategy": "sharded", "train.steps": 2}
    with monkeypatch.context() as patch:
        patch.setattr("seqmill.training.run.refuse_idle_settings", lambda run: None)
        seqmill.train(recipe, ONE_UPDATE)
    with pytest.raises(InputError, match=r"log\.trace=9 has no effect"):
        seqmill.train(recipe, {"log.trace": 9})
    assert seqmill.train(recipe).finished


def test_a_copy_of_the_recipe_of_a_run_without_validation_makes_a_new_run(recipe, tmp_path):
    run = seqmill.train(recipe, NO_VALIDATION | {"train.steps": 1})
    copy = shutil.copy(run.path / "recipe.yaml", tmp_path / "mine.yaml")
    assert seqmill.train(copy, {"out": tmp_path / "copy"}).finished

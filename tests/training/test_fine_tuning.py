"""Runs that start from trained weights: their defaults, their start, and their new positions."""

from pathlib import Path

import pytest
import torch
from groups import LAYOUTS, train_together
from support import (
    ONE_UPDATE,
    TOY_RECIPES,
    assert_close_runs,
    assert_same_run,
    job_for,
    newest_checkpoint,
    number_pairs,
    rows,
    weights,
    with_start,
    write_pairs,
)

import seqmill
from seqmill import InputError
from seqmill.nn.learnt_positions import extend_positions
from seqmill.training.state import BestValidation

RUINOUS = {"optim.lr": 0.5, "train.steps": 2}
POSITIONS = "encoder.positions.weight"


@pytest.fixture
def tuning(trained, tmp_path):
    """Fine-tunes the toy translator on a new word for each digit."""

    def pairs(count, seed):
        return [
            (f"{source} ünd", target.upper()) for source, target in number_pairs(count, seed, 4)
        ]

    files = write_pairs(tmp_path, "train", pairs(40, 5)) | write_pairs(
        tmp_path, "valid", pairs(4, 6)
    )
    quiet = {"log.tensorboard": False, "train.device": "cpu"}
    start = {"task": "seq2seq", "model.init": trained["out"], "out": str(tmp_path / "run")}
    return start | files | quiet | {"valid.metric": "loss"}


def assert_same_weights(first, second):
    first, second = weights(first), weights(second)
    assert first.keys() == second.keys() and all(torch.equal(first[x], second[x]) for x in first)


def test_the_defaults_are_three_epochs_each_scored_against_the_start(tuning, capsys):
    run = seqmill.train(tuning)
    printed = capsys.readouterr().err
    start, *later = rows(run.path, "valid")
    assert [row["epoch"] for row in (start, *later)] == [0, 1, 2, 3] and start["step"] == 0
    validation = {key: x for key, x in tuning.items() if key.startswith("data.valid")}
    expected = seqmill.load(tuning["model.init"]).evaluate(validation)
    assert {name: start[name] for name in expected} == pytest.approx(expected, rel=1e-5)
    assert run.metrics["loss"] < start["loss"]
    assert f"  loss {run.metrics['loss']:.4g}, from {start['loss']:.4g} (-" in printed


def test_the_learning_rate_falls_with_the_length_of_the_run_to_a_floor(tuning):
    chosen = [job_for(tuning | {"train.steps": x}).recipe.optim for x in (10, 90, 10**5)]
    assert [(x.name, x.lr) for x in chosen] == [("adamw", x) for x in (8e-4, 5.3e-4, 4e-4)]


def test_a_start_that_nothing_beats_is_kept_and_counts_for_patience(tuning, capsys):
    run = seqmill.train(tuning | RUINOUS | {"valid.every": 1, "valid.patience": 1})
    assert "No update beat the start" in capsys.readouterr().err
    assert run.step == 1 and run.metrics["loss"] == rows(run.path, "valid")[0]["loss"]
    assert_same_weights(run.path / "model", Path(tuning["model.init"], "model"))


def test_a_tie_with_the_start_goes_by_the_loss():
    best = BestValidation()
    kept = []
    for step, loss in enumerate((2.0, 2.0, 1.0, 3.0)):
        best.consider(step, {"bleu": 0.0, "loss": loss}, "bleu", higher_is_better=True)
        kept.append(best.step)
    assert kept == [0, 0, 2, 3]


def test_a_start_with_a_new_head_is_scored_but_never_kept(tuning):
    run = seqmill.train(tuning | RUINOUS | {"task": "mask_predict", "optim.lr": 5})
    start, *later = rows(run.path, "valid")
    assert start["step"] == 0 and start["loss"] < run.metrics["loss"]
    assert run.metrics["loss"] == min(row["loss"] for row in later)


def test_the_start_is_validated_once_however_the_run_is_stopped_or_shared(tuning, tmp_path):
    tuning |= {"train.steps": 2, "optim.average": 0.5}
    whole = seqmill.train(tuning, {"out": tmp_path / "whole"}).path
    assert seqmill.train(tuning, ONE_UPDATE).step == 0
    assert_same_run(seqmill.train(tuning).path, whole)
    shared = tuning | {"out": str(tmp_path / "shared")}
    train_together(shared | LAYOUTS["2-data"], one_update=True)
    assert_close_runs(seqmill.train(shared).path, whole, 1e-4)


def test_training_on_short_pairs_keeps_the_limit(tuning):
    run = seqmill.train(tuning, {"data.max_length": 30, "train.steps": 1, "optim.lr": 1e-9})
    pair = [" ".join([word] * 35) for word in ("one", "eins")]
    before, after = (seqmill.load(x).score(*zip(pair)) for x in (tuning["model.init"], run.path))
    assert len(after[0].log_probs) == len(before[0].log_probs) == 36


def test_a_head_that_looks_one_token_back_does_so_at_new_positions_too():
    trained = torch.randn(64, 256, generator=torch.Generator().manual_seed(1))
    looks_back = torch.linalg.pinv(trained[1:]) @ trained[:-1]
    table = extend_positions(trained, 250)
    scores = table[1:] @ looks_back @ table.T
    # A rival would split the attention, as a plain copy of the trained rows does.
    is_previous = scores.argmax(1) == torch.arange(249)
    best, rival = scores.topk(2).values.mean(0)
    assert torch.equal(table[:64], trained) and is_previous.float().mean() > 0.95
    assert rival < 0.5 * best


@pytest.mark.parametrize("variant", ["bert", "convs2s"])
def test_a_longer_limit_extends_the_learnt_positions(variant, tmp_path):
    recipe = with_start(TOY_RECIPES[variant](tmp_path) | {"data.max_length": 12})
    grown = job_for(recipe | {"data.max_length": 30}).model.state_dict()
    tables = {name: x for name, x in weights(recipe["model.init"]).items() if "positions" in name}
    assert tables and all(torch.equal(grown[x], extend_positions(tables[x], 30)) for x in tables)
    with pytest.raises(InputError, match="where new positions are learnt"):
        job_for(recipe | {"data.max_length": 30, "model.freeze": "positions"})


@pytest.fixture
def staged(tmp_path):
    stages = [{"steps": 2, "max_length": 8}, {"steps": 1, "max_length": 20, "lr": 3}]
    unset = {"train.steps": None, "data.max_length": None}
    return TOY_RECIPES["bert"](tmp_path) | unset | {"stages": stages, "valid.max_examples": 4}


def test_a_longer_stage_starts_from_trained_positions_and_spares_the_earlier_best(staged):
    run = seqmill.train(staged, {"checkpoint.keep": 3, "optim.average": 0.5})
    assert_same_weights(run.path / "model", newest_checkpoint(run.path))
    checkpoint = run.path / "checkpoints/step-2"
    assert_same_weights(run.path / "snapshots/stage-1", checkpoint)
    trained = weights(checkpoint, "optimiser.safetensors")[f"{POSITIONS}/trained"]
    for table in (weights(checkpoint)[POSITIONS], trained):
        assert torch.equal(table, extend_positions(table[:8], 20))
    table = weights(newest_checkpoint(run.path))[POSITIONS]
    assert not torch.equal(table, extend_positions(table[:8], 20))


def test_every_stage_must_beat_the_start_and_none_overwrites_its_positions(staged):
    start = with_start(staged | {"stages": None, "train.steps": 1, "data.max_length": 20})
    staged |= {"model.init": start["model.init"], "stages.1.lr": 0.01}
    run = seqmill.train(staged, ONE_UPDATE)
    while not run.finished:
        run = seqmill.train(staged, ONE_UPDATE)
    short_start, long_start, short, _ = rows(run.path, "valid")
    assert short["mlm_loss"] < short_start["mlm_loss"] != long_start["mlm_loss"]
    assert run.metrics["mlm_loss"] == long_start["mlm_loss"]
    assert_same_weights(run.path / "model", start["model.init"])
    table = weights(run.path / "snapshots/stage-1")[POSITIONS]
    assert torch.allclose(table[8:], weights(start["model.init"])[POSITIONS][8:], atol=1e-3)


def test_a_new_discriminator_trains_before_the_generator_moves(tmp_path):
    recipe = TOY_RECIPES["maskgan"](tmp_path) | {"train.steps": 3, "valid.max_examples": 2}
    run = seqmill.train(recipe, {"checkpoint.every": 1})
    start = weights(recipe["model.init"])
    for step, has_moved in ((2, False), (3, True)):
        found = weights(run.path / f"checkpoints/step-{step}")
        assert found["discriminator.verdict.weight"].any()
        assert any(not torch.equal(found[name], start[name]) for name in start) == has_moved
    assert job_for(recipe | {"model.init": run.path}).recipe.optim.generator_delay == 0

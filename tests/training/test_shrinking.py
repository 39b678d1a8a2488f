"""The schedules that shrink the learning rate, and end the run at `optim.min_lr`."""

import pytest
import torch
from support import ONE_UPDATE, assert_close, assert_same_run, rows

import seqmill
from seqmill.optim.optimiser import Optimiser, trained_parameters
from seqmill.parallel.group import ProcessGroup
from seqmill.recipe.schema import OptimSection
from seqmill.training.state import Plateau


def test_plateau_is_pytorchs_without_patience():
    optimiser, ours = torch.optim.SGD([torch.zeros(1)], 1.0), Plateau()
    theirs = torch.optim.lr_scheduler.ReduceLROnPlateau(optimiser, factor=0.5, patience=0)
    for loss in (3, 2, 1.9999, 1.9, 2.5, 1.89999, float("nan"), 1):
        theirs.step(loss)
        ours.consider(loss, 0.5)
        assert ours.factor == optimiser.param_groups[0]["lr"]


def test_a_plateau_run_ends_at_its_least_rate_through_any_restart(recipe, unbroken):
    recipe |= {
        "optim.schedule": "plateau",
        "optim.name": "sgd",
        "optim.lr": 1e-7,
        "optim.warmup": 0,
    }
    recipe |= {"optim.min_lr": 1e-9, "valid.every": 2, "train.steps": 50}
    while not seqmill.train(recipe, ONE_UPDATE).finished:
        pass
    assert [x["lr"] * 1e8 for x in rows(recipe["out"], "train")] == pytest.approx(
        [10] * 4 + [1] * 2
    )
    assert_same_run(recipe["out"], unbroken())


def test_annealing_follows_the_listed_rates_and_then_shrinks(recipe):
    recipe |= {"optim.schedule": "anneal", "optim.lr": 0.04, "optim.epoch_rates": 0.02}
    recipe |= {
        "optim.anneal_from": 4,
        "optim.shrink": 0.5,
        "optim.min_lr": 0.003,
        "optim.warmup": 0,
    }
    run = seqmill.train(recipe, {"train.epoch_batches": 2, "train.steps": 50})
    rates = [rate for rate in (0.04, 0.02, 0.02, 0.01, 0.005) for _ in range(2)]
    assert [x["lr"] for x in rows(run.path, "train")] == pytest.approx(rates)
    assert run.finished and rows(run.path, "valid")[-1]["step"] == 10


def test_nag_is_fairseqs():
    torch.manual_seed(0)
    model, section = torch.nn.Linear(3, 2, bias=False), OptimSection(name="nag", momentum=0.99)
    expected, velocity = model.weight.detach().clone(), 0
    optimiser = Optimiser(model, trained_parameters(model), section, ProcessGroup())
    for grad in torch.randn(4, 2, 3):
        model.weight.grad, decayed = (
            grad.clone(),
            grad + section.completed().weight_decay * expected,
        )
        optimiser.step(0.25)
        expected += 0.99**2 * velocity - 1.99 * 0.25 * decayed
        velocity = 0.99 * velocity - 0.25 * decayed
    assert_close(model.weight, expected)

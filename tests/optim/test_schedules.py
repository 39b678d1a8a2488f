import pytest
import torch
from support import rows

import seqmill
from seqmill.optim.schedules import Schedule
from seqmill.recipe.schema import OptimSection


def schedule(name, total=100, warmup=10):
    return Schedule.of(OptimSection(schedule=name, lr=2.0, warmup=warmup), total)


@pytest.mark.parametrize(
    ("name", "theirs", "options"),
    [
        ("linear", "linear", {}),
        ("cosine", "cosine", {}),
        ("wsd", "warmup_stable_decay", {"num_decay_steps": 60, "decay_type": "linear"}),
    ],
)
def test_decay_equals_transformers(name, theirs, options):
    from transformers import get_scheduler

    optimiser = torch.optim.SGD([torch.zeros(1)], 2.0)
    (factor,) = get_scheduler(theirs, optimiser, 10, 100, options).lr_lambdas
    # transformers counts updates from 0, and so wastes its first on a rate of zero.
    expected = [factor(n + 1) for n in range(10)] + [factor(n) for n in range(10, 100)]
    assert [schedule(name).learning_rate(n) / 2 for n in range(1, 101)] == pytest.approx(expected)


@pytest.mark.parametrize(("share", "decay_steps"), [(0.25, 25), (0.8, 80), (1, 90)])
def test_wsd_holds_the_peak_and_then_falls_over_its_decay_share(share, decay_steps):
    wsd = Schedule.of(OptimSection(schedule="wsd", lr=2.0, warmup=10, decay_share=share), 100)
    expected = [2.0] * (90 - decay_steps) + [2 * n / decay_steps for n in range(decay_steps, 0, -1)]
    assert [wsd.learning_rate(step) for step in range(11, 101)] == pytest.approx(expected)


def test_wsd_with_no_decay_share_is_constant():
    wsd = Schedule.of(OptimSection(schedule="wsd", lr=2.0, warmup=10, decay_share=0), 100)
    assert {wsd.learning_rate(step) for step in range(10, 101)} == {2.0}


def test_inverse_square_root():
    assert [schedule("inverse_sqrt").learning_rate(n) for n in (5, 10, 40, 90)] == [1, 2, 1, 2 / 3]


def test_noam_is_its_formula_with_the_models_width(recipe):
    settings = {"optim.schedule": "noam", "optim.lr": 0.5, "optim.warmup": 3}
    expected = [0.5 * 16**-0.5 * min(t**-0.5, t * 3**-1.5) for t in range(1, 7)]
    found = rows(seqmill.train(recipe, settings).path, "train")
    assert [row["lr"] for row in found] == pytest.approx(expected)


def test_warmup_below_one_is_a_share():
    assert schedule("linear", 200, 0.05) == schedule("linear", 200, 10)


@pytest.mark.parametrize("name", ["linear", "cosine", "wsd", "inverse_sqrt"])
@pytest.mark.parametrize(("total", "warmup"), [(1, 0), (2, 1), (5, 5), (5, 50), (100, 0)])
def test_no_update_has_a_rate_of_zero_or_above_the_peak(name, total, warmup):
    assert all(0 < schedule(name, total, warmup).learning_rate(n + 1) <= 2 for n in range(total))


@pytest.mark.parametrize(("name", "last"), [("wsd", 41), ("linear", 11), ("inverse_sqrt", 100)])
def test_a_run_can_be_lengthened_until_its_decay_begins(name, last):
    assert schedule(name, 200).shared_steps(schedule(name), 100) == last
    assert schedule(name).step_before_decay == (40 if name == "wsd" else None)


def test_one_cycle_is_pytorchs_and_can_repeat_each_epoch_with_a_lower_peak():
    optimiser = torch.optim.SGD([torch.zeros(1)], 0.1)
    theirs = torch.optim.lr_scheduler.OneCycleLR(
        optimiser, 0.1, 20, pct_start=0.25, anneal_strategy="linear"
    )
    expected = []
    for _ in range(20):
        expected += theirs.get_last_lr()
        optimiser.step()
        theirs.step()
    section = OptimSection(
        lr=0.1, warmup=0.25, schedule="one_cycle", cycle="epoch", epoch_decay=0.5
    )
    rates = [*map(Schedule.of(section, 40, 20).learning_rate, range(1, 41))]
    assert rates == pytest.approx([*expected, *(x / 2 for x in expected)])

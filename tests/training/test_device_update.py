"""Updates that are queued and replayed as graphs, beside the same updates made plainly."""

import signal
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch
from groups import layout, results, train_as
from replay import counting_reads, record_on_the_cpu
from support import (
    TOY_RECIPES,
    assert_close_runs,
    assert_same_run,
    exhaust,
    job_for,
    rows,
    tamper,
)

import seqmill
from seqmill.parallel.group import ProcessGroup
from seqmill.training import update, updater
from seqmill.training.fixed_shapes.device_update import DeviceUpdate
from seqmill.training.updater import Updater

FIXED = {"train.fixed_shapes": True}
# Nothing is due between the rows, so updates are queued in stretches.
LONGER = {"train.steps": 10, "log.every": 5, "train.micro_tokens": 80, "model.dropout": 0.2}


@pytest.fixture(autouse=True)
def _long_stretches(monkeypatch):
    monkeypatch.setattr(updater, "_STRETCH_SECONDS", 1e6)


def three_ways(recipe, monkeypatch, tolerance=1e-3):
    """Train plainly, an update at a time, and replayed in stretches. Return the last's rows."""
    out = recipe["out"]
    plain = seqmill.train(recipe, {"out": f"{out}-plain"}).path
    with monkeypatch.context() as patch:
        patch.setattr(updater, "_STRETCH_SECONDS", 0)
        singly = seqmill.train(recipe | FIXED, {"out": f"{out}-singly"}).path
    recorder = record_on_the_cpu(monkeypatch)
    replayed = seqmill.train(recipe | FIXED).path
    assert recorder.replays > 2 * recorder.captures > 0
    assert_same_run(replayed, singly)
    assert_close_runs(replayed, plain, tolerance)
    return rows(replayed, "train")


def first_key_of_batch(recipe, number):
    with closing(job_for(recipe).prefetcher()) as prefetcher:
        return int(prefetcher.get(number, 80).micro_batches[0].inputs.layout.dropout_keys[0])


def poison_the_batch_with(key):
    """Multiply a loss by NaN on the device, where a replay does so too."""

    def change(_, inputs, sums):
        is_bad = (inputs.layout.dropout_keys == key).any()
        sums["loss"] = sums["loss"] * torch.where(is_bad, torch.nan, 1)

    return change


@pytest.mark.parametrize(
    ("task", "settings"),
    [
        ("seq2seq", {"optim.average": 0.5, "log.gradients": True, "train.clip": 0.5}),
        ("causal_lm", {"optim.name": "adamw", "train.recompute": True, "train.clip": 0}),
        ("bert", {"optim.name": "lamb"}),
    ],
)
def test_replaying_makes_the_same_run(tmp_path, monkeypatch, capsys, task, settings):
    three_ways(TOY_RECIPES[task](tmp_path) | LONGER | settings, monkeypatch)
    assert "Capturing" not in capsys.readouterr().err


def test_each_stage_is_replayed_at_a_capacity_of_its_own(tmp_path, monkeypatch):
    stages = [{"steps": 5, "max_length": 12}, {"steps": 5, "max_length": 24, "batch_tokens": 200}]
    recipe = TOY_RECIPES["bert"](tmp_path) | {"stages": stages, "log.every": 10}
    del recipe["train.steps"]
    three_ways(recipe, monkeypatch)


def test_a_gradient_that_is_not_finite_halts_the_device_and_costs_one_batch(recipe, monkeypatch):
    recipe |= LONGER | {"optim.average": 0.5}
    tamper(monkeypatch, poison_the_batch_with(first_key_of_batch(recipe, 2)))
    assert [row["skipped"] for row in three_ways(recipe, monkeypatch)] == [1, 0]


def test_fp16_grows_and_halves_its_scale_as_it_does_plainly(recipe, monkeypatch):
    monkeypatch.setattr(update, "SCALE_GROWTH_STEPS", 4)

    def overflow_at_a_greater_scale(_, inputs, sums):
        sums["loss"].register_hook(lambda grad: grad.where(grad * 100 < 2**14.9, torch.inf))

    tamper(monkeypatch, overflow_at_a_greater_scale)
    found = three_ways(recipe | LONGER | {"train.precision": "fp16"}, monkeypatch, 5e-2)
    assert sum(row["overflows"] for row in found) == 2 and not any(row["skipped"] for row in found)


@pytest.mark.parametrize(("settings", "updates"), [({}, 1), (FIXED, 8)])
def test_the_host_reads_from_the_device_once_in_a_stretch(recipe, monkeypatch, settings, updates):
    # What processes tell each other lies on the host, so reading it is no read from the device.
    monkeypatch.setattr(ProcessGroup, "all_gather_floats", lambda _, row: np.array([row], float))
    job = job_for(recipe | LONGER | settings)
    with closing(Updater(job)) as making:
        making.advance()
        with counting_reads() as reads:
            making.advance(lambda count: count < 8)
    assert (job.state.step, reads) == (1 + updates, ["tolist"])


def test_a_capture_that_fails_costs_only_a_warning(recipe, tmp_path, monkeypatch, capsys):
    recipe |= LONGER | FIXED
    expected = seqmill.train(recipe, {"out": tmp_path / "expected"}).path
    record_on_the_cpu(monkeypatch)
    tamper(monkeypatch, lambda _, inputs, sums: float(sums["nll"]))
    assert_same_run(seqmill.train(recipe).path, expected)
    assert capsys.readouterr().err.count("Capturing a CUDA graph failed") == 1


def test_a_signal_in_a_stretch_stops_a_run_that_then_resumes_exactly(recipe, unbroken, monkeypatch):
    recipe |= LONGER | FIXED | {"optim.decay_share": 0.3}  # A stretch ends where the decay begins.
    record_on_the_cpu(monkeypatch)
    with monkeypatch.context() as patch:
        begin = DeviceUpdate.begin

        def interrupt(self, number, *rest):
            if number == 3:
                signal.raise_signal(signal.SIGINT)
            begin(self, number, *rest)

        patch.setattr(DeviceUpdate, "begin", interrupt)
        with pytest.raises(KeyboardInterrupt):
            seqmill.train(recipe)
    assert rows(recipe["out"], "train")[-1]["step"] == 5
    assert_same_run(seqmill.train(recipe).path, unbroken())


def run_out_above(tokens):
    def limit(_, inputs, sums):
        if len(inputs.targets) > tokens:
            sums["loss"].register_hook(exhaust)

    return limit


def test_running_out_of_memory_lowers_the_capacity(recipe, tmp_path, monkeypatch, capsys):
    recipe |= {"train.batch_tokens": 200, "log.every": 3}
    roomy = seqmill.train(recipe, {"out": tmp_path / "roomy"}).path
    record_on_the_cpu(monkeypatch)
    tamper(monkeypatch, run_out_above(64))
    assert_close_runs(seqmill.train(recipe | FIXED).path, roomy, 1e-3)
    assert "update 1 ran out of memory" in capsys.readouterr().err


def replay_together(rank_info, recipes, bad_key):
    monkeypatch = pytest.MonkeyPatch()
    monkeypatch.setattr(updater, "_STRETCH_SECONDS", 1e6)
    tamper(monkeypatch, poison_the_batch_with(bad_key))
    if rank_info.rank == 1:
        tamper(monkeypatch, run_out_above(64))
    counts = []
    for number, recipe in enumerate(recipes):
        recorder = record_on_the_cpu(monkeypatch)
        train_as(replace(rank_info, file=f"{rank_info.file}{number}"), recipe)
        counts.append(recorder.replays)
    return counts


def test_two_processes_replay_through_a_skip_a_shortage_and_empty_shares(
    recipe, tmp_path, monkeypatch
):
    recipe |= LONGER
    recipes = [
        recipe | {"train.batch_tokens": 300, "train.micro_tokens": 1000},
        recipe | {"train.batch_examples": 1, "out": str(tmp_path / "lopsided")},
    ]
    bad_key = first_key_of_batch(recipes[0], 3)
    tamper(monkeypatch, poison_the_batch_with(bad_key))
    alone = [seqmill.train(each, {"out": f"{each['out']}-alone"}).path for each in recipes]
    replays = results(2, replay_together, [each | FIXED | layout(2) for each in recipes], bad_key)
    assert min(map(min, replays)) > 10
    for each, expected in zip(recipes, alone, strict=True):
        assert_close_runs(each["out"], expected, 1e-3)
    assert rows(recipes[0]["out"], "train")[0]["skipped"] == 1

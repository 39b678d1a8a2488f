"""Trouble that befalls one process of several."""

import os
import signal
import time

import pytest
import torch
from groups import LAYOUTS, layout, outcomes, results, train_as, train_together
from support import (
    assert_close_runs,
    assert_same_run,
    exhaust,
    newest_checkpoint,
    number_pairs,
    poison,
    rows,
    tamper,
    weights,
    write_pairs,
)

from seqmill import InputError, TrainingError
from seqmill.tasks.seq2seq import pair_task
from seqmill.utils.errors import GroupError

# In each, the last process computes a loss. A given split spares the passes that measure one.
STRATEGIES = {
    "data": LAYOUTS["2-data"],
    "sharded": LAYOUTS["2-sharded"],
    "pipeline": layout(2, "pipeline", split=[2, 3]),
}


def troubled(rank_info, recipe, trouble):
    """Train, with something going wrong in the last process's passes."""

    def short_of_memory(call, inputs, sums):
        if call > 2 and len(inputs.targets) > 15:
            exhaust() if trouble == "forward" else sums["loss"].register_hook(exhaust)

    changes = {
        "forward": short_of_memory,
        "backward": short_of_memory,
        "no room": exhaust,
        "one bad gradient": poison({9}),
        "bad gradients": poison(range(9, 1000)),
        "signal": lambda call, *_: call == 3 and signal.raise_signal(signal.SIGUSR1),
        "silence": lambda call, *_: call == 3 and time.sleep(5),
    }
    if rank_info.rank == rank_info.world_size - 1:
        tamper(pytest.MonkeyPatch(), changes[trouble])
    return train_as(rank_info, recipe)


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_one_replica_running_out_of_memory_redoes_its_share(recipe, unbroken, where):
    results(2, troubled, recipe | layout(2), where)
    assert_close_runs(recipe["out"], unbroken(), 1e-4)


@pytest.mark.parametrize("where", ["forward", "backward"])
@pytest.mark.parametrize("strategy", ["sharded", "pipeline"])
def test_a_divided_model_out_of_memory_restarts_in_smaller_pieces(
    recipe, unbroken, strategy, where
):
    attempts = 0
    while isinstance(
        (last := outcomes(2, troubled, recipe | STRATEGIES[strategy], where)[1]), GroupError
    ):
        assert "ran out of memory" in str(last) and (attempts := attempts + 1) < 5
    assert attempts and last["finished"]
    assert_close_runs(recipe["out"], unbroken(), 1e-4)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_an_example_that_fits_nowhere_is_named(recipe, strategy):
    recipe |= STRATEGIES[strategy] | {"train.micro_tokens": 1}
    first, second = outcomes(2, troubled, recipe, "no room")
    assert type(second) is TrainingError and "train.source:" in str(second)
    assert isinstance(first, TrainingError)


@pytest.mark.parametrize("strategy", [*STRATEGIES, "local_sgd"])
def test_all_skip_a_gradient_that_is_not_finite_on_one(recipe, tmp_path, strategy):
    # Every batch is the whole corpus, so losing one must leave no trace but the count.
    recipe |= {"train.batch_tokens": 10**6, "train.shuffle": False, "model.dropout": 0}
    recipe |= STRATEGIES.get(strategy, layout(2, strategy)) | {"train.micro_tokens": 100}
    train_together(recipe | {"out": str(tmp_path / "clean")})
    results(2, troubled, recipe, "one bad gradient")
    assert sum(row["skipped"] for row in rows(recipe["out"], "train")) == 1
    for name in ("model.safetensors", "optimiser.safetensors"):
        ours, clean = (weights(newest_checkpoint(tmp_path / run), name) for run in ("run", "clean"))
        torch.testing.assert_close(ours, clean, rtol=0, atol=0)


def test_lasting_bad_gradients_on_one_stop_all(recipe):
    recipe |= layout(2) | {"train.steps": 20, "checkpoint.every": 5}
    for error in outcomes(2, troubled, recipe, "bad gradients"):
        assert type(error) is TrainingError and "update 9: the gradient" in str(error)
    assert newest_checkpoint(recipe["out"]).name == "step-5"


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_an_overflow_on_one_halves_the_scale_of_all(recipe, unbroken, strategy):
    recipe |= {"train.precision": "fp16", "train.micro_tokens": 20}
    results(2, troubled, recipe | STRATEGIES[strategy], "one bad gradient")
    ours, alone = rows(recipe["out"], "train"), rows(unbroken(), "train")
    assert ours[-1]["loss_scale"] == alone[-1]["loss_scale"] / 2
    for name in ("loss", "grad_norm", "tokens"):
        assert [row[name] for row in ours] == pytest.approx([row[name] for row in alone], rel=0.01)


def test_a_signal_to_one_saves_and_stops_all(recipe, tmp_path):
    recipe |= layout(3)
    first, *others = results(3, troubled, recipe, "signal")
    assert others == [first, first] and first["signal"] == signal.SIGUSR1 and not first["finished"]
    assert newest_checkpoint(recipe["out"]).name == f"step-{first['step']}"
    train_together(recipe)
    train_together(recipe | {"out": str(tmp_path / "unbroken")})
    assert_same_run(recipe["out"], tmp_path / "unbroken")


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_silent_peer_is_given_up(recipe, strategy):
    recipe |= STRATEGIES[strategy] | {"parallel.timeout": 3}
    error, _ = outcomes(2, troubled, recipe, "silence")
    assert isinstance(error, GroupError) and "parallel.timeout=3 " in str(error)


def slow_to_tokenise(rank_info, recipe):
    def slowly(*arguments):
        built = any(arguments[-1].glob("tokens-*"))
        time.sleep(0 if built else 6)
        calls.append(built)
        return open_store(*arguments)

    open_store, calls = pair_task.open_store, []
    pair_task.open_store = slowly
    return train_as(rank_info, recipe)["finished"], calls


def test_data_is_prepared_once_and_may_take_longer_than_the_timeout(recipe):
    found = results(2, slow_to_tokenise, recipe | layout(2, timeout=4))
    assert found == [(True, [False]), (True, [True])]


def elsewhere(rank_info, recipe, folder):
    os.chdir(folder / str(rank_info.rank))
    return train_as(rank_info, recipe)


def test_bad_input_on_any_process_is_the_error_of_all(recipe, tmp_path):
    for rank in "01":
        (tmp_path / rank).mkdir()
    for error in outcomes(2, elsewhere, recipe | layout(2) | {"out": "unshared"}, tmp_path):
        assert isinstance(error, InputError) and "storage that every machine shares" in str(error)
    for error in outcomes(2, train_as, recipe | layout(2) | {"data.valid.source": "absent.txt"}):
        assert isinstance(error, InputError) and "absent.txt" in str(error)
    assert not (tmp_path / "run").exists()


def disagreeing(rank_info, recipe, change):
    return train_as(rank_info, recipe | (change if rank_info.rank else {}))


def test_processes_that_were_given_different_runs_are_refused(recipe, tmp_path):
    (tmp_path / "stale").mkdir()
    for change, message in (
        ({"seed": 2}, "seed is 1 in process 0 and 2 in process 1"),
        ({"train.precision": "bf16"}, "train.precision is fp32 in process 0 and bf16"),
        (write_pairs(tmp_path / "stale", "train", number_pairs(61, 1)), "digest of data.train"),
    ):
        for error in outcomes(2, disagreeing, recipe | layout(2), change):
            assert isinstance(error, InputError) and message in str(error)
    results(2, disagreeing, recipe | layout(2, "sharded"), {"train.micro_tokens": 20})


def measuring_with_little_memory(rank_info, recipe):
    def change(_, inputs, __):
        sizes.append(len(inputs.targets))
        if len(inputs.targets) > 15 and rank_info.rank == 0:
            exhaust()

    sizes = []
    tamper(pytest.MonkeyPatch(), change)
    return train_as(rank_info, recipe)["finished"], sizes


def test_a_split_is_measured_on_as_much_as_fits(recipe):
    (finished, sizes), _ = results(2, measuring_with_little_memory, recipe | layout(2, "pipeline"))
    assert finished and sizes[0] > 15 >= sizes[-1]

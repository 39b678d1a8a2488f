from pathlib import Path

import pytest
from groups import LAYOUTS, layout, train_together
from support import ONE_UPDATE, assert_close, assert_close_runs, assert_same_run, rows, weights

import seqmill


def history(run):
    return [weights(Path(run, f"checkpoints/step-{step}")) for step in range(1, 7)]


def assert_close_weights(found, expected):
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert found[name].dtype == tensor.dtype
        assert_close(found[name], tensor)


@pytest.fixture
def every_step(recipe):
    return recipe | {"checkpoint.every": 1, "checkpoint.keep": 6}


def test_average_is_the_mean_of_the_last_whole_checkpoints(every_step, cli, tmp_path):
    run = seqmill.train(every_step).path
    past = history(run)
    (run / "checkpoints/step-5/optimiser.safetensors").unlink()
    assert cli("average", run, "--last", 3, "--out", tmp_path / "mean").status == 0
    expected = {name: (past[2][name] + past[3][name] + x) / 3 for name, x in past[5].items()}
    assert_close_weights(weights(tmp_path / "mean"), expected)
    assert seqmill.load(tmp_path / "mean").generate(["one"])
    result = cli("average", run, "--last", 6, "--out", tmp_path / "more")
    assert result.status == 2 and "has 5 whole checkpoints" in result.err


def test_the_moving_average_is_what_is_validated_and_saved_and_changes_no_update(
    every_step, tmp_path
):
    plain = seqmill.train(every_step, {"out": tmp_path / "plain"})
    every_step |= {"optim.average": 0.3, "valid.every": 2}
    while not (run := seqmill.train(every_step, ONE_UPDATE)).finished:
        pass
    assert rows(run.path, "train") == rows(plain.path, "train")
    trained, averaged = history(plain.path), history(run.path)
    for step in range(2, 7):
        decay, before = min(0.3, step / (step + 9)), averaged[step - 2]
        expected = {n: decay * before[n] + (1 - decay) * x for n, x in trained[step - 1].items()}
        assert_close_weights(averaged[step - 1], expected)
    assert seqmill.load(run.path).evaluate() == run.metrics != plain.metrics
    assert_same_run(run.path, seqmill.train(every_step, {"out": tmp_path / "unbroken"}).path)


def test_the_moving_average_moves_between_layouts(recipe, unbroken):
    recipe |= {"optim.average": 0.9, "valid.every": 1}
    for name in ("2-sharded", "2-sharded", "2-stages", "3-data"):
        train_together(recipe | LAYOUTS[name], one_update=True)
    train_together(recipe | LAYOUTS["3-sharded"])
    assert_close_runs(recipe["out"], unbroken(), 1e-4)


def test_the_moving_average_resumes_under_local_sgd(recipe, tmp_path):
    recipe |= layout(2, "local_sgd") | {"optim.average": 0.9, "valid.every": 2}
    train_together(recipe | {"out": str(tmp_path / "unbroken")})
    train_together(recipe, one_update=True)
    train_together(recipe)
    assert_same_run(recipe["out"], tmp_path / "unbroken")

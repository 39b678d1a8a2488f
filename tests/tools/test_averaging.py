import json
import shutil
from pathlib import Path

import pytest
from groups import LAYOUTS, layout, train_together
from support import (
    ONE_UPDATE,
    assert_close,
    assert_close_runs,
    assert_same_run,
    number_pairs,
    rows,
    weights,
    write_lines,
)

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


def mean_of(folders):
    each = [weights(folder) for folder in folders]
    return {name: sum(x[name] for x in each) / len(each) for name in each[0]}


def test_a_list_and_the_best_are_averaged_and_keep_the_data_settings(every_step, cli, tmp_path):
    table = [json.dumps({"pair": {"en": a, "de": b}}) for a, b in number_pairs(60, 1)]
    recipe = {key: x for key, x in every_step.items() if not key.startswith("data.")}
    recipe |= {"data.columns.source": "pair.en", "data.columns.target": "pair.de"}
    recipe |= {"data.train": write_lines(tmp_path / "train.jsonl", table[:55])}
    recipe |= {"data.valid": write_lines(tmp_path / "valid.jsonl", table[55:])}
    recipe |= {"valid.every": 1, "valid.metric": "loss", "data.max_length": 16}
    recipe |= {"optim.lr": 1.0, "optim.schedule": "constant"}  # The loss goes up and down.
    run = seqmill.train(recipe).path
    ranked = sorted(rows(run, "valid"), key=lambda row: row["loss"])
    best = [run / f"checkpoints/step-{row['step']}" for row in ranked[:3]]
    mean = seqmill.average(run, best=3, out=tmp_path / "best")
    assert set(mean.models) == set(best) and {row["step"] for row in ranked[:3]} != {4, 5, 6}
    assert_close_weights(weights(mean.path), mean_of(best))
    assert seqmill.load(mean.path).evaluate({"data.valid": recipe["data.valid"]}) == mean.metrics
    listed = [run / "checkpoints/step-1", shutil.copytree(run / "model", tmp_path / "copy")]
    assert cli("average", *listed, "--out", tmp_path / "listed").status == 0
    assert_close_weights(weights(tmp_path / "listed"), mean_of(listed))


def test_a_run_with_the_defaults_can_be_averaged_and_unlike_models_cannot(recipe, cli, tmp_path):
    recipe |= {"data.max_length": 16}
    run = seqmill.train(recipe).path
    mean = seqmill.average(run, best=2, out=tmp_path / "best")
    expected = mean_of([run / "model", run / "before-decay/step-2"])
    assert_close_weights(weights(mean.path), expected)
    other = seqmill.train(recipe, {"model.heads": 1, "train.steps": 1, "out": tmp_path / "b"}).path
    for arguments, message in (
        ([run, other], "they differ in heads"),
        ([run, run / "model"], "named twice"),
        ([run, "--best", 3], "has kept 2 models"),
        ([run, "--best", 1, "--last", 1], "not both"),
        ([run, other, "--last", 1], "choose from one run"),
        ([run / "model"], "name a run, or two or more models"),
    ):
        result = cli("average", *arguments, "--out", tmp_path / "refused")
        assert result.status == 2 and message in result.err
    assert not (tmp_path / "refused").exists()
    with pytest.raises(seqmill.InputError, match="last=0"):
        seqmill.average(run, last=0, out=tmp_path / "refused")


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

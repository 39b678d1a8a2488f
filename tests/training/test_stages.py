import pytest
from groups import LAYOUTS, train_together
from support import (
    ONE_UPDATE,
    TOY_RECIPES,
    assert_close_runs,
    assert_same_run,
    counting_documents,
    job_for,
    newest_checkpoint,
    rows,
    words,
    write_documents,
)

import seqmill
from seqmill.recipe.sources import from_mapping
from seqmill.training.setup.request import read_request

STAGES = [
    {"steps": 4, "max_length": 10, "lr": 0.004, "warmup": 2},
    {"steps": 3, "max_length": 30, "lr": 0.003, "warmup": 0, "batch_examples": 2},
]


@pytest.fixture
def recipe(tmp_path):
    unset = {"train.steps": None, "data.max_length": None}
    return TOY_RECIPES["bert"](tmp_path) | unset | {"optim.schedule": "linear", "stages": STAGES}


def test_each_stage_has_its_own_lengths_batches_and_schedule(recipe):
    stages = job_for(recipe).stages
    longest = [stages.examples.sizes[stages.batch(n)].max() for n in range(7)]
    assert max(longest[:4]) == 10 < max(longest[4:]) <= 30
    run = seqmill.train(recipe)
    found = rows(run.path, "train")
    assert [row["lr"] for row in found] == pytest.approx([2e-3, 4e-3, 4e-3, 2e-3, 3e-3, 2e-3, 1e-3])
    assert [row["examples"] == 2 for row in found] == [False] * 4 + [True] * 3
    assert [row["step"] for row in rows(run.path, "valid")] == [4, 7]
    assert seqmill.load(run.path).evaluate() == pytest.approx(run.metrics)


def test_the_first_stage_is_the_run_that_it_would_be_alone(recipe, tmp_path):
    recipe |= {"task": "causal_lm", "data.valid": None}  # Rotary positions need no table.
    alone = {"train.steps": 4, "data.max_length": 10, "optim.lr": 0.004, "optim.warmup": 2}
    short = seqmill.train(recipe | alone | {"stages": None, "out": tmp_path / "alone"})
    assert rows(seqmill.train(recipe).path)[:4] == rows(short.path)


def test_the_model_is_the_last_stages_even_if_an_earlier_one_scored_better(recipe):
    run = seqmill.train(recipe, {"stages.2.lr": 3, "stages.2.max_length": 8})
    first, last = rows(run.path, "valid")
    assert run.metrics["mlm_loss"] == last["mlm_loss"] > first["mlm_loss"]
    assert seqmill.load(run.path).evaluate() == pytest.approx(run.metrics)


def test_it_resumes_anywhere_and_from_its_own_recipe(recipe, unbroken, tmp_path):
    later = write_documents(tmp_path / "later.txt", counting_documents(9, 5))
    recipe["stages"] = [{"steps": 0.6, "max_length": 10}, {"max_length": 30, "data": later}]
    recipe |= {"train.steps": 6, "optim.name": "bertadam"}
    run = seqmill.train(recipe, ONE_UPDATE)
    while not run.finished:
        run = seqmill.train(run.path / "recipe.yaml" if run.step % 2 else recipe, ONE_UPDATE)
    assert_same_run(run.path, unbroken())
    write_documents(tmp_path / "later.txt", counting_documents(9, 6))
    with pytest.raises(seqmill.InputError, match=r"data\.train has changed"):
        seqmill.train(recipe)


def test_it_changes_layout_between_and_within_stages(recipe, unbroken):
    request = read_request(from_mapping(recipe))
    settings = {key: request.recipe.flat()[key] for key in request.given}
    for name in ("2-data", "2-stages", "2-data", "2-sharded", "2-stages"):
        train_together(settings | LAYOUTS[name], one_update=True)
    assert_close_runs(seqmill.train(recipe).path, unbroken(), 1e-4)


def test_the_command_line_can_give_stages(recipe, cli, unbroken):
    settings = {key: x for key, x in from_mapping(recipe).items() if x is not None}
    assert cli("train", *words(settings)).status == 0
    assert newest_checkpoint(recipe["out"]).name == "step-7"
    assert_same_run(recipe["out"], unbroken())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"stages.1.steps": None, "train.steps": 9}, r"stages\.1\.steps is missing"),
        ({"stages.2.steps": None}, r"train\.steps is missing"),
        ({"train.steps": 8}, "do not add up to train.steps=8"),
        ({"stages.2.max_length": None}, r"stages\.2\.max_length is missing"),
        ({"stages.2.data": "absent"}, "in stage 2, .* no file absent"),
        ({"train.epochs": 2}, "cannot be combined with stages"),
        ({"data.max_length": 10}, "a stage asks for 30"),
        ({"stages.2.rate": 1}, r"unknown key stages\.2\.rate"),
        ({"stages.4.steps": 1}, r"not \[1, 2, 4\]"),
        ({"stages.2.lr": "fast"}, r"stages\.2\.lr=fast"),
    ],
)
def test_stages_that_make_no_sense_are_refused(recipe, changes, message):
    with pytest.raises(seqmill.InputError, match=message):
        seqmill.train(recipe, changes)

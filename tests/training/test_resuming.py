import json
import shutil
import signal
import subprocess
from pathlib import Path

import forks
import pytest
import torch
from support import (
    COMMAND,
    ONE_UPDATE,
    assert_close_runs,
    assert_same_run,
    newest_checkpoint,
    number_pairs,
    rows,
    snapshot,
    toy_recipe,
    words,
    write_pairs,
)

import seqmill
from seqmill import InputError
from seqmill.core.run_folder import claim
from seqmill.tasks.seq2seq.evaluation import PairEvaluator
from seqmill.training import checkpoints
from seqmill.training.setup import defaults
from seqmill.utils import files, temporaries


def advance(recipe, updates):
    for _ in range(updates):
        run = seqmill.train(recipe, ONE_UPDATE)
    return run


@pytest.fixture(scope="module")
def copies(tmp_path_factory):
    """A folder with the plain `recipe`'s run: `unbroken`, and stopped `after-N` updates."""
    folder = tmp_path_factory.mktemp("copies")
    recipe = toy_recipe(folder)
    seqmill.train(recipe, {"out": folder / "unbroken"})
    for step in range(1, 6):
        shutil.copytree(advance(recipe, 1).path, folder / f"after-{step}")
    return folder


@pytest.mark.parametrize(
    "settings",
    [
        {"optim.name": "muon", "train.micro_tokens": 40, "model.attention_dropout": 0.1},
        {"optim.name": "adamw", "train.curriculum": 1, "optim.schedule": "cosine"},
        {"train.epoch_batches": 3, "loss.per": "sentence", "model.positions": "learned"},
    ],
)
def test_stopping_after_any_update_of_three_epochs_changes_no_bit(recipe, unbroken, settings):
    del recipe["train.steps"]
    recipe |= settings | {"train.epochs": 3, "log.every": 2, "valid.every": 5, "checkpoint.keep": 1}
    steps = []
    while not (run := advance(recipe, 1)).finished:
        steps.append(run.step)
    assert steps == list(range(1, run.step)) and run.step >= 9
    assert_same_run(run.path, unbroken())


def test_two_threads_resume_exactly_too(recipe, unbroken, tmp_path, request):
    request.addfinalizer(lambda: torch.set_num_threads(1))
    torch.set_num_threads(2)
    recipe |= {"model.width": 128, "model.ffn": 512, "train.batch_tokens": 300, "train.steps": 3}
    recipe |= write_pairs(tmp_path, "valid", number_pairs(70, 2)) | {"valid.every": 1}
    assert_same_run(advance(recipe, 3).path, unbroken())


def test_restarts_change_neither_the_early_stop_nor_the_best_model(recipe, unbroken, tmp_path):
    recipe |= write_pairs(tmp_path, "valid", [("one two", "QXZ KJY"), ("six", "WQ")])
    recipe |= {"train.steps": 200, "valid.every": 1, "valid.patience": 3, "valid.metric": "loss"}
    recipe |= {"checkpoint.keep": 1, "optim.warmup": 0}
    while not (run := advance(recipe, 1)).finished:
        pass
    losses = [row["loss"] for row in rows(run.path, "valid")]
    assert run.step == losses.index(min(losses)) + 1 + 3 < 200
    assert seqmill.load(run.path).evaluate() == run.metrics
    assert run.metrics["loss"] == min(losses)
    assert_same_run(run.path, unbroken())


class Killed(BaseException):
    pass


def test_a_crash_at_any_rename_loses_nothing(recipe, unbroken, tmp_path, monkeypatch):
    """Each durable change is one rename. The crash comes before each in turn, with no clean-up."""
    recipe |= {"train.steps": 3, "valid.every": 2, "checkpoint.every": 1, "checkpoint.keep": 1}
    expected, replace, crashes = unbroken(), files.os.replace, 0
    while True:
        out, renames = tmp_path / f"crash{crashes}", iter(range(crashes))

        def replace_or_die(old, new, renames=renames):
            if next(renames, None) is None:
                raise Killed
            replace(old, new)

        with monkeypatch.context() as patch:
            patch.setattr(files.os, "replace", replace_or_die)
            patch.setattr(temporaries, "remove", lambda path: None)
            try:
                seqmill.train(recipe, {"out": out})
                break
            except Killed:
                crashes += 1
        assert_same_run(seqmill.train(recipe, {"out": out}).path, expected)
        assert not list(out.rglob(".partial-*"))
        assert [path.name for path in (out / "checkpoints").iterdir()] == ["step-3"]
    assert crashes >= 10


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("name", ["model.safetensors", "optimiser.safetensors", "checkpoint.json"])
@pytest.mark.parametrize("harm", [flip_a_byte, lambda path: path.write_bytes(b""), Path.unlink])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(recipe, copies, capsys, name, harm):
    harm(newest_checkpoint(shutil.copytree(copies / "after-3", recipe["out"])) / name)
    run = seqmill.train(recipe)
    messages = capsys.readouterr().err
    assert f"step-3/{name} is damaged" in messages
    assert messages.count("Resuming after update 2") == 1
    assert_same_run(run.path, copies / "unbroken")


@pytest.mark.parametrize("loss", ["damaged", "no checkpoint to resume"])
def test_a_run_with_no_usable_checkpoint_is_not_started_over(recipe, loss):
    checkpoint = newest_checkpoint(seqmill.train(recipe).path)
    flip_a_byte(checkpoint / "config.json") if loss == "damaged" else shutil.rmtree(checkpoint)
    before = snapshot(recipe["out"])
    with pytest.raises(InputError, match=loss):
        seqmill.train(recipe)
    assert snapshot(recipe["out"]) == before


def test_a_later_format_is_refused_and_not_taken_for_damage(recipe, monkeypatch):
    advance(recipe, 1)
    later = checkpoints.CHECKPOINT.version + 1
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints.CHECKPOINT, "version", later)
        advance(recipe, 1)
    with pytest.raises(InputError, match=rf"has format {later} .* upgrade seqmill"):
        seqmill.train(recipe)


def test_a_failed_save_leaves_the_older_checkpoint(recipe, unbroken, monkeypatch, cli):
    advance(recipe, 2)

    def full(*_, **__):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "write_tensors", full)
        result = cli("train", *words(recipe))
    assert result.status == 1 and "No space left" in result.err
    assert newest_checkpoint(recipe["out"]).name == "step-2"
    assert_same_run(seqmill.train(recipe).path, unbroken())


def test_the_run_and_its_data_can_move_and_lose_their_cache(recipe, unbroken, tmp_path):
    expected = unbroken()
    moved = advance(recipe, 3).path.rename(tmp_path / "elsewhere")
    shutil.rmtree(moved / "cache")
    table = [json.dumps({"source": s, "target": t}) for s, t in number_pairs(60, 1)]
    (tmp_path / "train.jsonl").write_text("\r\n".join(table), "utf-16")
    Path(recipe["data.train.source"]).unlink()
    seqmill.train(recipe, {"out": moved, "data.train": tmp_path / "train.jsonl"})
    assert_same_run(moved, expected)


def test_the_stored_recipe_resumes_the_run_and_repeats_it(recipe, unbroken, tmp_path):
    stored = advance(recipe, 2).path / "recipe.yaml"
    again = seqmill.train(stored, {"train.minutes": None, "out": tmp_path / "again"})
    resumed = seqmill.train(stored, {"train.minutes": None})
    assert_same_run(resumed.path, unbroken())
    assert_same_run(resumed.path, again.path)


def test_the_stored_recipe_follows_a_moved_run_and_leaves_the_first_command_good(
    recipe, unbroken, tmp_path
):
    moved = advance(recipe, 2).path.rename(tmp_path / "moved")
    assert seqmill.train(moved / "recipe.yaml").step == 3 and not (tmp_path / "run").exists()
    assert_same_run(seqmill.train(recipe, {"out": moved}).path, unbroken())


def test_a_lost_best_model_is_not_replaced_by_a_worse_one(recipe, tmp_path, capsys):
    recipe |= write_pairs(tmp_path, "valid", [("one two", "QXZ KJY")])
    recipe |= {"valid.every": 10, "valid.metric": "loss", "train.steps": 60, "checkpoint.keep": 1}
    run = seqmill.train(recipe)
    assert run.metrics["loss"] < rows(run.path, "valid")[-1]["loss"]
    shutil.rmtree(run.path / "model")
    seqmill.train(recipe)
    assert "is gone" in capsys.readouterr().err and not (run.path / "model").exists()


def test_lengthening_a_run_does_not_move_its_early_stop(recipe, unbroken, tmp_path):
    recipe |= write_pairs(tmp_path, "valid", [("one two", "QXZ KJY")])
    recipe |= {"optim.schedule": "inverse_sqrt", "optim.warmup": 1, "valid.metric": "loss"}
    recipe |= {"valid.every": 5, "valid.patience": 1, "train.steps": 200}
    end = rows(unbroken())[-1]["step"]
    assert seqmill.train(recipe, {"train.steps": end - 1}).finished
    assert seqmill.train(recipe).step == end < 200


def test_the_advice_to_start_from_the_old_weights_works(recipe, tmp_path):
    old = seqmill.train(recipe).path
    again = {"out": tmp_path / "new", "model.init": old, "optim.lr": 0.001}
    assert seqmill.train(old / "recipe.yaml", again).finished
    with pytest.raises(InputError, match="brings its own tokenizer"):
        seqmill.train(recipe, again | {"out": tmp_path / "other", "tokenizer.vocab_size": 261})


def test_a_refused_run_can_be_corrected_though_its_cache_is_in_out(recipe, tmp_path, capsys):
    recipe["data.cache"] = tmp_path / "run/tokens"
    with pytest.raises(InputError, match="there is no file"):
        seqmill.train(recipe, {"data.train.source": "misspelt"})
    advance(recipe, 1)
    for file in recipe["data.cache"].glob("tokenizer-*/tokenizer.json"):
        file.write_text("{")
    assert seqmill.train(recipe, {"out": tmp_path / "second"}).finished
    assert "is damaged, and will be rebuilt" in capsys.readouterr().err


def test_new_defaults_do_not_disturb_a_run(recipe, unbroken, monkeypatch):
    expected = unbroken()
    advance(recipe, 2)
    monkeypatch.setitem(defaults._LR_AT_WIDTH_256, "muon", 1.0)
    assert_same_run(seqmill.train(recipe).path, expected)


def test_a_finished_run_stays_finished(recipe):
    first = seqmill.train(recipe)
    before = snapshot(first.path)
    assert seqmill.train(recipe) == first
    after = snapshot(first.path)
    assert {path: after[path] for path in before} == before
    assert all(path.is_relative_to(first.path / "cache") for path in after.keys() - before.keys())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 2}, "seed was 1 and is now 2"),
        ({"optim.lr": 0.5}, "optim.lr was 0.012 and is now 0.5"),
        ({"model.width": 32}, "model.width was 16 and is now 32"),
        ({"train.batch_tokens": None}, "train.batch_tokens was 100 and is now 256"),
        ({"train.steps": 3}, "has made 5 of its 6 updates; .* ask for 3"),
        ({"data.valid": None}, "data.valid has changed"),
        ("train", "data.train has changed"),
        ("valid", "data.valid has changed"),
    ],
)
def test_a_change_that_matters_is_refused_by_name(recipe, copies, tmp_path, change, message):
    shutil.copytree(copies / "after-5", recipe["out"])
    before = snapshot(recipe["out"])
    if isinstance(change, str):
        change = write_pairs(tmp_path, change, number_pairs(60, 9))
    with pytest.raises(InputError, match=message):
        seqmill.train(recipe, change)
    assert snapshot(recipe["out"]).items() >= before.items()


def test_a_change_that_cannot_matter_is_accepted(recipe, unbroken):
    advance(recipe, 3)
    run = seqmill.train(recipe, {"train.micro_tokens": 20, "checkpoint.every": 1})
    assert_close_runs(run.path, unbroken(), 1e-3)
    assert sorted(path.name for path in (run.path / "checkpoints").iterdir()) == [
        "step-5",
        "step-6",
    ]


@pytest.mark.parametrize(("schedule", "updates"), [("inverse_sqrt", 6), ("wsd", 2)])
def test_a_lengthened_run_equals_one_that_was_long_from_the_start(
    recipe, unbroken, schedule, updates
):
    recipe |= {"optim.schedule": schedule, "optim.warmup": 1, "valid.every": 3}
    advance(recipe, updates)
    recipe["train.steps"] = 12
    assert_same_run(seqmill.train(recipe).path, unbroken())


def test_a_second_command_on_the_same_folder_is_refused(recipe):
    with claim(Path(recipe["out"])), pytest.raises(InputError, match="in use by another"):
        seqmill.train(recipe)


def test_ctrl_c_during_validation_saves_and_the_validation_is_redone(recipe, unbroken, monkeypatch):
    recipe |= {"valid.every": 2, "train.micro_tokens": 20}
    predict, calls = PairEvaluator.predict, []

    def interrupted(*arguments):
        calls.append(signal.raise_signal(signal.SIGINT))
        return predict(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(PairEvaluator, "predict", interrupted)
        seqmill.train(recipe)
    assert len(calls) == 1 and not rows(recipe["out"], "valid")
    assert newest_checkpoint(recipe["out"]).name == "step-2"
    assert_same_run(seqmill.train(recipe).path, unbroken())


def test_real_signals_to_a_real_command(recipe, unbroken):
    recipe |= {"train.steps": 150, "checkpoint.every": 7}
    for number in (signal.SIGTERM, signal.SIGKILL):
        with forks.Popen([*COMMAND, "train", *words(recipe)], stderr=subprocess.PIPE) as child:
            updates = (line for line in child.stderr if line.startswith(b"update"))
            for _ in range(10):
                next(updates)
            child.send_signal(number)
            assert (b"Saved and stopped" in child.stderr.read()) == (number == signal.SIGTERM)
        assert child.returncode == -number
    assert_same_run(seqmill.train(recipe).path, unbroken())

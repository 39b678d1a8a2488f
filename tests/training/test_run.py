import math
import os
import pty
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import forks
import pytest
import sacrebleu
import torch
import yaml
from support import (
    COMMAND,
    assert_close,
    job_for,
    number_pairs,
    rows,
    unseen_pairs,
    weights,
    words,
    write_pairs,
)

import seqmill
from seqmill.training.state import BestValidation
from seqmill.utils.text import read_lines


def test_the_toy_task_is_learnt(trained):
    sources, targets = zip(*number_pairs(100, 99), strict=True)
    outputs = seqmill.load(trained["out"]).generate(sources)
    assert sum(ours == theirs for ours, theirs in zip(outputs, targets, strict=True)) >= 80


@pytest.mark.parametrize("beam", [1, 3])
def test_logged_scores_equal_sacrebleus_on_the_raw_files(trained, tmp_path, capsys, beam):
    awkward = [
        ("one two!", "eins  zwei 汉字²"),
        ("", "leer"),
        ("six!", ""),
        ("one " * 99, "eins " * 99),
    ]
    recipe = {key: x for key, x in trained.items() if not key.startswith("data.valid")}
    recipe |= write_pairs(tmp_path, "valid", unseen_pairs(30, 8, number_pairs(3000, 1)) + awkward)
    recipe |= {"model.init": trained["out"], "out": tmp_path / "run", "train.steps": 1}
    run = seqmill.train(recipe, {"valid.beam": beam})

    warnings = capsys.readouterr().err.partition("update 1")[0]
    assert "2 pairs with an empty side" in warnings and "valid.source:32, " in warnings
    assert "valid.target:33" in warnings and "still scored: " in warnings

    outputs = seqmill.load(run.path).generate(read_lines(tmp_path / "valid.source"), beam=beam)
    references = [list(read_lines(tmp_path / "valid.target"))]
    row = run.metrics
    assert 10 < row["bleu"] == sacrebleu.corpus_bleu(outputs, references).score < 100
    assert row["chrf"] == sacrebleu.corpus_chrf(outputs, references).score


def test_perplexity_is_that_of_the_unsmoothed_loss(recipe):
    run = seqmill.train(recipe, {"loss.smoothing": 0.3})
    job = job_for(recipe | {"model.init": run.path, "loss.smoothing": 0})
    batch = job.stages.stage_runs[0].valid[""].examples.batch(torch.arange(7).numpy(), None)
    plain = job.task.losses(job.model, batch.inputs)["loss"].item()
    assert run.metrics["perplexity"] == pytest.approx(math.exp(plain / batch.counts["loss"]), 1e-5)
    assert run.metrics["loss"] != pytest.approx(run.metrics["nll"])


@pytest.mark.parametrize("size", [1, 7, 11])
def test_validation_ignores_the_batch_size_and_heeds_its_cap(trained, tmp_path, size):
    model = seqmill.load(trained["out"])
    first_pairs = unseen_pairs(50, 2, number_pairs(3000, 1))[:size]
    alone = model.evaluate(write_pairs(tmp_path, "valid", first_pairs))
    for micro_tokens in (1, 15, 1000):
        capped = model.evaluate({"valid.max_examples": size, "train.micro_tokens": micro_tokens})
        assert capped == pytest.approx(alone, rel=1e-5)


def test_unusable_training_pairs_are_left_out_counted_and_named(recipe, tmp_path, capsys):
    pairs = number_pairs(60, 1)
    pairs[1:1] = [("", "a"), ("a", " "), ("", ""), ("b", ""), ("a", "eins " * 30)]
    recipe |= write_pairs(tmp_path, "train", pairs) | {"data.max_length": 20}
    seqmill.train(recipe, {"train.steps": None, "train.epochs": 1})
    messages = capsys.readouterr().err.replace(f"{tmp_path}/train.", "")
    assert (
        "4 pairs with an empty side, left out: source:2, target:3, source:4 and 1 more" in messages
    )
    assert "1 pair over data.max_length=20, left out: target:6\n" in messages
    assert sum(row["examples"] for row in rows(recipe["out"], "train")) == 60


def test_a_given_tokenizer_is_used_and_its_unknown_rate_printed(recipe, tmp_path, capsys):
    import tokenizers

    known = {"[UNK]": 0, "one": 1, "eins": 2}
    given = tokenizers.Tokenizer(tokenizers.models.WordLevel(known, "[UNK]"))
    given.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    given.save(str(tmp_path / "given.json"))
    recipe |= write_pairs(tmp_path, "train", [("one one", "eins zwei")])
    run = seqmill.train(recipe, {"tokenizer.path": tmp_path / "given.json"})
    assert "25.000% of them unknown; a vocabulary of 4" in capsys.readouterr().err
    (tmp_path / "given.json").unlink()
    assert set(seqmill.load(run.path).generate(["one"])[0].split()) <= set(known)


def test_a_weights_only_start_keeps_the_weights_and_nothing_else(trained, recipe):
    recipe = {key: value for key, value in recipe.items() if not key.startswith("model.")}
    run = seqmill.train(recipe, {"model.init": trained["out"], "optim.lr": 1e-9, "train.steps": 2})
    origin = Path(trained["out"], "model")
    ours, theirs = weights(run.path / "model"), weights(origin)
    assert ours.keys() == theirs.keys()
    for name in theirs:
        assert_close(ours[name], theirs[name])
    assert (run.path / "model/tokenizer.json").read_bytes() == (
        origin / "tokenizer.json"
    ).read_bytes()
    assert [row["step"] for row in rows(run.path, "train")] == [1, 2]


def test_without_validation_the_model_is_the_last(recipe):
    run = seqmill.train(recipe, {"data.valid": None, "checkpoint.every": 2})
    assert (run.finished, run.step, run.metrics) == (True, 6, {})
    last = weights(run.path / "checkpoints/step-6")
    torch.testing.assert_close(weights(run.path / "model"), last, atol=0, rtol=0)


def test_the_seed_decides_the_run_and_ambient_state_does_not(recipe, tmp_path):
    def losses(name, seed, ambient):
        torch.manual_seed(ambient)
        state = torch.get_rng_state()
        run = seqmill.train(recipe, {"seed": seed, "out": tmp_path / name})
        assert torch.equal(torch.get_rng_state(), state)
        return rows(run.path)

    assert losses("a", 1, 0) == losses("b", 1, 5) != losses("c", 2, 0)


def test_best_prefers_the_later_of_equals_and_never_nan():
    best, seen = BestValidation(), []
    for step, value in enumerate([math.nan, 3.0, 3.0, math.nan, 2.0, 4.0]):
        best.consider(step, {"bleu": value}, "bleu", higher_is_better=True)
        seen.append((best.step, best.stale))
    assert seen == [(None, 1), (1, 0), (2, 1), (2, 2), (2, 3), (5, 0)]


def test_defaults_are_chosen_from_real_corpora_and_recorded(real_data, tmp_path, capsys):
    folder = real_data / "multi30k"
    recipe = {"task": "seq2seq", "out": tmp_path / "mt", "train.minutes": 1e-9}
    recipe["data.train"] = {"source": folder / "train.en", "target": folder / "train.de"}
    run = seqmill.train(recipe)
    assert "preset small" in capsys.readouterr().err
    stored = yaml.safe_load((run.path / "recipe.yaml").read_text())
    assert (stored["model"]["width"], stored["tokenizer"]["vocab_size"]) == (256, 8000)
    assert (stored["train"]["batch_tokens"], stored["optim"]["lr"]) == (2048, 0.006)

    summaries = job_for(recipe | {"data.train": real_data / "scitldr/train.jsonl"})
    (stage_run,) = summaries.stages.stage_runs
    assert (
        len(stage_run.train),
        len(stage_run.valid[""].examples),
        summaries.recipe.model.preset,
    ) == (
        1952,
        40,
        "tiny",
    )


def test_tensorboard_holds_the_logged_figures(recipe):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = seqmill.train(recipe, {"log.tensorboard": True})
    events = EventAccumulator(str(run.path / "tensorboard")).Reload()
    for split, name in (("train", "loss"), ("train", "lr"), ("valid", "chrf")):
        found = {event.step: event.value for event in events.Scalars(f"{split}/{name}")}
        assert found == pytest.approx({row["step"]: row[name] for row in rows(run.path, split)})


def test_a_terminal_gets_a_live_display_and_a_pipe_plain_lines(recipe, tmp_path, capsys):
    seqmill.train(recipe, {"out": tmp_path / "plain"})
    plain = capsys.readouterr().err
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    with forks.Popen([*COMMAND, "train", *words(recipe)], stderr=theirs, env=environment):
        os.close(theirs)
        live = b""
        with suppress(OSError):
            while chunk := os.read(ours, 4096):
                live += chunk
    os.close(ours)
    assert b"\x1b[" in live and "\x1b" not in plain
    figures = ["loss", "perplexity", "lr", "grad norm", "tokens/s", "memory", "left"]
    for figure in ["update 6/6", "Validation", *figures]:
        assert figure in plain and figure in live.decode()
    for figure in ("tokens/update", "examples/update", "clipped"):
        assert figure in live.decode()


def test_a_run_imports_neither_torchs_compiler_nor_its_launcher(recipe):
    """The compiler doubles the time to the first update. On macOS the launcher prints a note."""
    script = f"import seqmill, sys; seqmill.train({recipe}); print(*sys.modules)"
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout
    assert not {b"torch._dynamo", b"torch.distributed.elastic.multiprocessing"} & {*output.split()}


@pytest.mark.parametrize(
    ("native", "width", "asked", "chosen"),
    [
        (True, 128, "auto", "bf16"),
        (True, 64, "auto", "fp32"),
        (False, 128, "auto", "fp32"),
        (True, 128, "fp32", "fp32"),
    ],
)
def test_a_processor_trains_in_bf16_only_where_that_is_faster(
    recipe, monkeypatch, native, width, asked, chosen
):
    monkeypatch.setattr("seqmill.utils.hardware.Hardware.multiplies_in_bf16", native)
    settings = {"model.width": width, "model.ffn": 128, "train.precision": asked}
    assert job_for(recipe | settings).hardware.precision == chosen


def test_a_decoder_may_have_its_own_depth(recipe, tmp_path):
    first = seqmill.train(recipe, {"model.layers": 2, "model.decoder_layers": 1})
    again = recipe | {"model.layers": None, "model.init": first.path, "out": tmp_path / "again"}
    model = job_for(again).model
    assert (len(model.encoder.blocks), len(model.decoder.blocks)) == (2, 1)
    with pytest.raises(seqmill.InputError, match="decoder_layers is not that of"):
        job_for(again | {"model.decoder_layers": 2})


def test_a_short_run_has_no_dropout_unless_it_asks(recipe):
    def dropout(settings):
        return job_for(recipe | settings).task.config.dropout

    assert [dropout({"train.epochs": n}) for n in (2, 3, None)] == [0, 0.1, 0.1]
    assert dropout({"train.epochs": 1, "model.dropout": 0.2}) == 0.2

import pytest
import torch
from safetensors.torch import load_file
from support import (
    VARIANTS,
    assert_close_runs,
    assert_same_run,
    gradient,
    job_for,
    newest_checkpoint,
    number_pairs,
    relative_error,
    rows,
    weights,
    write_pairs,
)

import seqmill
from seqmill.tasks.seq2seq.task import Seq2Seq
from seqmill.training.feed import Feed


def first_gradient(recipe):
    """The first update's micro-batch count, sums and gradient."""
    # AdamW's initialisation, since with Muon's most gradients start at zero.
    job = job_for(recipe | {"optim.name": "adamw"})
    work = Feed(job.train, job.plan, job.recipe.seed, job.hardware).get(0, job.state.micro_tokens)
    sums = job.strategy.backward(work.batches, work.counts)
    return work, sums, gradient(job.strategy.whole_model())


def tamper(monkeypatch, change):
    """Pass each training forward pass's sums through `change(call number, inputs, sums)`."""
    losses, calls = Seq2Seq.losses, iter(range(1, 10**6))

    def tampered(self, model, inputs):
        sums = losses(self, model, inputs)
        if model.training:
            change(next(calls), inputs, sums)
        return sums

    monkeypatch.setattr(Seq2Seq, "losses", tampered)


@pytest.mark.parametrize("per", ["token", "sentence"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_the_micro_batch_size_changes_no_gradient(recipe, tmp_path, variant, per):
    pairs = [("one", "eins"), *number_pairs(11, 3, longest=200)]
    recipe |= write_pairs(tmp_path, "train", pairs) | {"train.batch_tokens": 5000, "loss.per": per}
    recipe |= {f"model.{key}": value for key, value in VARIANTS[variant].items()}
    work, sums, whole = first_gradient(recipe | {"train.micro_tokens": 5000})
    counts = [len(work.batches)]
    for micro_tokens in (work.tokens * 2 // 3, 230, 1):
        split, parts, found = first_gradient(recipe | {"train.micro_tokens": micro_tokens})
        counts.append(len(split.batches))
        assert relative_error(found, whole) < 1e-5
        assert relative_error(parts["loss"], sums["loss"]) < 1e-6
    assert counts[:2] == [1, 2] and 2 < counts[2] < counts[3] == 12
    assert relative_error(first_gradient(recipe | {"model.dropout": 0})[2], whole) > 0.01


def test_loss_per_sentence_rescales_the_gradient_and_not_the_log(recipe):
    work, sums, per_token = first_gradient(recipe)
    _, same_sums, per_sentence = first_gradient(recipe | {"loss.per": "sentence"})
    assert relative_error(per_sentence, per_token * work.tokens / len(work.pieces[0])) < 1e-6
    assert sums == same_sums


def test_dropout_differs_between_updates_on_the_same_examples(recipe):
    job = job_for(recipe | {"train.batch_tokens": 10**6, "train.shuffle": False})
    feed = Feed(job.train, job.plan, 1, job.hardware)
    first, second = (feed.get(number, 10**6).batches[0].inputs for number in (0, 1))
    assert torch.equal(first.target, second.target)
    assert (first.target_layout.noise != second.target_layout.noise).all()


@pytest.mark.parametrize("clip", [0, 0.01, 1000])
def test_clipping_limits_what_the_optimiser_sees_and_not_the_logged_norm(recipe, clip):
    norm = float(first_gradient(recipe)[2].norm())
    seqmill.train(recipe | {"optim.name": "adamw", "train.steps": 1, "train.clip": clip})
    (row,) = rows(recipe["out"], "train")
    assert (row["grad_norm"], row["clipped"]) == (pytest.approx(norm, rel=1e-4), clip == 0.01)
    state = load_file(newest_checkpoint(recipe["out"]) / "optimiser.safetensors")
    moment = torch.cat([x.flatten() for name, x in state.items() if name.endswith("/exp_avg")])
    assert float(moment.norm()) / 0.1 == pytest.approx(clip if clip == 0.01 else norm, rel=1e-3)


def test_an_epochs_last_short_update_is_made(recipe):
    del recipe["train.steps"], recipe["train.batch_tokens"]
    seqmill.train(recipe | {"train.epochs": 2, "train.batch_examples": 25})
    assert sorted(row["examples"] for row in rows(recipe["out"], "train")) == [10] * 2 + [25] * 4


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_running_out_of_memory_redoes_the_same_update(recipe, tmp_path, monkeypatch, where):
    seqmill.train(recipe | {"out": tmp_path / "roomy"})

    def exhaust(*_):
        torch.empty(2**60, dtype=torch.uint8)

    def limit(call, inputs, sums):
        if call > 2 and len(inputs.target) > 30:
            exhaust() if where == "forward" else sums["loss"].register_hook(exhaust)

    tamper(monkeypatch, limit)
    seqmill.train(recipe)
    assert_close_runs(recipe["out"], tmp_path / "roomy", 1e-3)


def test_an_example_that_never_fits_is_named(recipe, monkeypatch):
    tamper(monkeypatch, lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(seqmill.TrainingError, match=r"train.source:\d+: this example"):
        seqmill.train(recipe)


def poison(bad_calls):
    def change(call, _, sums):
        if call in bad_calls:
            sums["loss"].register_hook(lambda grad: grad * torch.nan)

    return change


def test_a_non_finite_gradient_costs_only_its_batch(recipe, tmp_path, monkeypatch):
    # Every batch is the whole corpus, so losing one must leave no trace but the count.
    recipe |= {"train.batch_tokens": 10**6, "train.shuffle": False, "model.dropout": 0}
    seqmill.train(recipe | {"out": tmp_path / "clean"})
    tamper(monkeypatch, poison({3}))
    seqmill.train(recipe)
    assert [row["skipped"] for row in rows(recipe["out"], "train")] == [0, 0, 1, 0, 0, 0]
    clean = weights(tmp_path / "clean/model")
    assert all(torch.equal(x, clean[name]) for name, x in weights(tmp_path / "run/model").items())


def test_lasting_non_finite_gradients_stop_the_run_and_keep_the_checkpoint(
    recipe, tmp_path, monkeypatch
):
    recipe["checkpoint.every"] = 2
    with monkeypatch.context() as patch:
        tamper(patch, poison(range(4, 100)))
        with pytest.raises(seqmill.TrainingError, match="update 4: the gradient was not finite"):
            seqmill.train(recipe)
    assert newest_checkpoint(recipe["out"]).name == "step-2"
    assert_same_run(seqmill.train(recipe).path, seqmill.train(recipe, {"out": tmp_path / "b"}).path)


def test_bf16_follows_fp32(recipe, tmp_path):
    full, half = (
        rows(seqmill.train(recipe, {"train.precision": name, "out": tmp_path / name}).path)
        for name in ("fp32", "bf16")
    )
    assert [row["loss"] for row in half] != [row["loss"] for row in full]
    assert [row["loss"] for row in half] == pytest.approx([row["loss"] for row in full], rel=0.01)

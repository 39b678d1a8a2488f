"""`task=elmo`: its windows and streams, its softmaxes and its vectors."""

import json
import math
from collections import Counter
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch
from groups import layout, train_together
from support import (
    assert_close,
    assert_close_runs,
    assert_same_run,
    counting_documents,
    elmo_recipe,
    first_gradient,
    job_for,
    newest_checkpoint,
    rows,
    weights,
    write_documents,
    write_lines,
)

import seqmill
from seqmill.core.pooling import EmbeddingOptions
from seqmill.core.results import Prompt
from seqmill.models.elmo import CharacterCnn, CharacterConfig, WordGrid
from seqmill.tasks.elmo import windows
from seqmill.tasks.elmo.task import Elmo

FULL = {"loss.samples": 0, "model.dropout": 0}


@pytest.fixture
def recipe(tmp_path):
    return elmo_recipe(tmp_path)


def sentences(path):
    return [line.split() for line in Path(path).read_text().splitlines() if line]


@pytest.mark.parametrize("passage", [9, 1024])
def test_an_epoch_has_each_pair_of_neighbours_once_in_each_direction(recipe, passage, monkeypatch):
    monkeypatch.setattr(windows, "_PASSAGE_TOKENS", passage)
    recipe |= {"model.input": "words", "model.filters": None, "tokenizer.min_count": 1}
    job = job_for(recipe | {"data.valid": None})
    stages, names = job.stages, job.task.tokenizer.pieces
    marked = [["<S>", *words, "</S>"] for words in sentences(recipe["data.train"])]
    onward = Counter(pair for words in marked for pair in pairwise(words))
    epoch, orders = stages.stage_runs[0].sampler.batches_per_epoch, []
    for first in (0, epoch):
        found = [Counter(), Counter()]
        orders.append([stages.batch(n).tolist() for n in range(first, first + epoch)])
        for ids in orders[-1]:
            batch = stages.examples.batch(np.array(ids), 1).inputs
            read = batch.grid.words[batch.grid.indices].flatten(1)[:, batch.cells]
            for own, inputs, targets in zip(found, read, batch.targets, strict=True):
                own.update(zip(names(inputs.tolist()), names(targets.tolist()), strict=True))
        assert found == [onward, {(b, a): count for (a, b), count in onward.items()}]
    assert (orders[0] != orders[1]) == (passage == 9)


def test_windows_along_one_stream_are_the_text_read_whole(recipe):
    """With no learning, the carried state makes training's loss that of validation."""
    text = recipe.pop("data.valid")
    recipe |= FULL | {"data.train": text, "train.batch_examples": 1}
    recipe |= {"train.steps": None, "train.epochs": 1, "optim.name": "sgd", "optim.lr": 1e-30}
    run = seqmill.train(recipe, {"log.every": 1000, "model.layers": 2})
    (trained,) = rows(run.path, "train")
    (run.path / "model/seen.bin").unlink()  # Otherwise its own training text is refused.
    valid = seqmill.load(run.path).evaluate({"data.valid": text})
    assert trained["updates"] > 5 and trained["tokens"] % 5
    for name in ("forward_perplexity", "backward_perplexity", "perplexity"):
        assert trained[name] == pytest.approx(valid[name], rel=1e-6)
    assert trained["tokens"] == sum(len(words) + 1 for words in sentences(text))


def test_streams_move_between_layouts_and_outlast_an_epoch(recipe, unbroken, tmp_path):
    recipe |= {"train.steps": 9, "train.batch_tokens": 180, "optim.name": "adagrad"}
    for processes in (1, 2, 3):
        small = layout(processes) | {"train.micro_tokens": 20}
        assert train_together(recipe | small, one_update=True)["step"] == processes
    seqmill.train(recipe)
    assert_close_runs(recipe["out"], whole := unbroken(), 1e-5)
    ours, theirs = (
        weights(newest_checkpoint(x), "lanes.safetensors") for x in (recipe["out"], whole)
    )
    assert ours.keys() == theirs.keys()
    assert_close(ours["states"], theirs["states"], 2e-5)  # Nine updates' rounding adds up.
    assert ours["states"].shape == (36, 2 * (24 + 16)) and ours["states"].abs().sum(1).all()
    assert rows(whole)[-1]["epoch"] > 1 and not (whole / "model/lanes.safetensors").exists()


def test_streams_are_unharmed_by_a_redone_or_a_skipped_update(recipe, unbroken, monkeypatch):
    whole, carry, calls = unbroken(), Elmo.stateful_losses, []

    def faulty(self, model, inputs, states):
        calls.append(states)
        sums, reached = carry(self, model, inputs, states)
        if len(calls) == 3 and fault == "memory":
            raise MemoryError
        return (
            ({"loss": sums["loss"] * math.nan}, reached * math.nan)
            if len(calls) == 3
            else (sums, reached)
        )

    monkeypatch.setattr(Elmo, "stateful_losses", faulty)
    fault = "memory"
    assert_close_runs(seqmill.train(recipe).path, whole, 1e-4)
    fault, calls[:] = "overflow", []
    seqmill.train(recipe, {"out": whole.with_name("skipping")})
    assert torch.equal(calls[2], calls[3]) and not torch.equal(calls[3], calls[4])


def test_local_sgd_and_stages_resume_exactly(recipe, tmp_path):
    recipe |= layout(2, "local_sgd") | {"stages": [{"steps": 1}, {"batch_examples": 9}]}
    recipe["train.steps"] = 3
    train_together(recipe | {"out": str(tmp_path / "whole")})
    assert not train_together(recipe, one_update=True)["finished"]
    train_together(recipe)
    assert_same_run(recipe["out"], tmp_path / "whole")


def test_a_sampled_update_leaves_the_other_rows_of_the_softmax_alone(recipe):
    recipe |= {"train.batch_examples": 1, "loss.samples": 4}
    job = job_for(recipe)
    batch = job.stages.examples.batch(job.stages.batch(0), 5).inputs
    states = torch.zeros(1, job.task.config.state_width)
    job.task.stateful_losses(job.model, batch, states)[0]["loss"].backward()
    touched = job.model.softmax.weight.grad.any(1).nonzero().flatten().tolist()
    assert set(touched) == set(batch.candidates.ids.tolist()) and len(touched) <= 14
    assert "perplexity" not in rows(seqmill.train(recipe).path, "train")[0]


@pytest.mark.parametrize("settings", [{}, {"model.input": "words", "model.filters": None}])
def test_it_learns_to_count_both_ways(recipe, settings):
    write_documents(Path(recipe["data.train"]), counting_documents(300, 1))
    recipe |= {"train.steps": 80, "train.batch_tokens": 200, "optim.lr": 0.03, "log.every": 80}
    metrics = seqmill.train(recipe, settings | {"tokenizer.unit": "words"}).metrics
    assert max(metrics["forward_perplexity"], metrics["backward_perplexity"]) < 4  # Of 24 tokens.


def test_shards_and_a_vocabulary_file_give_the_same_run(recipe, tmp_path):
    expected, lines = first_gradient(recipe)[1], Path(recipe["data.train"]).read_text().split("\n")
    for n in range(3):
        write_lines(tmp_path / f"shard-{n}", lines[n * 70 : (n + 1) * 70 if n < 2 else None])
    listed = ["<S>", "</S>", "<UNK>", "!!!MAXTERMID", *job_for(recipe).task.tokenizer.words]
    recipe |= {"tokenizer.path": str(write_lines(tmp_path / "vocab.txt", listed))}
    assert torch.equal(first_gradient(recipe | {"data.train": f"{tmp_path}/shard-*"})[1], expected)


def test_the_characters_of_an_unknown_word_are_read(recipe, tmp_path):
    model = seqmill.load(seqmill.train(recipe).path)

    def loss(word):
        path = write_lines(tmp_path / "other.txt", [f"one {word} two"])
        return model.evaluate({"data.valid": path})["loss"]

    assert len({*map(loss, ("zebra", "yak", "</S>", "<S>", "<UNK>"))}) == 5


def test_less_padding_changes_no_word():
    config = CharacterConfig(filters=[(1, 3), (4, 9)], highways=1, word_length=12)
    torch.manual_seed(1)
    cnn, words = CharacterCnn(config, 8), [b"a", "é".encode(), b"x" * 10, b"x" * 10 + b"cut"]
    together = cnn(config.spell(words))
    assert config.spell(words).shape == (4, 12) and config.spell(words[:1]).shape == (1, 7)
    assert_close(torch.cat([cnn(config.spell([x])) for x in words]), together)
    assert torch.equal(together[2], together[3])


def test_vectors_are_contextual_and_do_not_depend_on_the_batch(recipe, cli, tmp_path):
    run = seqmill.train(recipe, {"model.layers": 2}).path
    model, lines = seqmill.load(run), ["one two three", "", "nine two three four five", "é"]
    found = model.embed(lines, pooling="none", layer="all")
    assert [x.shape for x in found] == [(3, size, 32) for size in (3, 0, 5, 1)]
    for line, own in zip(lines, found, strict=True):
        for layer, expected in (("all", own), ("top", own[2]), ("average", own.mean(0))):
            assert_close(model.embed([line], pooling="none", layer=layer)[0], expected)
    assert_close(found[0][0, 1], found[2][0, 1])
    assert (found[0][0, :, :16] == found[0][0, :, 16:]).all()
    assert abs(found[0][1:, 1] - found[2][1:, 1]).reshape(4, 16).max(1).min() > 1e-4
    assert not model.embed(lines)[1].any()

    result = cli("embed", run, "--input", write_lines(tmp_path / "in", lines), "--pooling", "none")
    assert [json.loads(x)["tokens"] for x in result.out.splitlines()] == [x.split() for x in lines]


def test_carried_state_goes_from_block_to_block_and_past_blank_lines(recipe):
    predictor = seqmill.load(seqmill.train(recipe, {"train.steps": 1}).path)._predictor
    options = EmbeddingOptions(carry=True)

    def embed(lines, state=None):
        prompts = [Prompt(number, line) for number, line in enumerate(lines, 1)]
        return [result.outputs[0] for result in predictor.embed(prompts, options, state)]

    first, blank, last = embed(["one two", "", "three four"])
    assert torch.equal(blank.state, first.state) and not torch.equal(last.state, first.state)
    assert_close(embed(["three four"], first.state)[0].vectors, last.vectors)
    assert embed(["three four"])[0].vectors != pytest.approx(last.vectors, rel=1e-3)


def read_eight_words(recipe, settings):
    """A new model's output for some words, with every layer."""
    words = {"model.input": "words", "model.filters": None, "model.layers": 2}
    model = job_for(recipe | words | settings).model.eval()
    with torch.no_grad():
        return model(
            WordGrid(torch.arange(8), torch.arange(8).expand(2, 8)[..., None]), all_layers=True
        )


def test_the_cell_is_clipped_as_asked(recipe):
    def largest_cell(limit):
        state = read_eight_words(recipe, {"model.cell_clip": limit}).state
        return float(state.view(4, 24 + 16)[:, :24].abs().max())

    assert largest_cell(0.125) == 0.125 and largest_cell(0) > 0.25


def test_the_projection_is_clipped_as_asked(recipe):
    def largest_output(limit):
        return float(read_eight_words(recipe, {"model.output_clip": limit}).layers[1].abs().max())

    assert largest_output(0.0625) == 0.0625 and largest_output(0) > 0.125


def test_skips_add_its_input_to_every_lstm_but_the_first(recipe):
    _, first, second = read_eight_words(recipe, {"model.skips": True}).layers
    _, plain_first, plain_second = read_eight_words(recipe, {"model.skips": False}).layers
    assert torch.equal(first, plain_first) and first.any()
    assert_close(second, plain_second + first)


def test_reading_a_few_steps_at_once_changes_nothing(recipe):
    job = job_for(recipe | {"model.layers": 2})
    examples = job.stages.examples
    grid = examples.batch(np.argsort(examples.sizes)[[0, -1]], 1).inputs.grid
    whole, chunked = (job.model(grid, all_layers=True, steps_at_once=n) for n in (None, 2))
    assert_close(torch.stack(chunked.layers), torch.stack(whole.layers))
    assert_close(chunked.state, whole.state)


@pytest.mark.parametrize(
    ("settings", "listed", "message"),
    [
        ({"loss.samples": 30}, None, "over half the vocabulary"),
        ({"train.curriculum": 1}, None, "reads text in order"),
        ({"model.input": "words"}, None, "are for model.input=characters"),
        ({"tokenizer.min_count": 10**6}, None, "would be empty"),
        ({}, ["<S>", "a", "b 7"], "vocab.txt:3: expected one token"),
        ({}, ["a", "b", "a"], "vocab.txt:3: a is on line 1"),
    ],
)
def test_what_cannot_be_used_is_refused(recipe, tmp_path, settings, listed, message):
    if listed:
        recipe["tokenizer.path"] = write_lines(tmp_path / "vocab.txt", listed)
    with pytest.raises(seqmill.InputError, match=message):
        seqmill.train(recipe, settings)


def test_check_counts_the_words_that_the_softmax_lacks(cli, tmp_path):
    """A sentence's end counts as a token."""
    train = write_lines(tmp_path / "a.txt", ["one two one two", "one two rare one"])
    valid = write_lines(tmp_path / "b.txt", ["one new rare"])
    found = cli("check", "task=elmo", f"data.train={train}", f"data.valid={valid}").out
    assert "train: 10.000% of the tokens are unknown" in found
    assert "valid: 50.000% of the tokens are unknown" in found

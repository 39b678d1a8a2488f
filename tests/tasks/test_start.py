"""`model.start=corpus`: first weights from the co-occurrences and word alignment of the corpus."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from corpora import stages_of
from groups import group_at, results
from hypothesis import given
from hypothesis import strategies as st
from support import (
    ENGLISH,
    GERMAN,
    ONE_UPDATE,
    TOY_RECIPES,
    VARIANTS,
    assert_close,
    assert_same_run,
    job_for,
    number_pairs,
    toy_recipe,
    with_start,
    write_pairs,
    write_table,
)

import seqmill
from seqmill import InputError
from seqmill.tasks.common.context_vectors import SparseRows, context_vectors
from seqmill.tasks.seq2seq.recipe import Seq2SeqModelSection
from seqmill.tasks.seq2seq.task import Seq2Seq
from seqmill.training.setup import first_weights
from seqmill.utils.hardware import keeping_threads, set_threads

WIDE = {"model.width": 64, "model.heads": 4}


def vectors_of(text, size, width):
    return context_vectors(np.array(text), size, width, torch.Generator().manual_seed(0))


def weight_bytes(job):
    return {name: weight.numpy().tobytes() for name, weight in job.model.state_dict().items()}


def weights_on_rank(rank_info, recipe):
    with group_at(rank_info) as group:
        return weight_bytes(job_for(recipe, group))


def words_translated(job):
    """Return how many of the ten digits, each alone, raise their own German word the most."""
    model, tokenizer = job.model.eval(), job.task.tokenizer
    pairs = job.stages.examples
    batch = pairs.batch(np.flatnonzero(pairs.source_sizes() == 2), None).inputs
    log_probs = model.log_probs(model(batch._replace(targets=None)).states)[::2]
    log_probs = log_probs - log_probs.mean(0)  # The decoder's own input favours some words too.
    wanted = batch.targets[::2]
    words = wanted.unique()
    assert {tokenizer.decode([word]).strip() for word in words.tolist()} == set(GERMAN)
    return len(wanted[words[log_probs[:, words].argmax(1)] == wanted].unique())


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_untrained_model_knows_each_words_translation(variant, tmp_path):
    recipe = toy_recipe(tmp_path, train=600) | WIDE
    recipe |= {f"model.{key}": value for key, value in VARIANTS[variant].items()}
    assert words_translated(job_for(recipe)) >= 8
    assert words_translated(job_for(recipe | {"model.start": "random"})) <= 3


def test_it_learns_faster_and_only_the_first_weights_differ(tmp_path):
    recipe = toy_recipe(tmp_path, train=600, valid=40) | WIDE | {"train.steps": 25}
    recipe |= {"valid.metric": "nll", "log.every": 25}
    corpus, random = (
        seqmill.train(recipe, {"model.start": start, "out": tmp_path / start})
        for start in ("corpus", "random")
    )
    assert corpus.metrics["nll"] < 0.9 * random.metrics["nll"]
    config = "model/config.json"
    assert (corpus.path / config).read_text() == (random.path / config).read_text()


@pytest.mark.parametrize("task", ["causal_lm", "bert"])
def test_a_language_model_starts_with_interchangeable_words_alike(task, tmp_path):
    verbs = ["see", "need", "have"]
    lines = [f"we {verb} {digit} now" for verb in verbs for digit in ENGLISH]
    recipe = TOY_RECIPES[task](tmp_path) | WIDE | {"data.valid": None}
    recipe |= {"loss.next_sentence": False} if task == "bert" else {}  # It would split each line.
    Path(recipe["data.train"]).write_text("\n\n".join(lines))

    def likeness(settings):
        job = job_for(recipe | settings)
        ids = [index for (index,) in job.task.tokenizer.encode(verbs)]
        vectors = job.model.embedding.weight.detach()[ids]
        return (vectors @ vectors.T).triu(1).sum() / 3

    assert likeness({}) > 0.7 and abs(likeness({"model.start": "random"})) < 0.3


def test_the_weights_are_the_same_for_any_processes_and_threads(tmp_path):
    recipe = toy_recipe(tmp_path, train=300) | {"model.width": 256, "model.start_tokens": 999}
    alone = weight_bytes(job_for(recipe))
    assert results(3, weights_on_rank, recipe) == [alone] * 3
    with keeping_threads():
        set_threads(3)
        job = job_for(recipe | {"train.micro_tokens": 7})
        job.strategy.close()
        assert torch.get_num_threads() == 3
    assert weight_bytes(job) == alone != weight_bytes(job_for(recipe | {"seed": 2}))


def test_resuming_counts_nothing_again(recipe, unbroken, monkeypatch):
    expected = unbroken()
    seqmill.train(recipe, ONE_UPDATE)
    monkeypatch.setattr(Seq2Seq, "start_from_corpus", None)
    assert_same_run(seqmill.train(recipe).path, expected)


@pytest.mark.parametrize("task", ["seq2seq", "causal_lm", "bert"])
def test_a_run_of_the_release_keeps_its_random_start(task, tmp_path, monkeypatch):
    stored = Path(__file__).parents[1] / "stored/format-1" / task
    monkeypatch.chdir(shutil.copytree(stored, tmp_path / "copy"))
    with pytest.raises(InputError, match=r"model\.start was random and is now corpus"):
        seqmill.train("run/recipe.yaml", {"model.start": "corpus"})
    for out in ("run", "repeated"):
        run = seqmill.train("run/recipe.yaml", {"out": out})
        assert "  start: random" in (run.path / "recipe.yaml").read_text()


def test_a_lengthened_run_names_the_sample_of_the_same_unbroken_run(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(Seq2SeqModelSection, "work_for_each_start_token", 200)
    recipe = toy_recipe(tmp_path, train=4000) | {"optim.warmup": 1, "valid.metric": "loss"}
    seqmill.train(recipe, {"train.steps": 3})
    recipe["train.steps"] = 12
    run = seqmill.train(recipe)
    kept = re.search(r"is the same with model\.start_tokens=(\d+)\n", capsys.readouterr().err)
    unbroken = seqmill.train(recipe, {"model.start_tokens": kept[1], "out": tmp_path / "unbroken"})
    assert_same_run(run.path, unbroken.path)


@pytest.mark.parametrize(
    ("variant", "settings", "message"),
    [
        ("tuned", {"model.start": "corpus"}, r"start=corpus has no effect with model\.init"),
        ("tuned", {"model.start": "random"}, r"start=random has no effect with model\.init"),
        ("tuned", {"model.start_tokens": 9}, r"start_tokens=9 has no effect with model\.init"),
        ("seq2seq", {"model.start": "random", "model.start_tokens": 9}, "tokens=9 has no effect"),
        ("seq2seq", {"optim.name": "sgd", "model.start_tokens": 9}, r"with model\.start=random"),
        ("seq2seq", {"model.start_tokens": 2**22 + 1}, "4,?194,?304"),
        ("convs2s", {"model.start": "corpus"}, "this model is a ConvS2S"),
    ],
)
def test_it_is_refused_where_it_cannot_act(variant, settings, message, tmp_path):
    is_tuned = variant == "tuned"
    recipe = with_start(toy_recipe(tmp_path)) if is_tuned else TOY_RECIPES[variant](tmp_path)
    with pytest.raises(InputError, match=message):
        seqmill.train(recipe, settings)
    assert not (tmp_path / "run").exists()


def test_a_runs_own_recipe_can_fine_tune_it(recipe, tmp_path):
    run = seqmill.train(recipe, {"train.steps": 1}).path
    assert seqmill.train(run / "recipe.yaml", {"model.init": run, "out": tmp_path / "on"}).finished


def test_the_default_is_for_translation_with_muon(recipe, tmp_path):
    def default_with(settings):
        return stages_of(recipe | settings)[0].recipe.model.start

    assert default_with({}) == "corpus"
    assert default_with({"optim.name": "adamw"}) == "random"
    articles = [(" ".join([source] * 9), target) for source, target in number_pairs(30, 5)]
    assert default_with(write_pairs(tmp_path, "train", articles)) == "random"


def test_the_sample_is_bounded_and_spread_and_follows_the_weights(recipe, tmp_path):
    recipe = {key: value for key, value in recipe.items() if not key.startswith("data.train")}
    for number, words in enumerate((ENGLISH, GERMAN), 1):
        texts = [" ".join(words[int(digit)] for digit in f"{n:04}") for n in range(2000)]
        rows = [(text, f"{text}!") for text in texts]
        path = write_table(tmp_path / f"{number}.tsv", ("source", "target"), rows)
        recipe |= {f"data.train.{number}.path": path, f"data.train.{number}.weight": number**2}
    (stage,) = stages_of(recipe | {"model.start_tokens": 3000})
    ids = first_weights._sample(stage.train, stage.recipe)
    assert len(set(ids)) == len(ids)
    assert stage.train.costs[ids].sum() == pytest.approx(3000, rel=0.02)
    assert np.histogram(ids, 8, (0, 4000))[0] == pytest.approx([25] * 4 + [100] * 4, abs=2)
    assert (ids % 2).mean() == pytest.approx(0.5, abs=0.1)


def text_of_classes():
    """Return a text in which each of six classes of five tokens is followed by the next two."""
    draws = np.random.default_rng(0)
    return 5 * (draws.integers(1, 3, 4000).cumsum() % 6) + draws.integers(0, 5, 4000)


def test_tokens_with_like_neighbours_are_alike_in_few_dimensions():
    vectors = vectors_of(text_of_classes(), 30, 8)
    similarities = vectors @ vectors.T
    classes = torch.arange(30) // 5
    is_same = classes[:, None] == classes
    assert similarities[is_same].min() > similarities[~is_same].max()


def test_the_context_vectors_are_those_of_a_dense_svd():
    size, width = 30, 32
    text = text_of_classes()
    bigrams = np.zeros((size, size))
    np.add.at(bigrams, (text[:-1], text[1:]), 1)
    counts = np.hstack((bigrams, bigrams.T))
    smoothed = counts.sum(0) ** 0.75
    ratios = counts / counts.sum(1, keepdims=True) / (smoothed / smoothed.sum())
    ppmi = np.log(np.maximum(ratios, 1))
    u, s, _ = np.linalg.svd(ppmi / np.linalg.norm(ppmi, axis=1, keepdims=True))
    expected = torch.nn.functional.normalize(torch.tensor(u * s**0.5)[:, 1 : width + 1])
    found = vectors_of(text, size, width)
    assert_close(found @ found.T, expected @ expected.T, 0.01)


@given(st.lists(st.integers(0, 11), min_size=2, max_size=40), st.integers(2, 20))
def test_any_text_gives_unit_vectors_and_zeros_for_absent_tokens(text, width):
    lengths = vectors_of(text, 12, width).norm(dim=1)
    assert all(length == 0 or length == pytest.approx(1, rel=1e-4) for length in lengths.tolist())
    assert set(lengths.nonzero().flatten().tolist()) <= set(text)


def test_a_huge_vocabulary_needs_no_table_of_pairs():
    text = np.random.default_rng(0).integers(0, 2**20, 2000)
    assert vectors_of(text, 2**20, 2)[text].norm(dim=1).min() > 0.99


def test_sparse_rows_multiply_as_a_dense_matrix_does():
    draws = np.random.default_rng(0)
    rows, columns, values = draws.integers(1, 8, 40), draws.integers(0, 5, 40), draws.random(40)
    dense = np.zeros((10, 5))
    np.add.at(dense, (rows, columns), values)
    factor = torch.tensor(draws.random((5, 3)), dtype=torch.float32)
    assert_close(SparseRows(rows, columns, values, 10) @ factor, dense @ factor.numpy())

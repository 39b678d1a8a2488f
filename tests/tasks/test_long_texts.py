"""Encoders read all of a text that is longer than their limit."""

import numpy as np
import pytest
import torch
import transformers as hf
from stock import write_stock
from support import ENGLISH, GERMAN, assert_close, elmo_recipe, job_for, retrieval_recipe

import seqmill
from seqmill.core.pooling import EmbeddingOptions
from seqmill.core.results import Prompt
from seqmill.inference.candidates import TextCandidates
from seqmill.utils.hardware import Hardware

LIMIT = 32


def words(count, seed):
    return list(np.random.default_rng(seed).choice([*ENGLISH, *GERMAN, "東"], count))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A cross-encoder of few positions, in whose vocabulary each word is one token."""
    model, _ = write_stock("bert", folder := tmp_path_factory.mktemp("long") / "bert")
    config = model.config
    config.update({"max_position_embeddings": LIMIT, "num_labels": 1, "initializer_range": 0.3})
    hf.BertForSequenceClassification(config).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def model(folder):
    return seqmill.load(folder)


def score(model, query, document):
    return model.rerank(" ".join(query), [" ".join(document)])[0].score


@pytest.mark.parametrize("layer", ["top", "all"])
def test_a_long_line_is_embedded_as_its_equal_windows(model, layer, capsys):
    line = words(75, 0)
    windows = [" ".join(line[start : start + 25]) for start in (0, 25, 50)]
    a, b, c = model.embed(windows, pooling="none", layer=layer)
    expected = np.concatenate([a[..., :-1, :], b[..., 1:-1, :], c[..., 1:, :]], -2)
    lines = ["eins", " ".join(line), ""]
    assert_close(model.embed(lines, pooling="none", layer=layer)[1], expected)
    assert_close(model.embed(lines, layer=layer)[1], expected.mean(-2))
    firsts = np.average([x[..., 0, :] for x in (a, b, c)], 0, [26, 25, 26])
    firsts /= np.linalg.norm(firsts, axis=-1, keepdims=True)
    assert_close(model.embed(lines, pooling="first", layer=layer, normalise=True)[1], firsts)
    assert not capsys.readouterr().err


def test_a_document_scores_as_its_best_chunk_however_far_in(model):
    query, parts = words(4, 0), [words(25, seed) for seed in range(200)]
    scores = model.rerank(" ".join(query), [" ".join(part) for part in parts])
    document = [word for ranked in reversed(scores) for word in parts[ranked.index]]
    assert len(document) > 4096
    assert_close(score(model, query, document), scores[0].score)


def test_a_pair_that_fits_is_read_whole_and_a_longer_query_in_parts(model, folder):
    stock = hf.AutoModelForSequenceClassification.from_pretrained(folder)
    query, document = words(60, 1), words(3, 2)
    pair = hf.AutoTokenizer.from_pretrained(folder)(" ".join(query[:26]), " ".join(document))
    expected = stock(**{key: torch.tensor([value]) for key, value in pair.items()}).logits
    assert len(pair["input_ids"]) == LIMIT
    assert_close(score(model, query[:26], document), expected[0, 0], 1e-4)
    parts = [score(model, query[start : start + 20], document) for start in (0, 20, 40)]
    assert_close(score(model, query, document), np.mean(parts), 1e-4)


@pytest.mark.parametrize(("head", "chunks"), [("pacrr", "best"), ("knrm", "mean")])
def test_every_token_is_in_a_window_and_no_score_depends_on_the_others(tmp_path, head, chunks):
    limits = {"data.query_length": 3, "data.doc_length": 30, "optim.name": "adamw"}
    job = job_for(
        retrieval_recipe(tmp_path) | limits | {"model.head": head, "model.chunks": chunks}
    )
    pairing = job.task.stored.pairing
    for lengths in ((0, 0), (21, 0), (3, 30), (50, 100)):
        query, document = map(np.arange, lengths)
        grid = pairing.windows(query, document)
        assert np.array_equal(np.concatenate([row[0][0] for row in grid]), query)
        assert np.array_equal(np.concatenate([part for _, part in grid[-1]]), document)
        first = pairing.pack(grid[0][:1])
        assert first.layout.bounds.diff().max() <= pairing.max_length
        assert pairing.window_sizes(*np.array(lengths)[:, None]) == len(first.tokens)
    predictor = job.task.predictor([job.model.eval()], Hardware.choose("cpu", "fp32"))
    texts = [" ".join(words(count, count)) for count in (0, 70, 5, 31)]
    together, *alone = (
        predictor.rerank_block(TextCandidates([" ".join(words(20, 0))], [own], job.task.tokenizer))
        for own in (texts, *([text] for text in texts))
    )
    assert_close(together, np.concatenate(alone), 1e-4)


def test_training_on_shorter_texts_leaves_a_re_ranker_its_limits(model, folder, tmp_path):
    recipe = {k: x for k, x in retrieval_recipe(tmp_path).items() if not k.startswith("model.")}
    recipe |= {"model.init": folder, "data.max_length": 12, "data.doc_length": 9}
    job = job_for(recipe)
    pairing = job.task.stored.pairing
    assert (pairing.max_length, pairing.doc_length) == (LIMIT, 4096)
    assert job.stages.examples.batch(np.arange(8), 0).inputs.layout.bounds.diff().max() <= 12


def test_elmo_reads_a_long_line_and_marks_one_with_a_word_that_it_cannot_spell(tmp_path):
    job = job_for(elmo_recipe(tmp_path))
    predictor = job.task.predictor([job.model.eval()], Hardware.choose("cpu", "fp32"))
    lines = [" ".join(words(300, 0)), "東" * 16, "東" * 16 + "a"]
    results = predictor.embed([Prompt(1, line) for line in lines], EmbeddingOptions("none"))
    long, fitting, cut = (result.outputs[0] for result in results)
    assert len(long.vectors) == 300
    assert [long.is_cut, fitting.is_cut, cut.is_cut] == [False, False, True]
    assert_close(cut.vectors, fitting.vectors)

import json
import math

import numpy as np
import pytest
import torch
from support import (
    assert_close,
    counting_documents,
    document_recipe,
    job_for,
    write_documents,
    write_lines,
)

import seqmill
from seqmill.decode.options import GenerationOptions

PROMPTS = ["one two", "drei", "five six seven eight.\nnine zero one", "acht neun null"]
# A likely token's log-probability is a small difference of large logits, and has their rounding.
ROUNDING = 1e-4


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    recipe = document_recipe(tmp_path_factory.mktemp("lm"), "causal_lm", train=600)
    recipe |= {"model.width": 48, "model.layers": 2, "train.steps": 120, "train.batch_tokens": 500}
    return seqmill.train(recipe, {"log.every": 100, "data.max_length": 64})


@pytest.fixture(scope="module")
def model(run):
    return seqmill.load(run.path)


@pytest.mark.parametrize("max_length", [2, 7, 500])
def test_every_token_and_one_end_a_document_are_targets_once_an_epoch(tmp_path, max_length):
    recipe = document_recipe(tmp_path, "causal_lm") | {"data.valid": None}
    job = job_for(recipe | {"data.max_length": max_length})
    stages, tokenizer = job.stages, job.task.tokenizer
    ids = np.concatenate(
        [stages.batch(n) for n in range(stages.stage_runs[0].sampler.batches_in(1))]
    )
    inputs = stages.examples.batch(np.sort(ids), 1).inputs
    documents = tokenizer.encode(["\n".join(lines) for lines in counting_documents(30, 1)])
    assert inputs.targets.tolist() == [x for ids in documents for x in (*ids, tokenizer.eos)]
    assert inputs.tokens.tolist() == inputs.targets.roll(1).tolist()
    assert inputs.layout.longest <= max_length
    assert not inputs.layout.positions[inputs.tokens == tokenizer.eos].any()


def test_a_documents_loss_does_not_depend_on_its_neighbours(model, tmp_path):
    documents = [[f"{line}." for line in lines] for lines in counting_documents(4, 9)]  # Unseen.
    sizes = [len("\n".join(lines).encode()) for lines in documents]

    def bits(own):
        path = write_documents(tmp_path / "valid.txt", own)
        return model.evaluate({"data.valid": path, "data.max_length": 16})["bits_per_byte"]

    alone = sum(bits([lines]) * size for lines, size in zip(documents, sizes, strict=True))
    assert bits(documents) * sum(sizes) == pytest.approx(alone, rel=1e-5)


def test_bits_per_byte_and_perplexity_are_one_likelihood(model, tmp_path):
    text = "fünf sechs 汉.\nsieben"
    found = model.evaluate({"data.valid": write_lines(tmp_path / "valid.txt", [text])})
    (scored,) = model.score([text])
    nats = found["loss"] * (len(scored.tokens) + 1)
    assert found["bits_per_byte"] == pytest.approx(nats / math.log(2) / len(text.encode()))
    assert found["perplexity"] == pytest.approx(math.exp(found["loss"]))
    assert nats > -sum(scored.log_probs) > nats - 12  # `score` leaves the EOS token out.


def test_it_learns_to_count_on(model):
    assert model.generate(["one two", "drei vier"], max_length=1) == [" three", " fünf"]


def test_the_finish_reason_tells_the_limit_from_the_end_of_a_document(model):
    (cut,) = model.search(["one two"], max_length=2, beam=1)[0]
    assert (len(cut.tokens), cut.finish_reason) == (2, "length")
    (samples,) = model.search(
        ["one two three."], max_length=30, min_length=0, sample=True, nbest=30
    )
    reasons = {(len(x.tokens) == 30, x.finish_reason) for x in samples}
    assert (False, "stop") in reasons and reasons <= {(False, "stop"), (True, "length")}


@pytest.mark.parametrize(
    "options", [{"beam": 1}, {"beam": 4, "nbest": 3}, {"sample": True, "nbest": 3}]
)
def test_cached_search_gives_the_scores_of_a_whole_pass_in_any_batch(model, options):
    together = model.search(PROMPTS, max_length=7, **options)
    alone = model.search(PROMPTS[::-1], max_length=7, batch_size=1, **options)[::-1]
    assert [[x.tokens for x in own] for own in together] == [
        [x.tokens for x in own] for own in alone
    ]
    predictor = model._predictor
    for source, found in zip(predictor.tokenizer.encode(PROMPTS), together, strict=True):
        for item in found:
            target = list(map(predictor.tokenizer.id_of, item.tokens))
            with torch.no_grad():
                (forced,) = predictor.teacher_force([source], [target], GenerationOptions())
            assert_close(item.log_probs, forced[:7, 0].tolist(), ROUNDING)
            assert item.score == pytest.approx(np.mean(item.log_probs))


def test_a_reference_is_scored_as_its_lines_continuation(model):
    (whole,), (rest,) = (
        model.score(["one two three four"]),
        model.score(["one two"], [" three four"]),
    )
    assert rest.tokens == whole.tokens[2:]
    assert_close(rest.log_probs, whole.log_probs[2:], ROUNDING)


def test_a_text_beyond_the_models_length_is_scored_whole(model):
    counting = " ".join(["one two three four five six seven eight nine zero"] * 20)
    (long,), (short,) = model.score([counting]), model.score([counting[:148].rstrip("zer ")])
    assert len(long.log_probs) == len(long.tokens) == 200
    assert_close(long.log_probs[:25], short.log_probs[:25], ROUNDING)


def test_n_lines_in_give_n_lines_out(run, cli, tmp_path):
    lines = write_lines(tmp_path / "in", ["one two.", "", "one two " * 500, "</s>"])
    result = cli("generate", run.path, "--input", lines, "--min-length", 12)
    assert [bool(x) for x in result.out.split("\n")] == [True, False, False, True, False]
    assert result.status == 2 and "the prompt has 1,001 tokens" in result.err
    scores = cli("score", run.path, "--input", lines).out.splitlines()
    assert [len(json.loads(x)["tokens"]) for x in scores][:3] == [3, 0, 1001]
    assert (
        "not for task=causal_lm" in cli("generate", run.path, "--input", lines, "--alignment").err
    )


@pytest.mark.parametrize(
    ("changes", "outcome"),
    [
        ({}, "LlamaForCausalLM"),
        ({"norm": "layer", "positions": "learned", "activation": "gelu"}, "GPT2LMHeadModel"),
        ({"positions": "sinusoidal"}, None),
    ],
)
def test_it_exports_as_a_stock_class_and_comes_back(tmp_path, cli, changes, outcome):
    recipe = document_recipe(tmp_path, "causal_lm") | {f"model.{k}": x for k, x in changes.items()}
    run, out = seqmill.train(recipe), tmp_path / "out"
    result = cli("export", run.path, "--to", "transformers", "--out", out)
    if outcome is None:
        assert result.status == 2 and "no transformers class" in result.err
        return
    assert result.status == 0, result.err
    assert json.loads((out / "config.json").read_text())["architectures"] == [outcome]
    assert seqmill.load(out).score(PROMPTS) == seqmill.load(run.path).score(PROMPTS)

"""Hub classifiers against transformers: as they stand, as a `model.init`, and once exported."""

import json

import pytest
import torch
import transformers as hf
from stock import SOURCES, TARGETS, write_stock
from support import (
    ONE_UPDATE,
    TOY_RECIPES,
    assert_close,
    assert_same_run,
    hub_folder,
    job_for,
    labelled_rows,
    labels_recipe,
    write_table,
)

import seqmill
from seqmill.core.pooling import EmbeddingOptions
from seqmill.core.results import Prompt

NLI = {"id2label": dict(enumerate(["entailment", "neutral", "contradiction"]))}
HEADS = {
    "single": NLI,
    "multi": NLI | {"problem_type": "multi_label_classification"},
    "number": {"id2label": {0: "rating"}, "problem_type": "regression"},
    "unnamed": {"num_labels": 2},
}


def write_classifier(name, folder, settings):
    write_stock(name, folder)
    torch.manual_seed(0)
    model = hf.AutoModelForSequenceClassification.from_pretrained(folder, **settings)
    with torch.no_grad():
        for key, weight in model.named_parameters():
            weight += 0.3 * torch.randn_like(weight) * ("classif" in key or "pooler" in key)
    model.save_pretrained(folder)


def assert_predicts_as_the_pipeline(model, folder, texts, pairs=None):
    classify = hf.pipeline("text-classification", str(folder), top_k=None, device="cpu")
    inputs = [{"text": x, "text_pair": y} for x, y in zip(texts, pairs or (), strict=False)]
    expected = [{x["label"]: x["score"] for x in own} for own in classify(inputs or texts)]
    if classify.model.config.problem_type == "regression":
        assert_close(model.predict(texts, pairs), [max(own.values()) for own in expected], 1e-4)
        return
    for ours, theirs in zip(model.predict(texts, pairs, probabilities=True), expected, strict=True):
        assert ours == pytest.approx(theirs, abs=1e-5) and list(ours) == list(theirs)


def from_hub(folder, tmp_path):
    recipe = {k: x for k, x in labels_recipe(tmp_path).items() if not k.startswith("model.")}
    return recipe | {"model.init": str(folder), "train.steps": 2}


@pytest.mark.parametrize(
    ("name", "head"),
    [
        ("bert", "multi"),
        ("bert", "unnamed"),
        ("camembert", "number"),
        ("distilbert", "single"),
        ("electra", "single"),
        ("bart", "single"),
    ],
)
def test_a_hub_classifier_predicts_as_its_pipeline_does(name, head, tmp_path):
    write_classifier(name, folder := tmp_path / "stock", HEADS[head])
    model = seqmill.load(folder)
    assert_predicts_as_the_pipeline(model, folder, SOURCES)
    assert_predicts_as_the_pipeline(model, folder, SOURCES, TARGETS)
    if head == "unnamed":
        assert len(model.rerank("one", TARGETS)) == len(TARGETS)
        table = {"text": SOURCES, "label": [int(x[-1]) for x in model.predict(SOURCES)]}
        assert seqmill.evaluate(folder, data={"valid": table}, task="classify")["accuracy"] == 1


@pytest.mark.parametrize(
    ("name", "head"), [("roberta", None), ("distilbert", "single"), ("electra", None), (None, None)]
)
def test_any_encoder_trains_exports_and_comes_back(name, head, tmp_path):
    folder = tmp_path / "stock"
    if name:
        write_classifier(name, folder, HEADS[head]) if head else write_stock(name, folder)
    recipe = from_hub(folder, tmp_path) if name else labels_recipe(tmp_path)
    # With these labels, an export could be taken for a re-ranker.
    table = [(text, text[::-1], int(label == "en")) for text, label in labelled_rows(40, 1)]
    recipe["data.train"] = write_table(
        tmp_path / "pairs.tsv", ("text", "text_pair", "label"), table
    )
    run = seqmill.train(recipe | {"data.valid": None, "data.max_length": 60})
    seqmill.export(run.path, to="transformers", out=(out := tmp_path / "out"))
    assert json.loads((out / "config.json").read_text())["id2label"] == {"0": "0", "1": "1"}
    for location in (run.path, out):
        assert_predicts_as_the_pipeline(seqmill.load(location), out, SOURCES, TARGETS)
    assert "accuracy" in seqmill.evaluate(out, {"data.valid": recipe["data.train"]})


@pytest.mark.parametrize(("name", "task"), [("bert", "bert"), ("electra", "embed")])
def test_the_encoder_of_another_tasks_run_is_taken_whole(name, task, tmp_path):
    write_stock(name, folder := tmp_path / "stock")
    earlier = {k: x for k, x in TOY_RECIPES[task](tmp_path).items() if not k.startswith("model.")}
    run = seqmill.train(
        earlier | {"model.init": folder, "train.steps": 1, "out": tmp_path / "first"}
    )
    job = job_for(from_hub(run.path, tmp_path))
    classifier = job.task.predictor([job.model.eval()], job.hardware)
    (ours,) = classifier.embed([Prompt(1, SOURCES[0])], EmbeddingOptions(normalise=True))
    assert_close(
        ours.outputs[0].vectors, seqmill.load(run.path).embed(SOURCES[:1], normalise=True)[0]
    )


def test_the_lowest_layers_are_frozen_unless_they_have_something_to_learn(tmp_path):
    write_stock("bert", folder := tmp_path / "stock")
    recipe = from_hub(folder, tmp_path)
    job = job_for(recipe)
    frozen = {
        name.split(".")[-2] for name, x in job.model.named_parameters() if not x.requires_grad
    }
    assert frozen == {"embedding", "positions", "segments", "embedding_norm"}
    for settings in ({"model.freeze": "[]"}, {"tokenizer.add_tokens": "new"}):
        assert job_for(recipe | settings).frozen == 0


def test_for_pairs_only_the_tokens_embeddings_are_frozen(tmp_path):
    write_stock("bert", folder := tmp_path / "stock")
    rows = [(text, f"{number}", "ab"[number % 2]) for number, text in enumerate(SOURCES * 4)]
    table = write_table(tmp_path / "pairs.tsv", ("text", "text_pair", "label"), rows)
    job = job_for(from_hub(folder, tmp_path) | {"data.train": table, "data.valid": None})
    frozen = [name for name, x in job.model.named_parameters() if not x.requires_grad]
    assert frozen == ["embedding.weight"]


@pytest.mark.parametrize("name", ["bert", "electra"])
def test_only_the_output_layer_learns_at_the_heads_rate(name, tmp_path):
    write_stock(name, folder := tmp_path / "stock")
    job = job_for(from_hub(folder, tmp_path))
    factors = job.recipe.optim.lr_factors(list(dict(job.model.named_parameters())))
    faster = {key for key, factor in factors.items() if factor > 1}
    assert faster == {f"{job.model.output_name}.{x}" for x in ("weight", "bias")}


def test_a_run_that_has_gained_positions_resumes_with_nothing_frozen(tmp_path):
    write_stock("bert", folder := tmp_path / "stock", max_position_embeddings=32)
    recipe = from_hub(folder, tmp_path) | {"data.max_length": 64}
    seqmill.train(recipe, {"train.steps": 1})
    assert job_for(recipe | {"train.steps": 2}).frozen == 0


def test_the_defaults_follow_the_users_batch_and_rate_and_another_script_is_named(tmp_path, capsys):
    write_stock("bert", folder := tmp_path / "stock")
    table = [(f"one {n} สวัสดี", "ab"[n % 2]) for n in range(240)]
    recipe = from_hub(folder, tmp_path) | {"train.steps": None, "train.batch_tokens": None}
    recipe |= {"data.train": write_table(tmp_path / "thai.tsv", ("text", "label"), table)}
    recipe |= {"data.valid": None, "data.hold_out": 0}
    chosen = job_for(recipe | {"train.batch_examples": 2, "optim.lr": 1e-6}).recipe
    assert (chosen.train.epochs, chosen.optim.head_lr) == (600 * 2 // 240, 5e-5)
    assert "of its tokens are unknown to model.init" in capsys.readouterr().err


@pytest.mark.parametrize(
    "settings", [{}, {"model.lora.rank": 2, "model.lora.base_precision": "bf16"}]
)
def test_a_run_from_a_probe_resumes_exactly(settings, tmp_path):
    write_stock("bert", folder := tmp_path / "stock")
    recipe = from_hub(folder, tmp_path) | settings
    whole = seqmill.train(recipe, {"out": tmp_path / "whole"})
    while not seqmill.train(recipe, ONE_UPDATE).finished:
        pass
    ours, theirs = (
        seqmill.load(x).predict(SOURCES, probabilities=True) for x in (whole.path, recipe["out"])
    )
    assert ours == theirs
    if not settings:
        assert_same_run(recipe["out"], whole.path)


def test_the_hubs_sentiment_model_gives_transformers_labels():
    folder = hub_folder("distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    texts = ["A gorgeous, witty film.", "Déjà vu: dull, naïve and over-long 😴", "東京 is fine"]
    model = seqmill.load(folder)
    assert model.predict(texts[:2]) == ["POSITIVE", "NEGATIVE"]
    assert_predicts_as_the_pipeline(model, folder, texts)

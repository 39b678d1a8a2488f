"""Re-rankers that train or validate on several collections."""

import re
from pathlib import Path

import numpy as np
import pytest
from groups import layout, train_together
from support import (
    ENGLISH,
    ONE_UPDATE,
    assert_close_runs,
    assert_same_run,
    job_for,
    retrieval_recipe,
)

import seqmill

FILES = ("queries", "docs", "qrels")


@pytest.fixture
def recipes(tmp_path):
    """Two collections that have the same ids for other texts."""
    found = {}
    for name, queries in (("a", 20), ("b", 10)):
        (tmp_path / name).mkdir()
        found[name] = retrieval_recipe(tmp_path / name, queries) | {"train.steps": 2}
    docs = Path(found["b"]["data.docs"])
    docs.write_text(docs.read_text().replace("\n", " anders\n"))
    return found


def corpus(recipes, name, split=None, **more):
    keys = {key: key for key in FILES} | ({"path": split} if split else {})
    return {own: recipes[name][f"data.{key}"] for own, key in keys.items()} | {"name": name} | more


def listing(recipes, **lists):
    dropped = [f"data.{key}" for key in (*FILES, "train", "valid")]
    recipe = {key: x for key, x in recipes["a"].items() if key not in dropped}
    return recipe | {f"data.{split}": corpora for split, corpora in lists.items()}


def queries_of(examples):
    places = (examples.where(n) for n in range(len(examples)))
    return {re.sub(r"the query | of the corpus", "", place) for place in places}


def test_each_example_is_drawn_from_its_own_collection_by_its_share(recipes):
    train = [corpus(recipes, "a", "train", weight=1), corpus(recipes, "b", "train", weight=3)]
    job = job_for(listing(recipes, train=train) | {"data.max_length": 200})
    (leg,) = job.course.legs
    assert leg.train.by_corpus() == {"a": range(15), "b": range(15, 20)} and not leg.valid
    drawn = np.concatenate([*map(leg.plan.batch, range(leg.plan.epoch))])
    assert (drawn >= 15).mean() == 0.75
    pairs = leg.train.batch(np.array([3, 17]), 1).inputs.pairs
    texts = map(job.task.tokenizer.decode, np.split(pairs.tokens, pairs.layout.bounds[1:-1]))
    assert ["anders" in text for text in texts] == [False] * 3 + [True] * 3


def test_a_list_of_one_is_that_corpus(recipes, tmp_path):
    lists = {split: [corpus(recipes, "a", split)] for split in ("train", "valid")}
    listed = job_for(listing(recipes, **lists) | {"out": tmp_path / "listed"})
    assert listed.identity.data == job_for(recipes["a"]).identity.data


def test_named_sets_score_as_they_do_alone_on_any_layout_and_through_a_stop(recipes, tmp_path):
    lists = {x: [corpus(recipes, name, x) for name in "ab"] for x in ("train", "valid")}
    recipe = listing(recipes, **lists) | {"data.temperature": 5}
    whole = seqmill.train(recipe, {"out": tmp_path / "whole"})
    model = seqmill.load(whole.path)
    for name in "ab":
        alone = model.evaluate({f"data.{x}": recipes[name][f"data.{x}"] for x in (*FILES, "valid")})
        assert alone["map"] == pytest.approx(whole.metrics[f"{name}/map"])
        assert (whole.path / f"validation/step-2.{name}.run").is_file()
    assert model.evaluate() == pytest.approx(whole.metrics)
    stopped = seqmill.train(recipe, ONE_UPDATE)
    resumed = seqmill.train(stopped.path / "recipe.yaml", {"train.minutes": None})
    assert_same_run(resumed.path, whole.path)
    train_together(recipe | layout(2) | {"out": str(tmp_path / "two")})
    assert_close_runs(tmp_path / "two", whole.path, 1e-4)


def test_what_validates_is_kept_from_training_in_its_own_collection_only(recipes, capsys):
    recipe = listing(recipes, train=[corpus(recipes, name) for name in "ab"])
    recipe |= {"data.positives": "judged"}
    for own in recipes.values():  # So that BM25 finds candidates.
        docs = Path(own["data.docs"])
        docs.write_text(docs.read_text().replace("\n", f" {' '.join(ENGLISH)}\n"))
    every = {f"q{n} {name}" for name, count in (("a", 20), ("b", 10)) for n in range(count)}
    (leg,) = job_for(recipe).course.legs
    held = {f"{query} {name}" for name, own in leg.valid.items() for query in own.qrels}
    assert (
        held == {"q4 a", "q9 a", "q14 a", "q19 a", "q4 b", "q9 b"} == every - queries_of(leg.train)
    )
    (leg,) = job_for(recipe | {"data.valid": [corpus(recipes, "b", "valid")]}).course.legs
    assert every - queries_of(leg.train) == {f"q{n} b" for n in range(5)}
    assert "both train and validate" not in capsys.readouterr().err
    unseen = {"data.train": [corpus(recipes, "a")], "data.valid": [corpus(recipes, "b")]}
    (leg,) = job_for(recipe | unseen).course.legs
    assert (len(leg.train), len(leg.valid["b"].qrels)) == (20, 10)


def test_a_corpus_that_lacks_a_file_is_named(recipes):
    train = [corpus(recipes, "a", "train"), corpus(recipes, "b", "train", docs=None)]
    with pytest.raises(seqmill.InputError, match=r"data\.docs is missing for the corpus b"):
        seqmill.train(listing(recipes, train=train))

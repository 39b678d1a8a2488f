"""Re-rankers that train or validate on several collections."""

import re
import shutil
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
    write_lines,
)

import seqmill

FILES = ("queries", "docs", "qrels")


def end_lines(name, text):
    Path(name).write_text(Path(name).read_text().replace("\n", f" {text}\n"))


@pytest.fixture
def recipes(tmp_path):
    """Two collections that have the same ids for other texts."""
    found = {}
    for name, queries in (("a", 20), ("b", 10)):
        (tmp_path / name).mkdir()
        found[name] = retrieval_recipe(tmp_path / name, queries) | {"train.steps": 2}
    end_lines(found["b"]["data.docs"], "anders")
    end_lines(found["b"]["data.queries"], "otherwise")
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


def judged(stage_run, name):
    return stage_run.valid[name].examples.candidates.qrels


def test_each_example_is_drawn_from_its_own_collection_by_its_share(recipes):
    train = [corpus(recipes, "a", "train", weight=1), corpus(recipes, "b", "train", weight=3)]
    job = job_for(listing(recipes, train=train) | {"data.max_length": 200})
    (stage_run,) = job.stages.stage_runs
    assert (
        stage_run.train.by_corpus() == {"a": range(15), "b": range(15, 20)} and not stage_run.valid
    )
    drawn = np.concatenate(
        [*map(stage_run.sampler.batch, range(stage_run.sampler.batches_per_epoch))]
    )
    assert (drawn >= 15).mean() == 0.75
    pairs = stage_run.train.batch(np.array([3, 17]), 1).inputs
    texts = map(job.task.tokenizer.decode, np.split(pairs.tokens, pairs.layout.bounds[1:-1]))
    assert ["anders" in text for text in texts] == [False] * 3 + [True] * 3
    assert len(job.task.tokenizer.encode(["anders"])[0]) == 1  # The vocabulary is of both.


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
    with pytest.raises(seqmill.InputError, match=r"data\.docs has no effect"):
        model.evaluate({"data.docs": recipes["a"]["data.qrels"]})
    changed = shutil.copy(recipes["b"]["data.docs"], tmp_path / "changed")
    end_lines(changed, "neu")
    with pytest.raises(seqmill.InputError, match=r"data\.train has changed"):
        seqmill.train(recipe, {"data.train.2.docs": changed})


def test_what_validates_is_kept_from_training_in_its_own_collection_only(recipes):
    recipe = listing(recipes, train=[corpus(recipes, name) for name in "ab"])
    recipe |= {"data.positives": "judged"}
    for own in recipes.values():  # So that BM25 finds candidates.
        end_lines(own["data.docs"], " ".join(ENGLISH))
    every = {f"q{n} {name}" for name, count in (("a", 20), ("b", 10)) for n in range(count)}
    (stage_run,) = job_for(recipe).stages.stage_runs
    held = {f"{query} {name}" for name in stage_run.valid for query in judged(stage_run, name)}
    assert (
        held
        == {"q4 a", "q9 a", "q14 a", "q19 a", "q4 b", "q9 b"}
        == every - queries_of(stage_run.train)
    )
    (stage_run,) = job_for(
        recipe | {"data.valid": [corpus(recipes, "b", "valid")]}
    ).stages.stage_runs
    assert every - queries_of(stage_run.train) == {f"q{n} b" for n in range(5)}
    unseen = {"data.train": [corpus(recipes, "a")], "data.valid": [corpus(recipes, "b")]}
    (stage_run,) = job_for(recipe | unseen).stages.stage_runs
    assert (len(stage_run.train), len(judged(stage_run, "b"))) == (20, 10)


def test_a_query_is_known_in_a_copy_and_under_other_judgements(recipes, tmp_path, capsys):
    end_lines(recipes["a"]["data.docs"], " ".join(ENGLISH))
    judgements = Path(recipes["a"]["data.qrels"]).read_text().splitlines()
    other = corpus(recipes, "a") | {
        "name": "other",
        "queries": str(shutil.copy(recipes["a"]["data.queries"], tmp_path / "copy")),
        "qrels": str(write_lines(tmp_path / "fewer", judgements[1:])),
    }
    recipe = listing(recipes, train=[corpus(recipes, "a"), other]) | {"data.positives": "judged"}
    (stage_run,) = job_for(recipe).stages.stage_runs
    held = {query for name in stage_run.valid for query in judged(stage_run, name)}
    trained = {query.split()[0] for query in queries_of(stage_run.train)}
    assert (len(held), len(trained)) == (7, 13) and held.isdisjoint(trained)
    listed = job_for(listing(recipes, train=[corpus(recipes, "a", "train"), other]))
    said = capsys.readouterr().err
    assert "corpus a: data.train: 3 of the 15 queries are left out" in said
    assert queries_of(listed.stages.examples).isdisjoint({"q5 a", "q10 a", "q15 a"})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data.train.2.docs": None}, "in corpus b, data.docs is missing"),
        ({"data.train.2.docs": "nothing"}, "corpus b, data.docs: there is no file nothing"),
        ({"data.train.2.source": "a"}, "in corpus b, this task has no source"),
        ({"data.train.1.qrels": None, "data.train.1.path": None}, "1 needs a path, or qrels"),
        ({"data.valid": "a"}, "in validation set data.valid, data.queries is missing"),
        ({"data.valid.1.path": "a"}, "in validation set 1, data.queries is missing"),
        ({"data.train.1.path": None, "stages.1.data": "a"}, "name those as data.valid"),
    ],
)
def test_a_refusal_names_the_corpus(recipes, change, message):
    train = [corpus(recipes, name, "train") for name in "ab"]
    with pytest.raises(seqmill.InputError, match=message):
        seqmill.train(listing(recipes, train=train), change)

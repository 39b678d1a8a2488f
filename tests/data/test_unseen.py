"""A score is of data that the model has not seen, across corpora, stages and runs."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from corpora import (
    disguised,
    lines_of,
    pairs,
    recipe_for,
    rows_of,
    sentences,
    stages_of,
    table,
    valid_rows,
)
from support import TOY_RECIPES, write_documents, write_lines

import seqmill
from seqmill.data.matching import text_key
from seqmill.data.seen import index
from seqmill.data.seen.record import SEEN, SeenRecord


def test_texts_match_in_any_case_spacing_and_form_and_not_otherwise():
    assert {
        text_key(x) for x in ("Straße İLİK ﬁn", "STRASSE ılık  fin ", "ｓtraße ilik\u00adfin")
    } == {text_key("strasseilikfin")}
    assert (
        len({text_key(x) for x in ("schon", "schön", "かき", "かぎ", "a.", "a?", "👍", "👎")}) == 8
    )
    assert text_key(" \u200b\n") == 0


def test_training_loses_each_copy_of_a_validation_pair_and_check_counts_them(tmp_path, cli):
    valid, other_valid, clean, fresh = pairs(5, 1), pairs(2, 2), pairs(30, 3), pairs(3, 4)
    copies = [
        valid[0],
        (disguised(valid[1][0]), fresh[0][1]),
        (fresh[1][0], disguised(valid[2][1])),
        (valid[3][1], fresh[2][0]),
        other_valid[1][::-1],
    ]
    recipe = recipe_for(tmp_path, source_prefix="übersetze: ") | {
        "data.train.1": table(tmp_path / "a.jsonl", clean + copies),
        "data.train.2": table(tmp_path / "b.jsonl", valid),
        "data.valid.1": table(tmp_path / "v.jsonl", valid),
        "data.valid.2": table(tmp_path / "w.jsonl", other_valid),
    }
    (stage,) = stages_of(recipe)
    assert [(a.removeprefix("übersetze: "), b) for a, b in rows_of(stage.train)] == clean
    assert len(valid_rows(stage)) == 7
    result = cli("check", *(f"{key}={x}" for key, x in recipe.items() if x is not None))
    said = f"5 pairs matching data.valid, left out: {tmp_path / 'a.jsonl'}:31, "
    assert f"data.train: {said}" in result.err and f"- train: {said}" in result.out


@pytest.mark.parametrize("side", [0, 1])
def test_a_label_identifies_no_pair(tmp_path, side):
    def labelled(texts):
        rows = [(("Ja.", "Нет.")[n % 2], text) for n, text in enumerate(texts)]
        return [row[::-1] for row in rows] if side else rows

    clean, valid = labelled(sentences(30, 1)), labelled(sentences(2, 2))
    train = table(tmp_path / "a.jsonl", clean + valid)
    (stage,) = stages_of(
        recipe_for(tmp_path, train=train, valid=table(tmp_path / "v.jsonl", valid))
    )
    assert rows_of(stage.train) == clean and valid_rows(stage) == valid


@pytest.mark.parametrize("task", ["causal_lm", "bert", "elmo", "maskgan"])
def test_training_loses_the_lines_of_validation_documents(tmp_path, task):
    valid = [sentences(3, 1), sentences(2, 2)]
    clean = [sentences(4, seed) for seed in range(3, 9)]
    quoting = [*clean[0][:2], disguised(valid[0][1]), *clean[0][2:]]
    rewrapped = [" ".join(valid[1])] if task != "elmo" else valid[1]
    train = write_documents(tmp_path / "a.txt", [quoting, rewrapped, *clean[1:]])
    recipe = recipe_for(
        tmp_path, task, train=train, valid=write_documents(tmp_path / "v.txt", valid)
    )
    (stage,) = stages_of(recipe)
    assert lines_of(rows_of(stage.train)) == [line for lines in clean for line in lines]
    assert lines_of(valid_rows(stage)) == [*valid[0], *valid[1]]


def test_boilerplate_stays_in_the_training_documents(tmp_path):
    documents = [["© Alle Rechte vorbehalten", *sentences(2, seed)] for seed in range(13)]
    train = write_documents(tmp_path / "a.txt", documents)
    valid = write_documents(tmp_path / "v.txt", documents[-1:])
    (stage,) = stages_of(recipe_for(tmp_path, "causal_lm", train=train, valid=valid))
    assert lines_of(rows_of(stage.train)) == [line for lines in documents[:-1] for line in lines]


def test_a_poem_is_matched_by_its_verses_alone(tmp_path):
    poems = ["</s>".join(sentences(2, seed)) for seed in range(9)]
    train = write_lines(tmp_path / "a.txt", [f"李<s1>调<s2>{poem}" for poem in poems])
    valid = write_lines(tmp_path / "v.txt", [f"王<s1>别<s2>{poems[0].replace('é', 'É')}"])
    (stage,) = stages_of(recipe_for(tmp_path, "songnet", train=train, valid=valid))
    assert [stage.train.where(n)[-1] for n in range(len(stage.train))] == list("23456789")


@pytest.mark.parametrize("task", ["seq2seq", "causal_lm", "songnet"])
def test_validating_on_the_training_file_is_refused(tmp_path, task):
    recipe = TOY_RECIPES[task](tmp_path)
    recipe |= {k.replace("train", "valid"): x for k, x in recipe.items() if "data.train" in k}
    with pytest.raises(seqmill.InputError, match="is validation data too"):
        stages_of(recipe)


def test_no_stage_trains_on_the_slice_of_any(tmp_path, monkeypatch):
    monkeypatch.setattr(index, "_AT_ONCE", 500)
    first, new = pairs(1150, 1), pairs(1150, 2)
    second = [(disguised(b), a) for a, b in first[:300]] + first[300:] + new
    recipe = recipe_for(tmp_path, train=table(tmp_path / "a.jsonl", first))
    recipe["stages"] = [{"steps": 1}, {"steps": 1, "data": table(tmp_path / "b.jsonl", second)}]
    stages = stages_of(recipe | {"tokenizer.vocab_size": 300})
    trained = {text_key(text) for stage in stages for row in rows_of(stage.train) for text in row}
    early, late = (set(valid_rows(stage)) for stage in stages)
    assert trained.isdisjoint(text_key(text) for row in early | late for text in row)
    assert len(trained) == 2 * (2300 - len(early | late))
    assert late - set(new) == early & set(second) != set() and late & set(new)


@pytest.fixture(scope="module")
def ancestor(tmp_path_factory):
    """A model, apart from its run, that was trained on `OLD` less the slice that comes with it."""
    folder = tmp_path_factory.mktemp("ancestor")
    recipe = recipe_for(folder, train=table(folder / "old.jsonl", OLD), max_length=100)
    run = seqmill.train(recipe | {"valid.max_examples": 1})
    return shutil.copytree(run.path / "model", folder / "model"), valid_rows(*stages_of(recipe))


OLD = pairs(1150, 1)


def fine_tuning(folder, init, **data):
    return recipe_for(folder, **data) | {"model.init": str(init)}


def test_a_later_run_inherits_the_slice_and_a_small_corpus_spares_one(tmp_path, ancestor):
    model, held_out = ancestor
    new = pairs(40, 2)
    old_file = table(tmp_path / "old.jsonl", OLD)
    (stage,) = stages_of(fine_tuning(tmp_path, model, train=old_file))
    assert valid_rows(stage) == held_out != [] and len(stage.train) == 1150 - len(held_out)

    mixed = table(tmp_path / "mixed.jsonl", OLD + new)
    recipe = fine_tuning(tmp_path, model, train=mixed)
    (stage,) = stages_of(recipe)
    own = set(valid_rows(stage)) - set(held_out)
    assert len(own) == 4 and own < set(new)
    assert set(rows_of(stage.train)) == {*OLD, *new} - own - set(held_out)

    given = table(tmp_path / "v.jsonl", pairs(2, 3))
    (stage,) = stages_of(fine_tuning(tmp_path, model, train=old_file, valid=given))
    assert set(rows_of(stage.train)) == set(OLD) - set(held_out)
    (stage,) = stages_of(fine_tuning(tmp_path, model, train=old_file, hold_out=0))
    assert rows_of(stage.train) == OLD


def test_what_any_ancestor_trained_on_counts_in_no_score(tmp_path, ancestor):
    model, held_out = ancestor
    seen = [(disguised(a), b) for a, b in OLD[:9] if (a, b) not in held_out]
    small, unseen = pairs(10, 2), pairs(2, 3)
    recipe = fine_tuning(tmp_path, model, train=table(tmp_path / "small.jsonl", small))
    child = seqmill.train(recipe)
    (child_slice,) = valid_rows(*stages_of(recipe))
    assert seqmill.load(child.path).evaluate() == pytest.approx(child.metrics, rel=1e-5)

    valid = table(tmp_path / "v.jsonl", seen + small + unseen)
    train = table(tmp_path / "third.jsonl", pairs(5, 4))
    (stage,) = stages_of(fine_tuning(tmp_path, child.path, train=train, valid=valid))
    assert valid_rows(stage) == [child_slice, *unseen]
    alone = table(tmp_path / "alone.jsonl", valid_rows(stage))
    evaluate = seqmill.load(child.path).evaluate
    assert evaluate({"data.valid": valid}) == evaluate({"data.valid": alone})
    with pytest.raises(seqmill.InputError, match="was trained on every pair"):
        evaluate({"data.valid": table(tmp_path / "seen.jsonl", seen)})


def test_a_fine_tuning_run_on_one_short_document_resumes_without_its_origin(tmp_path):
    first = recipe_for(
        tmp_path, "causal_lm", train=write_lines(tmp_path / "a.txt", sentences(9, 1))
    )
    origin = seqmill.train(first, {"out": tmp_path / "origin"}).path
    lines = sentences(60, 2)
    recipe = first | {"data.train": write_lines(tmp_path / "b.txt", lines), "model.init": origin}
    (stage,) = stages_of(recipe)
    held_out = lines_of(valid_rows(stage))
    assert len(held_out) == 6 and sorted(held_out + lines_of(rows_of(stage.train))) == sorted(lines)
    whole = seqmill.train(recipe, {"out": tmp_path / "whole"})
    seqmill.train(recipe, {"train.minutes": 1e-9})
    shutil.rmtree(origin)
    assert seqmill.train(recipe).metrics == whole.metrics != {}
    assert (
        Path(recipe["out"], "model", SEEN).read_bytes()
        == (whole.path / "model" / SEEN).read_bytes()
    )


def test_the_record_is_two_hashes_a_pair_and_damage_is_refused(tmp_path, ancestor):
    model, held_out = ancestor
    trained = [text_key(text) for row in set(OLD) - set(held_out) for text in row]
    assert np.array_equal(SeenRecord.read(model).trained, np.array(sorted(trained), np.uint64))
    content = (model / SEEN).read_bytes()
    for damaged in (b"", content[:-3], content[:99] + bytes(64) + content[163:]):
        (tmp_path / SEEN).write_bytes(damaged)
        with pytest.raises(seqmill.InputError, match="is damaged"):
            SeenRecord.read(tmp_path)


def test_a_rare_label_stays_in_the_score_and_a_long_known_target_does_not(tmp_path, capsys):
    long_target = "Über den Wolken muss die Freiheit wohl grenzenlos sein"
    known = [("первый", "稀有"), ("второй", long_target)]
    recipe = recipe_for(tmp_path) | {"data.train": table(tmp_path / "a.jsonl", pairs(9, 1) + known)}
    model = seqmill.load(seqmill.train(recipe, {"valid.metric": None}).path)
    test = table(tmp_path / "test.jsonl", [("третий", "稀有"), ("четвёртый", long_target)])
    model.evaluate({"data.valid": test})
    assert f"1 pair that the model was trained on, left out of the score: {test}:2" in (
        capsys.readouterr().err
    )


def test_an_answer_to_several_questions_identifies_none_of_them(tmp_path):
    answers = [f"これは{n}番目の、よくある質問への長い回答です。" for n in range(4)]
    train, valid = (list(zip(sentences(n, n), answers * 3, strict=False)) for n in (12, 4))
    files = {
        "train": table(tmp_path / "a.jsonl", train),
        "valid": table(tmp_path / "v.jsonl", valid),
    }
    (stage,) = stages_of(recipe_for(tmp_path, **files))
    assert rows_of(stage.train) == train and len(valid_rows(stage)) == 4


@pytest.mark.parametrize("has_valid", [True, False])
def test_known_sources_may_validate_a_new_target_language(tmp_path, has_valid):
    old = pairs(60, 1)
    recipe = recipe_for(tmp_path, train=table(tmp_path / "a.jsonl", old)) | {"valid.metric": None}
    start = seqmill.train(recipe, {"out": tmp_path / "start"}).path
    new = [(source, target[::-1]) for source, target in old]
    recipe |= {"model.init": str(start), "data.train": table(tmp_path / "b.jsonl", new[20:])}
    if has_valid:
        recipe["data.valid"] = table(tmp_path / "v.jsonl", new[:20])
    (stage,) = stages_of(recipe)
    assert len(valid_rows(stage)) == (20 if has_valid else 4)


def test_a_small_corpus_gives_the_slice_that_is_asked_for(tmp_path):
    recipe = recipe_for(tmp_path, train=table(tmp_path / "a.jsonl", pairs(80, 1)), hold_out=5)
    (stage,) = stages_of(recipe)
    assert (len(stage.train), len(valid_rows(stage))) == (75, 5)

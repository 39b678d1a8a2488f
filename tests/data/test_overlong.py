"""Examples that are longer than `data.max_length`, in training and in validation."""

import pytest
from corpora import (
    TARGET_WORDS,
    pairs,
    recipe_for,
    sentences,
    stages_of,
    table,
)
from support import assert_close, write_lines

import seqmill


def articles(count, seed, length):
    summaries = sentences(count, seed, TARGET_WORDS, 4)
    return list(zip(sentences(count, seed, length=length), summaries, strict=True))


def test_long_articles_are_cut_and_kept_and_targets_keep_their_lines(tmp_path):
    rows = [(a, b.replace(" ", "\n", 1)) for a, b in articles(8, 1, 20) + articles(12, 2, 90)]
    recipe = recipe_for(tmp_path, train=table(tmp_path / "a.jsonl", rows), max_length=48)
    recipe["data.valid"] = table(tmp_path / "v.jsonl", articles(2, 3, 90))
    (stage,) = stages_of(recipe)
    assert stage.train.problems == {"over data.max_length=48, cut to fit": 12}
    model = seqmill.load(seqmill.train(recipe).path)
    tokenizer = model._loaded.task.tokenizer
    for number in (0, 19):
        packed = stage.train.pack(stage.train._rows[[number]].astype(int), None)
        (source,) = tokenizer.encode([rows[number][0]])
        assert packed.source.tokens.tolist() == [*source[:47], tokenizer.eos]
        assert tokenizer.decode(packed.targets.tolist()[:-1]) == rows[number][1]
    assert len(stage.valid[""].examples) == 2
    assert model._loaded.task.stored.sources.cut
    del recipe["data.valid"]
    assert len(stages_of(recipe | {"data.overlong": "drop"})[0].train) == 8


def test_a_translation_is_never_cut_unasked_and_losing_many_is_refused(tmp_path):
    long = list(zip(sentences(8, 5, length=60), sentences(8, 6, TARGET_WORDS, 60), strict=True))
    recipe = recipe_for(
        tmp_path, train=table(tmp_path / "a.jsonl", pairs(40, 1) + long), max_length=40
    )
    assert len(stages_of(recipe)[0].train) == 40
    recipe["data.train"] = table(tmp_path / "b.jsonl", pairs(12, 1) + long)
    with pytest.raises(seqmill.InputError, match=r"lose 8 pairs of 20 over .*b.jsonl:13"):
        stages_of(recipe)
    assert len(stages_of(recipe | {"data.overlong": "drop"})[0].train) == 12
    assert stages_of(recipe | {"data.overlong": "cut"})[0].train.costs[12:].tolist() == [40] * 8


@pytest.mark.parametrize("task", ["seq2seq", "songnet"])
def test_a_long_validation_example_is_scored_whole_or_refused(tmp_path, task):
    texts = sentences(20, 1), sentences(1, 2, length=40)
    if task == "seq2seq":
        files = [table(tmp_path / f"{n}.jsonl", [(x, x[::-1]) for x in texts[n]]) for n in (0, 1)]
    else:
        files = [
            write_lines(tmp_path / f"{n}.txt", [f"a<s2>{x}" for x in texts[n]]) for n in (0, 1)
        ]
    recipe = recipe_for(tmp_path, task, train=files[0], valid=files[1], max_length=32)
    scores = [
        seqmill.train(recipe, {"data.max_length": limit, "out": tmp_path / f"{limit}"}).metrics
        for limit in (32, 500)
    ]
    assert_close(scores[0]["loss"], scores[1]["loss"])
    with pytest.raises(seqmill.InputError, match=r"data.valid has 1 p.* limit of 32 .*1\.\w+:1"):
        stages_of(recipe | {"model.positions": "learned"})


def test_a_poems_markup_is_refused_as_text(tmp_path):
    path = write_lines(tmp_path / "a.txt", [*sentences(5, 1), "李<s1>调<s2>春。</s>秋。"])
    with pytest.raises(seqmill.InputError, match=r"a.txt:6: <s1> is a poem's markup"):
        stages_of(recipe_for(tmp_path, "songnet", train=path, kind="text"))

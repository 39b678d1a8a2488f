"""The `data.*` keys that are refused because they would have no effect."""

import pytest
from corpora import pairs, recipe_for, stages_of, table
from support import TOY_RECIPES, write_pairs

import seqmill


@pytest.mark.parametrize(
    ("task", "key", "value", "reason"),
    [
        ("seq2seq", "hold_out", 50, "beside data.valid"),
        ("seq2seq", "temperature", 5, "on one training corpus"),
        ("seq2seq", "columns.source", "en", "on line files"),
        ("causal_lm", "delimiter", ";", "on line files"),
        ("bert", "vocabulary", "vocab.txt", "without .npz shards"),
    ],
)
def test_a_key_without_effect_is_refused(tmp_path, task, key, value, reason):
    with pytest.raises(seqmill.InputError, match=f"data.{key}=.* has no effect {reason}"):
        stages_of(TOY_RECIPES[task](tmp_path) | {f"data.{key}": value})


def test_a_key_that_any_file_uses_is_taken(tmp_path):
    recipe = recipe_for(tmp_path, valid=table(tmp_path / "v.jsonl", pairs(1, 1)))
    recipe |= write_pairs(tmp_path, "train", pairs(5, 2))
    (stage,) = stages_of(
        recipe | {"data.columns.source": "target", "data.columns.target": "source"}
    )
    assert stage.valid[""].examples.references == [(pairs(1, 1)[0][0],)]

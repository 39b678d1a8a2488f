"""Language tags in a learnt vocabulary, and the hint for a tag that a model lacks."""

import pytest
from support import assert_same_run

import seqmill


def test_a_tag_of_the_whole_run_is_that_of_a_list_of_one_corpus(recipe, tmp_path):
    tags = {"source_tag": "en", "target_tag": "de"}
    run = seqmill.train(recipe, {"data": tags})
    corpus = {side: recipe.pop(f"data.train.{side}") for side in ("source", "target")} | tags
    listed = {"data.train": [corpus], "data": tags, "out": tmp_path / "listed"}
    assert_same_run(run.path, seqmill.train(recipe, listed).path)

    model = seqmill.load(run.path)
    assert model.score(["one"], ["eins"]) == model.score(["one"], ["eins"], target_tag="de")
    for tag, hint in (("es", "its tags are __de__, __en__$"), ("DE-at", r"mean __de__\?$")):
        with pytest.raises(seqmill.InputError, match=hint):
            model.generate(["one"], target_tag=tag)


@pytest.mark.parametrize(("tag", "added"), [("de", ">>de<<"), ("<s>", None)])
def test_a_tag_that_the_vocabulary_has_anyway_is_not_added_twice(recipe, tag, added):
    run = seqmill.train(
        recipe, {"data.target_tag": tag, "tokenizer.add_tags": added, "train.steps": 1}
    )
    with pytest.raises(seqmill.InputError, match=f"tags are {added}$" if added else "has no tags$"):
        seqmill.load(run.path).generate(["one"], target_tag="es")

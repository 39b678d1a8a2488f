import sys

import pytest
from support import snapshot

import seqmill
from seqmill import InputError
from seqmill.tools import demo
from seqmill.tools.demo import edit_distance, read_lexicon


def test_the_demo_learns_on_words_apart_from_those_it_is_judged_on(tmp_path, monkeypatch):
    monkeypatch.setattr(demo, "_HELD_OUT", {"test": 200, "valid": 50})
    monkeypatch.setitem(demo._RECIPE["train"], "steps", 100)
    result = seqmill.demo(str(tmp_path / "demo"))
    assert result.run.step == 100 and result.phoneme_error_rate < 0.7
    assert f"{result.phoneme_error_rate:.1%} phoneme error rate" in str(result)
    train, valid, test = (
        {
            line.split("\t")[0]
            for line in (tmp_path / f"demo/data/{name}.tsv").read_text().splitlines()[1:]
        }
        for name in ("train", "valid", "test")
    )
    assert len(train) > 100_000 and len(test) == 200
    assert not train & test and not train & valid and not valid & test
    assert "cmudict" not in sys.modules


def test_it_leaves_other_peoples_folders_alone(tmp_path):
    (tmp_path / "thesis.tex").write_text("mine")
    with pytest.raises(InputError, match="not the demo's"):
        seqmill.demo(tmp_path)
    assert list(snapshot(tmp_path).values()) == [b"mine"]


def test_the_lexicon_has_variants_and_no_stress_or_comments():
    lexicon = read_lexicon()
    assert lexicon["read"] == ["R EH D", "R IY D"]
    assert lexicon["aalborg"][0] == "AO L B AO R G"


@pytest.mark.parametrize(
    ("a", "b", "edits"), [("kitten", "sitting", 3), ("", "ab", 2), ("a", "a", 0)]
)
def test_edit_distance(a, b, edits):
    assert edit_distance(a, b) == edit_distance(b, a) == edits

import pytest
import yaml

import seqmill
from seqmill import InputError
from seqmill.recipe.parse import parse
from seqmill.recipe.sources import from_arguments, from_file, from_mapping, merged, to_yaml
from seqmill.tasks.seq2seq.recipe import Seq2SeqRecipe

YAML = """\
out: 007
data:
  train: a b.tsv
  columns: {source: no, target: 2}
optim.lr: 1e-3
optim: {warmup: 0.05}
train: {shuffle: false, steps: 10_000, epochs: null}
"""
WORDS = ["out=007", "data.train=a b.tsv", "data.columns.source=no", "data.columns.target=2"]
WORDS += ["optim.lr=1e-3", "optim.warmup=0.05", "train.shuffle=false", "train.steps=10000"]


def read(tmp_path, content):
    (tmp_path / "r.yaml").write_bytes(content)
    return parse(Seq2SeqRecipe, from_file(tmp_path / "r.yaml"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_and_words_give_one_recipe_in_which_text_stays_text(tmp_path, encoding):
    recipe = read(tmp_path, YAML.replace("\n", "\r\n").encode(encoding))
    assert recipe == parse(Seq2SeqRecipe, from_arguments(WORDS))
    assert (recipe.out, recipe.data.columns.source, recipe.optim.lr) == ("007", "no", 0.001)
    assert read(tmp_path, to_yaml(recipe.model_dump()).encode()) == recipe


def test_python_values_are_taken_as_they_come(tmp_path):
    settings = {"out": tmp_path, "data": {"columns.target": 2}, "optim.warmup": 400}
    recipe = parse(Seq2SeqRecipe, from_mapping(settings))
    assert (recipe.out, recipe.data.columns.target) == (str(tmp_path), "2")
    assert recipe.optim.warmup == 400


def test_an_override_replaces_the_other_way_of_naming_a_corpus():
    table, pair = {"data.train": "a.tsv"}, {"data.train.source": "a", "data.train.target": "b"}
    for first, second in ((table, pair), (pair, table), ({"data.train.path": "old.tsv"}, pair)):
        assert parse(Seq2SeqRecipe, merged(first, second)) == parse(Seq2SeqRecipe, second)


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("train.step=5", "unknown key train.step; did you mean train.steps"),
        ("lr=1", "did you mean optim.lr"),
        ("train.lr=1", "did you mean optim.lr"),
        ("data.train.src=a", "did you mean data.train.source"),
        ("trian.epochs=1", "did you mean train.epochs"),
        ("optim=adamw", "optim is a group of keys; set one of them, such as optim.name"),
        ("train.steps=0", "train.steps=0: should be greater than 0"),
        ("train.steps=many", "train.steps=many: should be a valid integer"),
        ("optim.lr=nan", "optim.lr=nan: should be a finite number"),
        ("optim.warmup=1.5", "optim.warmup=1.5: should be a whole number of updates, or a share"),
        ("model.preset=huge", "model.preset=huge: should be 'tiny', 'small'"),
        ("data.encoding=klingon", "data.encoding=klingon: not an encoding"),
        ("data.encoding=rot13", "data.encoding=rot13: not an encoding"),
        ("out=", "out has no value"),
        ("epochs", "expected KEY=VALUE"),
    ],
)
def test_a_bad_setting_is_named(word, message):
    with pytest.raises(InputError, match=message):
        parse(Seq2SeqRecipe, from_arguments([word]))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"seed: 1\nseed: 2\n", "r.yaml:2: .*seed is given twice"),
        (b"train.steps: 1\ntrain: {steps: 2}\n", "train.steps is given twice"),
        (b"train:\n\tsteps: 1\n", "r.yaml:2: not valid YAML"),
        (b"out: !!python/object/apply:os.getcwd []\n", "r.yaml:1: not valid YAML"),
        (b"out: \xe4\n", "not UTF-8"),
        (b"- a\n", "should hold `key: value` lines"),
        (b"data: {cache: [a, b]}\n", "data.cache.*should be a valid string"),
    ],
)
def test_a_bad_file_is_named(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, content)


@pytest.mark.parametrize(
    ("key", "meant"),
    [("data.dev.source", "data.valid.source"), ("optim.learning_rate", "optim.lr")],
)
def test_other_trainers_words_lead_to_the_key_of_that_meaning(recipe, key, meant):
    with pytest.raises(InputError, match=f"did you mean {meant}"):
        seqmill.train(recipe, {key: "1"})


def test_comments_follow_their_values_and_change_none():
    tree = {
        "a": {"lines": "x\n\ny\u2028z", "ü": "#\x85", "list": [1, {"b": 2}], "none": []},
        "b": 1,
    }
    keys = ("a.lines", "a.ü", "a.list", "a.none", "b")
    text = to_yaml(tree, {key: f"on {key}" for key in keys})
    assert yaml.safe_load(text) == tree and text.count("  # on ") == len(keys)
    assert "  list:  # on a.list\n" in text and text.endswith("\nb: 1  # on b\n")


def test_a_tag_changes_nothing_and_cannot_raise(tmp_path):
    tagged = read(tmp_path, b"optim: !!map {lr: !!float 1e-3}\nseed: !!int '7'\nout: !!str 007")
    assert (tagged.optim.lr, tagged.seed, tagged.out) == (0.001, 7, "007")
    with pytest.raises(InputError, match="seed=x: should be a valid integer"):
        read(tmp_path, b"seed: !!int x")
    with pytest.raises(InputError, match=r"r.yaml:2: .*binary"):
        read(tmp_path, b"seed: 1\nout: !!binary x")


@pytest.mark.parametrize(
    ("one", "first"),
    [
        ({"data.train": "a"}, {"path": "a"}),
        ({"data.train": ["a"]}, {"path": "a"}),
        ({"data.train.path": "a", "data.train.corpora": None}, {"path": "a"}),
        ({"data.train.source": "a", "data.train.target": "b"}, {"source": "a", "target": "b"}),
    ],
)
def test_a_numbered_corpus_joins_the_only_one_or_replaces_it(one, first):
    def listed(*corpora):
        return parse(Seq2SeqRecipe, from_mapping({"data.train": list(corpora)}))

    second = {"data.train.2.path": "c", "data.train.1.name": "news"}
    expected = listed(first | {"name": "news"}, {"path": "c"})
    assert parse(Seq2SeqRecipe, merged(one, second)) == expected
    assert parse(Seq2SeqRecipe, one | second) == expected
    assert parse(Seq2SeqRecipe, merged(one, {"data.train.1.path": "c"})) == listed({"path": "c"})


@pytest.mark.parametrize(
    ("key", "hint"),
    [
        ("log.wandb", "log has only every, gradients, tensorboard, trackers, trace"),
        ("checkpoint.best", "checkpoint has only every, keep"),
        ("model.name", "model has only init, "),
        ("wandb.project", "a recipe has only task, out, seed, data, "),
        ("train.batch_size", "did you mean train.batch_examples"),
    ],
)
def test_a_hint_never_names_a_key_of_another_meaning(key, hint):
    with pytest.raises(InputError, match=f"unknown key {key}; {hint}"):
        parse(Seq2SeqRecipe, {key: "1"})


def test_a_tilde_that_names_no_user_is_part_of_a_file_s_name(recipe):
    with pytest.raises(InputError, match=r"~draft\.en"):
        seqmill.train(recipe, {"data.train.source": "~draft.en"})

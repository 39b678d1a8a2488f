"""Lists of corpora, held-out slices and filters, through whole runs."""

import random
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from saving import saved
from support import (
    ENGLISH,
    ONE_UPDATE,
    TOY_RECIPES,
    assert_same_run,
    job_for,
    number_pairs,
    write_lines,
)
from support import rows as logged

import seqmill
from seqmill.data.sampling.mixture import Mixture
from seqmill.data.sampling.mixture_sampler import MixtureSampler
from seqmill.recipe.schema import TrainSection

TEXT_TASKS = ["causal_lm", "bert", "songnet", "elmo", "maskgan"]
PAIR = ["source", "target"]


def with_data(recipe, **splits):
    """Without the recipe's own files."""
    kept = {k: x for k, x in recipe.items() if not k.startswith(("data.train", "data.valid"))}
    return kept | {f"data.{split}": files for split, files in splits.items()}


def table(folder, name, pairs):
    return str(saved(folder / name, "plain.csv", PAIR, pairs))


def with_other_words(files, letter, replacement):
    """Copies of a corpus's files, in which most words are spelt otherwise."""
    copies = {key: Path(path).with_stem(replacement) for key, path in files.items()}
    for key, copy in copies.items():
        copy.write_text(Path(files[key]).read_text("utf-8").replace(letter, replacement), "utf-8")
    return {key: str(copy) for key, copy in copies.items()}


def long_lines(count):
    rng = random.Random(1)
    return [" ".join(rng.choices(ENGLISH, k=12)) + "." for _ in range(count)]


@pytest.mark.parametrize("task", ["seq2seq", *TEXT_TASKS])
def test_the_same_content_gives_the_same_run(task, tmp_path):
    recipe = TOY_RECIPES[task](tmp_path)
    if task == "seq2seq":
        header, rows = PAIR, number_pairs(60, 1)
    else:
        text = Path(recipe["data.train"]).read_text("utf-8").strip()
        header, rows = ["text"], [(x,) for x in text.split("\n" if task == "songnet" else "\n\n")]
    recipe = {key: x for key, x in recipe.items() if not key.startswith("data.valid")}
    recipe["data.hold_out"] = 0
    digests = {job_for(recipe).identity.data["data.train"]}
    for way in ("excel.csv", "a.jsonl.zst", "a.parquet"):
        other = with_data(recipe, train=saved(tmp_path, way, header, rows))
        digests.add(job_for(other).identity.data["data.train"])
    halves = [
        str(saved(tmp_path / f"{n}", "plain.csv", header, x))
        for n, x in enumerate((rows[:9], rows[9:]))
    ]
    digests.add(job_for(with_data(recipe, train=halves)).identity.data["data.train"])
    assert len(digests) == 1


@given(
    counts=st.lists(st.integers(1, 60), min_size=2, max_size=3),
    weights=st.tuples(*[st.integers(1, 9)] * 3),
)
def test_a_mixture_keeps_its_shares_and_its_limit_and_misses_nothing(counts, weights):
    sizes = np.random.default_rng(1).integers(1, 20, sum(counts))
    shares = np.array(weights[: len(counts)]) / sum(weights[: len(counts)])
    sampler = MixtureSampler(
        sizes, sizes, TrainSection(batch_tokens=40), 1, Mixture.of(counts, [*shares])
    )
    owners, seen = np.repeat(np.arange(len(counts)), counts), set()
    slots = np.maximum(1, np.round(shares * len(sizes)))
    for epoch in range(int(np.ceil(counts / slots).max())):
        batches = [
            sampler.batch(epoch * sampler.batches_per_epoch + n)
            for n in range(sampler.batches_per_epoch)
        ]
        assert max(sizes[ids].sum() for ids in batches) <= 40
        ids = np.concatenate(batches)
        assert (np.bincount(owners[ids]) == slots).all()
        seen |= {*ids.tolist()}
    assert len(seen) == len(sizes)


def test_weights_and_temperature_set_the_shares_and_tokenise_nothing_again(
    recipe, tmp_path, capsys
):
    small, large = (table(tmp_path, f"{n}", number_pairs(n, n)) for n in (100, 10_000))

    def share(*weights, **more):
        train = [{"path": x, "weight": w} for x, w in zip((small, large), weights, strict=True)]
        stage_run = job_for(
            with_data(recipe, train=train) | {"data.hold_out": 0} | more
        ).stages.stage_runs[0]
        return (
            np.concatenate(
                [*map(stage_run.sampler.batch, range(stage_run.sampler.batches_per_epoch))]
            )
            < 100
        ).mean()

    assert share(1, 1) == 0.5 and "Tokenising" in capsys.readouterr().err
    # A share is rounded to whole examples, of which the smallest share here has about 900.
    assert share(1, 3) == pytest.approx(0.25, rel=1e-3)
    assert share(None, None) == 100 / 10_100
    assert share(None, None, **{"data.temperature": 2}) == pytest.approx(1 / 11, rel=1e-3)
    assert "Tokenising" not in capsys.readouterr().err


@pytest.mark.parametrize("task", TEXT_TASKS)
def test_every_task_keeps_to_its_weights(task, tmp_path):
    recipe = TOY_RECIPES[task](tmp_path)
    train = [{"path": recipe[f"data.{x}"], "weight": w} for x, w in (("train", 1), ("valid", 3))]
    stage_run = job_for(with_data(recipe, train=train)).stages.stage_runs[0]
    drawn = np.concatenate(
        [*map(stage_run.sampler.batch, range(stage_run.sampler.batches_per_epoch))]
    )
    assert (drawn >= stage_run.train.by_corpus()["2"].start).sum() == round(
        0.75 * len(stage_run.train)
    )


def test_a_last_stage_that_spares_no_slice_still_gives_the_model(recipe, tmp_path):
    large = table(tmp_path, "large", [(line, "eins") for line in long_lines(2000)])
    stages = [{"steps": 1}, {"steps": 2, "data": table(tmp_path, "small", number_pairs(9, 1))}]
    sizes = {"stages": stages, "train.steps": 3, "valid.max_examples": 2}
    run = seqmill.train(with_data(recipe, train=large) | sizes)
    assert [row["step"] for row in logged(run.path, "valid")] == [1] and not run.metrics
    last, kept = (run.path / x / "model.safetensors" for x in ("checkpoints/step-3", "model"))
    assert kept.read_bytes() == last.read_bytes()


@pytest.mark.parametrize("task", ["mask_predict", *TEXT_TASKS])
def test_every_task_takes_lists_and_resumes(task, tmp_path):
    recipe = TOY_RECIPES[task](tmp_path) | {"train.steps": 2}
    train, valid = (
        {
            k.partition(f"data.{split}")[2][1:] or "path": x
            for k, x in recipe.items()
            if f"data.{split}" in k
        }
        for split in ("train", "valid")
    )
    sets = [valid | {"name": "a"}, with_other_words(valid, "e", "é") | {"name": "b"}]
    corpora = [train | {"weight": 1}, with_other_words(valid, "n", "ñ") | {"weight": 5}]
    recipe = with_data(recipe, train=corpora, valid=sets)
    whole = seqmill.train(recipe, {"out": tmp_path / "whole"})
    assert whole.metrics["loss"] == pytest.approx(
        (whole.metrics["a/loss"] + whole.metrics["b/loss"]) / 2
    )
    stopped = seqmill.train(recipe, ONE_UPDATE)
    assert_same_run(
        seqmill.train(stopped.path / "recipe.yaml", {"train.minutes": None}).path, whole.path
    )
    model = seqmill.load(whole.path)
    assert model.evaluate() == pytest.approx(whole.metrics, rel=1e-5)
    alone = model.evaluate({"data.valid": valid})
    assert alone["loss"] == pytest.approx(whole.metrics["a/loss"], rel=1e-5)
    with pytest.raises(seqmill.InputError, match="has changed"):
        seqmill.train(recipe, {"data.train.1.weight": 2, "data.train.2.weight": 1})


def test_one_model_writes_the_language_that_its_tag_asks_for(recipe, tmp_path, cli):
    import transformers

    def corpora(folder, pairs):
        rows = [(source, target, source) for source, target in pairs]
        path = saved(tmp_path / folder, "a.parquet", ["source", "german", "english"], rows)
        return [
            {"name": tag, "path": path, "columns": {"target": column}, "target_tag": tag}
            for tag, column in (("de", "german"), ("en", "english"))
        ]

    train = corpora("train", number_pairs(1500, 1, longest=3))
    valid = corpora("valid", [x for x in number_pairs(90, 2, longest=3) if x[0].count(" ") == 2])
    sizes = {"model.width": 48, "model.dropout": 0, "train.steps": 150, "train.batch_tokens": 300}
    sizes |= {"valid.max_examples": 30, "log.every": 50, "valid.every": 150}
    run = seqmill.train(with_data(recipe, train=train, valid=valid) | sizes)
    assert min(run.metrics["de/chrf"], run.metrics["en/chrf"]) > 85
    model = seqmill.load(run.path)
    assert [model.generate(["two one"], target_tag=x) for x in ("de", "en")] == [
        ["zwei eins"],
        ["two one"],
    ]
    for options, message in (
        ({}, "--target-tag: one of de, en"),
        ({"target_tag": "fr"}, "no tag fr"),
    ):
        with pytest.raises(seqmill.InputError, match=message):
            model.generate(["two"], **options)
    words = ["export", run.path, "--to", "transformers", "--out", out := tmp_path / "export"]
    assert "--target-tag" in cli(*words).err and cli(*words, "--target-tag", "de").status == 0
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    stock = transformers.AutoModelForSeq2SeqLM.from_pretrained(out)
    for tag, wanted in (("__de__", "zwei eins"), ("__en__", "two one")):
        forced = tokenizer.convert_tokens_to_ids(tag)
        ids = stock.generate(
            **tokenizer("two one", return_tensors="pt"), forced_bos_token_id=forced
        )
        assert tokenizer.decode(ids[0], skip_special_tokens=True) == wanted


@pytest.mark.parametrize("task", ["seq2seq", *TEXT_TASKS])
def test_without_validation_data_a_slice_is_held_out(task, tmp_path):
    recipe, lines = TOY_RECIPES[task](tmp_path), long_lines(2000)
    rows = [(line, "eins") for line in lines + lines[:500]]
    path = saved(tmp_path, "plain.csv", PAIR if task == "seq2seq" else ["text", "other"], rows)
    recipe = with_data(recipe, train=path) | {"train.steps": 1, "data.max_length": 40}
    recipe |= {"valid.max_examples": 40}
    stage_run = job_for(recipe).stages.stage_runs[0]
    train, held = (
        {row.cells[0] for row in x.store.corpus} - {""}
        for x in (stage_run.train, stage_run.valid[""].examples)
    )
    assert train.isdisjoint(held) and train | held == set(lines) and 20 < len(held) <= 50
    run = seqmill.train(recipe)
    assert seqmill.load(run.path).evaluate() == pytest.approx(run.metrics, rel=1e-5)
    assert not job_for(recipe | {"data.hold_out": 0}).stages.stage_runs[0].valid


def test_no_other_corpus_trains_on_a_slice_even_backwards(recipe, tmp_path):
    pairs = [(line, line.upper()) for line in long_lines(1200)]
    each = {"whole": pairs, "part": pairs[:400], "backwards": [pair[::-1] for pair in pairs]}
    stage_run = job_for(
        with_data(recipe, train=[table(tmp_path, *x) for x in each.items()])
    ).stages.stage_runs[0]
    held = {frozenset(row.cells) for own, _ in stage_run.valid.values() for row in own.store.corpus}
    trained = {frozenset(row.cells) for row in stage_run.train.store.corpus}
    assert (
        [*stage_run.valid] == ["1", "2", "3"]
        and held.isdisjoint(trained)
        and len(held | trained) == 1200
    )


def test_one_long_document_spares_passages(tmp_path):
    path = write_lines(tmp_path / "book.txt", long_lines(6000))
    stage_run = job_for(with_data(TOY_RECIPES["bert"](tmp_path), train=path)).stages.stage_runs[0]
    assert len([row for row in stage_run.valid[""].examples.store.corpus if row.cells[0]]) == 64


def test_filters_leave_out_and_name_what_they_should(recipe, tmp_path, capsys):
    pairs = [
        ("one", "eins"),
        ("one", "ein"),
        ("one", "eins"),
        ("two", "zwei " * 30),
        ("six " * 9, "a"),
    ]
    recipe = with_data(recipe, train=table(tmp_path, "a", pairs))
    train = job_for(recipe | {"data.deduplicate": True, "data.max_ratio": 4}).stages.examples
    assert [train.where(n)[-1] for n in range(len(train))] == ["2", "3"]
    said = capsys.readouterr().err
    assert "1 duplicate, left out" in said and "2 pairs over data.max_ratio=4, left out" in said
    assert len(job_for(recipe).stages.examples) == 5


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("1=A 2=A 1.weight=2", "data.train.2.weight is missing"),
        ("1=A 3=A", "numbered 1, 2, 3"),
        ("1=A 1.wieght=2", "unknown key data.train.1.wieght"),
        ("1=A 1.weight=much", "data.train.1.weight=much"),
        ("1=A 2.name=b", "data.train.2 needs a path, or source and target"),
        ("1=A 2=A 1.name=2", "two corpora called 2"),
        ("1=A 1.name=../b", "letters, digits"),
        ("1=A 2=A 1.target_tag=de", "every corpus needs a target_tag"),
        ("1=A 1.columns.text=a", "data.train.1.columns.text is no key"),
    ],
)
def test_a_list_that_makes_no_sense_is_refused(cli, tmp_path, words, message):
    path = table(tmp_path, "a", number_pairs(9, 1))
    words = [f"data.train.{word}".replace("=A", f"={path}") for word in words.split()]
    result = cli("train", "task=seq2seq", f"out={tmp_path}/run", *words)
    assert result.status == 2 and message in result.err

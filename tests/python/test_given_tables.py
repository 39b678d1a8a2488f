"""Tables from Python, against the files that hold the same rows."""

import json
import shutil
import tempfile
from collections import namedtuple
from datetime import date
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import (
    ONE_UPDATE,
    TOY_RECIPES,
    assert_same_run,
    number_pairs,
    snapshot,
    unseen_pairs,
    write_lines,
)

import seqmill
from seqmill import InputError
from seqmill.data.corpus import expand_glob
from seqmill.data.from_python import with_tables
from seqmill.data.tables.any_kind import read_every_row
from seqmill.data.tables.columns import ReadOptions

PAIR = {"source": "source", "target": "target"}
PAIRS = number_pairs(60, 1)
SPLITS = {"train": PAIRS, "valid": unseen_pairs(7, 2, PAIRS)}
Pair = namedtuple("Pair", "target source")


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    """The folder of temporary files, which every call must leave empty."""
    (folder := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    yield folder
    assert not list(folder.iterdir())


def without_files(recipe):
    names = ("data.train", "data.valid", "data.queries", "data.docs", "data.qrels")
    return {key: value for key, value in recipe.items() if not key.startswith(names)}


def cells_of(table, columns=PAIR):
    with with_tables({}, {"train": table}) as settings:
        (path,) = expand_glob("data.train", settings["data.train.path"])
        return [cells for _, cells in read_every_row(path, columns, ReadOptions())]


def as_columns(pairs):
    return dict(zip(PAIR, map(list, zip(*pairs, strict=True)), strict=True))


def as_rows(pairs):
    return [dict(zip(PAIR, pair, strict=True)) for pair in pairs]


FORMS = {
    "columns": as_columns,
    "rows": as_rows,
    "tuples": list,
    "named tuples": lambda pairs: [Pair(target, source) for source, target in pairs],
    "a generator": lambda pairs: iter(as_rows(pairs)),
    "an array": lambda pairs: np.array(pairs, object),
    "pandas": lambda pairs: pd.DataFrame(as_columns(pairs), range(len(pairs), 0, -1)),
    "pandas of tuples": pd.DataFrame,
    "a named index": lambda pairs: pd.DataFrame(as_columns(pairs)).set_index("source"),
    "nullable pandas": lambda pairs: pd.DataFrame(as_columns(pairs), dtype="string"),
    "series": lambda pairs: dict(pd.DataFrame(as_columns(pairs)).items()),
    "arrow": lambda pairs: pa.table(as_columns(pairs)),
    "arrow's columns": lambda pairs: {k: pa.array(x) for k, x in as_columns(pairs).items()},
}
CELLS = st.none() | st.text() | st.sampled_from(["a\nb", "a\r\n", "\ufeffa", '"', "NaN", "\0"])


@given(st.lists(st.tuples(st.text(min_size=1), CELLS), min_size=1, max_size=4), st.data())
def test_every_form_of_a_table_keeps_its_texts(pairs, draws):
    form = FORMS[draws.draw(st.sampled_from(list(FORMS)))]
    assert cells_of(form(pairs)) == [(source, target or "") for source, target in pairs]


@pytest.mark.parametrize("form", FORMS)
def test_every_form_keeps_the_order_of_many_rows(form):
    pairs = [(f"s{n}", f"t\n{n}" if n % 7 else None) for n in range(1100)]
    assert cells_of(FORMS[form](pairs)) == [(source, target or "") for source, target in pairs]


@pytest.mark.parametrize(
    "column", [[1, None, 2**40], [0.5, float("nan"), 3.0], [True, None], [date(2020, 1, 2), None]]
)
def test_other_values_read_as_they_do_from_parquet(column, tmp_path):
    columns = {"source": ["text"] * len(column), "target": column}
    pq.write_table(pa.table(columns), tmp_path / "table.parquet")
    expected = [x for _, x in read_every_row(tmp_path / "table.parquet", PAIR, ReadOptions())]
    frame = pd.DataFrame(columns)
    for table in (columns, pa.table(columns), frame, frame.convert_dtypes()):
        assert cells_of(table) == expected


@pytest.mark.parametrize("kind", [None, "numpy", "pandas", "arrow"])
def test_a_datasets_table_is_read_as_it_shows_itself(kind):
    import datasets  # It takes a second, which only one of xdist's workers need spend.

    table = datasets.Dataset.from_dict({"translation": as_rows(PAIRS), "n": range(len(PAIRS))})
    table = table.shuffle(seed=1).select(range(5, 45)).filter(lambda row: row["n"] % 3)
    columns = {"source": "translation.source", "target": "translation.target"}
    expected = [PAIRS[row["n"]] for row in table]
    assert cells_of(table.with_format(kind), columns) == expected != PAIRS[: len(expected)]
    assert cells_of(table["translation"]) == expected
    shouting = table.with_transform(lambda rows: {"text": [f"{n}!" for n in rows["n"]]})
    assert cells_of(shouting, {"text": "text"}) == [(f"{row['n']}!",) for row in table]


def tables_of(recipe):
    """The content of a toy recipe's files, as a user might hold it."""
    lines = {
        key.removeprefix("data."): Path(path).read_text("utf-8").splitlines()
        for key, path in recipe.items()
        if key not in without_files(recipe)
    }
    if recipe["task"] == "rerank":
        run = ["qid", "q0", "docno", "rank", "score", "tag"]
        return {
            "queries": [tuple(line.split("\t")) for line in lines["queries"]],
            "docs": pd.DataFrame([x.split("\t") for x in lines["docs"]], columns=["id", "text"]),
            "qrels": [(q, d, int(grade)) for q, _, d, grade in map(str.split, lines["qrels"])],
            "train": pd.DataFrame(map(str.split, lines["train"]), columns=run),
            "valid": list(map(str.split, lines["valid"])),
        }
    if "train.source" in lines:
        return {x: {side: lines[f"{x}.{side}"] for side in PAIR} for x in SPLITS}
    if recipe["task"] == "songnet":
        return lines
    return {split: "\n".join(lines[split]).strip().split("\n\n") for split in SPLITS}


@pytest.mark.parametrize(
    "task", ["seq2seq", "causal_lm", "bert", "rerank", "songnet", "elmo", "maskgan"]
)
def test_tables_give_the_run_that_files_do(task, tmp_path):
    recipe = TOY_RECIPES[task](tmp_path) | {"train.steps": 1}
    from_files = seqmill.train(recipe)
    settings = without_files(recipe) | {"out": tmp_path / "given"}
    assert_same_run(seqmill.train(settings, data=tables_of(recipe)).path, from_files.path)


def test_a_list_of_corpora_may_mix_tables_and_files_however_those_are_read(recipe, tmp_path):
    recipe = without_files(recipe) | {"train.steps": 2, "data.temperature": 2}
    recipe |= {"data.format": "tsv", "data.encoding": "utf-16-le"}
    for number, pairs in ((1, PAIRS[:20]), (2, PAIRS[20:])):
        text = "\n".join(map("\t".join, [PAIR, *pairs]))
        (tmp_path / f"{number}.txt").write_text(text, "utf-16-le")
        recipe[f"data.train.{number}.path"] = tmp_path / f"{number}.txt"
    mixed = seqmill.train(recipe, {"out": tmp_path / "mixed"}, data={"train.2": PAIRS[20:]})
    assert_same_run(mixed.path, seqmill.train(recipe).path)
    assert seqmill.train(mixed.path / "recipe.yaml") == mixed


def test_a_run_resumes_on_the_same_rows_and_refuses_others(recipe, unbroken, tmp_path, cli):
    out = seqmill.train(recipe, ONE_UPDATE, data=SPLITS).path
    before = snapshot(out / "tables")
    for split in SPLITS:
        with pytest.raises(InputError, match=f"data.{split} has changed"):
            seqmill.train(recipe, data=SPLITS | {split: [*SPLITS[split][1:], ("a", "b")]})
    assert snapshot(out / "tables") == before
    frames = {split: FORMS["pandas"](pairs).assign(more=1) for split, pairs in SPLITS.items()}
    assert seqmill.train(recipe, ONE_UPDATE, data=frames).step == 2
    # The run has kept its tables, so it needs the program no longer, even if it moves.
    moved = Path(shutil.move(out, tmp_path / "moved"))
    assert cli("train", moved / "recipe.yaml", "train.minutes=null").status == 0
    assert_same_run(moved, unbroken())
    assert json.loads(cli("evaluate", moved).out) == seqmill.evaluate(unbroken())
    assert seqmill.average(moved, out=tmp_path / "mean").metrics


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ([*as_rows(PAIRS[:3]), {"source": "a"}], "data['train'] row 3: has no column 'target'"),
        ([("a", "b"), ("a", b"b")], "data['train'] row 1: 'target' must be text, not bytes"),
        ([("a", "\ud800")], "data['train'] row 0: 'target' holds half a surrogate pair"),
        ([("a", "b", "c")], "data['train'] row 0: has no column 'source' or 'target', only '1'"),
        ([("a", "b"), {"a"}], "data['train'] row 1: should be a dictionary, a tuple or a text"),
        (
            pd.DataFrame({"source": ["a", "b"], "target": ["c", {"de": "d"}]}, ["x", "y"]),
            "data['train'] row 1 (index 'y'): 'target' must be text, not dict of 'de'",
        ),
        ({"source": ["a"], "target": []}, "its column 'source' has 1 row but 'target' has 0"),
        ({"source": "a", "target": "b"}, "its column 'source' should be a list, not str"),
        (
            {"source": pd.Series(["a", "b"]), "target": pd.Series(["c", "d"])[::-1]},
            "have one index in two orders",
        ),
        (pd.DataFrame([["a", "b"]], columns=["source"] * 2), "has 2 columns called 'source'"),
        ({"train": pa.table(as_columns(PAIRS))}, "holds several tables; pass one"),
        (pd.DataFrame(columns=list(PAIR)), "data['train'] has no rows"),
        (set(PAIRS), "or datasets table, not set"),
        ("train.tsv", "name a file in the recipe, as data.train"),
        (SPLITS["valid"], "every pair of data['train'] is validation data too"),
    ],
    ids=lambda value: value[-30:] if isinstance(value, str) else "",
)
def test_an_error_names_the_table_and_the_row(recipe, table, message):
    with pytest.raises(InputError) as raised:
        seqmill.train(recipe, data=SPLITS | {"train": table})
    assert message in str(raised.value) and not Path(recipe["out"]).exists()


def test_what_is_no_split_is_refused(recipe):
    with pytest.raises(InputError, match="data has the key 'validation'"):
        seqmill.train(recipe, data={"train": PAIRS, "validation": PAIRS})
    with pytest.raises(InputError, match="data should be a dictionary of splits"):
        seqmill.train(recipe, data=PAIRS)


def test_the_errors_of_retrieval_name_the_row(tmp_path):
    recipe = TOY_RECIPES["rerank"](tmp_path)
    for key, rows in (
        ("qrels", [("q1", "d", 1), ("q1", "d", 0)]),
        ("docs", [("a", "b"), ("c d", "e")]),
    ):
        with pytest.raises(InputError, match=rf"^data\['{key}'\] row 1: the "):
            seqmill.train(recipe, data={key: rows})


def test_notes_name_the_row_and_no_temporary_file(recipe, scratch, capsys, monkeypatch):
    monkeypatch.setattr("seqmill.tools.check.command._MOST_UPDATES", 2)
    frame = pd.DataFrame([("one", None), *PAIRS], range(100, 161), list(PAIR))
    frame["image"] = object()
    where = "data['train'] row 0 (index 100)"
    checked = seqmill.check(recipe, data={"train": frame})
    assert any("repeat" in x and "data['train'] row" in x for x in checked.problems)
    run = seqmill.train(recipe, {"train.steps": 1}, data={"train": frame})
    said = capsys.readouterr().err
    assert said.count(f"with an empty side, left out: {where}") == 2
    files = ("report.html", "recipe.yaml", "statistics.json")
    for text in (said, repr(checked), *((run.path / name).read_text("utf-8") for name in files)):
        assert str(scratch) not in text


def test_a_sweep_takes_tables_and_is_given_more_values(recipe, tmp_path, monkeypatch):
    monkeypatch.setattr("seqmill.tools.sweep.processes.can_start_processes", lambda _: False)
    recipe["train.steps"] = 2
    from_files = seqmill.train(recipe, {"seed": 2})
    recipe = without_files(recipe) | {"out": tmp_path / "sweep"}
    for seeds in ([1], [1, 2]):
        swept = seqmill.sweep(recipe, vary={"seed": seeds}, data=SPLITS)
    assert_same_run(swept.runs[1], from_files.path)
    assert len(swept.rows) == 1 and "data.train" not in repr(swept)
    with pytest.raises(InputError, match=r"data\.train has changed"):
        seqmill.sweep(recipe, vary={"seed": [3]}, data=SPLITS | {"train": PAIRS[1:]})


def test_a_shorter_run_and_its_mean_are_scored_on_the_runs_tables(recipe, tmp_path):
    recipe = without_files(recipe)
    shorter = seqmill.train(recipe, {"train.steps": 4}, data=SPLITS)
    seqmill.train(recipe, {"train.steps": 5}, data=SPLITS)
    aside = shorter.path / "shorter/steps-4"
    assert seqmill.evaluate(aside) == pytest.approx(shorter.metrics)
    for number, model in enumerate(("model", "checkpoints/step-4")):
        mean = seqmill.average(shorter.path, aside / model, out=tmp_path / f"mean-{number}")
        assert mean.metrics.keys() == shorter.metrics.keys()


def test_evaluating_on_a_table_is_evaluating_on_its_file(trained, tmp_path):
    pairs = unseen_pairs(5, 9, number_pairs(3000, 1))
    file = write_lines(tmp_path / "test.tsv", map("\t".join, [PAIR, *pairs]))
    metrics = seqmill.evaluate(trained["out"], data={"valid": pd.DataFrame(as_rows(pairs))})
    assert metrics == seqmill.load(trained["out"]).evaluate({"data.valid": file})
    assert metrics != seqmill.evaluate(trained["out"])

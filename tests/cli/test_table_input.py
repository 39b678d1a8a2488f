"""`generate`, `score` and `embed` give for a table what they give for the lines taken from it."""

import datetime
import io
import json
import math
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from saving import delimited, saved
from support import newest_checkpoint, number_pairs, toy_recipe, write_lines

import seqmill
from seqmill.cli.formats import json_line

STORED = Path(__file__).parents[1] / "stored"
PAIRS = [*number_pairs(4, 7), ("", "leer"), ('one, "two"', "")]
HEADER = ["id", "target", "source"]
ROWS = [(f"n{n}", target, source) for n, (source, target) in enumerate(PAIRS)]


def json_rows(path, rows):
    return write_lines(path, map(json.dumps, rows))


def records(result):
    assert result.status == 0, result.err
    return [json.loads(line) for line in result.out.splitlines()]


def scores(result):
    """The lines of a summary that give metrics."""
    assert result.status == 0, result.err
    lines = re.findall(r"^(?:BLEU|chrF|ROUGE|Means).*", result.err, re.MULTILINE)
    assert lines
    return lines


@pytest.fixture
def pipe(monkeypatch):
    def pipe(content):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(content))))

    return pipe


@pytest.fixture
def generate(trained, cli):
    return lambda *options: cli("generate", trained["out"], "--beam", 1, *options)


@pytest.fixture
def lines(tmp_path):
    sides = zip(("sources", "targets"), zip(*PAIRS, strict=True), strict=True)
    sources, targets = (write_lines(tmp_path / name, texts) for name, texts in sides)
    return ["--input", sources, "--reference", targets]


def test_a_table_gives_the_outputs_and_scores_of_its_lines(generate, lines, tmp_path):
    expected = generate(*lines, "--format", "fairseq")
    for way in ("excel.csv", "from r.tsv", "upper.jsonl.xz", "a.parquet", "a.xlsx"):
        table = saved(tmp_path, way, HEADER, ROWS)
        result = generate("--input", table, "--reference", table, "--format", "fairseq")
        assert (result.out, scores(result)) == (expected.out, scores(expected)), way


def test_tables_lines_and_pipes_pair_with_one_another(generate, lines, tmp_path, pipe):
    table = saved(tmp_path, "plain.csv", HEADER, ROWS)
    renamed = saved(tmp_path, "a.parquet", ["id", "de", "en"], ROWS)
    expected = generate(*lines)
    pipe(renamed.with_name("plain.csv").read_bytes())
    for options in (
        ["--input", table, *lines[2:]],
        [*lines[:2], "--reference", table],
        ["--input", renamed, "--column", "en", "--reference-column", "de"],
        ["--input-format", "csv", "--reference-column", "target"],
    ):
        result = generate(*options)
        assert (result.out, scores(result)) == (expected.out, scores(expected))
    shards = [generate("--input", table, "--shard", f"{n}/2").out.splitlines() for n in (1, 2)]
    assert shards == [expected.out.splitlines()[start::2] for start in (0, 1)]


def test_score_reads_a_table_and_keeps_its_other_fields(trained, cli, lines, tmp_path):
    table = saved(tmp_path, "plain.csv", ["score", "target", "source"], ROWS)
    expected = records(cli("score", trained["out"], *lines))
    found = records(cli("score", trained["out"], "--input", table, "--reference", table))
    for record, plain, (name, target, _) in zip(found, expected, ROWS, strict=True):
        kept = {"input_score": name, "target": target, "line": plain["line"] + 1}
        assert record == plain | kept


def test_json_lines_keep_values_as_they_were_typed(generate, tmp_path):
    row = {"source": "one", "n": 2**70, "x": 0.5, "meta": {"tags": [None, True, "\ud83d"]}}
    table = json_rows(tmp_path / "a.jsonl", [row | {"error": "mine"}])
    (record,) = records(generate("--input", table, "--format", "jsonl"))
    assert record.items() >= (row | {"input_error": "mine"}).items() and "error" not in record

    columns = {"source": ["one"], "day": [datetime.date(2024, 2, 1)], "x": [math.nan]}
    pq.write_table(pa.table(columns), table := tmp_path / "a.parquet")
    (record,) = records(generate("--input", table, "--format", "jsonl"))
    assert (record["day"], record["x"]) == ("2024-02-01", None)


NAMES = st.sampled_from(["line", "input_line", "input_input_line", "source", "error", "id"])


@given(st.lists(NAMES, unique=True))
def test_no_clash_of_names_loses_a_field_or_a_result(names):
    result = {"line": 1, "source": "ours"}
    fields = {name: f"their {name}" for name in names}
    written = json.loads(json_line(result, fields))
    assert written.items() >= result.items() and "error" not in written
    assert sorted(map(str, written.values())) == sorted(["1", "ours", *fields.values()])


def test_an_error_names_the_line_of_the_table(generate, tmp_path):
    rows = [
        ["A title"],
        ["source", "note"],
        ["one", "two\nlines"],
        ["six " * 5000, ""],
        ["two", ""],
    ]
    (table := tmp_path / "a.csv").write_text(delimited(rows), newline="")
    result = generate("--input", table, "--no-split")
    assert result.status == 2 and f"{table}:5: the source has" in result.err
    assert [bool(line) for line in result.out.splitlines()] == [True, False, True]


@pytest.mark.parametrize(
    ("content", "kind"),
    [
        ('{"source": "one"}\n', "json"),
        ('[\n  {\n    "a": "one"\n  }\n]\n', "json"),
        ("Our data\n\nmy id;Source\n1;one\n", "csv"),
        ('// exported\n{"a": "one"}\n', "json"),
        ("id, source\n1, one\n", "csv"),
        (",sentence,label\n0,one,a\n", "csv"),
        ("one two\teins zwei\nsix\tsechs\n", "tsv"),
    ],
)
def test_a_table_is_never_taken_for_lines_of_text(generate, tmp_path, pipe, content, kind):
    (text := tmp_path / "a.txt").write_text(content)
    plain = write_lines(tmp_path / "plain", ["one"] * content.count("\n"))
    pipe(content.encode())
    for options in ([], ["--input", text], ["--input", plain, "--reference", text]):
        result = generate(*options)
        assert (result.status, result.out) == (2, "") and f"--input-format {kind}" in result.err
    as_text = generate("--input", text, "--input-format", "text")
    assert as_text.status == 0 and as_text.out.count("\n") == content.count("\n")


def test_text_that_only_has_a_tables_characters_is_text(generate, pipe):
    for content in (
        "{name} has {count}\n",
        "[one] two\n",
        "Source, and two, six\nsix, one, two\n",
        "source\ntarget\n",
        "\tone\n\ttwo\n",
        "one\ttwo\nsix\n",
        "1,000\n2,000\n",
        "你好,世界\n再见,世界\n",
    ):
        pipe(content.encode())
        result = generate("--max-length", 2)
        assert result.status == 0 and result.out.count("\n") == content.count("\n"), content


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--input a.csv --column nope", "a.csv:1: has no column 'nope', .*--column"),
        ("--input a.csv --reference-column nope", "has no column 'nope', .*--reference-column"),
        ("--input a.csv --reference-column source", "references would be the inputs themselves"),
        ("--input a.csv --reference two", "a.csv has 1 row but two has 2 lines"),
        ("--input header.csv", "header.csv has no rows"),
        ("--input late.jsonl", "late.jsonl:2: not valid JSON"),
        ("--input two --column source", "--column is for a table"),
        ("--input two --reference two --reference-column a", "--reference-column is for a table"),
        ("--input two --delimiter ;", "--delimiter is for a table"),
        ("--input a.csv --delimiter ab", "--delimiter should be one character"),
        ("--input-format parquet", "stdin is a pipe"),
    ],
)
def test_a_bad_table_is_refused_before_any_output(
    generate, tmp_path, monkeypatch, options, message
):
    monkeypatch.chdir(tmp_path)
    write_lines(Path("a.csv"), ["source,target", "one,eins"])
    write_lines(Path("header.csv"), ["source,target"])
    write_lines(Path("late.jsonl"), ['{"source": "one"}', '{"source": '])
    write_lines(Path("two"), ["one", "two"])
    result = generate(*options.split())
    assert (result.status, result.out) == (2, "")
    assert re.fullmatch(f"error: .*{message}.*\n", result.err)


def table_recipe(folder, data):
    recipe = {key: x for key, x in toy_recipe(folder).items() if not key.startswith("data.")}
    return recipe | {"train.steps": 1, "data": data}


def forget_layouts(run):
    """Make a run's best model what an earlier release stored."""
    config = json.loads((run / "model/config.json").read_text())
    del config["tables"]
    (run / "model/config.json").write_text(json.dumps(config))


def sources_and_references(cli, model, table, *options):
    result = cli("score", model, "--input", table, "--reference", table, *options)
    return [(record["source"], record["reference"]) for record in records(result)]


def test_every_form_of_a_model_reads_tables_as_its_run_did(cli, tmp_path):
    def write(name, pairs):
        rows = [f'"{a}:{b}:so' for a, b in pairs]
        return str(write_lines(tmp_path / name, ["title:label:body", *rows]))

    data = {"train": write("train.csv", number_pairs(30, 1)), "delimiter": ":", "quoted": False}
    data["columns"] = {"source": "title,body", "target": "label"}
    run = seqmill.train(table_recipe(tmp_path, data)).path
    assert cli("average", run, "--last", 1, "--out", tmp_path / "mean").status == 0
    models = [run, newest_checkpoint(run), tmp_path / "mean"]
    models.append(shutil.copytree(run / "model", tmp_path / "elsewhere/far/copy"))
    forget_layouts(run)
    test = write("test.csv", [("one", "eins")])
    other_format = json_rows(
        tmp_path / "a.jsonl", [{"title": '"one', "body": "so", "label": "eins"}]
    )
    for model in models:
        assert sources_and_references(cli, model, test) == [('"one so', "eins")]
    assert sources_and_references(cli, run, other_format) == [('"one so', "eins")]


def test_a_tag_chooses_among_the_columns_of_several_corpora(cli, tmp_path):
    rows = [{"translation": {"en": a, "de": b}} for a, b in number_pairs(30, 1)]
    table = str(json_rows(tmp_path / "a.jsonl", rows))
    corpora = [
        {
            "path": table,
            "columns": {"source": f"translation.{source}", "target": f"translation.{target}"},
            "target_tag": target,
        }
        for source, target in (("en", "de"), ("de", "en"))
    ]
    run = seqmill.train(table_recipe(tmp_path, {"train": corpora})).path
    english, german = rows[0]["translation"].values()
    assert sources_and_references(cli, run, table, "--target-tag", "de")[0] == (english, german)
    assert sources_and_references(cli, run, table, "--target-tag", "en")[0] == (german, english)
    result = cli("generate", run, "--input", table)
    assert result.status == 2 and "'translation.de' compete" in result.err


@pytest.mark.parametrize(
    ("task", "command"),
    [
        ("causal_lm", "generate"),
        ("causal_lm", "score"),
        ("bert", "generate"),
        ("bert", "embed"),
        ("elmo", "embed"),
        ("rerank", "embed"),
        ("maskgan", "generate"),
        ("songnet", "generate"),
        ("songnet", "score"),
        ("mask_predict", "generate"),
    ],
)
def test_a_stored_run_of_any_task_reads_the_column_in_its_recipe(cli, tmp_path, task, command):
    run = shutil.copytree(STORED / "format-1" / task / "run", tmp_path / "run")
    recipe = (run / "recipe.yaml").read_text()
    (run / "recipe.yaml").write_text(re.sub(r"(source|text): \1\n", r"\1: body\n", recipe))
    texts = ["one two three.", "", "eins zwei."]
    column = "text" if task == "rerank" else "body"
    table = json_rows(tmp_path / "a.jsonl", [{"id": n, column: x} for n, x in enumerate(texts)])
    options = [command, run, *(["--format", "jsonl"] if command == "generate" else [])]
    expected = records(cli(*options, "--input", write_lines(tmp_path / "lines", texts)))
    assert records(cli(*options, "--input", table)) == [
        {"id": n, column: text} | record
        for n, (text, record) in enumerate(zip(texts, expected, strict=True))
    ]


def test_a_cell_of_several_lines_is_one_input(cli, tmp_path):
    poem = "one two.\nthree four.\n\nfive six."
    table = saved(tmp_path, "plain.csv", ["text"], [[poem], ["one."]])
    songnet, bert = (STORED / "format-2" / task / "run" for task in ("songnet", "bert"))
    scored, _ = records(cli("score", songnet, "--input", table))
    assert scored["tokens"] == seqmill.load(songnet).score([poem.replace("\n\n", "\n")])[0].tokens
    assert cli("embed", bert, "--input", table, "--output", tmp_path / "a.npy").status == 0
    assert np.array_equal(np.load(tmp_path / "a.npy"), seqmill.load(bert).embed([poem, "one."]))


def test_a_piped_table_is_read_a_bounded_block_at_a_time(generate, monkeypatch):
    class Endless(io.RawIOBase):
        def readable(self):
            return True

        def readinto(self, buffer):
            row = json.dumps({"source": "", "padding": "x" * 4000}).encode() + b"\n"
            buffer[: len(row)] = row
            given.append(len(row))
            return len(row)

    def stop(*_):
        raise seqmill.InputError("the first block")

    given = []
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(Endless())))
    monkeypatch.setattr("seqmill.core.predictor.Predictor.generate", stop)
    assert "the first block" in generate("--input-format", "json", "--format", "jsonl").err
    assert sum(given) < 2**21

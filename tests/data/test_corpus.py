import gzip
import json

import pytest
from support import write_lines

from seqmill import InputError
from seqmill.data.corpus import Corpus
from seqmill.data.tables.columns import ReadOptions
from seqmill.recipe.data import SplitFiles

PAIRS = [('A dog runs " far away.', "Ein Hund läuft."), ("007", "NA"), ('"Go," he said', " x ")]
TSV = [f"{source}\t{target}" for source, target in PAIRS]
JSONL = [json.dumps({"id": 1, "source": source, "target": target}) for source, target in PAIRS]


def read(columns=("source", "target"), **files):
    files = SplitFiles(**{name: str(path) for name, path in files.items()})
    names = dict(zip(("source", "target"), columns, strict=True))
    return [row.cells for row in Corpus.find("data.train", files, names, ReadOptions())]


@pytest.mark.parametrize(
    ("name", "lines", "columns"),
    [
        ("a.tsv", ["source\ttarget", *TSV], ("source", "target")),
        ("a.tsv", ["", " Source \tTARGET", TSV[0], "\t", *TSV[1:], ""], ("source", "target")),
        ("a.tsv", ["source\ttarget", TSV[0], "source\ttarget", *TSV[1:]], ("source", "target")),
        ("a.tsv", TSV, ("source", "target")),
        ("a.tsv", ["de\tid\ten", *(f"{t}\t1\t{s}" for s, t in PAIRS)], ("en", "de")),
        ("a.txt", [f"9\t{row}" for row in TSV], ("2", "3")),
        ("a [1].jsonl", JSONL, ("source", "target")),
        ("a.txt", ["", *JSONL], ("source", "target")),
        ("a.jsonl", [json.dumps({"t": {"en": s, "de": t}}) for s, t in PAIRS], ("t.en", "t.de")),
    ],
)
def test_tables_give_their_cells_as_written(tmp_path, name, lines, columns):
    assert read(columns, path=write_lines(tmp_path / name, lines)) == PAIRS


def test_json_numbers_keep_their_spelling(tmp_path):
    path = write_lines(tmp_path / "a.jsonl", ['{"source": 1.50, "target": 1e5}'])
    assert read(path=path) == [("1.50", "1e5")]


def test_globs_are_read_in_name_order(tmp_path):
    (tmp_path / "b.jsonl.gz").write_bytes(gzip.compress("\n".join(JSONL[1:]).encode()))
    write_lines(tmp_path / "a.jsonl", JSONL[:1])
    assert read(path=tmp_path / "*.jsonl*") == PAIRS


def test_stray_control_characters_do_not_shift_a_pair(tmp_path):
    sources = ["1", "2\rb", "3\u2028c", "4\td", "5", "6"]
    targets = ["1", "2", "3", "4\x85", "5\re", "6"]
    files = {"source": write_lines(tmp_path / "s", sources)}
    files["target"] = write_lines(tmp_path / "t", targets)
    assert read(**files) == list(zip(sources, targets, strict=True))


@pytest.mark.parametrize(
    ("name", "lines", "message"),
    [
        ("a.tsv", ["en\tde", *TSV], r"a.tsv:1: expected a header .*data.columns.source=1"),
        ("a.tsv", ["source\tthe German for each", *TSV], "a.tsv:1: expected a header"),
        ("a.tsv", ["source\ttarget", TSV[0], "alone"], "a.tsv:3: has 1 TAB-separated"),
        ("a.tsv", ["source\ttarget", "a\tb\tc"], "a.tsv:2: has 3 TAB-separated"),
        ("a.tsv", ["source\ttarget\tsource", "a\tb\tc"], "two columns called 'source'"),
        ("a.tsv", ["source\ttarget"], "holds no examples"),
        ("a.en", ["A dog runs."], r"a.en:1: has no TAB.*\.source and \.target"),
        ("a.jsonl", [JSONL[0], "{"], "a.jsonl:2: not valid JSON"),
        ("a.jsonl", ["[" * 100_000], "a.jsonl:1: is nested too deeply"),
        ("a.jsonl", ["[1]"], "a.jsonl:1: each line must be one JSON object"),
        ("a.jsonl", ['{"source": "a"}'], "a.jsonl:1: has no field 'target'.*data.columns.target"),
        ("a.jsonl", ['{"source": "a", "target": ["b"]}'], "must be text, not list"),
        ("a.jsonl", [r'{"source": "\ud83d", "target": "b"}'], "surrogate"),
    ],
)
def test_malformed_tables_are_named_by_line(tmp_path, name, lines, message):
    with pytest.raises(InputError, match=message):
        read(path=write_lines(tmp_path / name, lines))

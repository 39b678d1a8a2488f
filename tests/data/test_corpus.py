import gzip
import json

import pytest
from support import write_lines

from seqmill import InputError
from seqmill.data.corpus import Corpus, read_options
from seqmill.data.splits import training_corpus
from seqmill.data.tables.columns import ReadOptions
from seqmill.recipe.data import CorpusSection, SplitFiles
from seqmill.recipe.parse import parse
from seqmill.recipe.section import Section
from seqmill.recipe.sources import merged

PAIRS = [('A dog runs " far away.', "Ein Hund läuft."), ("007", "NA"), ('"Go," he said', " x ")]
TSV = [f"{source}\t{target}" for source, target in PAIRS]
JSONL = [json.dumps({"id": 1, "source": source, "target": target}) for source, target in PAIRS]


class Pairs(Section):
    data: CorpusSection = CorpusSection()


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
        ("a.tsv", ["de\tid\ten", *(f"{t}\t1\t{s}" for s, t in PAIRS)], ("en", "de")),
        ("a.txt", [f"9\t{row}" for row in TSV], ("2", "3")),
        ("a [1].jsonl", JSONL, ("source", "target")),
        ("a.ndjson", ["", *JSONL], ("source", "target")),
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
        ("a.tsv", ["en\tde", *TSV], r"a.tsv:1: has no column .*data.columns.source=1"),
        ("a.tsv", ["source\tthe German for each", *TSV], "a.tsv:1: has no column 'target'"),
        ("a.tsv", ["source\ttarget", TSV[0], "alone"], "a.tsv:3: has 1 cell"),
        ("a.tsv", ["source\ttarget", "a\tb\tc"], "a.tsv:2: has 3 cells"),
        ("a.tsv", ["source\ttarget\tsource", "a\tb\tc"], "'source' and 'source' compete"),
        ("a.tsv", ["source\ttarget"], "holds no examples"),
        ("a.en", ["A dog runs."], r"a.en:1: has no column .*\.source and \.target"),
        ("a.jsonl", [JSONL[0], "{"], "a.jsonl:2: not valid JSON"),
        ("a.jsonl", ["[" * 100_000], "a.jsonl:1: is nested over the limit"),
        ("a.jsonl", ["[1]"], "a.jsonl:1: each line must be one JSON object"),
        ("a.jsonl", ['{"source": "a"}'], "a.jsonl:1: has no column 'target'.*data.columns.target"),
        ("a.jsonl", ['{"source": "a", "target": [["b"]]}'], "must be text, not list"),
        ("a.jsonl", [r'{"source": "\ud83d", "target": "b"}'], "surrogate"),
    ],
)
def test_malformed_tables_are_named_by_line(tmp_path, name, lines, message):
    with pytest.raises(InputError, match=message):
        read(path=write_lines(tmp_path / name, lines))


@pytest.mark.parametrize(
    ("source", "target", "stems"),
    [
        ("corpus{}.en", "corpus{}.fr", ["", ".extra", ".few"]),
        ("{}.en.txt", "{}.zh.txt", ["a", "a.m"]),
        ("en/{}.en", "fr/{}.fr", ["a", "a.extra"]),
    ],
)
def test_globs_pair_by_what_they_matched(tmp_path, source, target, stems):
    for stem in stems:
        for name in (source, target):
            (tmp_path / name).parent.mkdir(exist_ok=True)
            write_lines(tmp_path / name.format(stem), [f"of {stem}"])
    globs = [
        tmp_path / x.format("*") if "/" not in x else tmp_path / x[:2] / "*"
        for x in (source, target)
    ]
    expected = [(f"of {stem}",) * 2 for stem in stems]
    assert sorted(read(source=globs[0], target=globs[1])) == expected
    (tmp_path / target.format(stems[1])).rename(tmp_path / target.format("other"))
    with pytest.raises(InputError, match=r"no file of data\.train\.target is named like"):
        read(source=globs[0], target=globs[1])


def test_a_column_of_ids_is_no_text(tmp_path):
    path = write_lines(tmp_path / "a.tsv", [f"{n}\t{row}" for n, row in enumerate(TSV)])
    with pytest.raises(InputError, match=r"a\.tsv: its texts are all numbers"):
        read(("1", "2"), path=path)


@pytest.mark.parametrize("key", ["valid.encoding", "valid.2.encoding"])
def test_the_advice_on_an_encoding_is_for_that_corpus_alone(tmp_path, key):
    texts = {name: f"source\ttarget\n{name} men\t{name} Männer\n" for name in "abc"}
    for name, text in texts.items():
        (tmp_path / name).write_text(text, "cp1252" if name == "c" else "utf-8")
    a, b, c = (str(tmp_path / name) for name in texts)
    recipe = {"train": a} | ({"valid.1": b, "valid.2": c} if "2" in key else {"valid": c})
    recipe = {f"data.{name}": path for name, path in recipe.items()}

    def find(data, split):
        pair = {"source": "source", "target": "target"}
        return Corpus.find(f"data.{split}", getattr(data, split), pair, read_options(data))

    with pytest.raises(InputError, match=f"c:2: .* data.{key}=cp1252"):
        training_corpus(parse(Pairs, recipe).data, find, None)
    data = parse(Pairs, merged(recipe, {f"data.{key}": "cp1252"})).data
    corpora = [training_corpus(data, find, None)]
    corpora += [find(member, "valid") for member in data.members("valid").values()]
    assert {row.cells[1][2:] for corpus in corpora for row in corpus} == {"Männer"}


def test_only_blank_lines_may_end_one_file_of_a_pair(tmp_path):
    target = write_lines(tmp_path / "t", ["x"])
    assert read(source=write_lines(tmp_path / "s", ["a", "", " "]), target=target) == [("a", "x")]
    with pytest.raises(InputError, match="s has 3 lines but"):
        read(source=write_lines(tmp_path / "s", ["a", "", "b"]), target=target)

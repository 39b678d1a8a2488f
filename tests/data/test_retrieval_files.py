"""Queries, documents, judgements and runs, however they were saved."""

import io
from contextlib import suppress

import numpy as np
import pytest
import pytrec_eval
from hypothesis import given
from hypothesis import strategies as st
from saving import WAYS, delimited, saved
from support import job_for, retrieval_recipe, write_lines

from seqmill import InputError
from seqmill.data.retrieval.pools import RetrievalDataset
from seqmill.data.retrieval.qrels import read_qrels
from seqmill.data.retrieval.records import RecordFiles
from seqmill.data.retrieval.runs import run_lines
from seqmill.data.tables.columns import ReadOptions
from seqmill.metrics.ranking import per_query

QUERIES = {"1": "潮汐", "2": "wind"}
QRELS = {"1": {"11": 2, "12": 0}, "2": {"13": 1}}
RUN = {"1": ["12", "11"], "2": ["13", "11"]}
TOPICS = """<top>
<num> Number: 001
<title> Topic: 潮汐

<desc> Description:
Why are there tides?
</top>
<top><num>2</num><title>
wind </title><narr>Any.</narr></top>
"""


def written(folder, name, text):
    (folder / name).write_bytes(text.encode() if isinstance(text, str) else text)
    return folder / name


def dataset_in(folder, judgements="1 0 11 2\n1 0 12 0\n2 0 13 1\n"):
    queries = write_lines(folder / "all-queries", [f"{x}\t{y}" for x, y in QUERIES.items()])
    qrels = written(folder, "all-qrels", judgements)
    return RetrievalDataset([queries], [queries], [qrels], ReadOptions(), {}, None)


def candidates_in(path, dataset=None):
    """Return each query's documents, best first, or for a list of queries just those."""
    selection = (dataset or dataset_in(path.parent)).select([path])
    if selection.run is None:
        return list(selection.texts)
    return {x: list(y) for x, y in selection.run.ranking(selection.run.candidates()).items()}


@pytest.mark.parametrize("way", WAYS)
def test_a_headers_names_decide_in_every_table(tmp_path, way):
    rows = [(text, str(row), name) for row, (name, text) in enumerate(QUERIES.items())]
    path = saved(tmp_path, way, ["query", "id", "query id"], rows)
    assert RecordFiles("query", [path]).texts() == QUERIES
    assert candidates_in(path) == list(QUERIES)
    rows = [("whole", 'b; "c"', "007", "A"), ("whole", "d", "NA", "")]
    path = saved(tmp_path, way, ["docid", "passage", "pid", "Title"], rows)
    assert RecordFiles("doc", [path]).texts() == {"007": 'A b; "c"', "NA": "d"}
    rows = [(f"{g}.0", d, "0", q) for q, grades in QRELS.items() for d, g in grades.items()]
    path = saved(tmp_path, way, ["relevance", "doc_id", "iteration", "query_id"], rows)
    assert read_qrels([path], ReadOptions()) == QRELS
    assert candidates_in(path) == list(QUERIES)
    rows = [(str(-n), d, q) for q, found in RUN.items() for n, d in reversed([*enumerate(found)])]
    assert candidates_in(saved(tmp_path, way, ["score", "docno", "qid"], rows)) == RUN


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "# made by x\n1 0 11 2\n  # and y\n1 Q0 12 0 unsure\n\n2\t0  13 1.0e+00\n"),
        ("a.txt", "\ufeff1 0 11 2\r\n1 0 12 0\r\n\ufeff2 0 13 1"),
        ("a.txt", "Judgements of May 2024\n1 0 11 2\n1 0 12 0\n2 0 13 1\n"),
        ("a.txt", "docno topic rel\n11 1 2\n12 1 0\n13 2 1\n"),
        ("a.tsv", "Our judgements\t\t\n1\t11\t2\n1\t12\t0\n2\t13\t1\n"),
        ("a.tsv", '"1"\t"0"\t"11"\t"2"\n"1"\t"0"\t"12"\t"0"\n"2"\t"0"\t"13"\t"1"\n'),
        ("a.tsv", "query-id\tcorpus-id\tscore\n1\t11\t2\n1\t12\t0\n2\t13\t1\n" * 2),
        ("a.txt", "1, 0, 11, 2\n1, 0, 12, 0\n2, 0, 13, 1\n"),
        ("a.csv", "Judgements;;\n1;11;2,0\n;;\n1;12;0\n2;13;1\n"),
    ],
)
def test_judgements_in_their_own_forms(tmp_path, name, text):
    path = written(tmp_path, name, text)
    assert read_qrels([path], ReadOptions()) == QRELS
    assert candidates_in(path) == list(QUERIES)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.tsv", "1\t潮汐\n2\twind\n"),
        ("a.tsv", "Queries of May 2024\n\n1\t潮汐\n# the last\n2\twind\n"),
        ("a.tsv", "id\ttext\n1\t潮汐\nid\ttext\n2\twind\n"),
        ("a.tsv", "qid\ttitle\tnarrative\n1\t潮汐\tAny.\n2\twind\tAll.\n"),
        ("a.csv", '"1";"潮汐"\n"2";"wind"\n'),
        ("a.tsv", '"1"\t"潮汐"\n"2"\t"wind"\n'),
        ("a.csv", "1,潮汐\n2,wind\n"),
        ("topics.1-2", TOPICS),
    ],
)
def test_queries_in_their_own_forms_also_list_themselves(tmp_path, name, text):
    path = written(tmp_path, name, text)
    assert RecordFiles("query", [path]).texts() == QUERIES
    assert candidates_in(path) == list(QUERIES)


@pytest.mark.parametrize(
    "text",
    [
        "# by x\n1 Q0 11 2 1.5 a,b more\n1 Q0 12 1 2 a,b\n2 Q0 13 0 inf a,b\n2 Q0 11 0 -1e50 a,b",
        "1\t11\t2\t22.4\n1\t12\t1\t25.1\n2\t13\t1\t9\n2\t11\t2\t8\n",
        "1;11;2;22,4\n1;12;1;25,1\n2;13;1;9\n2;11;2;8\n",
        "1\t11\t2\n1\t12\t1\n2\t13\t1.0\n2\t11\t2.0\n",
        "1\t12\n1\t11\n2\t13\n2\t11\n",
        '1\t12\t潮汐\t"A, b"\n2\t13\twind\tC d\n1\t11\t潮汐\tE, f\n2\t11\twind\tE, f\n',
    ],
)
def test_runs_in_their_own_forms(tmp_path, text):
    assert candidates_in(written(tmp_path, "run.dev", text)) == RUN


def test_triples_train_as_their_pairs_do(tmp_path, capsys):
    recipe = retrieval_recipe(tmp_path)
    triples = [(f"q{n}", f"d{n}-0", f"d{n}-{other}") for n in range(5, 20) for other in (3, 4)]
    write_lines(tmp_path / "train", map("\t".join, triples))
    found = job_for(recipe | {"data.depth": 1}).identity.data
    assert "repeated" not in capsys.readouterr().err
    write_lines(tmp_path / "train", [f"{query} {x}" for query, *both in triples for x in both])
    assert found == job_for(recipe | {"data.depth": 1}).identity.data


@pytest.mark.parametrize(
    ("kind", "name", "text", "message"),
    [
        ("qrels", "a", "1 0 11 0.5", "a:1: expected .* whole number"),
        ("qrels", "a", "1 0 11 1\n1 0 12 999999999", "a:2: .* at most 100,000"),
        ("qrels", "a", "1 0 1\x1b1 1", "a:1: the id .* is not one word"),
        ("qrels", "a", "1 Q0 11 1 2.5 tag", "a:1: expected"),
        ("qrels", "a", "qid\tverdict\tdocument_no\n1\t2\t11", "a:1: expected"),
        ("qrels", "a", "qid\tdocid\trank\n1\t11\t1", "a: expected"),
        ("run", "a", "1 Q0 11 1 nan x", "a:1: expected"),
        ("run", "a", "1 Q0 1\x001 1 2 x", "a:1: "),
        ("run", "a", "1\t11\t1\t0.2\n1\t12\t2\t0.7", "scores rise with its ranks"),
        ("run", "a", "1\t11\t25\t1\n1\t12\t22\t2", "a header such as"),
        ("run", "a", "1\t11\t0.9\n1\t12\t0.5", "a:1: .* a header such as"),
        ("run", "a", "1 Q0 11 1 2.5\n1 Q0 12 2 1.5", "expected `query Q0"),
        ("run", "a", "qid\tpos\tneg\n1\t12\t11", "a:2: the judgements lack the positive 12"),
        ("doc", "a.tsv", "id\tdocid\ttext\n1\t2\ta", "a.tsv:2: .* compete"),
        ("doc", "a.jsonl", '{"id": 1, "pid": 2, "text": "a"}', "a.jsonl:1: .* compete"),
        ("doc", "a.tsv", 'id\ttext\n1\t"a ""b"""', "a.tsv:2: .*data.quoted=true"),
        ("doc", "a.tsv", '1\t"a, b"', "a.tsv:1: .*data.quoted=true"),
        ("doc", "a.tsv", "id\ttitle\tsummary\n1\ta\tb", "data.columns.text"),
        ("doc", "a", '{"id":"1","text":"a"}', "begins as json"),
        ("query", "a.tsv", "Nummer\tFrage\n1\ta", "data.columns.query_id"),
        ("query", "a.tsv", "the tides\t1\nthe wind\t2", "data.columns.query_id=1"),
        ("query", "a.csv", "1,tides\n2,wind, rain", "a.csv:2: expected"),
        ("query", "a.tsv", "1\ttides\n2 wind", "a.tsv:2: expected"),
        ("query", "a.tsv", "#1\ttides", "for a comment"),
        ("query", "a", TOPICS.replace("<num>2</num>", ""), "a:8: expected one <num>"),
    ],
)
def test_a_file_in_doubt_is_refused(tmp_path, kind, name, text, message):
    path = written(tmp_path, name, text)
    readers = {
        "qrels": lambda: read_qrels([path], ReadOptions()),
        "run": lambda: candidates_in(path),
    }
    with pytest.raises(InputError, match=message):
        readers.get(kind, RecordFiles(kind, [path]).texts)()


def test_keys_settle_what_is_in_doubt(tmp_path):
    recipe = retrieval_recipe(tmp_path) | {"data.valid": None}
    docs, queries = (
        [line.split("\t") for line in (tmp_path / name).read_text().splitlines()]
        for name in ("docs", "queries")
    )
    queries = [(name, f"{text}, now") for name, text in queries]
    write_lines(tmp_path / "queries", map("\t".join, queries))
    expected = job_for(recipe).identity.data
    rows = [("id", "docid", "Inhalt", "note"), *(("0", *row, '"x"') for row in docs)]
    write_lines(tmp_path / "docs", map("\t".join, rows))
    text = delimited([row[::-1] for row in queries], delimiter=";", quoting=1)
    recipe |= {"data.queries": str(written(tmp_path, "queries.csv", text))}
    recipe |= {"data.columns.doc_id": "docid", "data.columns.text": "inhalt"}
    recipe |= {"data.columns.query_id": 2, "data.columns.query": 1}
    assert job_for(recipe | {"data.delimiter": ";", "data.quoted": False}).identity.data == expected


def test_a_large_run_is_read_as_trec_eval_reads_it(tmp_path):
    rng = np.random.default_rng(0)
    lines = [f"{q} Q0 d{n} {rng.integers(9)} {n / 4} x" for n in rng.permutation(99) for q in "12"]
    run = dataset_in(tmp_path).select([write_lines(tmp_path / "run", lines)]).run
    assert run.ranking(run.candidates()) == pytrec_eval.parse_run(lines)


_ODD = ["-2", "2.0", "0.5", "1,5", "nan", "inf", "1e99", "9" * 30, "", "#", '"', "\0", "é", "a b"]
_NAMES = [
    "qid",
    "id",
    "docid",
    "pid",
    "rank",
    "score",
    "rel",
    "neg",
    "text",
    "title",
    "query",
    "doc",
]
_CELLS = st.sampled_from([*_ODD, *_NAMES, "0", "Q0", "1", "2", "11", "<top>", "<num>1", "<title>"])
_SAMPLES = [
    "1 0 11 2|1 0 12 -2|2 0 13 -1",
    "1 Q0 11 1 2.5 x|1 Q0 12 2 1.5 x|2 Q0 13 1 1 x",
    "qid docid rank score|1 11 1 2.5|1 12 2 1.5",
    "qid docid score|1 11 2|2 13 1",
    "1 11 1|1 12 2",
    "1 11 12|2 13 11",
    "1 11|2 13",
    "id title text|1 a b|2 c d",
    "query 1 a|doc 11 b",
    "<top>|<num>1|<title>a|</top>",
]


@st.composite
def damaged_files(draw):
    """Give the bytes of a sample, in which some cells and bytes were replaced, added or lost."""
    rows = [row.split() for row in draw(st.sampled_from(_SAMPLES)).split("|")]
    places = st.integers(0, 6)
    for row, start, lost, cells in draw(
        st.lists(st.tuples(places, places, st.booleans(), st.lists(_CELLS, max_size=2)), max_size=4)
    ):
        rows[row % len(rows)][start : start + lost] = cells
    data = "\n".join(map(draw(st.sampled_from(" \t,;")).join, rows)).encode()
    start = draw(st.integers(0, len(data)))
    return data[:start] + draw(st.just(b"") | st.binary(max_size=3)) + data[start:]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("damaged")


@given(damaged_files() | st.binary(), st.sampled_from(["", ".tsv", ".csv", ".jsonl", ".parquet"]))
def test_any_bytes_give_metrics_or_one_clear_error(folder, data, ending):
    path = written(folder, f"file{ending}", data)
    rankings = [{"1": {"11": 2.0, "12": 1.0}, "2": {"13": 1.0}}]
    judgements = [QRELS]
    for kind in ("query", "doc"):
        with suppress(InputError):
            assert all(len(name.split()) == 1 for name in RecordFiles(kind, [path]).texts())
    with suppress(InputError):
        judgements.append(read_qrels([path], ReadOptions()))
    with suppress(InputError):
        if run := dataset_in(folder).select([path]).run:
            rankings.append(run.ranking(run.candidates()))
    for ranking in rankings:
        again = pytrec_eval.parse_run(io.StringIO("".join(run_lines(ranking, "x"))))
        assert {x: set(y) for x, y in again.items()} == {x: set(y) for x, y in ranking.items()}
        for qrels in judgements:
            for name in ("ndcg@20", "map", "mrr@1"):
                values = per_query(name, ranking, qrels)
                assert ((values >= 0) & (values <= 1 + 1e-9)).all()


def test_one_file_in_another_encoding_is_not_allowed_to_garble_the_others(tmp_path):
    recipe = retrieval_recipe(tmp_path)
    written(tmp_path, "queries", "q0\tfünf".encode("cp1252"))
    with pytest.raises(InputError, match=r"queries:1: .*UTF-8") as error:
        job_for(recipe)
    assert "data.encoding" not in str(error.value)
    with pytest.raises(InputError, match=r"data\.valid\.encoding is not for this task"):
        job_for(recipe | {"data.valid.encoding": "cp1252"})

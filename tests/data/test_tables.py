import gzip

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from saving import WAYS, delimited, saved, zstd

from seqmill import InputError
from seqmill.data.retrieval.qrels import read_qrels
from seqmill.data.retrieval.records import RecordFiles
from seqmill.data.tables.any_kind import read_table
from seqmill.data.tables.columns import ReadOptions
from seqmill.recipe.sources import from_file
from seqmill.utils.limits import NESTING, RECORD_CHARACTERS
from seqmill.utils.text import read_lines

PAIR = {"source": "source", "target": "target"}
AWKWARD = ["NA", "007", "1e5", "=1+1", '"', "a;b", "a,b", "a|b", "\t", "\n", "\u2028", " ", "é犬"]
cells = st.lists(st.sampled_from([*AWKWARD, "x\rx"]), max_size=4).map("".join)
rows = st.lists(st.tuples(cells, cells).filter(lambda row: "".join(row).strip()), min_size=1)


def read(path, columns=PAIR, **reading):
    return [row for _, row in read_table(path, columns, ReadOptions(**reading))]


def written(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
    return tmp_path / name


@pytest.mark.parametrize("way", WAYS)
@settings(max_examples=25)
@given(rows=rows)
def test_however_a_table_was_saved_its_cells_are_the_same(tmp_path_factory, way, rows):
    folder = tmp_path_factory.getbasetemp() / "tables"
    assert read(saved(folder, way, [*PAIR], rows)) == rows
    firsts = [row[:1] for row in rows if row[0].strip()]
    assert read(saved(folder, way, ["text"], firsts), {"text": "text"}) == firsts


@pytest.mark.parametrize("way", WAYS)
@settings(max_examples=25)
@given(data=st.data())
def test_a_damaged_table_is_read_or_refused_by_name(tmp_path_factory, way, data):
    path = saved(tmp_path_factory.getbasetemp() / "damaged", way, [*PAIR], [("a b", 'c "d"')] * 9)
    whole = path.read_bytes()
    place, other = data.draw(st.integers(0, len(whole) - 1)), data.draw(st.binary(max_size=3))
    path.write_bytes(whole[:place] + other + whole[place + 1 :] * data.draw(st.booleans()))
    try:
        assert all(len(row) == 2 and {*map(type, row)} == {str} for row in read(path))
    except InputError as error:
        assert path.name in str(error)


@pytest.mark.parametrize(
    ("name", "text", "message", "settled", "cell"),
    [
        (
            "a.csv",
            "a,b;c\nd,e;f\n",
            "separated by commas or semicolons; set data.delimiter",
            {"delimiter": ";"},
            "a,b",
        ),
        ("a.tsv", '"a ""b"""\tc\n', "a.tsv:1: .* data.quoted=true", {"quoted": True}, 'a "b"'),
        ("a.tsv", '"a ""b"""\tc\n', "data.quoted=false", {"quoted": False}, '"a ""b"""'),
        ("a.csv", 'a,b\n"c" d,e\n', "a.csv:2: .* data.quoted=false", {"quoted": False}, "a"),
        (
            "a.csv",
            "é,b\n".encode("cp1252"),
            "a.csv:1: .*data.encoding",
            {"encoding": "cp1252"},
            "é",
        ),
    ],
)
def test_what_is_ambiguous_names_the_key_that_settles_it(
    tmp_path, name, text, message, settled, cell
):
    path, numbered = written(tmp_path, name, text), {"source": "1", "target": "2"}
    with pytest.raises(InputError, match=message):
        read(path, numbered)
    assert read(path, numbered, **settled)[0][0] == cell


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", 'source,target\n"a\nb",c\nd,e,f\n', "a.csv:4: has 3 comma-separated cells"),
        ("a.csv", 'source,target\na,b\n"c,d\ne,f\n', "a.csv:3: a cell opens with a quotation"),
        ("a.csv", "Title\nen;de\na;b\n", "a.csv:2: .* found 'en', 'de'; name the columns"),
        ("a.csv", "Source,SOURCE,target\na,b,c\n", "two columns called 'source'"),
        ("a.xlsx", b"PK\3\4\x14\0", "save the sheet as CSV"),
        ("a.parquet", "source,target\n", "not a whole Parquet file"),
        (
            "a.jsonl.zst",
            zstd.compress(b'{"source": "a", "target": "b"}\n' * 99)[:-3],
            "cannot be read",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 12 else "",
)
def test_what_is_wrong_is_named(tmp_path, name, text, message):
    with pytest.raises(InputError, match=message):
        read(written(tmp_path, name, text))


def test_tables_that_were_typed_or_joined(tmp_path, capsys):
    assert read(written(tmp_path, "a.csv", 'source, target\na, "b, c"\n')) == [("a", "b, c")]
    twice = delimited([[*PAIR], ["a", "b"]]).encode("utf-8-sig") * 2
    assert read(written(tmp_path, "a.csv", twice)) == [("a", "b")] * 2
    assert read(written(tmp_path, "a.csv", "one two three four;x\n")) == [
        ("one two three four", "x")
    ]
    assert read(written(tmp_path, "a.csv", "a,b\nsource,target\nc,d\n")) == [("c", "d")]
    assert "a.csv:1: is above the header" in capsys.readouterr().err


def test_parquet_s_own_types(tmp_path):
    table = {"pair": [{"en": "a", "de": None}], "id": [7], "score": [0.5]}
    pq.write_table(pa.table(table), path := tmp_path / "a.parquet")
    assert read(path, {"a": "pair.en", "b": "Pair.DE", "c": "id"}) == [("a", "", "7")]
    with pytest.raises(InputError, match="'score' must be text, not double"):
        read(path, {"text": "score"})
    with pytest.raises(InputError, match=r"'pair\.en'.*data\.columns\.source"):
        read(path)


@pytest.mark.parametrize("way", ["excel.csv", "unicode.csv", "a.parquet"])
def test_queries_and_judgements_may_be_such_tables(tmp_path, way):
    path = saved(
        tmp_path, way, ["query id", "title", "text"], [("007", "A", 'b; "c"'), ("NA", "", "d")]
    )
    assert RecordFiles("query", [path]).texts() == {"007": 'A b; "c"', "NA": "d"}
    path = saved(tmp_path, way, ["query-id", "doc_id", "score"], [("007", "1e5", "2")])
    assert read_qrels([path], ReadOptions()) == {"007": {"1e5": 2}}


def test_a_bomb_is_refused_before_it_is_unpacked(tmp_path):
    """Each would come to 16 GB."""
    for name, start, unit in (
        ("a.tsv", b"", b"a"),
        ("a.jsonl", b"", b"["),
        ("a.csv", b'source,target\n"', b"a" * 999 + b"\n"),
    ):
        packed = gzip.compress(start) + gzip.compress(unit * (2**22 // len(unit))) * 2**12
        with pytest.raises(InputError, match=rf"{name}:[12]: .* limit of {RECORD_CHARACTERS:,}"):
            read(written(tmp_path, name, packed))
    large = saved(tmp_path, "a.parquet", [*PAIR], [("a" * (RECORD_CHARACTERS + 1), "b")])
    with pytest.raises(InputError, match="over the limit"):
        read(large)


def test_the_limits_leave_room_for_real_files(tmp_path):
    line = "a" * RECORD_CHARACTERS
    assert [*read_lines(written(tmp_path, "a", f"b\n{line}\nc"))] == ["b", line, "c"]
    old_mac = written(tmp_path, "a", ("a" * 999 + "\r") * 20_000)
    assert [*read_lines(old_mac)] == ["a" * 999] * 20_000

    def nested(depth):
        line = '{"source": "a", "target": "b", "c": %s}' % ("[" * depth + "]" * depth)
        return written(tmp_path, "a.jsonl", line)

    assert read(nested(NESTING - 1)) == [("a", "b")]
    for depth in (NESTING, 100_000):
        with pytest.raises(InputError, match=f"a.jsonl:1: .*{NESTING} levels"):
            read(nested(depth))


def test_a_recipe_cannot_unfold_without_end(tmp_path):
    laughs = "a0: &a0 {x: 1}\n" + "".join(
        f"a{n + 1}: &a{n + 1} {{x: *a{n}, y: *a{n}}}\n" for n in range(60)
    )
    for text in (laughs, "a: &a {b: *a}", "a: " + "[" * 5000 + "]" * 5000):
        with pytest.raises(InputError, match="over the limit"):
            from_file(written(tmp_path, "r.yaml", text))
    shared = from_file(written(tmp_path, "r.yaml", "a: &a {b: c}\nd: *a"))
    assert shared == {"a.b": "c", "d.b": "c"}


def test_a_spreadsheet_s_tsv_of_several_lines_a_cell_is_not_split_silently(tmp_path):
    path = written(tmp_path, "a.tsv", delimited([["text"], ["a\nb"], ["c"]], delimiter="\t"))
    with pytest.raises(InputError, match=r"a\.tsv:2: .*data\.quoted=true"):
        read(path, {"text": "text"})
    assert read(path, {"text": "text"}, quoted=True) == [("a\nb",), ("c",)]


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        ("source,target,,\nHello, world,Hallo,\n", "a.csv:2: has text beyond"),
        ('source,target\n"He said,Er\nb,c\nIt is 5",Es\n', "a.csv:2: has a cell of several lines"),
        ("A long first sentence,Ein Satz\n", "a.csv has no header"),
    ],
)
def test_what_may_be_a_slip_is_read_with_one_warning(tmp_path, capsys, text, warning):
    path = written(tmp_path, "a.csv", text)
    assert read(path) == read(path) != [] and capsys.readouterr().err.count(warning) == 1


def test_titles_and_later_headers_are_not_data(tmp_path):
    for title in ("Text,", "Text"):
        path = written(tmp_path, "a.csv", f"{title}\nid,text\n1,hello\n2,there\n")
        assert read(path, {"text": "text"}) == [("hello",), ("there",)]
    joined = "source,target\na,b\nSource,Target\nc,d\n"
    assert read(written(tmp_path, "a.csv", joined)) == [("a", "b"), ("c", "d")]
    with pytest.raises(InputError, match=r"a\.csv:5: is the header again"):
        read(written(tmp_path, "a.csv", joined + "target,source\n"))
    assert read(written(tmp_path, "a.jsonl", '{"source": true, "target": NaN}')) == [("true", "")]
    with pytest.raises(InputError, match="JSON array"):
        read(written(tmp_path, "a.json", '[{"source": "a", "target": "b"}]'))

"""Translation memories as tables."""

import gzip
import xml.etree.ElementTree as ElementTree
from xml.sax.saxutils import escape

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ONE_UPDATE, job_for, number_pairs, write_pairs

from seqmill import InputError
from seqmill.data.tables.any_kind import read_every_row, read_whole_rows
from seqmill.data.tables.columns import Column, ReadOptions

PAIR = {"source": "source", "target": "target"}


def memory(*units, source="en", before=""):
    """Return a memory in which unit N is on line N + 1. A unit is a list of codes and segments."""
    rows = (
        "".join(f'<tuv xml:lang="{code}"><note>x</note><seg>{x}</seg></tuv>' for code, x in unit)
        for unit in units
    )
    body = "".join(f'<tu><prop type="a">b</prop>{row}</tu>\n' for row in rows)
    return f'{before}<tmx version="1.4"><header srclang="{source}"/><body>\n{body}</body></tmx>'


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tmx")

    def run(content, name="a.tmx", reading=None, **columns):
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        rows = read_every_row(folder / name, PAIR | columns, reading or ReadOptions())
        return [cells for _, cells in rows]

    return run


TEXTS = st.text(st.characters(exclude_categories=("Cc", "Cs", "Cn")) | st.sampled_from("\n\t<&"))


@given(st.lists(st.tuples(TEXTS, TEXTS), max_size=4), st.sampled_from(["utf-8-sig", "utf-16"]))
def test_any_text_comes_back_as_it_was(read, pairs, encoding):
    units = [[("FR-fr", escape(target)), ("en-US", escape(source))] for source, target in pairs]
    assert read(memory(*units, source="EN-US").encode(encoding)) == pairs


@pytest.mark.parametrize(
    ("text", "declared", "saved"),
    [
        ("été", "ISO-8859-1", "latin-1"),
        ("犬が走る", "Shift_JIS", "shift_jis"),
        ("été", "UTF-16", "utf-16"),
        ("été", "UTF-16", "utf-8"),
        ("été", "UTF-8", "utf-16"),
    ],
)
def test_the_encoding_is_the_marks_or_the_declared_one(read, text, declared, saved):
    before = f'<?xml version="1.0" encoding="{declared}"?><!DOCTYPE tmx SYSTEM "tmx14.dtd">'
    content = memory([("en", "a"), ("xx", text)], before=before).encode(saved)
    assert read(content) == read(gzip.compress(content), "a.TMX.gz") == [("a", text)]


def test_keys_name_the_format_and_the_encoding(read):
    content = memory([("en", "a"), ("ru", "да")]).replace("xml:lang", "lang").encode("cp1251")
    assert read(content, "a.xml", ReadOptions("cp1251", format="tmx")) == [("a", "да")]


@pytest.mark.parametrize(
    ("segment", "text"),
    [
        ('<bpt i="1">&lt;b&gt;</bpt>Bo<ept i="1">&lt;/b&gt;</ept>ld <hi>text</hi>', "Bold text"),
        ('<it pos="begin">{\\b</it>a<ut>}</ut> <ph>img <sub>alt <hi>x</hi></sub></ph>.', "a ."),
        ("one.<ph>&lt;br&gt;</ph><ph/>Two", "one. Two"),
        ("一<ph/>二<ph/>「三」", "一二「三」"),
        ("पहली<ph/>है।<ph/>वह", "पहली है। वह"),
        ("مرحبا،<ph/>عالم", "مرحبا، عالم"),
        ("ሰላም።<ph/>ዓለም", "ሰላም። ዓለም"),
        ("l<ph>&amp;rsquo;</ph>eau<ph>&amp;#160;</ph>!<ph>&amp;own;</ph>", "l’eau\xa0!"),
        (
            "un<ept>&lt;/li&gt;</ept><bpt>&lt;LI class=a&gt;</bpt>d<bpt>&lt;ph&gt;</bpt>eux",
            "un deux",
        ),
        ("a<ph>&amp;nbsp;&amp;ndash; </ph>b<ept>&lt;/b&gt;&amp;rsquo;</ept>s", "a\xa0– b’s"),
        ("a<ph>&amp;copyright;</ph>b<ph>&amp;#0;</ph>c<ph>&amp;#xD800;</ph>d", "a b c d"),
        ("un<ept>&lt;/b&gt;&lt;/ul&gt;</ept>deux", "un deux"),
        ('a<bpt>&lt;a href="?x&amp;amp;y"&gt;</bpt>b', "ab"),
        ("(oui)<ph/>«non»", "(oui) «non»"),
        ("<![CDATA[a < b]]> &#233;&amp;amp;<!-- no -->", "a < b é&amp;"),
    ],
)
def test_native_code_is_not_text(read, segment, text):
    assert read(memory([("en", segment), ("fr", "b")])) == [(text, "b")]


def test_the_first_source_language_that_a_unit_names_holds_for_all(read):
    content = memory([("fr", "b"), ("en", "a")], [("en", "c"), ("fr", "d")], source="*all*")
    content = content.replace("<tu>", '<tu srclang="en">', 1).replace("<tu>", '<tu srclang="fr">')
    assert read(content) == [("a", "b"), ("c", "d")]


def test_languages_are_chosen_by_their_codes(read):
    two = memory([("en-US", "a"), ("fr", "b")], [("fr", "d"), ("en-GB", "c")], source="en-US")
    assert read(two) == read(two, target="FR") == [("a", "b"), ("c", "d")]
    assert read(two, source="fr", target="en") == [("b", "a"), ("d", "c")]
    one = memory([("en-US", "a"), ("fr", "b")], [("fr", "d")], source="en-US")
    assert read(one, source="fr") == read(one, target="en") == [("b", "a"), ("d", "")]
    many = memory(
        [("en", "a"), ("pt-BR", "b"), ("pt-PT", "c")], [("en", "d"), ("de", "e")], source="*all*"
    )
    assert read(many, source="en", target="pt_br") == [("a", "b"), ("d", "")]
    twice = memory([("en", "a"), ("fr", "b"), ("fr", "c")])
    assert read(twice, target=Column(("target",), many=True)) == [("a", ("b", "c"))]


A, B = [("en", "a"), ("fr", "b")], [("en", "c"), ("de", "d")]


@pytest.mark.parametrize(
    ("content", "columns", "message"),
    [
        (memory(A, B), {}, r":3: .*'fr' and 'de' compete; choose one with data.columns.target"),
        (memory(A + B[1:]), {}, ":2: the languages 'fr' and 'de' compete"),
        (memory(A, source="*all*"), {}, ":2: .* choose one with data.columns.source"),
        (memory([*B, ("de-AT", "e")]), {"target": "ha"}, "no language 'ha', only 'en', 'de', 'de"),
        (memory([A[0], ("pt-BR", ""), ("pt-PT", "")]), {"target": "pt"}, ":2: .* compete"),
        (memory(A, A + A), {}, ":3: the unit has 2 texts in 'en'"),
        (memory(A, [("en", "a & b")]), {}, ":3: not valid XML"),
        (memory(A, A)[:-30], {}, r":3: not valid XML \(the file ends too soon"),
        (memory([("", "a")]), {}, ":2: <tuv> has no xml:lang"),
        (memory(A).replace("<body>", "<body><seg/>"), {}, ":1: <seg> cannot stand inside <body>"),
        (memory([("en", "<hi>" * 200)]), {}, ":2: is nested over the limit"),
        (memory(A, before='<!DOCTYPE tmx [<!ENTITY a "b">]>'), {}, ":1: has the entity 'a'"),
        (memory([("en", "&nbsp;")], before='<!DOCTYPE tmx SYSTEM "a">'), {}, ":2: .* 'nbsp'"),
        (memory(A, before='<?xml version="1.0" encoding="rot13"?>'), {}, "no known encoding"),
        ("<xliff/>", {}, ":1: is not a translation memory"),
    ],
)
def test_what_is_wrong_is_named(read, content, columns, message):
    with pytest.raises(InputError, match=f"a.tmx.*{message}"):
        read(content, **columns)


def test_units_arrive_before_the_file_ends_and_are_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr("seqmill.data.tables.tmx.RECORD_CHARACTERS", 2**17)
    (tmp_path / "a.tmx").write_text(memory(A, [("en", "a" * 2**19)]))
    rows = read_whole_rows(tmp_path / "a.tmx", {"source": "en"}, ReadOptions())
    assert next(rows) == (2, ("a",), {"en": "a", "fr": "b"})
    with pytest.raises(InputError, match=":3: a unit is over the limit"):
        next(rows)


def test_a_run_reads_a_memory_as_it_does_line_files(recipe, tmp_path):
    pairs = number_pairs(50, 3)
    (tmp_path / "a.tmx").write_text(memory(*([("en", x), ("de", y)] for x, y in pairs)), "utf-8")
    from_lines = recipe | write_pairs(tmp_path, "train", pairs) | ONE_UPDATE
    from_memory = {key: x for key, x in from_lines.items() if not key.startswith("data.train")}
    from_memory |= {"data.train": str(tmp_path / "a.tmx"), "out": str(tmp_path / "memory")}
    stores = [job_for(x).stages.stage_runs[0].train.store for x in (from_lines, from_memory)]
    first, second = ([column.tokens.tolist() for column in x.columns] for x in stores)
    assert first == second != [[], []]


def test_a_real_memory_is_what_another_parser_reads(real_data):
    path = real_data / "tico19/en-fr.tmx"
    units = ElementTree.parse(path).iter("tu")
    expected = [tuple(segment.text for segment in unit.iter("seg")) for unit in units]
    assert [cells for _, cells in read_every_row(path, PAIR, ReadOptions())] == expected
    assert len(expected) == 3071

"""Files that would lose or change rows without a word, in scripts without English's spacing."""

import json

import pytest

from seqmill import InputError
from seqmill.data.documents import _END_OF_TEXT
from seqmill.data.retrieval.bm25 import split_terms
from seqmill.data.retrieval.records import RecordFiles
from seqmill.data.tables.any_kind import read_table
from seqmill.data.tables.columns import ReadOptions
from seqmill.metrics.conventions import Conventions

PAIR = {"source": "source", "target": "target"}


def read(tmp_path, name, text, columns=PAIR):
    (tmp_path / name).write_text(text, "utf-8")
    return [cells for _, cells in read_table(tmp_path / name, columns, ReadOptions())]


@pytest.mark.parametrize("swallowed", [3, 8, 50])
def test_a_stray_quote_is_found_among_uneven_rows_and_real_cells_of_several_lines(
    tmp_path, swallowed
):
    real = 'source,target\n"два\nряда",两行\n'
    rows = ['да,"是', *["ну, да,好"] * (swallowed - 2), 'пять,5"']
    with pytest.raises(InputError, match=f"a.csv:4: a quotation mark opens {swallowed} lines"):
        read(tmp_path, "a.csv", real + "\n".join(rows))
    assert read(tmp_path, "a.csv", real + 'да,"ну, да\nну, нет\nвот, так"')[1][0] == "да"


def test_one_column_may_have_several_long_cells_but_not_a_lone_one(tmp_path):
    cell = '"' + "行\n" * 20 + '末"\n'
    with pytest.raises(InputError, match=r"a\.csv:3: a quotation mark opens 21 lines"):
        read(tmp_path, "a.csv", f"text\n一\n{cell}二\n", {"text": "text"})
    assert len(read(tmp_path, "a.csv", f"text\n一\n{cell}{cell}", {"text": "text"})) == 3


def test_an_object_of_columns_is_not_one_row(tmp_path):
    with pytest.raises(InputError, match="one object of columns"):
        read(tmp_path, "a.json", json.dumps({"source": ["一", "二"], "target": ["one", "two"]}))


@pytest.mark.parametrize("header", ["Source,Target,x", ",0,1"])
def test_a_header_is_no_row_under_numbered_columns(tmp_path, header):
    with pytest.raises(InputError, match=r"a\.csv:1: is a header"):
        read(tmp_path, "a.csv", f"{header}\na,б,в\n", {"source": "2", "target": "3"})


def test_a_header_may_be_decomposed_or_hold_marks_of_direction(tmp_path):
    text = "\u200fالنص,\u1100\u1173\u11af\nكلب,개\n"
    assert read(tmp_path, "a.csv", text, {"source": "النص", "target": "글"}) == [("كلب", "개")]


def test_a_broken_line_of_chinese_is_no_id(tmp_path):
    (path := tmp_path / "docs.tsv").write_text("z1\t动物\n熊猫吃竹子。\nz2\t植物\n", "utf-8")
    with pytest.raises(InputError, match=r"docs\.tsv:2: expected an id"):
        RecordFiles("doc", [path]).texts()


@pytest.mark.parametrize("before", ["好！", "है। ", 'said."', "จบ", "the token ", "type `"])
def test_the_end_of_a_text_is_told_from_a_mention_of_its_token(before):
    is_mention = before.startswith("t")
    assert bool(_END_OF_TEXT.search(f"{before}<|endoftext|> more")) != is_mention


def test_greek_capitals_and_plain_russian_match_their_marked_forms():
    assert split_terms("ΑΘΗΝΑ елка") == split_terms("Αθήνα Ёлка")


@pytest.mark.parametrize(
    ("references", "tokenizer"),
    [
        (["运行kubectl查看ConfigMap。", "打开PowerShell窗口。"], "zh"),
        (["PowerShellのConfigMapをkubectlで開く"], "char"),
        (["The word 中国 is the name of a country."], "13a"),
        (["ང་སློབ་གྲྭར་འགྲོ་གི་ཡིན།"], "intl"),
    ],
)
def test_latin_names_do_not_outvote_the_script_around_them(references, tokenizer):
    assert Conventions.of(references).bleu_tokenizer == tokenizer

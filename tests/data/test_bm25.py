"""BM25 in any script. Its figures on Cranfield are in tests/cli/test_rerank.py."""

import unicodedata

import pytest
from support import retrieval_recipe, write_lines

from seqmill.data.retrieval import bm25
from seqmill.data.retrieval.records import RecordFiles
from seqmill.data.seen.history import History
from seqmill.data.seen.record import SeenRecord
from seqmill.tasks.encoder.rerank.splits import Splitter
from seqmill.training.setup.request import read_request

# A query, the document that answers it, and one that shares no word with it.
SCRIPTS = {
    "zh": ("火车几点出发", "这趟火车早上从上海出发。", "苹果是一种常见的水果。"),
    "ja": ("かぎ", "かぎをなくした。", "かきを食べた。"),
    "ko": ("기차는 언제", "서울행 기차가 아침에 떠난다.", "사과는 흔한 과일이다."),
    "th": ("รถไฟ", "รถไฟออกจากกรุงเทพตอนเช้า", "แมวชอบกินปลา"),
    "hi": ("मेला", "गाँव में मेला लगा", "मुझे पत्र मिला"),
    "ar": ("القطار", "يغادر القِطَارُ صباحا", "التفاح فاكهة"),
    "am": ("ባቡሩ", "ባቡሩ፡ጠዋት፡ይነሳል።", "ድመቷ፡ዓሣ፡ትወዳለች።"),
    "ru": ("МОЙ", "Это мой поезд.", "Это мои книги."),
    "el": ("ΣΤΑΘΜΌΣ", "Ο σταθμός είναι κοντά.", "Το μήλο είναι φρούτο."),
}


def retrieve(tmp_path, documents, queries, *options):
    path = write_lines(tmp_path / "docs.tsv", [f"{name}\t{x}" for name, x in documents.items()])
    return bm25.retrieve(RecordFiles("doc", [path]), queries, 10, *options)


@pytest.mark.parametrize("forms", [("NFC", "NFC"), ("NFC", "NFD"), ("NFD", "NFC")])
def test_each_query_finds_its_own_document_alone(tmp_path, forms, capsys):
    queries = {name: unicodedata.normalize(forms[0], x[0]) for name, x in SCRIPTS.items()}
    documents = {
        f"{name}{number}": unicodedata.normalize(forms[1], texts[number])
        for name, texts in SCRIPTS.items()
        for number in (1, 2)
    }
    ranking = retrieve(tmp_path, documents, queries)
    assert {name: list(found) for name, found in ranking.items()} == {x: [f"{x}1"] for x in SCRIPTS}
    assert "word splitter: unicode+icu-" in capsys.readouterr().err


def test_english_is_ranked_as_in_format_1_and_without_icu(tmp_path, capsys):
    documents = {"a": "It's a 2.5-inch U.S. wing_tip", "b": "its wing, 5 inch", "c": "a tip"}
    queries = {"q": "it's 2.5 inch", "r": "WING tip"}
    ranking = retrieve(tmp_path, documents, queries)
    assert "word splitter: unicode\n" in capsys.readouterr().err
    assert ranking == retrieve(tmp_path, documents, queries, bm25.format_1_terms)


def test_a_resumed_run_of_format_1_keeps_its_candidates(tmp_path):
    recipe = retrieval_recipe(tmp_path) | {"data.valid": str(tmp_path / "list")}
    write_lines(tmp_path / "list", ["q0"])
    write_lines(tmp_path / "queries", ["q0\tMaße"])
    write_lines(tmp_path / "docs", ["d0-0\tMaße", "d0-1\tMasse"])
    data = read_request(recipe).recipe.data

    def candidates(history):
        with history.made_current():
            dataset, selection = Splitter(None, None).validation_split(data)
        with dataset._first_stage(selection, 10) as (found, *_):
            return len(found.documents)

    assert candidates(History()) == 2
    write_lines(tmp_path / "docs", ["id\ttext", 'd0-0\t"Maße"', "d0-1\tMasse", "d0-2"])
    assert candidates(History(SeenRecord(began_unrecorded=True), is_resuming=True)) == 1

import gzip
import json

import pytest
from support import counting_documents, write_documents, write_lines

from seqmill import InputError
from seqmill.data import documents
from seqmill.data.documents import TokenizedDocuments
from seqmill.data.store import open_store, tokenize_in_memory
from seqmill.data.tokenizers.learning import learn_tokenizer
from seqmill.tasks.common.documents import DocumentDataSection

DOCUMENTS = [*counting_documents(5, 1), ["  {indented} [MASK]\tand </s>", "x\u2028y"]]
TOKENIZER = learn_tokenizer([line for lines in DOCUMENTS for line in lines], 300)


def texts_of(path, sentences=False, **settings):
    section = DocumentDataSection(train={"path": str(path)}, **settings)
    return TokenizedDocuments(
        tokenize_in_memory(
            (section.sentences if sentences else section.documents)("train"), TOKENIZER
        )
    )


def decoded(texts):
    bounds = texts.documents.tolist()
    return [TOKENIZER.decode(texts.tokens[a:b]) for a, b in zip(bounds, bounds[1:], strict=False)]  # noqa: RUF007


@pytest.mark.parametrize("sentences", [False, True])
def test_every_way_of_saving_them_gives_the_same_tokens(tmp_path, sentences):
    expected = texts_of(write_documents(tmp_path / "clean.txt", DOCUMENTS), sentences)
    whole = ["\n".join(lines) for lines in DOCUMENTS]
    records = "\n".join(json.dumps({"id": 1, "text": text}) for text in ["", *whole])
    forms = {
        "gaps": ("\n \n" + "\n\n\t\n\n".join(whole)).encode(),
        "windows.txt": "\n\n".join(whole).replace("\n", "\r\n").encode("utf-16"),
        "a.jsonl.gz": gzip.compress(records.encode()),
        "crlf.ndjson": records.replace("\\n", "\\r\\n").encode(),
    }
    for name, content in forms.items():
        (tmp_path / name).write_bytes(content)
        assert texts_of(tmp_path / name, sentences).store.digest == expected.store.digest, name
    for number, lines in enumerate(DOCUMENTS):
        write_lines(tmp_path / f"part-{number}", lines)
    assert texts_of(tmp_path / "part-*", sentences).store.digest == expected.store.digest
    stored = TokenizedDocuments(open_store(expected.store.corpus, TOKENIZER, tmp_path))
    # Sentences lose their line breaks, and each gains a leading space.
    joined = [" ".join(lines) for lines in DOCUMENTS] if sentences else whole
    assert decoded(stored) == decoded(expected) == joined


def test_each_line_can_be_a_document(tmp_path):
    path = write_documents(tmp_path / "a.txt", DOCUMENTS)
    assert decoded(texts_of(path, document="line")) == [x for lines in DOCUMENTS for x in lines]


def test_a_long_document_is_tokenised_in_parts_and_stays_one(tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "_ROW_CHARACTERS", 30)
    texts = texts_of(write_documents(tmp_path / "a.txt", DOCUMENTS))
    rows = [row.cells[0] or "|" for row in texts.store.corpus]
    assert len(rows) > 2 * len(DOCUMENTS) == 2 * (len(texts.documents) - 1)
    assert "".join(rows) == "".join("\n".join(lines) + "|" for lines in DOCUMENTS)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("part-0", '{"text": "a"}', "set data.format=json, or data.format=text"),
        ("a.tsv", "id\ttext\na\t1\nb\t2.5\n", "its texts are all numbers"),
        ("a.txt", "\n \n", "holds no examples"),
        ("a.jsonl", '{"text": "a"}\n{"body": "b"}', r"a\.jsonl:2: .* data\.columns\.text"),
    ],
)
def test_what_holds_no_documents_is_refused(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=message):
        texts_of(tmp_path / name)


@pytest.mark.parametrize("between", ["\n{}\n", "{}\n\n", "{}", " {} "])
def test_another_tool_s_end_of_text_is_refused_until_it_is_the_separator(tmp_path, between):
    stories, token = ["One.\n\nThe end.", "Two.", "Three,\n  and four."], "<|endoftext|>"
    path = tmp_path / "a.txt"
    path.write_text("".join(story + between.format(token) for story in stories))
    with pytest.raises(InputError, match=r"a\.txt:[34]: .*data\.separator='<\|endoftext\|>'"):
        texts_of(path)
    assert decoded(texts_of(path, separator=token)) == stories
    path.write_text(f"The token {token} ends a text.")
    assert decoded(texts_of(path)) == [path.read_text()]

"""A language model's perplexity, against the loop in transformers' guide."""

import json

import pytest
import torch
from stock import write_stock

import seqmill

LINES = [" = Größe = ", " ", "one two 汉字 three 🙂 four.", "", "", "fünf sechs, sieben acht."] * 3
LENGTH = 16


@pytest.fixture(scope="module", params=["gpt2", "llama-3"])
def stock(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("perplexity") / "stock"
    model, tokenizer = write_stock(request.param, folder)
    return seqmill.load(folder), model, tokenizer


@torch.no_grad()
def by_the_guide(model, ids, length, stride):
    """Return the summed loss, and the number of tokens that it is of."""
    nats = tokens = done = 0
    for begin in range(0, len(ids), stride):
        window = torch.tensor([ids[begin : begin + length]])
        labels = window.clone()
        labels[:, : max(0, done - begin)] = -100
        if scored := int((labels[:, 1:] != -100).sum()):
            nats += model(window, labels=labels).loss.item() * scored
        tokens += scored
        done = begin + length
        if done >= len(ids):
            return nats, tokens


@pytest.mark.parametrize(
    ("name", "text", "overlap"),
    [
        ("ended.txt", "\n".join(LINES) + "\n", None),
        ("open.txt", "\n".join(LINES), 0),
        ("rows.jsonl", "\n\n".join(LINES), None),
    ],
    ids=["ended", "no-overlap", "table"],
)
def test_a_hub_model_is_scored_as_in_the_guide(stock, tmp_path, capsys, name, text, overlap):
    ours, model, tokenizer = stock
    rows = "".join(json.dumps({"text": line}) + "\n" for line in LINES)
    (tmp_path / name).write_text(rows if name.endswith("jsonl") else text, "utf-8")
    settings = {"data.valid": tmp_path / name, "data.max_length": LENGTH}
    found = ours.evaluate(settings if overlap is None else settings | {"valid.overlap": overlap})
    stride = LENGTH // 2 if overlap is None else LENGTH
    nats, tokens = by_the_guide(model, tokenizer(text)["input_ids"], LENGTH, stride)
    assert found["loss"] == pytest.approx(nats / tokens, rel=1e-5)
    said = capsys.readouterr().err
    assert f"no EOS token: {tokens} tokens" in said and f"a stride of {stride}" in said


def test_documents_are_strided_from_their_start_token_to_their_eos(stock, tmp_path):
    ours, model, tokenizer = stock
    documents = ["\n".join(LINES[2::3]), "fünf"]
    (tmp_path / "valid.txt").write_text("\n\n".join(documents), "utf-8")
    settings = {"data.valid": tmp_path / "valid.txt", "data.max_length": LENGTH}
    found = ours.evaluate(settings | {"data.document": "block"})
    sums = []
    for ids in tokenizer(documents, add_special_tokens=False)["input_ids"]:
        whole = [tokenizer.bos_token_id, *ids, tokenizer.eos_token_id]
        sums.append(by_the_guide(model, whole, LENGTH + 1, LENGTH // 2))
    nats, tokens = map(sum, zip(*sums, strict=True))
    assert found["loss"] == pytest.approx(nats / tokens, rel=1e-5)

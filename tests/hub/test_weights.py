"""A hub model has the weights that it has in transformers, and none is invented or dropped."""

import hashlib
import json
import shutil

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from stock import ROUNDING, logit_error, write_stock

import seqmill
from seqmill.core.model_folder import ModelFolder
from seqmill.hub.download import could_be_on_hub

TEXTS = ["one café 東京 😀.", "two"]


def rewrite(folder, weights=None, **settings):
    if weights is not None:
        save_file(weights, folder / "model.safetensors")
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def without(folder, part):
    weights = load_file(folder / "model.safetensors")
    kept = {name: value for name, value in weights.items() if part not in name}
    assert len(kept) < len(weights)
    rewrite(folder, kept)


@pytest.mark.parametrize(
    ("name", "embedding", "head"),
    [
        ("llama", "model.embed_tokens.weight", "lm_head.weight"),
        ("bart", "model.shared.weight", "lm_head.weight"),
        ("bert", "bert.embeddings.word_embeddings.weight", "cls.predictions.decoder.weight"),
        ("neox", "gpt_neox.embed_in.weight", "embed_out.weight"),
    ],
)
def test_a_config_that_says_tied_follows_the_stored_tensors(tmp_path, name, embedding, head):
    stock, tokenizer = write_stock(name, folder := tmp_path / "stock")
    weights = load_file(folder / "model.safetensors")
    weights[head] = torch.randn_like(weights[embedding])
    for _ in ("a head of its own", "the head alone"):
        rewrite(folder, weights, tie_word_embeddings=True)
        theirs = type(stock).from_pretrained(folder)
        assert torch.equal(theirs.get_output_embeddings().weight, weights[head])
        assert logit_error(seqmill.load(folder), theirs, tokenizer, TEXTS, TEXTS) < ROUNDING
        weights.pop(embedding, None)


def test_an_export_unties_a_head_that_differs(tmp_path, cli):
    write_stock("llama", folder := tmp_path / "stock")
    rewrite(folder, tie_word_embeddings=True)
    result = cli("export", folder, "--to", "transformers", "--out", out := tmp_path / "out")
    assert result.status == 0, result.err
    assert not hf.AutoConfig.from_pretrained(out).tie_word_embeddings


@pytest.mark.parametrize(
    ("name", "part"),
    [
        ("bert", "transform.LayerNorm"),
        ("llama", "lm_head"),
        ("t5", "decoder.final_layer_norm"),
        ("neox", "layers.1.mlp"),
        ("electra", "layer.0.output.dense.bias"),
    ],
)
def test_a_folder_that_lacks_weights_is_refused(tmp_path, name, part):
    write_stock(name, folder := tmp_path / "stock")
    without(folder, part)
    with pytest.raises(seqmill.InputError, match=f"it lacks .*{part}"):
        seqmill.load(folder)


@pytest.mark.parametrize("change", [{"num_hidden_layers": 1}, {"attention_bias": False}])
def test_weights_that_transformers_would_drop_are_refused(tmp_path, change):
    write_stock("neox", folder := tmp_path / "stock")
    rewrite(folder, **change)
    with pytest.raises(seqmill.InputError, match=r"has no place for .*layers"):
        seqmill.load(folder)


@pytest.mark.parametrize(("name", "part"), [("bert", "pooler"), ("electra", "out_proj.bias")])
def test_a_re_ranker_without_all_of_its_head_does_not_rank(tmp_path, name, part):
    write_stock(name, folder := tmp_path / "stock")
    auto = hf.AutoModelForSequenceClassification
    auto.from_pretrained(folder, num_labels=1).save_pretrained(folder)
    assert len(seqmill.load(folder).rerank("one", TEXTS)) == 2
    without(folder, part)
    with pytest.raises(seqmill.InputError):
        seqmill.load(folder).rerank("one", TEXTS)
    assert not any(part in name for name, _ in ModelFolder.open(folder).weights())


def test_a_damaged_download_is_refused(tmp_path):
    write_stock("gpt2", folder := tmp_path / "snapshot")
    link = folder / "model.safetensors"
    content = link.read_bytes()
    (tmp_path / "blobs").mkdir()
    blob = tmp_path / "blobs" / hashlib.sha256(content).hexdigest()
    shutil.move(link, blob)
    link.symlink_to(f"../blobs/{blob.name}")
    seqmill.load(folder)
    blob.write_bytes(content[:-64] + bytes(64))
    with pytest.raises(seqmill.InputError, match="is damaged: its checksum is not the hub's"):
        seqmill.load(folder)
    link.unlink()
    link.write_bytes(content[:-64])
    with pytest.raises(seqmill.InputError, match=r"cannot read .*model.safetensors"):
        seqmill.load(folder)


def test_the_manuals_folders_are_never_names_on_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert not any(map(could_be_on_hub, ["runs/ende", "Models/ende@main", "exports/ende"]))
    assert could_be_on_hub("runsmith/ende")

"""What a run records of itself, and what the card of its export says and leaves out."""

import getpass
import hashlib
import json
import re
import shutil
import socket
from pathlib import Path

import pytest
import sentencepiece
import torch
import yaml
from huggingface_hub import ModelCard
from sacrebleu import BLEU, CHRF
from stock import write_stock
from support import ONE_UPDATE, document_recipe, number_pairs, write_lines

import seqmill
from seqmill.interop.local_paths import remove_paths_from_settings
from seqmill.recipe.parse import parse
from seqmill.recipe.shareable import languages_of, shareable_settings
from seqmill.recipe.sources import from_mapping
from seqmill.tasks.seq2seq.recipe import Seq2SeqRecipe

STORED = Path(__file__).parents[1] / "stored/format-1"


def exported_card(cli, model, out, library="transformers"):
    result = cli("export", model, "--to", library, "--out", out)
    assert result.status == 0, result.err
    return ModelCard.load(out / "README.md")


def scores_in(card):
    return {result.metric_type: result for result in card.data.eval_results}


def assert_private(folder, *secrets):
    for file in folder.iterdir():
        content = file.read_bytes()
        assert not [secret for secret in secrets if str(secret).encode() in content], file.name
    words = set(re.findall(r"[\w.-]+", (folder / "README.md").read_text("utf-8")))
    assert not words & {getpass.getuser(), socket.gethostname()}


def digest(model):
    return hashlib.sha256(Path(model, "model.safetensors").read_bytes()).hexdigest()


def test_the_card_of_a_copied_or_averaged_model(recipe, cli, tmp_path):
    pairs = list(dict.fromkeys(number_pairs(70, 1)))
    lines = [json.dumps({"translation": {"en": a, "no": b}}) for a, b in pairs]
    files = {"data.train": write_lines(tmp_path / "secret-train.jsonl", lines[:50])}
    files["data.valid"] = write_lines(tmp_path / "secret-valid.jsonl", lines[50:55])
    sentencepiece.SentencePieceTrainer.train(
        input=write_lines(tmp_path / "secret.txt", map(" ".join, pairs)),
        model_prefix=tmp_path / "secret",
        vocab_size=35,
        self_test_sample_size=50,
        minloglevel=2,
    )
    files["tokenizer.path"] = tmp_path / "secret.model"
    recipe = {key: x for key, x in recipe.items() if not key.startswith("data.")} | files
    recipe |= {"data.columns.source": "translation.en", "data.columns.target": "translation.no"}
    run = seqmill.train(recipe, {"data.max_length": 64, "checkpoint.every": 5})
    mean = seqmill.average(run.path, out=tmp_path / "mean")
    copy = shutil.copytree(run.path / "model", tmp_path / "far/away/copy")
    shutil.rmtree(run.path)

    for model, metrics, library in (
        (mean.path, mean.metrics, "ctranslate2"),
        (copy, run.metrics, "transformers"),
    ):
        card = exported_card(cli, model, tmp_path / library, library)
        assert (card.data.pipeline_tag, card.data.language) == ("translation", ["en", "no"])
        assert card.data.base_model is None and card.data.library_name == library
        scores = scores_in(card)
        values = {name: score.metric_value for name, score in scores.items()}
        assert values == pytest.approx(metrics, abs=1e-4)
        for name, scorer in (("bleu", BLEU), ("chrf", CHRF)):
            signature = str(scorer(references=[["a"]]).get_signature())
            assert scores[name].metric_args == {"signature": signature}
            assert signature.replace("|", r"\|") in card.text
        assert "| Training | 50 |" in card.text and "| Validation | 5 |" in card.text
        assert ("mean of 2 models, of updates 5, 6" in card.text) == (model == mean.path)
        assert_private(
            tmp_path / library, tmp_path, "secret", *(a for a, _ in pairs if len(a) > 20)
        )

    published = yaml.safe_load(re.search(r"```yaml\n(.*?)```", card.text, re.DOTALL)[1])
    again = seqmill.train(published, files | {"out": tmp_path / "again", "train.device": "cpu"})
    assert digest(again.path / "model") == digest(copy)


def test_a_run_records_its_start_and_only_a_hub_id_is_a_base_model(cli, tmp_path):
    cached = tmp_path / "models--someone--tiny/snapshots" / ("a" * 40)
    cached.parent.mkdir(parents=True)
    write_stock("gpt2", cached)
    recipe = document_recipe(tmp_path, "causal_lm") | {"train.steps": 2, "optim.lr": 0.01}
    recipe = {key: x for key, x in recipe.items() if not key.startswith("model.")}
    first = seqmill.train(recipe, {"model.init": cached}).path
    second = recipe | {"model.init": first, "out": tmp_path / "second"}
    seqmill.train(second, ONE_UPDATE | {"train.precision": "bf16"})
    seqmill.train(second, {"train.precision": "fp32"})

    record = json.loads((tmp_path / "second/provenance.json").read_text())
    start = record["started_from"]
    assert (start["sha256"], start["update"]) == (digest(first / "model"), 2)
    assert record["environments"][-1]["versions"]["torch"].split("+")[0] in torch.__version__
    assert record["environments"][-1]["precision"] == "fp32"
    card = exported_card(cli, tmp_path / "second", tmp_path / "export")
    assert (card.data.base_model, card.data.pipeline_tag) == ("someone/tiny", "text-generation")
    assert (
        f"update 2 of a run that began as `someone/tiny` (SHA-256 `{start['sha256']}`)" in card.text
    )
    assert_private(tmp_path / "export", tmp_path)
    published = json.loads((first / "model/provenance.json").read_text())["recipe"]
    assert published["model.init"] == f"someone/tiny@{'a' * 40}"


def test_a_record_of_other_weights_gives_no_scores(recipe, cli, tmp_path):
    run = seqmill.train(recipe, {"data.max_length": 16}).path
    shutil.copy(run / "before-decay/step-2/model.safetensors", run / "model")
    card = exported_card(cli, run, tmp_path / "export")
    assert (
        card.data.eval_results is None and "does not know this model's training data" in card.text
    )
    assert "model.width: 16" in card.text
    assert_private(tmp_path / "export", tmp_path)


def test_a_model_of_the_first_release_has_its_recipe_and_its_update(recipe, cli, tmp_path):
    run = STORED / "seq2seq/run"
    assert "data.train.source: PATH" in exported_card(cli, run, tmp_path / "export").text
    recipe = {key: x for key, x in recipe.items() if not key.startswith("model.")}
    tuned = seqmill.train(recipe, {"model.init": run, "train.steps": 1, "data.max_length": 32})
    start = json.loads((tuned.path / "provenance.json").read_text())["started_from"]
    assert (start["update"], start["sha256"]) == (2, digest(run / "model"))


@pytest.mark.parametrize(
    ("settings", "source", "target"),
    [
        ({"data.train.source": "a.de-en.de", "data.train.target": "a.de-en.en.gz"}, "de", "en"),
        ({"data.train.source": "a.src", "data.train.target": "a.tgt"}, "", ""),
        ({"data.columns.source": "id", "data.columns.target": "text"}, "", ""),
        ({"data.source_tag": "eng_Latn", "data.target_tag": "hau_Latn"}, "eng", "hau"),
        ({"data.target_tag": "<summary>", "valid.language": "pt-BR"}, "", "pt"),
        ({"data.train": [{"path": x, "target_tag": f"<2{x}>"} for x in ("de", "fr")]}, "", "de fr"),
    ],
)
def test_languages_are_given_only_where_they_are_known(settings, source, target):
    languages = languages_of(parse(Seq2SeqRecipe, from_mapping(settings)))
    assert (languages.source, languages.target) == (source.split(), target.split())


def test_no_key_publishes_a_path(tmp_path):
    settings = {"data.train": [{"source": "secret", "target": "secret", "weight": 2.0}]}
    settings |= {"stages": [{"data": "secret", "schedule": "cosine"}], "loss.reward": "secret:f"}
    settings |= dict.fromkeys(("out", "data.cache", "model.init", "tokenizer.path"), "secret")
    published = shareable_settings(parse(Seq2SeqRecipe, from_mapping(settings)))
    assert "secret" not in str(published)
    assert published["stages"] == [{"data": "PATH", "schedule": "cosine"}]
    config = {"vocab_file": "secret", "encoder": {"_name_or_path": "secret", "width": 1}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    remove_paths_from_settings(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text()) == {"encoder": {"width": 1}}

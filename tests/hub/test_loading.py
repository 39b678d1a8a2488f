"""Finding a model, the forms that its files take, and what is refused."""

import json
import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch
from safetensors.torch import load_file
from stock import ROUNDING, logit_error, write_stock
from support import TOY_RECIPES, assert_close, run_command

import seqmill

LINES = ["one two [MASK].", "eins"]


def edit(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_older_and_sharded_files_give_the_same_model(tmp_path):
    stock, tokenizer = write_stock("bert", folder := tmp_path / "stock")
    expected = seqmill.load(folder).search(LINES)
    weights = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    stock.save_pretrained(folder, max_shard_size="8KB")
    assert len(list(folder.glob("model-*"))) > 1 and seqmill.load(folder).search(LINES) == expected
    for path in [*folder.glob("model*"), folder / "tokenizer.json"]:
        path.unlink()
    renamed = {
        n.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): x
        for n, x in weights.items()
    }
    torch.save(renamed, folder / "pytorch_model.bin")
    table = tokenizer.get_vocab()
    pieces = {index: piece for piece, index in table.items()}
    (folder / "vocab.txt").write_text(
        "".join(f"{pieces[n]}\n" for n in range(len(pieces))), "utf-8"
    )
    assert seqmill.load(folder).search(LINES) == expected


def test_an_encoder_without_heads_embeds_and_gains_them_in_training(tmp_path, capsys):
    stock, tokenizer = write_stock("bert", folder := tmp_path / "stock")
    stock.bert.save_pretrained(folder)
    model = seqmill.load(folder)
    expected = stock.bert(**tokenizer(["eins zwei"], return_tensors="pt")).last_hidden_state.mean(1)
    assert_close(model.embed(["eins zwei"]), expected)
    with pytest.raises(seqmill.InputError, match="no head for masked tokens"):
        model.generate(LINES)
    recipe = {k: x for k, x in TOY_RECIPES["bert"](tmp_path).items() if not k.startswith("model.")}
    run = seqmill.train(recipe, {"model.init": folder})
    assert "model.init lacks logits.bias, heads.dense.weight" in capsys.readouterr().err
    assert "nsp_loss" not in run.metrics and "MASK" not in seqmill.load(run.path).generate(LINES)[0]


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        (
            "bert",
            {"intermediate_size": 25},
            r"intermediate.dense.weight gives the shape \[24, 16\] where \[25, 16\]",
        ),
        ("bert", {"num_hidden_layers": 3}, "it lacks encoder.layer.2"),
        ("bert", {"num_hidden_layers": 1}, "no place for encoder.layer.1"),
        ("bert", {"vocab_size": 9}, "the model has 9 pieces and its tokenizer"),
        ("bert", {"hidden_size": "wide"}, "config.json: hidden_size"),
        ("t5", {"d_ff": 25}, r"gives the shape \[24, 16\] where \[25, 16\]"),
        ("llama", {"quantization_config": {"bits": 4}}, "is quantised"),
        ("llama", {"model_type": "vit"}, "no language-modelling head"),
    ],
)
def test_a_model_that_does_not_fit_its_settings_is_refused(tmp_path, name, changes, message):
    write_stock(name, folder := tmp_path / "stock")
    edit(folder, **changes)
    with pytest.raises(seqmill.InputError, match=message):
        seqmill.load(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.width": 32}, "model.width would be 32, but .* have 16"),
        ({"task": "bert"}, "is a model for task=causal_lm"),
    ],
)
def test_a_recipe_that_does_not_fit_the_model_is_refused(tmp_path, changes, message):
    write_stock("gpt2", folder := tmp_path / "stock")
    recipe = {
        k: x for k, x in TOY_RECIPES["causal_lm"](tmp_path).items() if not k.startswith("model.")
    }
    with pytest.raises(seqmill.InputError, match=message):
        seqmill.train(recipe, changes | {"model.init": folder})


@pytest.mark.parametrize("name", ["gpt2", "neox"])
def test_code_that_comes_with_a_model_is_never_run(tmp_path, cli, name):
    write_stock(name, folder := tmp_path / "stock")
    expected = seqmill.load(folder).generate(LINES, max_length=3)
    (folder / "own.py").write_text(f"open({str(tmp_path / 'sprung')!r}, 'w')")
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    edit(folder, auto_map=classes, _attn_implementation_internal="own", attn_implementation="own")
    assert seqmill.load(folder).generate(LINES, max_length=3) == expected
    assert cli("export", folder, "--to", "transformers", "--out", tmp_path / "out").status == 0
    edit(folder, model_type="own")
    with pytest.raises(seqmill.InputError, match="code that comes with a model is never run"):
        seqmill.load(folder)
    assert not (tmp_path / "sprung").exists()


class NoSuchModel(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(404)
        self.send_header("X-Error-Code", "RepoNotFound")
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.mark.parametrize(
    ("listening", "message"), [(True, "no such model"), (False, "check the network")]
)
def test_an_unknown_name_and_no_network_are_one_clear_error(tmp_path, listening, message):
    with HTTPServer(("127.0.0.1", 0), NoSuchModel) as server:
        own = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
        own |= {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1", "HF_HUB_OFFLINE": "0"}
        if listening:
            threading.Thread(target=server.serve_forever, daemon=True).start()
        else:
            server.server_close()
        result = run_command(
            "evaluate", "someone/nothing", env=os.environ | own, text=True, cwd=tmp_path
        )
        if listening:
            server.shutdown()
    assert (
        result.returncode == 2 and len(result.stderr.splitlines()) == 1 and message in result.stderr
    )


def test_a_model_in_the_hubs_cache_loads_without_a_network(tmp_path, monkeypatch):
    repository, commit = tmp_path / "models--someone--tiny", "a" * 40
    for name in ("refs", "snapshots"):
        (repository / name).mkdir(parents=True)
    (repository / "refs/main").write_text(commit)
    stock, tokenizer = write_stock("gpt2", repository / "snapshots" / commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert logit_error(seqmill.load("someone/tiny", device="cpu"), stock, tokenizer) < ROUNDING


def test_a_mistyped_path_is_not_looked_for_on_the_hub(tmp_path, monkeypatch):
    (tmp_path / "runs").mkdir()
    monkeypatch.chdir(tmp_path)
    with pytest.raises(seqmill.InputError, match="runs/ende is not a run folder"):
        seqmill.load("runs/ende")

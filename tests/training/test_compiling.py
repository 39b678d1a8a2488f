"""`train.compile`: whole graphs that blocks share, no recompiling, and the same gradients."""

import os
import tempfile
from collections import Counter

import pytest
import torch
from support import (
    TOY_RECIPES,
    VARIANTS,
    assert_close_runs,
    assert_same_run,
    first_gradient,
    relative_error,
)
from torch._dynamo.backends.common import aot_autograd
from torch._inductor.exc import InductorError

import seqmill
from seqmill.nn import compiling

COMPILED = {"train.compile": True}


@pytest.fixture(autouse=True)
def _own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", f"{tempfile.gettempdir()}/torchinductor_someone")


def compile_with(monkeypatch, backend):
    """Trace as `compile_whole` does, but for a backend that is quicker than Inductor."""
    real, graphs = torch.compile, Counter()

    def compile_quickly(function, options, **settings):
        def count(graph, inputs):
            graphs[function.__name__] += 1
            return backend(graph, inputs)

        return real(function, backend=count, **settings)

    monkeypatch.setattr(torch, "compile", compile_quickly)
    return graphs


def as_traced(graph, _):
    return graph.forward


@pytest.mark.parametrize(
    ("task", "variant", "expected"),
    [
        ("seq2seq", "untied-all-dropout", {"_add_up": 1, "_run_sublayers": 2, "_finish": 1}),
        ("causal_lm", "rms-rotary-swiglu", {"_add_up": 1, "_run_sublayers": 1, "_finish": 1}),
        # The last block finishes only the tokens that have targets.
        ("bert", "post-learned-gelu", {"_add_up": 1, "_run_sublayers": 2, "_finish": 1}),
    ],
)
def test_blocks_share_a_whole_graph_and_fifty_updates_add_none(
    tmp_path, monkeypatch, capsys, task, variant, expected
):
    recipe = TOY_RECIPES[task](tmp_path) | {f"model.{k}": v for k, v in VARIANTS[variant].items()}
    recipe |= {"model.layers": 3, "model.dropout": 0.1, "train.steps": 50, "log.every": 25}
    recipe |= {"valid.every": 25, "valid.metric": "loss", "optim.name": "adamw"}
    graphs = compile_with(monkeypatch, as_traced)
    compiled = seqmill.train(recipe | COMPILED).path
    assert graphs == expected
    assert "Compiling failed" not in capsys.readouterr().err
    assert_close_runs(compiled, seqmill.train(recipe, {"out": tmp_path / "usual"}).path, 2e-3)


def test_inductor_gives_the_usual_gradient_and_caches_in_the_users_folder(tmp_path, capsys):
    recipe = TOY_RECIPES["causal_lm"](tmp_path) | {"model.dropout": 0.1}
    usual, expected = first_gradient(recipe)
    compiled, found = first_gradient(recipe | COMPILED)
    assert not compiled.local_batch.shapes.compiler.has_failed, capsys.readouterr().err
    assert compiled.sums == pytest.approx(usual.sums, rel=1e-5)
    assert relative_error(found, expected) < 1e-5
    assert any((tmp_path / "home/seqmill/compiled").glob("fxgraph/*"))


def test_a_cache_folder_that_the_user_chose_is_kept(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "chosen"))
    compiling.Compiler()
    assert os.environ["TORCHINDUCTOR_CACHE_DIR"] == str(tmp_path / "chosen")


def fail(*_):
    raise InductorError(OSError("no C++ compiler"), None)


@pytest.mark.parametrize("backend", [fail, aot_autograd(fw_compiler=as_traced, bw_compiler=fail)])
@pytest.mark.filterwarnings("ignore:Your compiler for AOTAutograd")
def test_a_failure_to_compile_either_pass_costs_only_a_warning(
    tmp_path, monkeypatch, capsys, backend
):
    recipe = TOY_RECIPES["causal_lm"](tmp_path)
    fixed = seqmill.train(recipe, {"out": tmp_path / "fixed", "train.fixed_shapes": True}).path
    compile_with(monkeypatch, backend)
    assert_same_run(seqmill.train(recipe | COMPILED).path, fixed)
    assert capsys.readouterr().err.count("Compiling failed") == 1

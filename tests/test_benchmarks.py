"""The benchmarks' scripts on toy data, with the CPU standing in for the GPU in gpu.py."""

import importlib
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import typer

import seqmill
from seqmill.cli.main import app
from seqmill.core.registry import BUILT_IN

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"
# The script itself, with faulty rows put before its own.
WITH_FAULTY_ROWS = """
import os, sys, time

sys.path.insert(0, sys.argv.pop(1))
import gpu

gpu.set_environment("cpu")
from gpu_checks import fast_paths, runner
from gpu_checks.bench import Row, seqmill
from gpu_checks.rows import ROWS
from gpu_checks.training import compare_runs

def train_with_another_seed(bench):
    run = bench.train("run", bench.recipe("bert") | bench.on_device() | {"seed": 2})
    compare_runs(bench, run, bench.cpu_run("bert"), "bert", "fp32")

def train_on_a_path_that_falls_back(bench):
    fast_paths.train_and_resume(bench, "fixed", "convs2s", ["fp32"])

def read_during_capture(bench):
    with fast_paths._changing_the_loss(lambda _, loss: loss + 0 * loss.item()):
        fast_paths.train_with(bench, {"train.steps": 2})

def hang(bench):
    print("about to hang", flush=True)
    (bench.folder / "hanging").touch()
    time.sleep(600)

# Only the row that hangs runs out of time, and at once, however busy the machine is.
poll = runner._Job.poll
runner._Job.poll = lambda job, limit: poll(job, 0 if (job._folder / "hanging").exists() else limit)

ROWS[:0] = [
    Row("faulty-result", train_with_another_seed),
    Row("faulty-nan", lambda bench: bench.compare("x", [1, float("nan")], [1, 2], 0.1)),
    Row("faulty-command", lambda bench: seqmill("train", "task=none")),
    Row("faulty-crash", lambda bench: os.kill(os.getpid(), 9)),
    Row("faulty-exit", lambda bench: os._exit(0)),
    Row("faulty-hang", hang),
    Row("faulty-idle", lambda bench: None),
    Row("faulty-fallback", train_on_a_path_that_falls_back),
    Row("faulty-capture", read_during_capture),
    Row("faulty-timing", lambda bench: sys.exit("the peer failed"), budget=60),
    Row("optional", lambda bench: 1 / 0, needs=["no_such_library"]),
]
gpu.main()
"""


@pytest.fixture
def gpu_checks(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    importlib.import_module("gpu_checks.rows")
    return sys.modules["gpu_checks"]


def test_every_task_and_every_command_has_a_row(gpu_checks):
    names = [row.name for row in gpu_checks.rows.ROWS]
    assert len(set(names)) == len(names)
    for task in BUILT_IN:
        assert f"train-{task}" in names
        assert gpu_checks.toy_data.VARIANTS[task].settings["task"] == task
    for name, command in typer.main.get_command(app).commands.items():
        for full_name in [f"{name}-{sub}" for sub in getattr(command, "commands", ())] or [name]:
            assert any(f"{row}-".startswith(f"{full_name}-") for row in names), full_name


@pytest.mark.skipif(sys.platform != "linux", reason="the script forks")
def test_faulty_rows_fail_and_later_rows_still_run(tmp_path):
    log = tmp_path / "gpu.log"
    arguments = ["faulty", "optional", "embed-bert", "import-fairseq-fconv", "time-default-fixed"]
    arguments += ["--device", "cpu"]
    command = [sys.executable, "-c", WITH_FAULTY_ROWS, BENCHMARKS, *arguments]
    result = subprocess.run([*command, "--jobs", "1", "--out", log], capture_output=True, text=True)
    assert result.returncode == 1, result.stderr
    rows = re.findall(r"^(\S+) +(ok|FAILED|skipped) +[\d.]+  (.*)$", result.stdout, re.MULTILINE)
    expected = [
        ("faulty-result", "FAILED", "in fp32"),
        ("faulty-nan", "FAILED", "inf of"),
        ("faulty-command", "FAILED", "exited with 2"),
        ("faulty-crash", "FAILED", "killed"),
        ("faulty-exit", "FAILED", "exited early"),
        ("faulty-hang", "FAILED", "did not end"),
        ("faulty-idle", "FAILED", "compared nothing"),
        ("faulty-fallback", "FAILED", "fell back: The run goes on without"),
        ("faulty-capture", "FAILED", "fell back: capturing failed"),
        ("optional", "skipped", "no_such_library"),
        ("embed-bert", "ok", "vectors"),
        ("import-fairseq-fconv", "ok", "in fp32"),
        ("faulty-timing", "FAILED", "the peer failed"),
        ("time-default-fixed", "ok", "tokens/s"),
    ]
    assert [row[:2] for row in rows] == [row[:2] for row in expected], log.read_text()
    for (_, _, detail), (_, _, phrase) in zip(rows, expected, strict=True):
        assert phrase in detail
    assert "3 passed, 10 failed and 1 skipped" in result.stdout
    assert "about to hang" in log.read_text() and "no such task" in log.read_text()


@pytest.mark.parametrize(
    ("name", "status", "is_proved"),
    [
        ("time-big-fairseq", "FAILED", True),
        ("time-bleu", "skipped", True),
        ("demo", "skipped", True),
        ("time-big-compiled", "FAILED", False),
        ("fixed-skip", "skipped", False),
        ("train-elmo", "FAILED", False),
    ],
)
def test_only_a_full_pass_proves_the_fast_paths(gpu_checks, name, status, is_proved):
    runner = importlib.import_module("gpu_checks.runner")
    rows = gpu_checks.rows.ROWS
    statuses = {row.name: "ok" for row in rows} | {name: status}
    machine = gpu_checks.bench.Machine("cuda", "", 1, True, "fork", 80, [9, 0])
    verdict = runner.verdict(rows, statuses, machine)
    assert ("SEQMILL_TRUST_GPU=1" in verdict and "(9, 0)" in verdict) == is_proved
    assert (name in verdict) != is_proved


def test_the_unigram_baseline_is_scored_beside_a_run(recipe, tmp_path, monkeypatch, capsys):
    settings = {
        "task": "causal_lm",
        "out": tmp_path / "language-model",
        "data.train": recipe["data.train.source"],
        "data.valid": recipe["data.valid.source"],
        "model.preset": "tiny",
        "train.steps": 1,
    }
    run = seqmill.train(settings).path
    monkeypatch.syspath_prepend(BENCHMARKS)
    monkeypatch.setattr(sys, "argv", ["baselines.py", str(run)])
    runpy.run_path(str(BENCHMARKS / "baselines.py"), run_name="__main__")
    printed = capsys.readouterr().out
    perplexity = float(re.search(r"A unigram model: ([\d.]+);", printed)[1])
    assert 1 < perplexity < seqmill.load(run).evaluate()["perplexity"]

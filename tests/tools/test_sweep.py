"""Sweeps: ordinary runs, which survive being killed, added to and trained for longer."""

import re
import shutil
import signal
import time
import unicodedata
from pathlib import Path
from types import SimpleNamespace

import forks
import pytest
import torch
from groups import all_gone, family, started
from hypothesis import given
from hypothesis import strategies as st
from support import COMMAND, assert_same_run, newest_checkpoint, rows, snapshot, words

import seqmill
from seqmill import InputError
from seqmill.parallel.resources import Resources
from seqmill.reporting.sweep_folder import SweepFolder
from seqmill.tasks.seq2seq.task import Seq2Seq
from seqmill.tools.sweep import sharing
from seqmill.tools.sweep.folder import claim_sweep
from seqmill.tools.sweep.names import folder_names
from seqmill.tools.sweep.values import parse_vary


@pytest.fixture
def base(recipe, tmp_path):
    return recipe | {"out": str(tmp_path / "sweep"), "train.steps": 2, "valid.max_examples": 1}


def wait_for(child, folder, pattern):
    while not any(folder.glob(pattern)):
        assert child.poll() is None, child.stderr.read()
        time.sleep(0.005)


def test_a_sweep_that_is_killed_twice_has_the_weights_of_separate_runs(base, tmp_path):
    base |= {"train.steps": 8, "checkpoint.every": 2}
    out = Path(base["out"])
    command = [*COMMAND, "sweep", *words(base), "--jobs=2", "--vary=optim.lr=1e-2,0.002,0.005"]
    said = ""
    for rate in (0.01, 0.005):
        with started(command, forks.Popen) as child:
            wait_for(child, out, f"optim.lr={rate}/checkpoints/step-*")
            runs = family(child)
            child.kill()
            assert child.wait() == -signal.SIGKILL and runs and all_gone(runs)
            said += child.stderr.read()
    last = forks.run(command, text=True)
    assert last.returncode == 0, last.stderr
    said += last.stderr + "".join(log.read_text() for log in (out / "logs").iterdir())
    assert "Resuming optim.lr=" in said
    assert said.count("Tokenising") == said.count("Learning a vocabulary") == 1
    assert not [*out.glob("*/cache"), *out.glob(".partial-*")]
    for rate in (0.01, 0.002, 0.005):
        alone = seqmill.train(base, {"optim.lr": rate, "out": tmp_path / str(rate)})
        assert_same_run(out / f"optim.lr={rate}", alone.path)


def test_a_sweep_outlives_a_killed_run_and_saves_on_ctrl_c(base):
    out = Path(base["out"])
    command = [*COMMAND, "sweep", *words(base), "train.steps=100000", "--vary", "seed=1,2,3"]
    with started(command, forks.Popen) as child:
        wait_for(child, out, "seed=1/metrics.jsonl")
        family(child)[0].kill()
        wait_for(child, out, "seed=2/metrics.jsonl")
        child.send_signal(signal.SIGINT)
        assert child.wait() == 130 and "the same command resumes" in child.stderr.read()
    killed, stopped, waiting = (row.state for row in seqmill.report(out).rows)
    assert killed.startswith("failed: its process was killed by SIGKILL")
    assert stopped == f"stopped at update {newest_checkpoint(out / 'seed=2').name[5:]}"
    assert waiting == "not started"


def test_a_failed_run_has_its_reason_and_is_tried_again(base, cli, sweeps_in_process, monkeypatch):
    losses = Seq2Seq.losses

    def faulty(self, model, inputs):
        if next(model.parameters()).shape[-1] == 32:
            raise ZeroDivisionError("a bug")
        return losses(self, model, inputs)

    monkeypatch.setattr(Seq2Seq, "losses", faulty)
    result = cli("sweep", *words(base), "--vary", "model.width=32,16")
    assert result.status == 1 and "failed: ZeroDivisionError: a bug" in result.out
    assert "a bug" in Path(base["out"], "report.html").read_text()
    assert cli("sweep", *words(base), "--vary", "model.width=16").status == 0
    monkeypatch.setattr(Seq2Seq, "losses", losses)
    again = seqmill.sweep(base, vary={"model.width": [32, 16]})
    assert not again.failed and [row.rank for row in again.rows] == [1, 2]


def test_a_new_value_of_a_data_key_does_not_hide_a_changed_file(base, sweeps_in_process):
    seqmill.sweep(base, vary={"data.max_length": [40]})
    assert len(seqmill.sweep(base, vary={"data.max_length": [50]}).rows) == 2
    for side in ("source", "target"):
        with open(base[f"data.train.{side}"], "a") as file:
            file.write("one more\n")
    with pytest.raises(InputError, match=r"data\.train has changed"):
        seqmill.sweep(base, vary={"data.max_length": [30]})


def test_values_and_keys_are_added_without_redoing_anything(base, sweeps_in_process, tmp_path):
    def sweep(vary, **changes):
        result = seqmill.sweep(base, changes, vary=vary)
        return [run.name for run in result.runs], len(result.rows)

    assert sweep({"optim.lr": [0.001]}) == (["optim.lr=0.001"], 1)
    first = Path(base["out"], "optim.lr=0.001")
    before = snapshot(first)
    assert sweep({"optim.lr": ["1e-2", "1e-3"]}) == (["optim.lr=0.01", "optim.lr=0.001"], 2)
    # The first run had this seed by default, and this optimiser was chosen for it.
    names, _ = sweep({"seed": [1, 2], "optim.name": ["muon"], "optim.lr": [0.001]})
    assert names == [first.name, "optim.lr=0.001,seed=2,optim.name=muon"]
    base["out"] = shutil.move(base["out"], tmp_path / "moved")
    assert sweep({"optim.lr": [0.001]}) == ([first.name], 2)
    shutil.move(base["out"], first.parent)
    assert snapshot(first) == before

    base["out"] = first.parent
    before = snapshot(first.parent)
    with pytest.raises(InputError, match=r"model\.ffn was 32 and is now 16.*--vary model\.ffn="):
        sweep({"optim.lr": [0.5]}, **{"model.ffn": 16})
    for side in ("source", "target"):
        with open(base[f"data.train.{side}"], "a") as file:
            file.write("one more\n")
    for rate in (0.5, 0.001):
        with pytest.raises(InputError, match=r"data\.train has changed"):
            sweep({"optim.lr": [rate]})
    assert {path: snapshot(first.parent)[path] for path in before} == before


def test_a_run_that_was_trained_for_longer_keeps_its_place(base, sweeps_in_process):
    vary = {"optim.lr": [0.01, 0.001]}
    first = seqmill.sweep(base, vary=vary)
    longer = seqmill.train(first.best / "recipe.yaml", {"train.steps": 4})
    before = snapshot(first.best)
    again = seqmill.sweep(base, vary=vary)
    assert snapshot(first.best) == before and not again.failed
    *ranked, unranked = again.rows
    assert [(x.rank, x.runs, x.scores) for x in ranked] == [
        (x.rank, x.runs, x.scores) for x in first.rows
    ]
    assert (unranked.rank, unranked.state, unranked.updates) == (None, "trained for longer", 4)
    assert unranked.means == longer.metrics
    raised = seqmill.sweep(base, {"train.steps": 4}, vary=vary)
    assert [(row.rank, row.updates) for row in raised.rows] == [(1, 4), (2, 4)]
    assert snapshot(first.best) == before


def test_new_runs_must_have_the_defaults_that_lengthened_ones_keep(base, sweeps_in_process):
    base |= {"optim.name": "adamw", "optim.warmup": None}
    seqmill.sweep(base, {"train.steps": 5}, vary={"seed": [1]})
    base["train.steps"] = 6
    with pytest.raises(InputError, match=r"add optim\.warmup=0$"):
        seqmill.sweep(base, vary={"seed": [1, 2]})
    result = seqmill.sweep(base, {"optim.warmup": 0}, vary={"seed": [1, 2]})
    first, second = ([row["lr"] for row in rows(run, "train")] for run in result.runs)
    assert first == second and len(result.rows) == 1


def test_a_run_that_stopped_early_keeps_its_rank_when_the_sweep_is_raised(base, sweeps_in_process):
    base |= {"valid.every": 1, "valid.patience": 1, "optim.lr": 1e-30}
    for steps in (20, 40):
        (row,) = seqmill.sweep(base, {"train.steps": steps}, vary={"seed": [1]}).rows
        assert (row.state, row.updates) == ("finished", 2)


def test_corpora_and_stages_can_be_varied(base, sweeps_in_process):
    corpus = {side: base.pop(f"data.train.{side}") for side in ("source", "target")}
    base |= {"data.train": [corpus | {"weight": 1}] * 2, "stages": [{"steps": 1}, {"lr": 0.1}]}
    vary = {"data.train.2.weight": [1, 3], "stages.2": [{"lr": 0.002}]}
    result = seqmill.sweep(base, vary=vary)
    assert result.runs[1].name == "data.train.2.weight=3.0,stages.2.lr=0.002"
    assert {row.settings["data.train.2.weight"] for row in result.rows} == {"1.0", "3.0"}
    assert rows(result.runs[1], "train")[1]["lr"] <= 0.002
    assert seqmill.sweep(base, vary=vary).runs == result.runs


@pytest.mark.parametrize(
    ("vary", "message"),
    [
        ("optim.lr=0.01,fast", "in the run with optim.lr=fast"),
        ("optim.lr=0.001,1e-3", "the same run twice"),
        ("optim.rl=1,2", "unknown key optim.rl"),
        ("model.heads=2,5", "in the run with model.heads=5"),
        ("optim.warmup=1,500", "would never reach its peak"),
        ("data.valid=missing.tsv", "missing.tsv"),
        ("model.ffn=512,1,024", "could be one number or two"),
        ("seed=1,,2", "a value is empty"),
        ("valid.at=[1,2", "a bracket is not closed"),
        ("out=a,b", "one out for all"),
        ("seed", "takes KEY=A,B,C"),
        ("seed=" + ",".join(map(str, range(1001))), "limit of 1,000 runs"),
    ],
    ids=lambda text: text[:24],
)
def test_bad_values_are_refused_and_leave_nothing(vary, message, base, cli):
    result = cli("sweep", *words(base), "--vary", vary)
    assert result.status == 2 and message in result.err and not Path(base["out"]).exists()


def test_a_folder_that_is_not_free_is_refused(base, tmp_path):
    with pytest.raises(InputError, match="not a seqmill sweep"):
        seqmill.sweep(base, {"out": tmp_path}, vary={"seed": [1]})
    with claim_sweep(Path(base["out"])), pytest.raises(InputError, match="in use by another"):
        seqmill.sweep(base, vary={"seed": [1]})
    with pytest.raises(InputError, match="needs a list of values"):
        seqmill.sweep(base, vary={"seed": "12"})


def test_values_are_split_outside_brackets_and_quotes():
    text = """k=[1,2],["a", "b,c"],"x, y",it's,null,'null',*.blocks.[0-3]"""
    assert parse_vary([text])["k"] == [
        *("[1,2]", '["a", "b,c"]', "x, y", "it's", None, "null", "*.blocks.[0-3]")
    ]


def test_folders_are_named_after_their_values():
    paths = ["/data/a/train.tsv", "b/train.tsv", "/data/हिंदी.tsv", "Dev", "dev", "[1,2]", "../.."]
    names = folder_names([{"data.train.path": x} for x in paths], [], range(len(paths)))
    assert [name.removeprefix("data.train=") for name in names.values()] == [
        *("a_train.tsv", "b_train.tsv", "हिंदी.tsv", "Dev", "dev~2", "1+2", "")
    ]


@given(
    st.lists(st.text().map(lambda x: 20 * x) | st.text("aAßé\u0301e/.,\\", max_size=3), max_size=9)
)
def test_any_values_get_distinct_names_that_any_file_system_takes(values):
    runs = [{"a": value, "b": value} for value in values]
    names = folder_names(runs, ["A=A,B=A"], range(len(runs))).values()
    folded = {unicodedata.normalize("NFD", name).lower() for name in [*names, "A=A,B=A"]}
    assert len(folded) == len(values) + 1
    for name in names:
        assert len(name.encode()) < 250 and not re.search(r"""[\s/\\:*?"<>|'$\0]|\.$""", name)


def test_a_sweep_keeps_its_threads(base, sweeps_in_process, monkeypatch):
    def threads_of(run):
        return re.search(r"\((\d+) thread", (run / "events.jsonl").read_text())[1]

    base["train.steps"] = 1
    with monkeypatch.context() as patch:
        patch.setattr(
            "seqmill.tools.sweep.command.share_machine", lambda *_: sharing.Sharing(1, 2, False, [])
        )
        seqmill.sweep(base, vary={"seed": [1]})
    result = seqmill.sweep(base, vary={"seed": [1, 2]})
    assert [*map(threads_of, result.runs)] == ["2", "2"] and torch.get_num_threads() == 1
    assert SweepFolder(result.path).read().threads == 2


def made_up_jobs(count, device, processes=1):
    train = SimpleNamespace(device=device)
    request = SimpleNamespace(
        processes=processes,
        hardware=SimpleNamespace(device=torch.device(device)),
        recipe=SimpleNamespace(train=train),
    )
    return [SimpleNamespace(request=request, parameters=10**6)] * count


@pytest.mark.parametrize(
    ("cores", "runs", "processes", "jobs", "kept", "at_once", "threads"),
    [
        (2, 6, 1, None, None, 1, 2),
        (2, 6, 1, 2, None, 2, 1),
        (2, 6, 1, None, 1, 2, 1),
        (2, 6, 1, 1, 1, 1, 1),
        (32, 60, 1, None, None, 8, 4),
        (32, 2, 1, None, None, 2, 16),
        (32, 2, 1, 8, None, 2, 4),
        (32, 60, 2, 4, None, 4, 4),
        (2, 6, 1, None, 8, 1, 8),
    ],
)
def test_cores_are_shared_out(cores, runs, processes, jobs, kept, at_once, threads, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr(Resources, "of_this_process", lambda _: Resources("", [*range(cores)]))
    monkeypatch.setattr("seqmill.parallel.resources.cpu_quota", lambda: 1000)
    monkeypatch.setattr(sharing, "machine_bytes", lambda: 1e12)
    monkeypatch.setattr(torch, "get_num_threads", lambda: cores)
    share = sharing.share_machine(made_up_jobs(runs, "cpu", processes), jobs, kept)
    assert (share.at_once, share.threads) == (at_once, threads)


def test_each_run_gets_gpus_that_are_free(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7,2,GPU-5f,0")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(sharing, "machine_bytes", lambda: 1e12)
    jobs = made_up_jobs(9, "cuda", processes=2)
    share = sharing.share_machine(jobs, None, None)
    gpus = share.choose_gpus(jobs[0], busy=["7", "GPU-5f"])
    assert share.at_once == 2 and share.environment(gpus)["CUDA_VISIBLE_DEVICES"] == "2,0"
    assert share.choose_gpus(made_up_jobs(1, "cuda:1")[0], []) == []

"""Runs that earlier releases stored, one for each format version."""

import json
import shutil
from pathlib import Path

import pytest
from support import rows

import seqmill
from seqmill import run_folder
from seqmill.tasks import folder
from seqmill.training import checkpoints

STORED = sorted(Path(__file__).parent.glob("format-*"))


def test_the_present_formats_have_a_stored_run():
    def formats(run):
        files = "seqmill-run.json", "model/config.json", "checkpoints/step-3/checkpoint.json"
        return [json.loads((run / name).read_text())["format"] for name in files]

    present = [module.FORMAT for module in (run_folder, folder, checkpoints)]
    assert present in [formats(stored / "run") for stored in STORED]


@pytest.mark.parametrize("stored", STORED, ids=lambda path: path.name)
def test_it_opens_and_goes_on_as_it_would_have(stored, tmp_path, monkeypatch, cli):
    monkeypatch.chdir(shutil.copytree(stored, tmp_path / "copy"))
    expected = json.loads(Path("expected.json").read_text("utf-8"))
    scored = seqmill.load("run").score(expected["sources"], expected["targets"])
    assert [x.score for x in scored] == pytest.approx(expected["scores"], rel=1e-5)
    assert cli("report", "run").status == 0
    assert seqmill.train("run/recipe.yaml", {"train.minutes": None}).finished
    assert [row["loss"] for row in rows("run")] == pytest.approx(expected["losses"], rel=1e-4)

import gc
import json
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from filelock import FileLock
from hypothesis import settings
from support import toy_recipe, writing_any_bytes

import seqmill
from seqmill.cli.main import main

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
# `--hypothesis-profile=long` tries other examples each time, and far more of them.
settings.register_profile(
    "long", derandomize=False, deadline=None, max_examples=5000, database=None
)
settings.load_profile("seeded")
# Tests run side by side, and idle OpenMP threads would spin.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
# A shell's background jobs ignore Ctrl-C, and their children inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Runs sync every file that they write, and on a disk the tests would spend minutes waiting.
if os.path.isdir("/dev/shm") and shutil.disk_usage("/dev/shm").free > 4e9:
    tempfile.tempdir = os.environ.setdefault("TMPDIR", "/dev/shm")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Importing the tests' libraries leaves little garbage, and collecting it takes seconds."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.enable()


@pytest.fixture(scope="module", autouse=True)
def _spare_the_collector():
    """Each full collection would otherwise walk all of torch and transformers."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def recipe(tmp_path):
    """The settings of a run that takes a fraction of a second."""
    return toy_recipe(tmp_path)


@pytest.fixture
def any_bytes():
    with writing_any_bytes():
        yield


@pytest.fixture
def sweeps_in_process(monkeypatch):
    """Has a sweep train its runs in this process, as on Windows, and spares each its imports."""
    monkeypatch.setattr("seqmill.tools.sweep.processes.can_start_processes", lambda _: False)


@pytest.fixture
def unbroken(recipe, tmp_path):
    """Runs the recipe, as it then stands, in one go."""
    return lambda: seqmill.train(recipe, {"out": tmp_path / "unbroken"}).path


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """The settings of a finished run that has learnt the toy task."""
    folder = tmp_path_factory.getbasetemp()
    if os.environ.get("PYTEST_XDIST_WORKER"):
        folder = folder.parent  # The workers share one run, which the first to need it trains.
    folder /= "trained"
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            folder.mkdir()
            (folder / "settings.json").write_text(json.dumps(train_toy_model(folder)))
    return json.loads((folder / "settings.json").read_text())


def train_toy_model(folder):
    recipe = toy_recipe(folder, train=3000, valid=50)
    recipe |= {"model.width": 64, "model.ffn": 128, "model.heads": 4, "data.max_length": 40}
    recipe |= {"train.steps": 400, "train.batch_tokens": 400, "valid.every": 100, "log.every": 50}
    seqmill.train(recipe)
    return recipe


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("SEQMILL_DATA"):
        pytest.skip("SEQMILL_DATA does not name the folder of real data sets")
    return Path(os.environ["SEQMILL_DATA"])


@pytest.fixture(scope="module")
def browser():
    """A headless Chromium that can reach nothing but loopback."""
    from selenium import webdriver

    if not (driver := shutil.which("chromedriver")):
        pytest.skip("Chromium and its driver are not installed")
    options = webdriver.ChromeOptions()
    for flag in (
        "--headless",
        "--no-sandbox",
        "--disable-background-networking",
        "--no-proxy-server",
    ):
        options.add_argument(flag)
    options.add_argument(
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE localhost, EXCLUDE 127.0.0.1"
    )
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as opened:
        yield opened


class Result(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def cli(monkeypatch, capsys):
    """Run the command line in this process."""

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["seqmill", *map(str, arguments)])
        with pytest.raises(SystemExit) as leaving:
            main()
        return Result(leaving.value.code, *capsys.readouterr())

    return run

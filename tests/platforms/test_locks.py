"""A run's lock on a file system without `flock`, such as Lustre can be."""

import errno
import os
import socket
import time
from pathlib import Path

import pytest
from support import ONE_UPDATE, assert_same_run

import seqmill
from seqmill import InputError
from seqmill.core.run_folder import RunFolder, claim
from seqmill.utils import locks
from seqmill.utils.files import atomic_write

fcntl = pytest.importorskip("fcntl")
pytestmark = pytest.mark.filterwarnings("error:flock")


@pytest.fixture(autouse=True)
def without_flock(request, monkeypatch):
    number = getattr(request, "param", errno.ENOSYS)

    def flock(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(locks, "_HEARTBEAT_SECONDS", 0.05)


def on_machine(monkeypatch, name):
    monkeypatch.setattr(socket, "gethostname", lambda: name)


def claim_and_die(out):
    """Leave the files of a process that was killed while it held a run's folder."""
    with claim(out):
        held = {path: path.read_bytes() for path in out.glob(".seqmill-*")}
    for path, content in held.items():
        path.write_bytes(content)


def test_a_run_that_died_on_another_machine_is_resumed(recipe, unbroken, monkeypatch):
    monkeypatch.setattr(locks, "_LEASE_SECONDS", 0.6)
    on_machine(monkeypatch, "first")
    out = seqmill.train(recipe, ONE_UPDATE).path
    claim_and_die(out)
    assert list(out.glob("*.lease"))
    on_machine(monkeypatch, "second")
    assert_same_run(seqmill.train(recipe).path, unbroken())
    assert not list(out.glob("*.lease"))


@pytest.mark.parametrize(
    "without_flock", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP], indirect=True
)
def test_a_run_that_lives_on_another_machine_keeps_its_folder(recipe, monkeypatch):
    on_machine(monkeypatch, "first")
    with claim(Path(recipe["out"])) as folder:
        on_machine(monkeypatch, "second")
        assert folder.is_in_use()
        with pytest.raises(InputError, match="in use by another"):
            seqmill.train(recipe)
        folder.mark()  # This would raise if the folder had been taken over.
        on_machine(monkeypatch, "first")
    assert not folder.is_in_use()


def test_a_run_counts_as_interrupted_once_its_lease_is_old(tmp_path, monkeypatch):
    on_machine(monkeypatch, "first")
    claim_and_die(tmp_path)
    on_machine(monkeypatch, "second")
    assert not RunFolder(tmp_path).was_abandoned()
    (lease,) = tmp_path.glob("*.lease")
    os.utime(lease, (time.time() - 100,) * 2)
    assert RunFolder(tmp_path).was_abandoned()


def test_a_temporary_file_is_kept_while_its_writer_lives(tmp_path):
    with atomic_write(tmp_path / "live") as live:
        live.write_text("live")
        with atomic_write(tmp_path / "next") as following:
            following.touch()
    assert sorted(os.listdir(tmp_path)) == ["live", "next"]


def test_a_refused_run_leaves_nothing(recipe):
    with pytest.raises(InputError, match="absent"):
        seqmill.train(recipe, {"data.train.source": "absent"})
    assert not os.path.exists(recipe["out"])

"""The real command, with real signals."""

import os
import signal
import time

import psutil
import pytest
from groups import all_gone, family, forked_training, layout, read_until, train_together, training
from support import assert_same_run, newest_checkpoint, run_forked, words

import seqmill
from seqmill.parallel import launch


@pytest.fixture
def long(recipe):
    return recipe | layout(2) | {"train.steps": 80, "checkpoint.every": 7}


def test_a_run_survives_every_kind_of_end(long, tmp_path):
    with forked_training(long | {"parallel.timeout": 10}) as child:
        read_until(child, "update 10/")
        family(child)[1].kill()
        read_until(child, "process 1 was killed by SIGKILL; restarting")
        read_until(child, "update 20/")
        silent = family(child)[0]
        silent.suspend()
        read_until(child, "silent for parallel.timeout=10")
        read_until(child, "update 30/")
        workers = family(child)
        child.kill()
        assert len(workers) == 2 and all_gone([silent, *workers])

    for number, send in ((signal.SIGUSR1, os.kill), (signal.SIGINT, os.killpg)):
        with forked_training(long, start_new_session=True) as child:
            read_until(child, "tokens/s")
            workers = family(child)
            send(child.pid, number)
            said = child.stderr.read()
            assert said.count("Saved and stopped") == 1 and "Traceback" not in said
            assert child.wait() != 0 and all_gone(workers, 0)

    run = seqmill.train(long)
    train_together(long | {"out": str(tmp_path / "unbroken")})
    assert run.finished and run.metrics["loss"] > 0
    assert_same_run(run.path, tmp_path / "unbroken")


@pytest.mark.parametrize(
    ("strategy", "start"), [("sharded", training), ("pipeline", forked_training)]
)
def test_it_listens_on_loopback_alone_and_stops_on_sigterm(long, strategy, start):
    with start(long | layout(2, strategy)) as child:
        assert read_until(child, "update 2/").count("Tokenising") == 1
        processes = [psutil.Process(child.pid), *family(child)]
        addresses = {link.laddr.ip for process in processes for link in process.net_connections()}
        assert addresses == {"127.0.0.1"}
        child.terminate()
        said = read_until(child, "Saved and stopped")
        assert child.wait() == -signal.SIGTERM and not child.stderr.read()
    assert f"after update {newest_checkpoint(long['out']).name[5:]};" in said


def test_it_gives_up_on_workers_that_keep_dying(long):
    with forked_training(long | {"parallel.restarts": 1}, fresh_workers=True) as child:
        while child.poll() is None:
            for worker in family(child)[:1]:
                worker.kill()
            time.sleep(0.5)
        said = child.stderr.read()
    assert child.returncode == 1 and said.count("restarting") == 1
    assert said.endswith("was killed by SIGKILL; giving up after 1 restart\n")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_while_the_workers_start_ends_all_quietly(long, number):
    with forked_training(long, start_new_session=True, fresh_workers=True) as child:
        while len(workers := family(child)) < 2:
            time.sleep(0.05)
        time.sleep(0.5)
        os.killpg(child.pid, number)
        assert not child.stderr.read().strip()
        assert child.wait() != 0 and all_gone(workers, 0)


def test_bad_input_is_said_once(long, tmp_path):
    (tmp_path / "valid.source").write_bytes(b"one\n\xff\n")
    result = run_forked("train", *words(long), text=True)
    assert result.returncode == 2 and not (tmp_path / "run").exists()
    assert result.stderr.count("error") == 1 and "valid.source:2" in result.stderr


@pytest.mark.parametrize(
    ("errors", "failed", "cause"),
    [
        (["LostPeerError", "GroupError"], {0: 1, 1: 1}, "GroupError in 1"),
        (["LostPeerError"], {0: 1, 1: -signal.SIGKILL}, "process 1 was killed by SIGKILL"),
        (["GroupError"], {0: 1, 1: 1, 2: -signal.SIGSEGV}, "process 2 was killed by SIGSEGV"),
        (["LostPeerError"], {0: 1, 1: 1}, "process 1 ended with status 1"),
        (["LostPeerError"], {0: 1}, "LostPeerError in 0"),
        ([], {}, "the processes ended without a result"),
    ],
)
def test_the_launcher_names_what_made_the_others_fail(errors, failed, cause):
    reports = [
        {"rank": rank, "error": error, "message": f"{error} in {rank}"}
        for rank, error in enumerate(errors)
    ]
    assert launch._choose_cause(reports, failed) == cause

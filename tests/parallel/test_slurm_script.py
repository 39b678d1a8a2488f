"""examples/train.sbatch, with stand-ins for srun and scontrol that the test acts for."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import forks
import pytest
from groups import kill_tree, layout, read_until, train_together
from support import COMMAND, assert_same_run, words

SCRIPT = Path(__file__).parents[2] / "examples/train.sbatch"
# It reports its arguments and any USR1, and exits with the status that the test sends it.
SRUN = f"""#!{sys.executable} -IS
import os, signal, sys
signal.signal(signal.SIGUSR1, lambda *_: os.write(1, b"USR1\\n"))
os.write(1, "\\t".join(["srun", *sys.argv[1:]]).encode() + b"\\n")
sys.exit(int(open(os.environ["STATUS_PIPE"]).read()))
"""
REQUEUE = "scontrol requeue Incomplete 77\n"


class Job:
    def __init__(self, shell, pipe):
        self.shell, self._pipe = shell, pipe

    def next_step(self):
        """The command that srun is next asked to run."""
        program, *arguments = self.shell.stdout.readline().rstrip("\n").split("\t")
        assert program == "srun"
        return [word for word in arguments if not word.startswith("--")]

    def warn(self):
        """Do as Slurm does before the time limit, and see the signal reach srun."""
        self.shell.send_signal(signal.SIGUSR1)
        assert self.shell.stdout.readline() == "USR1\n"

    def end_step(self, status):
        self._pipe.write_text(str(status))

    def outcome(self):
        """Any further calls of Slurm's programs, and the script's status."""
        return self.shell.stdout.read(), self.shell.wait()


@pytest.fixture
def sbatch(tmp_path):
    programs = tmp_path / "bin"
    programs.mkdir()
    for name, text in (("srun", SRUN), ("scontrol", '#!/bin/sh\necho scontrol "$@"\n')):
        (programs / name).write_text(text)
        (programs / name).chmod(0o755)
    pipe = tmp_path / "status"
    os.mkfifo(pipe)

    @contextmanager
    def submit(*arguments, **variables):
        variables |= {"PATH": f"{programs}:{os.environ['PATH']}", "STATUS_PIPE": str(pipe)}
        command, env = ["bash", SCRIPT, *arguments], variables | {"SLURM_JOB_ID": "77"}
        with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as shell:
            try:
                yield Job(shell, pipe)
            finally:
                kill_tree(shell)

    return submit


@contextmanager
def tasks_on_two_nodes(command):
    assert command[0] == "seqmill"
    with socket.create_server(("127.0.0.1", 0)) as server:
        shared = {"MASTER_PORT": str(server.getsockname()[1]), "GLOO_SOCKET_IFNAME": "lo"}
    step = {"JOB_ID": 77, "STEP_ID": 0, "STEP_NUM_TASKS": 2, "STEP_TASKS_PER_NODE": "1(x2)"}
    step |= {"STEP_NODELIST": "127.0.0.[1-2]", "LOCALID": 0}
    with ExitStack() as stack:
        tasks = []
        for rank in range(2):
            own = {
                f"SLURM_{k}": str(x) for k, x in (step | {"PROCID": rank, "NODEID": rank}).items()
            }
            env = os.environ | shared | own
            task = forks.Popen([*COMMAND, *command[1:]], True, env, stderr=subprocess.PIPE)
            tasks.append(stack.enter_context(task))
            stack.callback(task.kill)
        yield tasks


def status_of(tasks):
    """What srun returns: the highest status, or 128 more than a signal."""
    tasks[0].stderr.read()
    return max(code if code >= 0 else 128 - code for code in (task.wait() for task in tasks))


@pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface")
def test_a_run_that_is_stopped_and_requeued_equals_an_unbroken_one(sbatch, recipe, tmp_path):
    recipe |= {"train.steps": 50}
    with sbatch(*words(recipe)) as job, tasks_on_two_nodes(job.next_step()) as tasks:
        read_until(tasks[0], "update 2/")
        tasks[1].send_signal(signal.SIGSTOP)  # The run must not finish while the signal travels.
        job.warn()
        for task in tasks:
            task.send_signal(signal.SIGUSR1)
        tasks[1].send_signal(signal.SIGCONT)
        read_until(tasks[0], "Saved and stopped")
        job.end_step(status_of(tasks))
        assert job.outcome() == (REQUEUE, 128 + signal.SIGUSR1)

    with (
        sbatch(*words(recipe), SLURM_RESTART_COUNT="1") as job,
        tasks_on_two_nodes(job.next_step()) as tasks,
    ):
        assert "Resuming after update" in read_until(tasks[0], "The run finished")
        job.end_step(status_of(tasks))
        assert job.outcome() == ("", 0)

    train_together(recipe | layout(2) | {"out": str(tmp_path / "unbroken")})
    assert_same_run(recipe["out"], tmp_path / "unbroken")


@pytest.mark.parametrize(
    ("statuses", "calls"),
    [
        ([2], ""),
        ([1, 1, 1, 1], ""),
        ([137, 1, 0], ""),
        ([128 + signal.SIGTERM], REQUEUE),
        ([1, 128 + signal.SIGUSR1], REQUEUE),
    ],
    ids=["bad input", "failure", "recovery", "pre-emption", "signal after a failure"],
)
def test_only_a_run_that_a_signal_stopped_is_requeued(sbatch, statuses, calls):
    with sbatch("my recipe.yaml", "out=a b") as job:
        for status in statuses:
            assert job.next_step() == ["seqmill", "train", "my recipe.yaml", "out=a b"]
            job.end_step(status)
        assert job.outcome() == (calls, statuses[-1])


@pytest.mark.parametrize(
    ("status", "restarts", "calls"), [(0, "0", ""), (1, "99", REQUEUE), (138, "100", "")]
)
def test_near_the_time_limit_an_unfinished_run_is_requeued_but_not_for_ever(
    sbatch, status, restarts, calls
):
    with sbatch(SLURM_RESTART_COUNT=restarts) as job:
        job.next_step()
        job.warn()
        job.end_step(status)
        assert job.outcome() == (calls, status)


def test_tasks_that_hang_are_ended_in_time_to_requeue(sbatch):
    with sbatch(SAVE_SECONDS="1") as job:
        job.next_step()
        job.warn()
        assert job.outcome() == (REQUEUE, 128 + signal.SIGTERM)


def test_a_cancelled_job_waits_for_its_tasks_and_is_not_requeued(sbatch):
    with sbatch() as job:
        job.next_step()
        job.shell.terminate()
        job.end_step(128 + signal.SIGTERM)
        assert job.outcome() == ("", 128 + signal.SIGTERM)

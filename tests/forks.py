"""Real processes that start in a moment, since they are forked from a server that has torch.

`Popen` and `run` stand in for those of `subprocess`, on a command like `python -m seqmill ...`.
The process has its own streams, signals, environment and exit status. A test of what happens while
Python starts, imports or shuts down needs `subprocess` itself.
"""

import atexit
import gc
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import traceback
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from subprocess import PIPE
from unittest import mock

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["preload"])
_STREAMS = (("stdin", "r"), ("stdout", "w"), ("stderr", "w"))


def fork(function, *arguments):
    """Start a process that calls a function, which must be importable."""
    process = _CONTEXT.Process(target=function, args=arguments)
    # The first call starts the server, to which Python 3.11 does not pass `sys.path`.
    paths = filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")])
    with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(paths)):
        process.start()
    return process


class Popen:
    """A running command. Any workers that it launches are its forks, unless `fresh_workers`."""

    def __init__(
        self, command, text=False, env=None, start_new_session=False, fresh_workers=False, **streams
    ):
        ends = [
            self._connect(number, streams.pop(name, None), text)
            for number, (name, _) in enumerate(_STREAMS)
        ]
        assert not streams, f"a fork has no option {min(streams)}"
        command, env = [*map(str, command)], dict(os.environ if env is None else env)
        self._process = fork(_command, command, ends, env, start_new_session, fresh_workers)
        self.pid = self._process.pid
        for end in ends:
            end.close()

    def _connect(self, number, given, text):
        """Keep our end of a standard stream's pipe, if any, and return what the child gets."""
        name, own = _STREAMS[number][0], None
        if given == PIPE:
            theirs, ours = os.pipe()[:: 1 if name == "stdin" else -1]
            mode = ("w" if name == "stdin" else "r") + ("t" if text else "b")
            own = open(ours, mode)  # noqa: SIM115
        else:
            theirs = os.dup(number if given is None else given)
        setattr(self, name, own)
        return Connection(theirs)  # This is how multiprocessing sends a descriptor.

    def poll(self):
        return self._process.exitcode

    returncode = property(poll)

    def wait(self):
        self._process.join()
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for stream in filter(None, (self.stdout, self.stderr, self.stdin)):
            stream.close()
        self.wait()


def run(command, input=None, stdin=None, text=False):
    """Run a command to its end, and capture its output."""
    mode = "w+t" if text else "w+b"
    with tempfile.TemporaryFile(mode) as out, tempfile.TemporaryFile(mode) as err:
        streams = {"stdout": out.fileno(), "stderr": err.fileno()}
        with Popen(command, text, stdin=stdin if input is None else PIPE, **streams) as child:
            if input is not None:
                child.stdin.write(input)
        out.seek(0), err.seek(0)
        return subprocess.CompletedProcess(command, child.returncode, out.read(), err.read())


class WorkerPopen(subprocess.Popen):
    """A `Popen` whose child runs a module of seqmill's at once, in place of a new interpreter."""

    def __init__(self, command, *arguments, **options):
        if command[0] == sys.executable and "-m" in command:
            options["preexec_fn"] = partial(_worker, command, options.get("env"))
        super().__init__(command, *arguments, **options)


def _command(command, ends, env, start_new_session, fresh_workers):
    if start_new_session:
        os.setsid()
    if not fresh_workers:
        subprocess.Popen = WorkerPopen
    for number, (end, (name, mode)) in enumerate(zip(ends, _STREAMS, strict=True)):
        os.dup2(end.fileno(), number)
        end.close()
        is_by_line = name == "stderr" or os.isatty(number)
        stream = open(number, mode, buffering=1 if is_by_line else -1, closefd=False)  # noqa: SIM115
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)
    _run_and_exit(command, env)


def _worker(command, env):
    """Drop the descriptors and the signal handlers that `exec` would, and run the command."""
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))  # The parent waits for one of these to close.
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            is_ctrl_c = number == signal.SIGINT
            signal.signal(number, signal.default_int_handler if is_ctrl_c else signal.SIG_DFL)
    gc.enable()  # `subprocess` turns it off while it forks.
    _run_and_exit(command, dict(os.environ if env is None else env))


def _run_and_exit(command, env):
    """Do as `python -m` does, down to the exit handlers that the module registers."""
    status = 1
    try:
        os.environ.clear()
        os.environ.update(env)
        atexit._clear()
        sys.argv = command[command.index("-m") + 1 :]
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
        status = 0
    except SystemExit as leaving:
        status = leaving.code or 0
    except BaseException:
        traceback.print_exc()
    finally:
        try:
            atexit._run_exitfuncs()
            sys.stdout.flush(), sys.stderr.flush()
        finally:
            os._exit(status)

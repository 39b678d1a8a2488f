"""seqmill in a real Jupyter kernel, which is reached through Unix sockets."""

import ast
import json
import os
import subprocess
import sys
import tempfile
from html.parser import HTMLParser
from pathlib import Path

import pytest
from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpecManager
from support import assert_same_run, newest_checkpoint, rows

import seqmill

NOTEBOOK = json.loads((Path(__file__).parents[2] / "examples/dates.ipynb").read_text("utf-8"))
CELLS = [cell for cell in NOTEBOOK["cells"] if cell["cell_type"] == "code"]


class Kernel:
    def __init__(self, manager, client, folder):
        self.manager, self.client, self.folder = manager, client, folder

    def run(self, code, interrupt_at=None):
        """Run a cell, and return its outputs. It is interrupted once it prints `interrupt_at`."""
        outputs = []

        def take(message):
            outputs.append(message["content"] | {"type": message["msg_type"]})
            if interrupt_at and interrupt_at in message["content"].get("text", ""):
                self.manager.interrupt_kernel()

        reply = self.client.execute_interactive(
            code, output_hook=take, timeout=300, stop_on_error=False
        )["content"]
        expected = "KeyboardInterrupt" if interrupt_at else None
        assert reply.get("ename") == expected, "\n".join(reply.get("traceback", ()))
        return outputs

    def value(self, expression):
        (result,) = of_type(self.run(f"repr({expression})"), "execute_result")
        return ast.literal_eval(ast.literal_eval(result["data"]["text/plain"]))


@pytest.fixture(scope="module")
def kernel():
    with tempfile.TemporaryDirectory() as folder:  # A socket's path must be short.
        # Without folders of kernels, `python3` is the ipykernel of this very Python.
        specs = KernelSpecManager(kernel_dirs=[])
        manager = KernelManager(
            kernel_spec_manager=specs,
            transport="ipc",
            ip=f"{folder}/socket",
            connection_file=f"{folder}/kernel.json",
        )
        env = os.environ | {"IPYTHONDIR": folder, "PYTHONPATH": os.pathsep.join(sys.path)}
        manager.start_kernel(cwd=folder, env=env, stderr=subprocess.DEVNULL)
        client = manager.blocking_client()
        try:
            client.start_channels()
            client.wait_for_ready(300)
            yield Kernel(manager, client, Path(folder))
        finally:
            client.stop_channels()
            manager.shutdown_kernel(now=True)


def of_type(outputs, *types):
    return [output for output in outputs if output["type"] in types]


def printed(outputs):
    return "".join(output["text"] for output in of_type(outputs, "stream"))


def last_progress(outputs):
    """Return the last text of a cell's progress, which must be one output that changes."""
    (first,) = of_type(outputs, "display_data")
    updates = of_type(outputs, "update_display_data")
    assert updates and all(update["transient"] == first["transient"] for update in updates)
    assert "grad norm" not in printed(outputs) and "<progress" in updates[-1]["data"]["text/html"]
    return updates[-1]["data"]["text/plain"]


def elements(html):
    found, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: found.append((tag, dict(attributes)))
    parser.feed(html)
    return found


def check_the_example(kernel):
    outputs = [output for cell in CELLS for output in kernel.run("".join(cell["source"]))]
    steps = kernel.value("run.step")
    assert last_progress(outputs).startswith(f"update {steps}/{steps}")
    assert kernel.value("right") > 0.8
    pages = [x["data"].get("text/html") for x in of_type(outputs, "execute_result")]
    ((tag, attributes),) = elements("".join(filter(None, pages)))
    assert (tag, attributes["sandbox"]) == ("iframe", "")
    assert attributes["srcdoc"] == (kernel.folder / "runs/dates/report.html").read_text("utf-8")
    assert not {"pandas", "datasets"} & set(kernel.value("list(__import__('sys').modules)"))


def check_an_interruption(kernel, recipe):
    """Interrupt a long run, and return the update at which it was saved."""
    call = f"seqmill.train({recipe!r}, on_row=lambda row: print('row', row['step'], flush=True))"
    outputs = kernel.run(call, interrupt_at="row 3\n")
    step = len(rows(recipe["out"]))
    assert newest_checkpoint(recipe["out"]).name == f"step-{step}" and step >= 3
    assert last_progress(outputs).startswith(f"update {step}/")
    said = printed(outputs)
    assert said.count("Saved and stopped") == 1 and said.count("Data:") == 1
    assert [x for x in said.splitlines() if x[:4] == "row "] == [
        f"row {n + 1}" for n in range(step)
    ]
    return step


def test_a_notebook_runs_shows_its_progress_and_saves_when_interrupted(kernel, recipe, tmp_path):
    """This is one test, since each of xdist's workers would start a kernel of its own."""
    check_the_example(kernel)
    recipe |= {"train.steps": 10**5, "optim.warmup": 2}
    check_an_interruption(kernel, recipe | {"out": str(tmp_path / "two"), "parallel.processes": 2})
    step = check_an_interruption(kernel, recipe)
    kernel.run(f"seqmill.train({recipe | {'train.minutes': 1e-9}!r})")

    def stop_there(row):
        if row["step"] > step:
            raise InterruptedError

    with pytest.raises(InterruptedError):
        seqmill.train(recipe, {"out": tmp_path / "unbroken"}, on_row=stop_there)
    assert_same_run(recipe["out"], tmp_path / "unbroken")


def test_the_example_stores_no_output():
    assert all(cell["outputs"] == [] and cell["execution_count"] is None for cell in CELLS)

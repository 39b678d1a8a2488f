from contextlib import contextmanager
from itertools import cycle
from unittest.mock import Mock

import pytest
import torch
from replay import CpuRecorder, counting_reads

from seqmill.utils import graphs
from seqmill.utils.graphs import Graph


def test_a_graph_does_its_work_once_a_call_and_keeps_pythons_values_from_the_capture():
    total, steps, recorder = torch.zeros(2), iter([1, 10, 100]), CpuRecorder()
    graph = Graph(lambda: total.add_(torch.ones(2) * next(steps)), recorder)
    seen = []
    for _ in range(4):
        graph()
        seen.append(float(total[0]))
    assert seen == [1, 11, 21, 31]
    assert (recorder.captures, recorder.replays) == (1, 3)


@pytest.mark.parametrize("read", [float, bool, torch.Tensor.tolist, torch.nonzero])
def test_work_that_reads_the_device_goes_on_without_a_graph(read, capsys):
    total, recorder = torch.zeros(()), CpuRecorder()
    graph = Graph(lambda: read(total.add_(1)), recorder)
    with counting_reads() as reads:
        read(total)
    for _ in range(3):
        graph()
    assert (total, recorder.replays, len(reads)) == (3, 0, 1)
    assert capsys.readouterr().err.count("Capturing a CUDA graph failed") == 1


def test_no_process_replays_unless_all_have_captured(capsys):
    total, recorder = torch.zeros(()), CpuRecorder()
    graph = Graph(lambda: total.add_(1), recorder, all_agree=lambda _: False)
    for _ in range(3):
        graph()
    assert (total, recorder.replays) == (3, 0)
    assert "another process" in capsys.readouterr().err


def test_only_a_gpu_that_has_passed_or_is_trusted_is_proven(monkeypatch):
    gpu = torch.device("cuda:0")
    monkeypatch.delenv(graphs.TRUST_VARIABLE, raising=False)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (99, 0))
    assert not graphs.is_proven(gpu)
    monkeypatch.setenv(graphs.TRUST_VARIABLE, "1")
    assert graphs.is_proven(gpu) and not graphs.is_proven(torch.device("cpu"))
    monkeypatch.delenv(graphs.TRUST_VARIABLE)
    monkeypatch.setattr(graphs, "PROVEN_CAPABILITIES", {(99, 0)})
    assert graphs.is_proven(gpu)


@pytest.fixture
def streams_used(monkeypatch):
    """Imitate torch's four streams, and return the list of those that are made current."""
    used, in_turn = [], cycle([Mock() for _ in range(4)])

    @contextmanager
    def on_stream(stream):
        used.append(stream)
        yield

    monkeypatch.setattr(torch.cuda, "Stream", lambda device: next(in_turn))
    monkeypatch.setattr(torch.cuda, "stream", on_stream)
    monkeypatch.setattr(torch.cuda, "graph", lambda *args, **kwargs: on_stream(args[2]))
    for name in ("CUDAGraph", "graph_pool_handle", "current_stream"):
        monkeypatch.setattr(torch.cuda, name, Mock())
    yield used
    graphs._side_streams.cache_clear()


def test_a_stream_that_captures_serves_nothing_else_while_its_graphs_live(streams_used, capsys):
    # Freeing a graph frees its stream's cuBLAS workspace, which another's would still write to.
    def recorded():
        graph = Graph(lambda: None, graphs.new_recorder(torch.device("cuda:0")))
        graph()
        warmed_on = streams_used[-1]
        graph()
        return graph, warmed_on, streams_used[-1]

    training, warm_up_stream, training_stream = recorded()
    for _ in range(8):
        validation, warmed_on, captured_on = recorded()
        assert len({training_stream, warm_up_stream, captured_on}) == 3
        assert warmed_on is warm_up_stream
        validation.release()
    others = [recorded(), recorded()]
    assert others[0][2] is not others[1][2]
    recorded()  # This fails as any capture may, which all processes then hear of.
    assert "3 other models already have graphs" in capsys.readouterr().err
    training.release()
    assert recorded()[2] is training_stream

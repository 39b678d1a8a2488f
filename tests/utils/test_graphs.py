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

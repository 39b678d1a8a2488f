"""Ranged attention: the CPU's route against the definition, and the kernels against that route.

Triton's interpreter must be chosen before Triton is imported, so it runs this file as a script.
"""

import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from ranged_cases import converted, make_case, ranges_of, result_and_grads

from seqmill.nn.ranged import attention, padded
from seqmill.nn.ranged.attention import ranged_attention, why_unsuited
from seqmill.nn.ranged.inputs import ROW_MULTIPLE, Inputs

needs_triton = pytest.mark.skipif(find_spec("triton") is None, reason="Triton is not installed")
KINDS = ["self", "causal", "cross"]
TOLERANCES = {torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def by_definition(own, memory, key_ranges, query_ranges, causal, offsets, pool):
    """Attend with one masked matrix over the whole batch, in fp64."""
    own = own.double().nan_to_num()
    q, k, v = own.unbind(1) if memory is None else (own, *memory.double().nan_to_num().unbind(1))
    starts, ends = key_ranges[:, :, None]
    keys = torch.arange(len(k))
    visible = (starts <= keys) & (keys < ends)
    visible = visible.tril() if causal else visible
    scores = torch.einsum("qhw,khw->hqk", q, k) / q.shape[-1] ** 0.5
    weights = scores.masked_fill(~visible, -1e9).softmax(-1) * visible
    if pool is not None:
        weights = weights * pool[offsets.T[:, :, None] + (keys - starts) * visible]
    return torch.einsum("hqk,khw->qhw", weights, v)


def assert_same(inputs, tensors, expected):
    """Compare a result and its gradients, and require exact zeros in their filler."""
    sides = [inputs.key_ranges, inputs.key_ranges, inputs.query_ranges]
    for x, wanted, (starts, ends) in zip(tensors, expected, sides[: len(expected)], strict=True):
        assert x.dtype == inputs.own.dtype
        assert (x.double() - wanted).abs().max() <= TOLERANCES[x.dtype] * wanted.abs().max()
        assert not x[starts == ends].any()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", TOLERANCES)
def test_the_cpu_gives_the_definitions_result_and_gradients(kind, dtype):
    # The last case is long enough for torch's fused kernel.
    for seed, (sequences, longest) in enumerate([(0, 9), (1, 9), (5, 9), (6, 20), (3, 140)]):
        inputs, grad = make_case(seed, kind, dtype, 12, seed % 2, sequences, longest)
        with torch.autocast("cpu", enabled=seed == 3):
            tensors = result_and_grads(ranged_attention, inputs, grad)
        assert_same(inputs, tensors, result_and_grads(by_definition, inputs, grad.nan_to_num()))


def test_one_compiled_graph_serves_any_number_of_sequences():
    attend = torch.compile(ranged_attention, fullgraph=True, backend="aot_eager")
    inputs, grad = make_case(0, "cross", torch.float32, 8, True, 1, multiple=ROW_MULTIPLE)
    inputs = Inputs(*(x.nan_to_num() if torch.is_tensor(x) else x for x in inputs))
    for lengths in ([5, 9], [2, 1, 30, 7], []):
        batch = inputs._replace(
            key_ranges=ranges_of(lengths, lengths, len(grad)),
            query_ranges=ranges_of(lengths, lengths, inputs.query_ranges.shape[1]),
        )
        with torch.compiler.set_stance("default" if len(lengths) == 2 else "fail_on_recompile"):
            tensors = result_and_grads(attend, batch, grad.nan_to_num())
        expected = result_and_grads(ranged_attention, batch, grad.nan_to_num())
        assert all(map(torch.equal, tensors, expected))


def test_what_the_kernel_does_not_suit_is_named(monkeypatch):
    gpu = torch.device("cuda")
    assert why_unsuited(torch.device("cpu"), torch.float64, 1000) is None
    assert "NVIDIA" in why_unsuited(torch.device("mps"), torch.float16, 64)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    assert "Ampere" in why_unsuited(gpu, torch.float16, 64)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    assert "float64" in why_unsuited(gpu, torch.float64, 64)
    assert "256" in why_unsuited(gpu, torch.float16, 264)
    if find_spec("triton") and not torch.cuda.is_available():
        assert "Triton cannot start" in why_unsuited(gpu, torch.float16, 64)
    monkeypatch.setattr(attention, "find_spec", lambda name: None)
    assert "not installed" in why_unsuited(gpu, torch.float16, 64)


def interpret(inputs, grad):
    """Compare the kernels with the CPU's route. Outputs start as NaN, to show unwritten rows."""
    from seqmill.nn.ranged import launch

    out, log_sums = (x.fill_(torch.nan) for x in inputs.empty_outputs())
    grads = [x.fill_(torch.nan) for x in inputs.empty_grads()]
    launch.forward(inputs, out, log_sums)
    launch.backward(inputs, out, log_sums, grad, grads)
    expected = [torch.empty(x.shape) for x in (out, *grads)]
    in_fp32 = converted(inputs, torch.float32)
    padded.forward(in_fp32, expected[0])
    padded.backward(in_fp32, grad.float(), expected[1:])
    assert_same(inputs, [out, *grads], expected)


def interpret_every_tiling(first_seed):
    """The interpreter cannot multiply in bf16, whose kernels are those of fp16."""
    cases = [
        ("self", torch.float16, 64, False, 4, 70),
        ("causal", torch.float16, 24, True, 3, 70),
        ("cross", torch.float16, 80, True, 5, 30),
        ("cross", torch.float16, 256, False, 2, 12),
        ("causal", torch.float32, 5, False, 6, 20),
        ("cross", torch.float32, 32, True, 3, 40),
        ("self", torch.float32, 130, True, 2, 20),
        ("causal", torch.float16, 16, False, 0, 20),
    ]
    for seed, case in enumerate(cases, first_seed):
        print(seed, case, flush=True)
        interpret(*make_case(seed, *case, multiple=ROW_MULTIPLE))


@needs_triton
def test_the_interpreted_kernels_agree_with_the_cpu():
    environment = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, __file__, "0"], env=environment, check=True)


@needs_triton
@pytest.mark.parametrize(
    ("capability", "dtype", "width", "has_dropout"),
    [(90, torch.bfloat16, 64, False), (80, torch.float16, 24, True)],
)
def test_the_kernels_compile_and_fit(capability, dtype, width, has_dropout, monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    from kernel_resources import SHARED_BYTES, compile_kernels

    kernels = compile_kernels(capability, dtype, width, has_dropout)
    assert len(kernels) == 3
    for kernel in kernels:
        assert kernel.shared_bytes <= SHARED_BYTES and kernel.spilled_bytes == 0, kernel[:4]
        assert f".target sm_{capability}" in kernel.ptx and "mma" in kernel.ptx
        assert "cp.async.cg" in kernel.ptx  # The tiles are prefetched, 16 bytes at a time.
        assert not re.search(r"\b(atom|red)\.", kernel.ptx)


if __name__ == "__main__":
    for first_seed in sys.argv[1:]:
        interpret_every_tiling(int(first_seed))

import pytest
import torch
from support import assert_close, relative_error
from torch.nn.functional import cross_entropy

from seqmill.nn import fusible_loss
from seqmill.nn import loss as module
from seqmill.nn.loss import projected_cross_entropy


def problem(tokens, dtype, spread=1.0):
    generator = torch.Generator().manual_seed(tokens)
    hidden = (spread * torch.randn(tokens, 16, generator=generator)).to(dtype).requires_grad_()
    weight = torch.randn(50, 16, generator=generator).to(dtype).requires_grad_()
    return hidden, weight, torch.randint(50, (tokens,), generator=generator)


def assert_matches_plain(hidden, weight, targets, smoothing, fused, tolerance):
    logits = hidden @ weight.T
    plain = cross_entropy(logits, targets, label_smoothing=smoothing, reduction="sum")
    assert relative_error(fused[0].detach(), plain.detach()) < tolerance
    assert (
        relative_error(fused[1], cross_entropy(logits.detach(), targets, reduction="sum"))
        < tolerance
    )
    ours, theirs = (torch.autograd.grad(0.37 * x, (hidden, weight)) for x in (fused[0], plain))
    for found, expected in zip(ours, theirs, strict=True):
        assert relative_error(found, expected) < tolerance


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("tokens", [1, 8, 37])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.float32, 1e-5)])
@pytest.mark.parametrize("spread", [1.0, 100.0])
def test_fused_equals_plain(monkeypatch, smoothing, tokens, dtype, tolerance, spread):
    monkeypatch.setattr(module, "_CPU_CHUNK", 1)
    monkeypatch.setattr(module, "_MIN_ROWS", 8)
    monkeypatch.setattr(module, "_CPU_SLICE", 150)
    inputs = problem(tokens, dtype, spread)
    fused = projected_cross_entropy(*inputs, smoothing)
    assert_matches_plain(*inputs, smoothing, fused, tolerance)
    with torch.no_grad():
        assert projected_cross_entropy(*inputs, smoothing) == fused


@pytest.mark.parametrize("frozen", [False, True])
def test_a_bias_and_the_count_of_hits(monkeypatch, frozen):
    monkeypatch.setattr(module, "_CPU_CHUNK", 1)
    monkeypatch.setattr(module, "_MIN_ROWS", 8)
    monkeypatch.setattr(module, "_CPU_SLICE", 150)
    hidden, weight, targets = problem(37, torch.float64)
    bias = weight.detach()[:, 0].clone().requires_grad_()
    logits = hidden @ weight.requires_grad_(not frozen).T + bias
    targets[:9] = logits.argmax(1)[:9]
    fused = projected_cross_entropy(hidden, weight, targets, 0.1, bias)
    plain = cross_entropy(logits, targets, label_smoothing=0.1, reduction="sum")
    learnt = [x for x in (hidden, weight, bias) if x.requires_grad]
    ours, theirs = ([x, *torch.autograd.grad(x, learnt)] for x in (fused.loss, plain))
    for found, expected in zip(ours, theirs, strict=True):
        assert_close(found, expected, 1e-12)  # These are in fp64.
    assert fused.correct == (logits.argmax(1) == targets).sum() >= 9
    torch.testing.assert_close(
        module.cross_entropy(logits, targets, 0.1), fused, check_dtype=False, rtol=1e-5, atol=0
    )


def test_under_autocast_it_differs_only_by_rounding():
    inputs = problem(37, torch.float32, 0.3)
    with torch.autocast("cpu", torch.bfloat16):
        fused = projected_cross_entropy(*inputs, 0.1)
    assert fused[0].dtype == torch.float32
    assert fused[0] != projected_cross_entropy(*inputs, 0.1)[0]
    assert_matches_plain(*inputs, 0.1, fused, 0.02)  # This is a few of bf16's roundings of 0.4%.


@pytest.mark.parametrize("is_compiling", [False, True])
@pytest.mark.parametrize("with_bias", [False, True])
@pytest.mark.parametrize("real", [0, 20, 37])
def test_tokens_without_a_target_count_for_nothing(monkeypatch, is_compiling, with_bias, real):
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: is_compiling)
    monkeypatch.setitem(fusible_loss._CHUNK_LOGITS, "cpu", 1000)
    hidden, weight, targets = problem(37, torch.float64)
    bias = weight.detach()[:, 0].clone().requires_grad_() if with_bias else None
    logits = torch.nn.functional.linear(hidden, weight, bias)
    targets[:9] = logits.argmax(1)[:9]
    targets[real:] = module.NO_TARGET
    fused = projected_cross_entropy(hidden, weight, targets, 0.1, bias)
    plain = cross_entropy(logits[:real], targets[:real], label_smoothing=0.1, reduction="sum")
    learnt = [x for x in (hidden, weight, bias) if x is not None]
    ours, theirs = ([x, *torch.autograd.grad(x, learnt)] for x in (fused.loss, plain))
    torch.testing.assert_close(ours, theirs, rtol=1e-10, atol=1e-12 if real else 0)
    assert fused.correct == (logits.argmax(1) == targets).sum()
    torch.testing.assert_close(
        module.cross_entropy(logits, targets, 0.1), fused, check_dtype=False, rtol=1e-5, atol=0
    )

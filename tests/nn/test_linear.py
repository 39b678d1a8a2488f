import pytest
import torch
from support import relative_error

from seqmill.nn.linear import Linear, round_up_rows


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("tokens", [0, 5, 64, 77])
def test_rounding_its_rows_up_changes_nothing_of_autocast_s_result(tokens, bias):
    torch.manual_seed(0)
    layer, x = Linear(24, 8, bias), torch.randn(tokens, 24, requires_grad=True)
    results = []
    for forward in (Linear.forward, torch.nn.Linear.forward):
        with torch.autocast("cpu", torch.bfloat16):
            out = forward(layer, x).relu_()
        results.append([out, *torch.autograd.grad(out.square().sum(), [x, *layer.parameters()])])
    for ours, theirs in zip(*results, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        # bf16 rounds each value by up to 0.4%.
        assert not tokens or relative_error(ours.detach().float(), theirs.detach().float()) < 0.01


def test_batches_of_any_size_make_few_shapes():
    cpu = torch.device("cpu")
    assert len({round_up_rows(n, torch.bfloat16, cpu) for n in range(500, 1000)}) < 20
    assert round_up_rows(501, torch.float32, cpu) == 501

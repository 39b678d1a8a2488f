import pytest
import torch
from support import assert_close

from seqmill.nn.logits import projected_log_softmax


@pytest.mark.parametrize("rows", [3, 40])
@pytest.mark.parametrize(("spread", "shift"), [(1, 0), (30, 0), (1, -120)])
@torch.no_grad()
def test_it_equals_the_plain_way(rows, spread, shift):
    generator = torch.Generator().manual_seed(rows)
    hidden, weight = (torch.randn(count, 16, generator=generator) for count in (rows, 2099))
    bias = shift + torch.randn(len(weight), generator=generator)
    expected = (spread * hidden @ weight.T + bias).log_softmax(1)
    found = projected_log_softmax(spread * hidden, weight, bias)
    # The logits are rounded before their shift cancels, so the error grows with the shift.
    assert_close(found, expected, 4e-6 if shift else 1e-6)

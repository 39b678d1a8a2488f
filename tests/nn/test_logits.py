import pytest
import torch

from seqmill.nn.logits import projected_log_softmax


@pytest.mark.parametrize("rows", [3, 40])
@pytest.mark.parametrize("spread", [1, 30])
@torch.no_grad()
def test_it_equals_the_plain_way(rows, spread):
    generator = torch.Generator().manual_seed(rows)
    hidden, weight = (torch.randn(count, 16, generator=generator) for count in (rows, 99))
    expected = (spread * hidden @ weight.T).log_softmax(1)
    found = projected_log_softmax(spread * hidden, weight)
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-5 * spread)

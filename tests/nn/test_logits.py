import pytest
import torch
from support import assert_close

from seqmill.nn.logits import projected_log_softmax


@pytest.mark.parametrize("with_gradient", [False, True])
def test_it_equals_the_plain_way(with_gradient):
    generator = torch.Generator().manual_seed(0)
    hidden, weight = (torch.randn(count, 16, generator=generator) for count in (40, 2099))
    bias = torch.randn(len(weight), generator=generator)
    expected = (hidden @ weight.T + bias).log_softmax(1)
    found = projected_log_softmax(hidden.requires_grad_(with_gradient), weight, bias)
    assert found.requires_grad == with_gradient
    assert_close(found.detach(), expected, 1e-6)

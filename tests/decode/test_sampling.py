import numpy as np
import pytest
import torch

from seqmill.decode.options import GenerationOptions
from seqmill.decode.sampling import draw, uniform
from seqmill.utils import rng


def drawn(log_probs, count):
    return draw(log_probs[None], uniform(rng.mix(np.arange(count)))[None], GenerationOptions())[0]


@pytest.mark.parametrize("size", [1, 2, 27, 28, 125])
def test_tokens_are_drawn_as_often_as_they_are_likely(size):
    logits = torch.randn(size, generator=torch.Generator().manual_seed(size))
    logits[1::3] = -torch.inf
    shares = drawn(logits, 100_000).bincount(minlength=size) / 100_000
    assert not shares[1::3].any()
    # The bound is sampling error, not rounding: at least three standard errors of these draws.
    torch.testing.assert_close(shares, logits.softmax(0), atol=0.005, rtol=0)


def test_rounding_seldom_changes_a_sample_however_long_the_tail():
    generator = torch.Generator().manual_seed(0)
    logits = torch.zeros(8000).index_fill(0, torch.tensor([10, 7000]), 9)
    rounded = logits + 1e-5 * torch.randn(8000, generator=generator)
    assert (drawn(logits, 100_000) != drawn(rounded, 100_000)).sum() <= 5

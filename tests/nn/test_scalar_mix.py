import pytest
import torch
from support import assert_close

import seqmill


def test_it_starts_as_the_mean_and_learns_which_layer_matters():
    torch.manual_seed(1)
    mix, layers = seqmill.ScalarMix(3), torch.randn(3, 4, 5, 6)
    assert_close(mix(list(layers)), layers.mean(0))
    optimiser = torch.optim.Adam(mix.parameters(), 0.2)
    for _ in range(100):
        optimiser.zero_grad()
        (mix(layers) - 2 * layers[1]).square().mean().backward()
        optimiser.step()
    assert_close(mix(layers), 2 * layers[1], 0.015)  # A softmax never quite reaches one layer.
    assert mix.penalty() == (mix.weights**2).sum() > 0
    with pytest.raises(ValueError, match="expected 3 layers first"):
        mix(layers[0])


def test_normalising_ignores_padding():
    torch.manual_seed(1)
    layers, mask = 5 + 3 * torch.randn(2, 4, 5, 6), torch.rand(4, 5) > 0.4
    expected = sum((x - x[mask].mean()) / x[mask].std(correction=0) for x in layers) / 2
    found = seqmill.ScalarMix(2, normalise=True)(layers.masked_fill(~mask[..., None], 99), mask)
    assert_close(found[mask], expected[mask])

import numpy as np
import pytest
import torch
from torch import nn

from seqmill.nn.dropout import Dropout, seed_dropout
from seqmill.nn.layout import Layout
from seqmill.utils import rng


def sites(rate):
    model = nn.ModuleList([Dropout(rate), Dropout(rate)])
    seed_dropout(model)
    return model


def mask(site, update=0, examples=range(200)):
    layout = Layout.of(np.full(len(examples), 20), rng.mix(update, np.array(examples)))
    return site(torch.ones(len(layout.positions), 256), layout.dropout_keys)


def correlation(first, second):
    return abs(float(torch.corrcoef(torch.stack((first.flatten(), second.flatten())))[0, 1]))


@pytest.mark.parametrize("rate", [0.1, 0.3, 0.5])
def test_rate_and_scale(rate):
    drawn = mask(sites(rate)[0])
    assert drawn.unique().tolist() == pytest.approx([0, 1 / (1 - rate)])
    # The bound is sampling error, not rounding: a few standard errors of a million draws.
    assert float((drawn == 0).float().mean()) == pytest.approx(rate, abs=0.003)
    # Columns and rows spread as independent draws would.
    for axis, draws in ((0, 4000), (1, 256)):
        spread = float((drawn == 0).float().mean(axis).std())
        assert spread == pytest.approx((rate * (1 - rate) / draws) ** 0.5, rel=0.2)


def test_masks_are_independent_across_sites_updates_examples_positions_and_features():
    first, second = sites(0.3)
    drawn = mask(first)
    others = [mask(second), mask(first, update=1), mask(first, examples=range(1, 201))]
    for other in [*others, drawn.roll(1, 0), drawn.roll(1, 1)]:
        assert correlation(drawn, other) < 0.005


def test_a_mask_ignores_the_batch_and_the_ambient_generator():
    site = sites(0.3)[0]
    torch.manual_seed(1)
    in_company = mask(site)[60:80]
    torch.manual_seed(2)
    assert torch.equal(mask(site, examples=[3]), in_company)


def test_backward_uses_the_forward_mask():
    site, dropout_keys = sites(0.4)[0], torch.arange(1, 6) << 40
    x, residual = torch.randn(2, 5, 8, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda a, b: site(a, dropout_keys, b), (x, residual))
    assert torch.autograd.gradcheck(lambda a: site(a, dropout_keys), (x,))


def test_evaluation_drops_nothing():
    assert mask(sites(0.5).eval()[0]).eq(1).all()

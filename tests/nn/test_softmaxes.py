"""The sampled and the adaptive softmax, against plain ways to the same answer."""

import math

import numpy as np
import pytest
import torch
from support import assert_close

from seqmill.nn.adaptive_softmax import AdaptiveSoftmax
from seqmill.nn.sampled_softmax import NegativeSamples, sampled_cross_entropy


def test_ids_are_distinct_and_drawn_as_often_as_their_correction_says():
    draws, ids = [NegativeSamples.of(20, 100, key) for key in range(1500)], np.arange(100)
    assert all(len(set(draw.ids)) == 20 <= draw.tries for draw in draws)
    shares = np.bincount(np.concatenate([draw.ids for draw in draws])) / len(draws)
    expected = np.mean([draw.log_chances(ids).exp().numpy() for draw in draws], 0)
    # The bounds are sampling error, not rounding: three standard errors of 1,500 draws.
    assert shares == pytest.approx(expected, abs=0.04)
    firsts = np.mean([draw.ids[0] == 0 for draw in draws])
    assert firsts == pytest.approx(math.log(2) / math.log(101), abs=0.03)


@pytest.mark.parametrize("count", [1, 12])
def test_the_sampled_loss_and_its_gradient_are_the_formulas(count):
    torch.manual_seed(1)
    leaves = [torch.randn(shape, requires_grad=True) for shape in ((30, 6), (30, 6), (30,))]
    draw, targets = NegativeSamples.of(count, 30, 3), np.arange(30)
    hidden, weight, bias = leaves
    logits = hidden @ weight.T + bias - draw.log_chances(targets)
    expected = sum(
        row[sorted({target, *draw.ids})].logsumexp(0) - row[target]
        for row, target in zip(logits, targets, strict=True)
    )
    found = sampled_cross_entropy(*leaves, draw.candidates(targets))
    assert_close(found, expected)
    grads, expected_grads = (torch.autograd.grad(loss, leaves) for loss in (found, expected))
    for grad, expected_grad in zip(grads, expected_grads, strict=True):
        assert_close(grad, expected_grad)


def test_the_adaptive_loss_and_hits_are_those_of_its_whole_distribution():
    torch.manual_seed(1)
    softmax, states = AdaptiveSoftmax(16, 12, [3, 7]), 6 * torch.randn(400, 16)
    log_probs = softmax.log_probs(states)
    targets = torch.where(torch.arange(400) % 2 > 0, log_probs.argmax(1), torch.randint(12, (400,)))
    loss, _, correct = softmax.cross_entropy(states, targets)
    assert_close(log_probs.exp().sum(1), torch.ones(400))
    assert_close(loss, -log_probs.gather(1, targets[:, None]).sum())
    assert correct == (log_probs.argmax(1) == targets).sum() and log_probs.argmax(1).max() >= 7
    assert softmax.cross_entropy(states[:1], log_probs[:1].argmin(1)).correct == 0

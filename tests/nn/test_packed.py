"""Attention over packed sequences, which a CPU pads in groups of like length."""

import numpy as np
import pytest
import torch
from support import assert_close

from seqmill.nn.layout import Layout
from seqmill.nn.packed import attend

HEADS, WIDTH = 2, 4
# Rising lengths make several groups, of which the last is too long for the short kernel.
LENGTHS = {"rising": [1, 3, 30, 34, 70, 140], "unordered": [3, 40, 2, 90, 5]}


def each_alone(q, k, v, lengths, key_lengths, causal, masks):
    outputs = []
    sides = q.split(lengths), k.split(key_lengths), v.split(key_lengths), masks.split(lengths)
    for queries, keys, values, mask in zip(*sides, strict=True):
        scores = torch.einsum("qhw,khw->qhk", queries, keys) / WIDTH**0.5
        if causal:
            later = torch.ones(len(keys), len(keys), dtype=torch.bool).triu(1)
            scores = scores.masked_fill(later[:, None], -torch.inf)
        weights = scores.softmax(2) * mask[:, :, : len(keys)]
        outputs.append(torch.einsum("qhk,khw->qhw", weights, values))
    return torch.cat(outputs)


@pytest.mark.parametrize("lengths", LENGTHS.values(), ids=LENGTHS)
@pytest.mark.parametrize("kind", ["self", "causal", "cross"])
@pytest.mark.parametrize("drops", [False, True])
def test_outputs_and_gradients_are_those_of_each_sequence_alone(lengths, kind, drops):
    torch.manual_seed(0)
    key_lengths = [2 + length * 5 // 4 for length in lengths] if kind == "cross" else lengths
    q = torch.randn(sum(lengths), HEADS, WIDTH, requires_grad=True)
    kv = torch.randn(sum(key_lengths), 2, HEADS, WIDTH, requires_grad=True)
    masks = (torch.rand(len(q), HEADS, max(key_lengths)) >= 0.3 * drops).float()
    layouts = Layout.of(np.array(lengths)), Layout.of(np.array(key_lengths))
    inputs = (q, kv) if kind == "cross" else (torch.cat((q[:, None], kv), 1), None)

    ours = attend(*inputs, layouts, kind == "causal", masks if drops else None)
    expected = each_alone(q, *kv.unbind(1), lengths, key_lengths, kind == "causal", masks)
    assert_close(ours, expected)
    upstream = torch.randn_like(ours)
    gradients = (torch.autograd.grad(output, (q, kv), upstream) for output in (ours, expected))
    for own, wanted in zip(*gradients, strict=True):
        assert_close(own, wanted)

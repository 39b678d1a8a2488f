from itertools import pairwise

import pytest
import torch
from support import (
    VARIANTS,
    assert_close,
    final_states,
    gradient,
    pack,
    random_sentences,
    random_transformer,
    relative_error,
)
from torch.nn.attention import varlen
from torch.nn.functional import cross_entropy, pad, scaled_dot_product_attention

from seqmill.nn import packed, short_attention
from seqmill.nn.loss import projected_cross_entropy

SOURCES = random_sentences([5, 1, 12, 7, 7], seed=1)
TARGETS = random_sentences([9, 4, 1, 6, 13], seed=2)
ALL = [0, 1, 2, 3, 4]


def packed_loss(model, ids, dropout=True):
    source, target = (
        pack([s[n] for n in ids], ids if dropout else None) for s in (SOURCES, TARGETS)
    )
    states = final_states(model, target, source)
    return projected_cross_entropy(states, model.projection.weight, target[0], 0.1)[0]


def loss_and_gradient(model, loss):
    model.zero_grad()
    loss.backward()
    return torch.cat((loss.detach()[None], gradient(model)))


class Padded:
    """The textbook route, as a `Scope`: every layer sees a full grid, and attention is masked."""

    def __init__(self, sentences, memory=None, extra=3):
        _, layout = pack(sentences, ALL)
        self.real, self.memory = pad(layout.real, (0, extra)), memory
        self.tokens = torch.ones(self.real.shape, dtype=torch.long)
        self.tokens[self.real] = pack(sentences)[0]
        self.positions = torch.arange(self.real.shape[1]).repeat(len(sentences))
        self.dropout_keys = (
            torch.zeros_like(self.tokens).masked_scatter(self.real, layout.dropout_keys).flatten()
        )

    def attend_self(self, layer, qkv):
        q, k, v = qkv.unflatten(0, self.real.shape).unbind(2)
        allowed = self.real[:, None, None, :].expand(-1, -1, q.shape[1], -1)
        return self.attend(layer, q, k, v, allowed.tril() if layer.causal else allowed)

    def attend_memory(self, layer, queries):
        states, real = self.memory
        k, v = layer.project(states).unflatten(0, real.shape).unbind(2)
        return self.attend(layer, queries.unflatten(0, self.real.shape), k, v, real[:, None, None])

    def attend(self, layer, q, k, v, allowed):
        scores = torch.einsum("bqhd,bkhd->bhqk", q, k) / q.shape[-1] ** 0.5
        weights = scores.masked_fill(~allowed, -torch.inf).softmax(-1)
        if layer.dropout.rate:
            kept = layer.dropout.head_masks(self.dropout_keys, layer.heads, k.shape[1])
            weights = weights * kept.unflatten(0, self.real.shape).transpose(1, 2)
        return torch.einsum("bhqk,bkhd->bqhd", weights, v).flatten(0, 1)


def padded_loss(model):
    source = Padded(SOURCES)
    memory = model.encoder(model.embedding(source.tokens.flatten()), source)
    target = Padded(TARGETS, (memory, source.real))
    logits = (
        model.decoder(model.embedding(target.tokens.flatten()), target) @ model.projection.weight.T
    )
    labels = target.tokens.masked_fill(~target.real, -100).flatten()
    return cross_entropy(logits, labels, label_smoothing=0.1, reduction="sum")


@pytest.mark.parametrize("variant", VARIANTS)
def test_packed_equals_padded_and_one_at_a_time_with_dropout(variant):
    model = random_transformer(**VARIANTS[variant])
    together = loss_and_gradient(model, packed_loss(model, ALL))
    assert relative_error(together, loss_and_gradient(model, padded_loss(model))) < 1e-10
    alone = loss_and_gradient(model, sum(packed_loss(model, [n]) for n in ALL))
    assert relative_error(together, alone) < 1e-10
    without = loss_and_gradient(model, packed_loss(model, ALL, dropout=False))
    assert relative_error(together, without) > 0.01


@pytest.mark.parametrize("attention_dropout", [0.0, 0.2])
def test_the_route_for_long_sequences_equals_that_for_short_ones(monkeypatch, attention_dropout):
    model = random_transformer(attention_dropout=attention_dropout)
    expected = loss_and_gradient(model, packed_loss(model, ALL))
    monkeypatch.setattr(short_attention, "MAX_KEYS", 0)
    assert relative_error(loss_and_gradient(model, packed_loss(model, ALL)), expected) < 1e-10


def test_the_variable_length_route_passes_the_right_arguments(monkeypatch):
    """The CUDA kernel is replaced by its documented meaning. test_cuda.py runs the real one."""
    calls = []

    def kernel(q, k, v, q_bounds, k_bounds, q_longest, k_longest, *, window_size):
        calls.append(window_size)
        assert q_bounds.dtype == k_bounds.dtype == torch.int32
        assert (q_longest, k_longest) == (q_bounds.diff().max(), k_bounds.diff().max())
        parts = [
            scaled_dot_product_attention(
                *(x.transpose(0, 1) for x in (q[a:b], k[c:d], v[c:d])),
                is_causal={(-1, 0): True, (-1, -1): False}[window_size],
            )
            for (a, b), (c, d) in zip(pairwise(q_bounds), pairwise(k_bounds), strict=True)
        ]
        return torch.cat(parts, 1).transpose(0, 1)

    model = random_transformer()
    expected = loss_and_gradient(model, packed_loss(model, ALL))
    monkeypatch.setattr(packed, "has_varlen_kernel", lambda _: True)
    monkeypatch.setattr(varlen, "varlen_attn", kernel)
    assert relative_error(loss_and_gradient(model, packed_loss(model, ALL)), expected) < 1e-10
    assert len(calls) == 6


@pytest.mark.parametrize("encoder_layers", [0, 2])
@pytest.mark.parametrize("variant", VARIANTS)
def test_cached_steps_equal_the_whole_sequence(variant, encoder_layers):
    model = random_transformer(**VARIANTS[variant], encoder_layers=encoder_layers).eval()
    targets = random_sentences([6] * 5)
    source = pack(SOURCES) if encoder_layers else None
    whole = (final_states(model, pack(targets), source) @ model.projection.weight.T).log_softmax(1)
    decoding = model.start_decoding(source and model.encode(source))
    steps = torch.stack([decoding.step(tokens) for tokens in torch.tensor(targets).T], 1)
    assert_close(steps.flatten(0, 1), whole.float())


def test_an_encoder_alone_looks_both_ways():
    model = random_transformer(decoder_layers=0).eval()
    first, second = (final_states(model, pack([[5, 6, last]]))[0] for last in (7, 8))
    assert not torch.allclose(first, second)
    assert not any(name.startswith("decoder") for name in model.state_dict())

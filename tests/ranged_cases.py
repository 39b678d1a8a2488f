"""Random inputs of ranged attention, for the tests and for benchmarks/gpu.py."""

import random

import torch

from seqmill.nn.ranged.inputs import Inputs


def ranges_of(lengths, other_lengths, rows):
    ends = torch.tensor([0, *other_lengths]).cumsum(0)
    pairs = torch.stack((ends, torch.cat((ends[1:], ends[-1:]))))
    return pairs.repeat_interleave(torch.tensor([*lengths, rows - sum(lengths)]), dim=1).int()


def make_case(seed, kind, dtype, width, has_dropout, sequences=4, longest=30, multiple=1):
    """Return random inputs and a gradient, whose filler is NaN so that any use of it shows."""
    rng = random.Random(seed)
    generator = torch.Generator().manual_seed(seed)
    heads = rng.randint(1, 3)

    def draw_lengths():
        lengths = [rng.choice([1, rng.randint(1, longest), longest]) for _ in range(sequences)]
        rows = max(1, sum(lengths) + rng.choice([0, 3, multiple]))
        return lengths, rows + -rows % multiple

    def draw(lengths, rows, *shape):
        x = torch.randn(rows, *shape, heads, width, generator=generator).to(dtype)
        x[sum(lengths) :] = torch.nan
        return x

    queries = draw_lengths()
    keys = draw_lengths() if kind == "cross" else queries
    own, memory = (draw(*queries), draw(*keys, 2)) if kind == "cross" else (draw(*queries, 3), None)
    offsets = pool = None
    if has_dropout:
        offsets = torch.randint(500, (len(own), heads), generator=generator)
        pool = (torch.rand(500 + longest, generator=generator) > 0.3) / 0.7
    key_ranges = ranges_of(queries[0], keys[0], queries[1])
    query_ranges = ranges_of(keys[0], queries[0], keys[1])
    inputs = Inputs(own, memory, key_ranges, query_ranges, kind == "causal", offsets, pool)
    return inputs, draw(*queries)


def result_and_grads(attend, inputs, grad):
    leaves = [x.clone().requires_grad_() for x in inputs.differentiable]
    out = attend(leaves[0], None if inputs.memory is None else leaves[1], *inputs[2:])
    return [out.detach(), *torch.autograd.grad(out, leaves, grad.to(out.dtype))]


def converted(inputs, dtype=None, device=None):
    """Return the inputs on another device, or with queries, keys and values of another type."""
    own, memory = (x if x is None else x.to(dtype) for x in inputs[:2])
    return Inputs(*(x.to(device) if torch.is_tensor(x) else x for x in (own, memory, *inputs[2:])))

from itertools import pairwise

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from seqmill.data.sampling.mixture import Mixture
from seqmill.data.sampling.stream_sampler import StreamSampler
from seqmill.recipe.schema import TrainSection


@given(st.lists(st.integers(1, 9), min_size=1, max_size=20), st.integers(1, 90), st.integers(0, 3))
def test_an_epoch_has_each_example_once_and_a_lane_keeps_to_a_run(counts, tokens, epoch):
    runs = np.cumsum([0, *counts])
    sampler = StreamSampler(np.full(runs[-1], 4), runs, TrainSection(batch_tokens=tokens), seed=1)
    batches = [
        sampler.batch(n) for n in range(sampler.batches_in(epoch), sampler.batches_in(epoch + 1))
    ]
    assert sorted(np.concatenate(batches)) == list(range(runs[-1]))
    assert (
        {len(ids) for ids in batches[:-1]} <= {sampler.streams} == {min(runs[-1], tokens // 4 or 1)}
    )
    for before, after in pairwise(batches):
        for old, new in zip(before, after, strict=False):
            assert new in runs if old + 1 in runs else new == old + 1


@given(
    lengths=st.lists(st.integers(1, 9), min_size=3, max_size=12),
    border=st.floats(0, 1, exclude_max=True),
    weight=st.floats(0.05, 0.95),
    tokens=st.integers(1, 40),
)
def test_a_mixture_keeps_its_shares_and_reads_each_corpus_evenly(lengths, border, weight, tokens):
    """The corpora may meet inside a run."""
    runs = np.cumsum([0, *lengths])
    total = int(runs[-1])
    first = 1 + int(border * (total - 1))
    mixture = Mixture.of([first, total - first], [weight, 1 - weight])
    sampler = StreamSampler(np.full(total, 4), runs, TrainSection(batch_tokens=tokens), 1, mixture)
    seen = np.zeros(total, int)
    for epoch in range(1, 6):
        batches = [
            sampler.batch(n)
            for n in range(sampler.batches_in(epoch - 1), sampler.batches_in(epoch))
        ]
        seen += np.bincount(np.concatenate(batches), minlength=total)
        for own, share in ((seen[:first], weight), (seen[first:], 1 - weight)):
            assert own.sum() == epoch * max(1, round(share * total)) and np.ptp(own) <= 1
        breaks = sum(
            new != old + 1 and not {old + 1, new} <= {*runs, first}
            for before, after in pairwise(batches)
            for old, new in zip(before, after, strict=False)
        )
        assert breaks <= 4  # Where each corpus takes up, and where it leaves off.

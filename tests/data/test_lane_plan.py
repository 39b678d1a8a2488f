from itertools import pairwise

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from seqmill.data.lane_plan import LanePlan
from seqmill.recipe.schema import TrainSection


@given(st.lists(st.integers(1, 9), min_size=1, max_size=20), st.integers(1, 90), st.integers(0, 3))
def test_an_epoch_has_each_example_once_and_a_lane_keeps_to_a_run(counts, tokens, epoch):
    runs = np.cumsum([0, *counts])
    plan = LanePlan(np.full(runs[-1], 4), runs, TrainSection(batch_tokens=tokens), seed=1)
    batches = [plan.batch(n) for n in range(plan.batches_in(epoch), plan.batches_in(epoch + 1))]
    assert sorted(np.concatenate(batches)) == list(range(runs[-1]))
    assert {len(ids) for ids in batches[:-1]} <= {plan.lanes} == {min(runs[-1], tokens // 4 or 1)}
    for before, after in pairwise(batches):
        for old, new in zip(before, after, strict=False):
            assert new in runs if old + 1 in runs else new == old + 1

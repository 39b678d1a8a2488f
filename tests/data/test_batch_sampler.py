import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from seqmill.data.sampling.batch_sampler import BatchSampler, make_micro_batches, shard_across_ranks
from seqmill.recipe.schema import TrainSection

SIZES = np.random.default_rng(0).integers(1, 30, 1000)


def sampler(sizes=SIZES, seed=1, window=256, **keys):
    return BatchSampler(sizes, sizes, TrainSection(**keys), seed, window)


def epoch(sampler, number):
    batches = range(sampler.batches_in(number), sampler.batches_in(number + 1))
    return [sampler.batch(batch).tolist() for batch in batches]


def flat(batches):
    return [index for batch in batches for index in batch]


@given(
    sizes=st.lists(st.integers(1, 40), min_size=1, max_size=80).map(np.array),
    tokens=st.none() | st.integers(1, 100),
    examples=st.none() | st.integers(1, 9),
    shuffle=st.booleans(),
    curriculum=st.integers(0, 2),
    window=st.integers(2, 100),
)
def test_every_epoch_holds_each_example_once_within_budget(
    sizes, tokens, examples, shuffle, curriculum, window
):
    keys = {"batch_tokens": tokens, "batch_examples": examples, "curriculum": curriculum}
    made = sampler(sizes, window=window, shuffle=shuffle, **keys)
    for number in range(4):
        batches = epoch(made, number)
        assert sorted(flat(batches)) == list(range(len(sizes)))
        assert made.epochs_in(made.batches_in(number)) == number
        for batch in batches:
            assert 1 <= len(batch) <= (examples or len(sizes))
            assert len(batch) == 1 or sizes[batch].sum() <= (tokens or np.inf)


def test_any_batch_is_found_without_its_predecessors():
    walked = sampler(batch_tokens=200)
    in_order = [walked.batch(number).tolist() for number in range(300)]
    for number in (299, 5, 170, 0):
        assert sampler(batch_tokens=200).batch(number).tolist() == in_order[number]
    assert len(walked.batch(10**12)) > 0


def test_batches_are_full_and_change_with_epoch_and_seed():
    first = epoch(sampler(batch_tokens=200), 0)
    assert SIZES.sum() / len(first) > 0.85 * 200
    for other in (epoch(sampler(batch_tokens=200), 1), epoch(sampler(seed=2, batch_tokens=200), 0)):
        assert len(set(map(frozenset, first)) & set(map(frozenset, other))) < len(first) / 3
    means = [SIZES[batch].mean() for batch in first]
    assert abs(np.corrcoef(means, range(len(means)))[0, 1]) < 0.3


def test_a_batch_spans_the_lengths_and_its_micro_batches_need_little_padding():
    batches = epoch(sampler(window=1000, batch_tokens=2000), 0)
    assert np.std([SIZES[batch].mean() for batch in batches]) < SIZES.std() / 2
    pieces = [
        piece for batch in batches for piece in make_micro_batches(np.array(batch), SIZES, 500)
    ]
    assert SIZES.sum() / sum(len(piece) * SIZES[piece].max() for piece in pieces) > 0.7


def test_one_long_example_does_not_pad_many_short_ones():
    costs = np.array([500] + [2] * 100)
    assert [len(piece) for piece in make_micro_batches(np.arange(101), costs, 1000)] == [100, 1]


def test_a_sorted_or_interleaved_corpus_is_still_mixed():
    batches = epoch(sampler(np.ones(1000, int), window=250, batch_examples=50), 0)
    for batch in map(np.array, batches):
        assert set(batch % 4) == set(batch // 250) == {0, 1, 2, 3}


def test_unshuffled_is_file_order():
    made = sampler(batch_examples=32, shuffle=False)
    assert flat(epoch(made, 1)) == list(range(1000))
    assert [len(batch) for batch in epoch(made, 0)] == [32] * 31 + [8]


def test_a_curriculum_goes_from_short_to_long_and_then_ends():
    made = sampler(batch_tokens=200, curriculum=2)
    in_order = [bool((np.diff(SIZES[flat(epoch(made, n))]) >= 0).all()) for n in range(3)]
    assert in_order == [True, True, False]


def test_short_epochs_draw_without_replacement():
    made = sampler(window=1000, batch_examples=50, epoch_batches=4)
    assert len(epoch(made, 0)) == 4
    assert sorted(flat(flat(epoch(made, n) for n in range(5)))) == list(range(1000))


@pytest.mark.parametrize("limit", [1, 29, 100, 1000, 10**6])
def test_splitting_keeps_every_example_and_the_limit(limit):
    ids = np.arange(100, 200)
    pieces = make_micro_batches(ids, SIZES, limit)
    assert sorted(np.concatenate(pieces)) == ids.tolist()
    assert all(len(piece) == 1 or SIZES[piece].sum() <= limit for piece in pieces)


def test_splitting_leaves_no_sliver():
    assert [len(piece) for piece in make_micro_batches(np.arange(101), np.full(101, 10), 1000)] == [
        51,
        50,
    ]


@given(st.integers(1, 300), st.integers(1, 8), st.integers(1, 500), st.integers(1, 6))
def test_dealing_gives_each_example_once_and_the_shares_like_costs(count, shares, limit, least):
    hands = shard_across_ranks(np.arange(count), SIZES, shares, limit, least)
    assert len(hands) == shares
    assert sorted(flat(flat(hands))) == list(range(count))
    totals = [SIZES[flat(hand)].sum() if hand else 0 for hand in hands]
    assert max(totals) - min(totals) <= SIZES.max()

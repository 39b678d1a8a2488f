import numpy as np

from seqmill.utils import rng


def test_one_part_is_the_published_splitmix64():
    assert int(rng.mix(0)[0]) == 0xE220A8397B1DCDAF
    assert int(rng.mix(1234567)[0]) == 6457827717110365317


def test_arrays_give_what_their_elements_give():
    together = rng.mix(5, "site", np.arange(4))
    assert together.tolist() == [int(rng.mix(5, "site", n)[0]) for n in range(4)]


def test_order_of_parts_matters():
    assert rng.key(1, 2) != rng.key(2, 1)


def test_permutations_are_whole_and_differ_by_key():
    first, second = (rng.permutation(100, "epoch", n).tolist() for n in (0, 1))
    assert sorted(first) == sorted(second) == list(range(100))
    assert first != second

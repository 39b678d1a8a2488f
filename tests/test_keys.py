import numpy as np

from seqmill import keys


def test_one_part_is_the_published_splitmix64():
    assert int(keys.mix(0)[0]) == 0xE220A8397B1DCDAF
    assert int(keys.mix(1234567)[0]) == 6457827717110365317


def test_arrays_give_what_their_elements_give():
    together = keys.mix(5, "site", np.arange(4))
    assert together.tolist() == [int(keys.mix(5, "site", n)[0]) for n in range(4)]


def test_order_of_parts_matters():
    assert keys.key(1, 2) != keys.key(2, 1)


def test_permutations_are_whole_and_differ_by_key():
    first, second = (keys.permutation(100, "epoch", n).tolist() for n in (0, 1))
    assert sorted(first) == sorted(second) == list(range(100))
    assert first != second

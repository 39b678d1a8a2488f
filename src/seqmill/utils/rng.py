"""Keyed randomness: every random choice is a hash of what it is about.

Nothing here has state, so a choice does not depend on what was drawn before it, on the process
that draws it, or on the version of a library's generator. Stored runs rely on these exact values.
"""

import hashlib

import numpy as np
from numpy.typing import NDArray

Keys = NDArray[np.uint64]
KeyInput = int | str | NDArray[np.integer]


def mix(*inputs: KeyInput) -> Keys:
    """Hash the inputs, in order, to an array of 64-bit keys with SplitMix64.

    Arrays broadcast against each other. Without any, the result has one element.
    """
    state = np.zeros(1, np.uint64)
    for value in inputs:
        state = (state ^ _to_uint64(value)) + np.uint64(0x9E3779B97F4A7C15)
        state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        state = state ^ (state >> np.uint64(31))
    return state


def key(*inputs: int | str) -> int:
    """Hash the inputs to one key, a non-negative integer that fits an int64."""
    return int(mix(*inputs)[0]) >> 1


def permutation(size: int, *inputs: int | str) -> NDArray[np.int64]:
    """Return the numbers below `size`, in a random order that the inputs determine."""
    return np.argsort(mix(*inputs, np.arange(size)), kind="stable")


def _to_uint64(value: KeyInput) -> Keys:
    """Return one input of `mix` as an array of 64-bit integers. A string is hashed."""
    if isinstance(value, str):
        value = int.from_bytes(hashlib.blake2b(value.encode(), digest_size=8).digest(), "little")
    if isinstance(value, int):
        return np.array([value % 2**64], np.uint64)
    return value.astype(np.uint64)

"""Keyed randomness: every random choice is a hash of what it is about.

Nothing here has state, so a choice does not depend on what was drawn before it, on the process
that draws it, or on the version of a library's generator. Stored runs rely on these exact values.
"""

import hashlib

import numpy as np
from numpy.typing import NDArray

Keys = NDArray[np.uint64]
KeyInput = int | str | NDArray[np.integer]


def mix(*parts: KeyInput) -> Keys:
    """Hash the parts, in order, to 64 bits with SplitMix64. Arrays broadcast."""
    state = np.zeros(1, np.uint64)
    for part in parts:
        state = (state ^ _bits(part)) + np.uint64(0x9E3779B97F4A7C15)
        state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        state = state ^ (state >> np.uint64(31))
    return state


def key(*parts: int | str) -> int:
    """One key, as a non-negative integer that fits a signed 64-bit word."""
    return int(mix(*parts)[0]) >> 1


def permutation(size: int, *parts: int | str) -> NDArray[np.int64]:
    """The numbers below `size`, in an order decided by the parts."""
    return np.argsort(mix(*parts, np.arange(size)), kind="stable")


def _bits(part: KeyInput) -> Keys:
    if isinstance(part, str):
        part = int.from_bytes(hashlib.blake2b(part.encode(), digest_size=8).digest(), "little")
    if isinstance(part, int):
        return np.array([part % 2**64], np.uint64)
    return part.astype(np.uint64)

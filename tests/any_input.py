"""What the property tests of recipes and configs share."""

import re

from hypothesis import strategies as st

from seqmill import InputError

UNSAFE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]|\n(?!  )")
_EDGES = [
    0,
    1,
    -1,
    2,
    3,
    64,
    65536,
    2**24,
    10**12,
    10**30,
    1e-300,
    "1e4",
    "null",
    "\x1b[2J",
    "x" * 5000,
]
ANY_VALUE = st.recursive(
    st.one_of(
        st.sampled_from(_EDGES), st.none(), st.booleans(), st.integers(), st.floats(), st.text()
    ),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=3)
    ),
    max_leaves=4,
)


def result_or_clear_error(function, *arguments):
    """Call a function, which may raise only an `InputError` that is short and safe to print."""
    try:
        function(*arguments)
    except InputError as error:
        assert 10 < len(str(error)) < 2500 and not UNSAFE.search(str(error))

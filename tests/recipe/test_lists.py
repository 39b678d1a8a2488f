"""Lists of values, as a command line gives them."""

import pytest

from seqmill import InputError
from seqmill.recipe.parse import parse
from seqmill.recipe.schema import Recipe


@pytest.mark.parametrize(
    ("typed", "tokens"),
    [
        ("[covid, mRNA]", ["covid", "mRNA"]),
        ("[größe]", ["größe"]),
        ("{,}", ["{", "}"]),
        ("[{,}]", ["{", "}"]),
        ('["{", ",", "]", no, 007]', ["{", ",", "]", "no", "007"]),
        ("[NEW]", ["[NEW]"]),
        ("[a],[b]", ["[a]", "[b]"]),
        ("[[A],[B]]", ["[A]", "[B]"]),
    ],
)
def test_a_list_may_be_in_brackets_and_so_may_a_token(typed, tokens):
    assert parse(Recipe, {"tokenizer.add_tokens": typed}).tokenizer.add_tokens == tokens


def test_numbers_may_be_in_brackets_and_a_broken_list_is_refused():
    assert parse(Recipe, {"valid.at": "[5, 10]"}).valid.at == [5, 10]
    with pytest.raises(InputError, match=r"add_tokens=.*should be a list"):
        parse(Recipe, {"tokenizer.add_tokens": '["a]'})

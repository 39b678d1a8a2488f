import pytest
from hypothesis import given
from hypothesis import strategies as st

from seqmill.data.tokenizers.vocabulary import load_tokenizer
from seqmill.data.tokenizers.words import WordTokenizer, join_text, split_text


@pytest.mark.parametrize(
    ("text", "unit", "pieces"),
    [
        ("Feed'st thy self-substantial fuel, 'tis 1,000.5!", "words", 8),
        ("(a) -- b... क्षत्रिय ___", "words", 10),
        ("绿杨 芳草，é", "characters", 7),
        ("a, b", "spaces", 2),
    ],
)
def test_ordinary_text_comes_back(text, unit, pieces):
    assert len(found := split_text(text, unit)) == pieces
    assert join_text(found, unit) == text.replace("___", "_ _ _")


@given(st.text("ab1 .,'-(!)_’\t", max_size=14), st.sampled_from(["words", "characters", "spaces"]))
def test_joined_pieces_are_cut_into_the_same(text, unit):
    pieces = split_text(text, unit)
    assert split_text(join_text(pieces, unit), unit) == pieces
    assert "".join("".join(pieces).split()) == "".join(text.split())


def test_a_typed_marker_is_text_and_a_saved_vocabulary_is_the_same(tmp_path):
    words = WordTokenizer(["<S>", "</S>", "<UNK>"], ["a", "</S>"], "spaces")
    words.save(tmp_path)
    assert load_tokenizer(tmp_path).encode(["a <S> </S>"]) == [[3, words.unk, 4]]

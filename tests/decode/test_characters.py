"""The tokens that a search may choose, against Python's own decoder of UTF-8."""

import random

import torch

from seqmill.data.tokenizers.learning import learn_tokenizer
from seqmill.decode.characters import whole_characters

TOKENIZER = learn_tokenizer(["猫在城里 😀😁 ครู schön"] * 2, 275)
BYTES = [TOKENIZER.fragments.get(n) or TOKENIZER.decode([n]).encode() or b" " for n in range(275)]
RULES = whole_characters(TOKENIZER, 275, torch.device("cpu"))


def can_become_text(content):
    endings = [first + b"\x80" * n for first in (b"", b"\xa0") for n in range(4)]
    return any((content + x).decode(errors="ignore").encode() == content + x for x in endings)


def test_just_the_tokens_that_can_lead_to_text_are_allowed():
    draws = random.Random(0)
    tokens = []
    for _ in range(150):
        log_probs = torch.zeros(1, 1, 275)
        RULES.restrict(log_probs, torch.tensor([tokens], dtype=torch.long))
        allowed = log_probs.flatten().isfinite().nonzero()[:, 0].tolist()
        written = b"".join(BYTES[n] for n in tokens)
        assert allowed == [n for n in range(275) if can_become_text(written + BYTES[n])]
        tokens.append(draws.choice([n for n in allowed if n in TOKENIZER.fragments]))


def test_a_hypothesis_is_not_left_without_a_token():
    log_probs = torch.full((1, 1, 275), -torch.inf)
    log_probs[..., TOKENIZER.eos] = 0
    RULES.restrict(log_probs, torch.tensor([[BYTES.index(b"\xe7")]]))
    assert log_probs[0, 0, TOKENIZER.eos] == 0


def test_only_a_broken_character_is_dropped_from_a_text():
    ids, genuine = TOKENIZER.encode(["a鼠", "a\ufffd"])
    assert TOKENIZER.without_broken_characters(TOKENIZER.decode(ids[:-1]), ids[:-1]) == "a"
    assert TOKENIZER.without_broken_characters("a\ufffd", genuine) == "a\ufffd"

"""Keeping a search to whole characters, where a vocabulary has tokens for single bytes of UTF-8."""

from functools import lru_cache

import torch
from torch import Tensor

from seqmill.data.tokenizers.base import Tokenizer
from seqmill.decode import transfers

# A state says which bytes must still come, each as its lowest and highest value. These are the
# well-formed sequences of the Unicode Standard's table 3-7. State 0 lies between characters.
_ANY = (0x80, 0xBF)
_AFTER_FIRST_BYTE = {
    **dict.fromkeys(range(0x80), ()),
    **dict.fromkeys(range(0xC2, 0xE0), (_ANY,)),
    **dict.fromkeys(range(0xE0, 0xF0), (_ANY, _ANY)),
    **dict.fromkeys(range(0xF0, 0xF5), (_ANY, _ANY, _ANY)),
    0xE0: ((0xA0, 0xBF), _ANY),
    0xED: ((0x80, 0x9F), _ANY),
    0xF0: ((0x90, 0xBF), _ANY, _ANY),
    0xF4: ((0x80, 0x8F), _ANY, _ANY),
}
_STATES = list(dict.fromkeys(_AFTER_FIRST_BYTE.values()))
_MOST_UNFINISHED = 3  # An unfinished character began within the last so many tokens.


class WholeCharacters:
    """The tokens that may follow an output so far, if it is to be valid UTF-8."""

    def __init__(self, fragments: dict[int, bytes], size: int, device: torch.device) -> None:
        """Take `Tokenizer.fragments`, and the number of the model's logits."""
        by_fragment = [
            [_read(state, content) for content in fragments.values()] for state in _STATES
        ]
        after, is_valid = torch.tensor(by_fragment).unbind(2)
        ids = torch.tensor(list(fragments))
        self._fragments = ids.to(device)
        self._continuations = ids[is_valid[0] == 0].to(device)
        self._is_banned = (is_valid == 0).to(device)  # [states, fragments]
        by_token = torch.zeros(len(_STATES), size, dtype=torch.long).index_copy(1, ids, after)
        self._after = by_token.to(device)

    def restrict(self, log_probs: Tensor, tokens: Tensor) -> None:
        """Ban, in place, what would break a character. A hypothesis keeps some token, if it had.

        `log_probs` is `[sentences, hypotheses, vocabulary]`, and `tokens` is the output so far, as
        `[sentences * hypotheses, length]`.
        """
        states = tokens.new_zeros(len(tokens))
        for token in tokens[:, -_MOST_UNFINISHED:].T:
            states = self._after[states, token]
        if not transfers.runs_ahead(tokens.device) and not states.any():
            log_probs.index_fill_(2, self._continuations, -torch.inf)
            return
        states = states.view(log_probs.shape[:2])
        before = log_probs.index_select(2, self._fragments)
        after = before.masked_fill(self._is_banned[states], -torch.inf)
        is_midway = states[:, :, None] > 0
        can_go_on = after.amax(2, keepdim=True) > -torch.inf
        # Within a character, every whole token is banned too.
        log_probs.add_(torch.where(is_midway & can_go_on, -torch.inf, 0.0))
        log_probs.index_copy_(2, self._fragments, after.where(can_go_on | ~is_midway, before))


@lru_cache(maxsize=4)
def whole_characters(
    tokenizer: Tokenizer, size: int, device: torch.device
) -> WholeCharacters | None:
    """Return the rules for a model with `size` logits, or None if all its tokens are whole."""
    fragments = {token: content for token, content in tokenizer.fragments.items() if token < size}
    return WholeCharacters(fragments, size, device) if fragments else None


def _read(awaited: tuple[tuple[int, int], ...], content: bytes) -> tuple[int, bool]:
    """Return the state after some bytes, and whether each of them could stand where it does."""
    is_valid = True
    for byte in content:
        if awaited and awaited[0][0] <= byte <= awaited[0][1]:
            awaited = awaited[1:]
        else:
            is_valid = is_valid and not awaited and byte in _AFTER_FIRST_BYTE
            awaited = _AFTER_FIRST_BYTE.get(byte, ())
    return _STATES.index(awaited), is_valid

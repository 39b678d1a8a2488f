"""Tokenising a very long text a window at a time, since `tokenizers` needs 200 bytes a character.

Windows overlap, and are joined only where both give the same tokens. So the result is that of the
whole text, whatever the tokenizer does at a text's start or between words.
"""

from collections.abc import Callable

WINDOW = 2**17  # This many characters are tokenised at once.
_OVERLAP = 2048  # The tokens this many characters from a window's edge no longer depend on it.
_LEAST_AGREEING = 8  # Fewer equal tokens than this could be chance.
_STARTS_TRIED = 128  # In a run of one letter, only some starts are in step with the tokens so far.

Encode = Callable[[str], list[int]]


def encode_in_windows(text: str, encode: Encode) -> list[int]:
    """Return `encode(text)`, from calls on short stretches of the text."""
    ids: list[int] = []
    start = 0
    repeated = 0  # This many of the window's first tokens belong to the window before it.
    size = WINDOW
    while start + size < len(text):
        window = encode(text[start : start + size])
        if seam := _find_seam(text, start + size, window, encode):
            start, next_repeated, unsettled = seam
            ids += window[repeated:-unsettled]
            repeated = next_repeated
            size = WINDOW
        else:
            size *= 2
    ids += encode(text[start:])[repeated:]
    return ids


def _find_seam(
    text: str, end: int, window: list[int], encode: Encode
) -> tuple[int, int, int] | None:
    """Return where the window after the one that stops at `end` can start, or None.

    With that come the numbers of tokens to drop from the next window's start and this one's end.
    """
    for start in range(end - _OVERLAP, end - _OVERLAP + _STARTS_TRIED):
        overlap = encode(text[start:end])
        unsettled = len(overlap) // 2
        if unsettled < _LEAST_AGREEING:
            return None
        settled = overlap[:-unsettled]
        is_in_step = overlap[-unsettled:] == window[-unsettled:]
        if is_in_step and encode(text[start : end + _OVERLAP])[: len(settled)] == settled:
            return start, len(settled), unsettled
    return None

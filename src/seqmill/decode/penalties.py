"""Penalties on the next token that depend on the tokens before it.

Each changes `[hypotheses, vocabulary]` scores in place. Texts are `[hypotheses, length]` ids, in
which a shorter one begins with `PADDING`.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from seqmill.decode import transfers

PADDING = -1


def left_padded(texts: Sequence[Sequence[int]], device: torch.device) -> Tensor:
    """Return lists of ids as `[texts, longest]`, with `PADDING` before the shorter ones."""
    longest = max(len(text) for text in texts)
    padded = [[PADDING] * (longest - len(text)) + [*text] for text in texts]
    return transfers.send(padded, device, torch.long)


def penalise_tokens(scores: Tensor, texts: Tensor, penalty: float) -> None:
    """Lower the score of each token in `texts` by a factor, as CTRL does (Keskar et al. 2019)."""
    # A text's last token stands in for its padding, since a token counts once however often it is.
    tokens = torch.where(texts == PADDING, texts[:, -1:], texts)
    old = scores.gather(1, tokens)
    scores.scatter_(1, tokens, torch.where(old < 0, old * penalty, old / penalty))


def block_ngrams(scores: Tensor, written: Tensor, texts: Tensor, size: int) -> None:
    """Ban each token with which `written` would end in an n-gram of `texts`, of `size` tokens."""
    if texts.shape[1] < size or written.shape[1] < size - 1:
        return
    ngrams = texts.unfold(1, size, 1)  # [hypotheses, n-grams, size]
    last_tokens = written[:, None, written.shape[1] - size + 1 :]  # [hypotheses, 1, size - 1]
    would_repeat = (ngrams[:, :, :-1] == last_tokens).all(2) & (ngrams[:, :, 0] != PADDING)
    penalties = torch.where(would_repeat, -torch.inf, 0.0).to(scores.dtype)
    scores.scatter_add_(1, ngrams[:, :, -1].clamp_min(0), penalties)


def bias_phrases(scores: Tensor, written: Tensor, phrases: Tensor, biases: Tensor) -> None:
    """Add each phrase's bias to its last token, wherever `written` ends in all its other tokens.

    `phrases` is `[phrases, longest]`, padded as a text is, and `biases` is `[phrases]`.
    """
    leading = phrases[:, :-1]
    padded = torch.nn.functional.pad(written, (leading.shape[1], 0), value=PADDING)
    last_tokens = padded[:, None, written.shape[1] :]  # [hypotheses, 1, longest - 1]
    matches = ((leading == last_tokens) | (leading == PADDING)).all(2)  # [hypotheses, phrases]
    scores.index_add_(1, phrases[:, -1], torch.where(matches, biases, 0.0))

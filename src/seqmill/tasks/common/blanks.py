"""Filling the blanks in lines, from left to right. Each becomes one token."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from seqmill.core.results import Hypothesis, Prompt, one_line
from seqmill.data.tokenizers.base import Tokenizer
from seqmill.decode.constraints import Constraints, TokenHypothesis
from seqmill.decode.options import GenerationOptions
from seqmill.tasks.common import generation
from seqmill.tasks.common.generation import Tokens
from seqmill.utils.errors import InputError
from seqmill.utils.hardware import Hardware
from seqmill.utils.messages import first_few, log

MASKS = ("[MASK]", "<mask>")


class Window(NamedTuple):
    """The part of a line that a blank sees."""

    blanked: list[int]  # As it was given.
    filled: list[int]  # With the earlier blanks filled.
    place: int


Guess = Callable[[Sequence[Window]], Tensor]  # One model's `[windows, vocabulary]`.


@dataclass(frozen=True)
class Blanks:
    guesses: Sequence[Guess]
    tokenizer: Tokenizer
    mask: int
    vocab_size: int
    room: int  # The most tokens in a window.
    hardware: Hardware

    def fill(self, prompts: Sequence[Prompt], options: GenerationOptions) -> list[list[Hypothesis]]:
        """The rest of a line stays as it was written."""
        if any(prompt.prefix is not None for prompt in prompts):
            raise InputError("this model fills blanks, and takes no prefixes")
        tokenizer, blank = self.tokenizer, [options.blank] if options.blank else MASKS
        lines = [re.split("|".join(map(re.escape, blank)), prompt.source) for prompt in prompts]
        sources = [self._encode(texts) if texts[1:] else [] for texts in lines]
        self._report(prompts, sources, blank[0])
        banned = [*tokenizer.special_ids, *range(tokenizer.size, self.vocab_size)]
        banned += [] if tokenizer.unk is None else [tokenizer.unk]
        limits, prefixes = [ids.count(self.mask) for ids in sources], [list[int]() for _ in sources]
        rules = Constraints(options, limits, prefixes, tokenizer.eos, None, banned, open_ended=True)
        found = generation.search_in_batches(
            sources,
            rules,
            lambda x: [_Filling(self, own, x) for own in self.guesses],
            self.hardware,
        )
        results = []
        for texts, own in zip(lines, found, strict=True):
            text, unchanged = partial(self._filled, texts), [TokenHypothesis([], 0.0, [])]
            own = generation.select_nbest(own, options, text) or unchanged * bool(texts[0].strip())
            results.append(
                [
                    Hypothesis(text(x), x.score, tokenizer.pieces(x.tokens), x.log_probs, None)
                    for x in own
                ]
            )
        return results

    def _report(self, prompts: Sequence[Prompt], sources: Tokens, blank: str) -> None:
        pairs = list(zip(prompts, sources, strict=True))
        if whole := [str(x.line) for x, ids in pairs if x.source.strip() and not ids]:
            log.warning(f"there is no {blank} to fill in line {first_few(whole[:3], len(whole))}")
        for prompt, ids in pairs:
            if len(ids) > self.room:
                log.warning(
                    f"line {prompt.line} has {len(ids):,} tokens; "
                    f"each blank sees the nearest {self.room:,}"
                )

    def _encode(self, texts: list[str]) -> list[int]:
        """A blank takes the space before it, as the piece that fills it will have one."""
        first, *rest = [*(text.rstrip() for text in texts[:-1]), texts[-1]]
        (ids,) = self.tokenizer.encode([first])
        for text in rest:
            ids += [self.mask, *self.tokenizer.encode_onward(text)]
        return ids

    def _filled(self, texts: list[str], found: TokenHypothesis) -> str:
        line = texts[0]
        for token, text in zip(found.tokens, texts[1:], strict=True):
            piece = self.tokenizer.decode_onward([token])
            if not piece.startswith(" "):
                line = line.rstrip(" ")
            elif not line[-1:].isalnum() or not piece.strip():
                piece = piece[1:]
            line += piece + text
        return line


class _Filling:
    """A `models.protocols.DecoderState` whose steps are a line's blanks."""

    def __init__(self, blanks: Blanks, guess: Guess, lines: Tokens) -> None:
        self._blanks, self._guess, self._begun = blanks, guess, False
        self._lines = [(line, list(line)) for line in lines]

    def step(self, tokens: Tensor) -> Tensor:
        mask, room, windows = self._blanks.mask, self._blanks.room, {}
        for n, ((blanked, line), token) in enumerate(
            zip(self._lines, tokens.tolist(), strict=True)
        ):
            if self._begun and mask in line:
                line[line.index(mask)] = token
            if mask in line:
                start = max(0, min(line.index(mask) - room // 2, len(line) - room))
                seen = slice(start, start + room)
                windows[n] = Window(blanked[seen], line[seen], line.index(mask) - start)
        self._begun = True
        log_probs = torch.zeros(len(tokens), self._blanks.vocab_size, device=tokens.device)
        if windows:
            log_probs[list(windows)] = self._guess(list(windows.values()))
        log_probs[:, self._blanks.tokenizer.eos] = -torch.inf  # Until the rules force it.
        return log_probs

    def select(self, hypotheses: Tensor, sentences: Tensor | None) -> None:
        self._lines = [(self._lines[n][0], list(self._lines[n][1])) for n in hypotheses.tolist()]


def marked(tokenizer: Tokenizer, ids: list[int], places: list[int]) -> str:
    """A text on one line, with the tokens at those places in brackets."""
    pieces = [" " if n in tokenizer.special_ids else tokenizer.decode_onward([n]) for n in ids]
    for n in places:
        pieces[n] = f"{' ' * pieces[n].startswith(' ')}[{pieces[n].strip()}]"
    return one_line("".join(pieces)).replace("\t", " ").strip()

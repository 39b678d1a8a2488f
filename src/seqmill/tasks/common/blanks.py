"""Filling the blanks in lines from left to right, with one token for each blank."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import regex
import torch
from torch import Tensor

from seqmill.core.results import Hypothesis, Prompt
from seqmill.data.tokenizers.base import Tokenizer
from seqmill.decode.constraints import Constraints, TokenHypothesis
from seqmill.decode.options import GenerationOptions
from seqmill.decode.text import one_line
from seqmill.nn.workspace import Room
from seqmill.tasks.common.search import TokenLists, search_in_batches, select_nbest
from seqmill.tasks.common.search_memory import SearchMemory
from seqmill.utils.errors import InputError
from seqmill.utils.hardware import Hardware
from seqmill.utils.scripts import UNSPACED

MASKS = ("[MASK]", "<mask>")  # The usual spellings of the mask token, and so of a blank.
_ENDS_IN_SPACED_WORD = regex.compile(rf"(?![{UNSPACED}])[\p{{L}}\p{{M}}\p{{N}}]")


class Window(NamedTuple):
    """The part of a line that a model sees when it fills one blank."""

    blanked: list[int]  # The token ids as they were given, with a mask token for every blank.
    filled: list[int]  # The token ids with the earlier blanks filled in.
    place: int  # The position, within the window, of the blank to fill.


# Returns one model's `[windows, vocabulary]` log-probabilities for the blank of each window.
Guess = Callable[[Sequence[Window]], Tensor]


@dataclass(frozen=True)
class Blanks:
    """A search over the blanks of lines, by one model or an ensemble."""

    guesses: Sequence[Guess]  # One for each member of the ensemble.
    tokenizer: Tokenizer
    mask: int  # The id that stands for a blank.
    vocab_size: int  # The number of the model's logits, which may exceed the tokenizer's size.
    room: int  # The most tokens in a window.
    hardware: Hardware

    def fill(self, prompts: Sequence[Prompt], options: GenerationOptions) -> list[list[Hypothesis]]:
        """Return each prompt's best fillings. The text around the blanks stays as written."""
        if any(prompt.prefix is not None for prompt in prompts):
            raise InputError("this model fills blanks, and takes no prefixes")
        spellings = [options.blank] if options.blank else MASKS
        any_blank = "|".join(map(re.escape, spellings))
        lines = [re.split(any_blank, prompt.source) for prompt in prompts]
        sources = [self._encode(texts) if len(texts) > 1 else [] for texts in lines]
        constraints = self._constraints(sources, options)
        memory = SearchMemory([], self.hardware)
        searched = search_in_batches(sources, constraints, self._start_filling, memory)
        return [
            self._best_fillings(texts, hypotheses, options)
            for texts, hypotheses in zip(lines, searched, strict=True)
        ]

    def _encode(self, texts: list[str]) -> list[int]:
        """Return the ids of the texts around a line's blanks, with a mask token for each blank."""
        # A blank takes the space before it, because the piece that fills it will have one.
        first, *others = [*(text.rstrip() for text in texts[:-1]), texts[-1]]
        (ids,) = self.tokenizer.encode([first])
        for text in others:
            ids += [self.mask, *self.tokenizer.encode_continuation(text)]
        return ids

    def _constraints(self, sources: TokenLists, options: GenerationOptions) -> Constraints:
        """Return constraints that allow exactly one token of real text for each blank."""
        tokenizer = self.tokenizer
        banned = [*tokenizer.special_ids, *range(tokenizer.size, self.vocab_size)]
        banned += tokenizer.fragments
        if tokenizer.unk is not None:
            banned.append(tokenizer.unk)
        limits = [ids.count(self.mask) for ids in sources]
        prefixes: list[list[int]] = [[] for _ in sources]
        return Constraints(options, limits, prefixes, tokenizer.eos, None, banned, open_ended=True)

    def _start_filling(self, sources: TokenLists, rooms: Sequence[Room]) -> list["_FillingState"]:
        """Return each model's state before the first blank of these lines."""
        return [_FillingState(self, guess, sources) for guess in self.guesses]

    def _best_fillings(
        self, texts: list[str], hypotheses: list[TokenHypothesis], options: GenerationOptions
    ) -> list[Hypothesis]:
        """Return one line's `nbest` hypotheses as text. A line without blanks is unchanged."""
        text_of = partial(self._filled_line, texts)
        nbest = select_nbest(hypotheses, options, text_of)
        if len(texts) == 1 and texts[0].strip():
            note = f"had no {options.blank or MASKS[0]} to fill"
            return [Hypothesis(texts[0], 0.0, [], [], None, notes=(note,))]
        # The search's limit is the number of blanks, so a line that reaches it is not cut short.
        return [
            Hypothesis(
                text_of(filling),
                filling.score,
                self.tokenizer.pieces(filling.tokens),
                filling.log_probs,
                None,
            )
            for filling in nbest
        ]

    def _filled_line(self, texts: list[str], filling: TokenHypothesis) -> str:
        """Join the texts around a line's blanks, with the filling's tokens between them."""
        line = texts[0]
        for token, text in zip(filling.tokens, texts[1:], strict=True):
            piece = self.tokenizer.decode_continuation([token])
            if not piece.startswith(" "):
                line = line.rstrip(" ")
            elif not _ENDS_IN_SPACED_WORD.search(line[-1:]) or not piece.strip():
                piece = piece[1:]
            line += piece + text
        return line


class _FillingState:
    """A `DecoderState` in which each step fills the next blank of every hypothesis."""

    def __init__(self, blanks: Blanks, guess: Guess, sources: TokenLists) -> None:
        self._blanks = blanks
        self._guess = guess
        self._has_begun = False
        self._blanked = list(sources)
        self._filled = [list(source) for source in sources]

    def step(self, tokens: Tensor) -> Tensor:
        """Put each token in its hypothesis's first blank, and return the next blank's scores."""
        mask = self._blanks.mask
        windows: dict[int, Window] = {}
        for row, (filled, token) in enumerate(zip(self._filled, tokens.tolist(), strict=True)):
            # The first step's tokens only start the search, and fill nothing.
            if self._has_begun and mask in filled:
                filled[filled.index(mask)] = token
            if mask in filled:
                windows[row] = self._window(self._blanked[row], filled)
        self._has_begun = True
        log_probs = torch.zeros(len(tokens), self._blanks.vocab_size, device=tokens.device)
        if windows:
            log_probs[list(windows)] = self._guess(list(windows.values()))
        # The constraints force the EOS token after the last blank, and it fills none before that.
        log_probs[:, self._blanks.tokenizer.eos] = -torch.inf
        return log_probs

    def select(self, hypotheses: Tensor, sentences: Tensor | None) -> None:
        """Keep these hypotheses, each with a copy of its line to fill further."""
        rows = hypotheses.tolist()
        self._blanked = [self._blanked[row] for row in rows]
        self._filled = [list(self._filled[row]) for row in rows]

    def _window(self, blanked: list[int], filled: list[int]) -> Window:
        """Return as much of a line as fits the model, centred on its first unfilled blank."""
        room = self._blanks.room
        position = filled.index(self._blanks.mask)
        start = max(0, min(position - room // 2, len(filled) - room))
        seen = slice(start, start + room)
        return Window(blanked[seen], filled[seen], position - start)


def bracket_tokens(tokenizer: Tokenizer, ids: list[int], places: list[int]) -> str:
    """Return the ids as one line of text, with the tokens at the positions `places` in brackets."""
    pieces = [
        " " if token in tokenizer.special_ids else text
        for token, text in zip(ids, tokenizer.decode_apart(ids), strict=True)
    ]
    # A token that holds the start of a character has no text, so the one that ends it stands in.
    ends = (next((n for n in range(place, len(ids)) if pieces[n]), place) for place in places)
    for position in set(ends):
        space = " " if pieces[position].startswith(" ") else ""
        pieces[position] = f"{space}[{pieces[position].strip()}]"
    return one_line("".join(pieces)).replace("\t", " ").strip()

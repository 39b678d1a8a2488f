"""Holding a search to a template's form, its fixed text and its rhymes."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from seqmill.data.tokenizers.words import WordTokenizer
from seqmill.models.songnet import Slot
from seqmill.tasks.songnet.examples import marks_of
from seqmill.tasks.songnet.rhymes import end_words, is_chinese, rhyming, sound_of
from seqmill.tasks.songnet.templates import Template

_LEAST_CHOICE = 4  # A rhyme is begun only if this many words have it, where any rhyme has.


class Lexicon:
    """What is known of each token of a vocabulary."""

    def __init__(self, vocabulary: WordTokenizer, device: torch.device) -> None:
        self._vocabulary, self._marks = vocabulary, marks_of(vocabulary)
        self.marks = torch.from_numpy(self._marks).to(device)
        self.words = ~self.marks
        self.words[: len(vocabulary.reserved)] = False
        self.is_chinese = 2 * sum(map(is_chinese, vocabulary.words)) > len(vocabulary.words)
        self._numbers: dict[str | None, int] = {None: 0}

    def number_of(self, word: str) -> int:
        """That of its rhyme, or 0 if its sound is unknown."""
        return self._numbers.setdefault(sound_of(word), len(self._numbers))

    @cached_property
    def rhymes(self) -> Tensor:
        """Each token's `number_of`."""
        own = [0] * len(self._vocabulary.reserved) + [*map(self.number_of, self._vocabulary.words)]
        return torch.tensor(own, device=self.words.device) * self.words

    @cached_property
    def company(self) -> Tensor:
        """How many different words have each token's rhyme, whatever their case."""
        distinct = {(n, x.lower()) for n, x in zip(self.rhymes.tolist(), self._pieces, strict=True)}
        counts = np.bincount([number for number, _ in distinct])
        counts[0] = 0
        return torch.from_numpy(counts).to(self.words.device)[self.rhymes]

    @cached_property
    def spellings(self) -> Tensor:
        """The same number for tokens that differ only in case."""
        numbers: dict[str, int] = {}
        own = [numbers.setdefault(piece.lower(), len(numbers)) for piece in self._pieces]
        return torch.tensor(own, device=self.words.device)

    @property
    def _pieces(self) -> list[str]:
        return self._vocabulary.pieces(range(self._vocabulary.size))


def rhyme_groups(template: Template, scheme: str | None, lexicon: Lexicon) -> list[list[int]]:
    """The verses that are to rhyme. A scheme that is too short is repeated, with new rhymes."""
    if scheme is None and template.is_poem:
        return rhyming(end_words(template.verses))
    count = len(template.verses)
    letters = (scheme or ("A" * count if lexicon.is_chinese else "AA")).replace(" ", "").upper()
    groups: dict[tuple[int, str], list[int]] = {}
    for verse in range(count):
        stanza, place = divmod(verse, len(letters))
        if letters[place] != "-":
            groups.setdefault((stanza, letters[place]), []).append(verse)
    return [group for group in groups.values() if len(group) > 1]


class Constraint:
    """A `decode.rules.Guide`. Where no word is left that rhymes, the form alone holds."""

    def __init__(self, template: Template, groups: list[list[int]], lexicon: Lexicon) -> None:
        form, pieces, self._lexicon = template.form, template.pieces, lexicon
        fixed = form.given | (form.slots == Slot.VERSE_END) | (form.slots == Slot.END)
        self._fixed = np.where(fixed, form.tokens, -1).tolist()
        self._is_mark = (form.slots == Slot.MARK).tolist()
        places = np.flatnonzero(form.slots == Slot.RHYME)
        place_of = dict(zip(form.verses[places].tolist(), places.tolist(), strict=True))
        self._partners: dict[int, list[int]] = {}  # For each rhyme slot, those of its group.
        self._sounds: dict[int, int] = {}  # Its rhyme, if a fixed word settles that.
        for group in groups:
            own = [place_of[verse] for verse in group if verse in place_of]
            sounds = (lexicon.number_of(pieces[place]) for place in own if fixed[place])
            self._partners |= dict.fromkeys(own, own)
            self._sounds |= dict.fromkeys(own, next(filter(None, sounds), 0))

    def __call__(self, log_probs: Tensor, tokens: Tensor) -> None:
        place, lexicon = min(tokens.shape[1], len(self._fixed) - 1), self._lexicon
        if (token := self._fixed[place]) >= 0:
            kept = log_probs[:, token].nan_to_num(neginf=0.0)  # A penalty cannot forbid it.
            log_probs.fill_(-torch.inf)
            log_probs[:, token] = kept
            return
        allowed = lexicon.marks if self._is_mark[place] else lexicon.words
        if place in self._partners:
            for wanted in self._rhyming(place, tokens):
                allowed = torch.where((allowed & wanted).any(-1, True), allowed & wanted, allowed)
        log_probs.masked_fill_(~allowed, -torch.inf)

    def _rhyming(self, place: int, tokens: Tensor) -> list[Tensor]:
        """What is wanted of a word, most important first: for all hypotheses, or for each."""
        lexicon, partners = self._lexicon, self._partners[place]
        earlier = tokens[:, [other for other in partners if other < place]]
        later = [self._fixed[x] for x in partners if x > place and self._fixed[x] >= 0]
        used = torch.cat((earlier, tokens.new_tensor(later).expand(len(tokens), -1)), 1)
        fresh = (lexicon.spellings[used][:, :, None] != lexicon.spellings).all(1)
        if self._sounds[place]:
            return [lexicon.rhymes == self._sounds[place], fresh]
        if free := [x for x in partners if x < place and self._fixed[x] < 0]:
            return [lexicon.rhymes == lexicon.rhymes[tokens[:, free[:1]]], fresh]
        sizes = 1, len(partners), max(len(partners), _LEAST_CHOICE)
        return [lexicon.company >= size for size in sizes]

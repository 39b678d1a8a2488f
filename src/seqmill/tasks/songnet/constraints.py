"""Holding a search to a template's form, its fixed text and its rhymes."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from seqmill.data.tokenizers.words import WordTokenizer
from seqmill.decode import transfers
from seqmill.models.songnet import Slot
from seqmill.tasks.songnet.forms import punctuation_flags
from seqmill.tasks.songnet.rhymes import end_words, group_by_rhyme, is_chinese, rhyme_of
from seqmill.tasks.songnet.templates import Template

_MIN_RHYMING_WORDS = 4  # A rhyme is begun only if this many words have it, where any rhyme has.
_NOT_FIXED = -1  # This stands in place of a token id where the search may choose.


class Lexicon:
    """What constraints need to know of each token, as `[vocabulary]` tensors on the device."""

    def __init__(self, vocabulary: WordTokenizer, device: torch.device) -> None:
        self._vocabulary = vocabulary
        self._device = device
        self.is_punctuation = torch.from_numpy(punctuation_flags(vocabulary)).to(device)
        self.is_word = ~self.is_punctuation
        self.is_word[: len(vocabulary.reserved)] = False
        self.is_chinese = 2 * sum(map(is_chinese, vocabulary.words)) > len(vocabulary.words)
        self._rhyme_ids: dict[str | None, int] = {None: 0}

    def rhyme_id(self, word: str) -> int:
        """Return a number for the rhyme of any word, which is 0 if its sound is unknown."""
        return self._rhyme_ids.setdefault(rhyme_of(word), len(self._rhyme_ids))

    @cached_property
    def rhymes(self) -> Tensor:
        """The `rhyme_id` of each token, which is 0 for one that is no word."""
        special = [0] * len(self._vocabulary.reserved)
        ids = special + [self.rhyme_id(word) for word in self._vocabulary.words]
        return torch.tensor(ids, device=self._device) * self.is_word

    @cached_property
    def rhyme_sizes(self) -> Tensor:
        """The number of different words that have each token's rhyme, whatever their case."""
        words = set(zip(self.rhymes.tolist(), self._lowercase_pieces(), strict=True))
        counts = np.bincount([rhyme for rhyme, _ in words])
        counts[0] = 0
        return torch.from_numpy(counts).to(self._device)[self.rhymes]

    @cached_property
    def spellings(self) -> Tensor:
        """A number for each token, which tokens share if they differ only in case."""
        numbers: dict[str, int] = {}
        spellings = [numbers.setdefault(piece, len(numbers)) for piece in self._lowercase_pieces()]
        return torch.tensor(spellings, device=self._device)

    def _lowercase_pieces(self) -> list[str]:
        """Return the text of every token in lower case, in the order of their ids."""
        return [piece.lower() for piece in self._vocabulary.pieces(range(self._vocabulary.size))]


def rhyme_groups(template: Template, scheme: str | None, lexicon: Lexicon) -> list[list[int]]:
    """Return the groups of verses that are to rhyme, by number.

    Without a scheme, a poem keeps its own rhymes, and a template rhymes throughout in Chinese and
    in couplets otherwise. A scheme that is too short is repeated, with new rhymes.
    """
    if scheme is None and template.is_poem:
        return group_by_rhyme(end_words(template.verses))
    verse_count = len(template.verses)
    default_scheme = "A" * verse_count if lexicon.is_chinese else "AA"
    letters = (scheme or default_scheme).replace(" ", "").upper()
    groups: dict[tuple[int, str], list[int]] = {}
    for verse in range(verse_count):
        stanza, position = divmod(verse, len(letters))
        if letters[position] != "-":
            groups.setdefault((stanza, letters[position]), []).append(verse)
    return [group for group in groups.values() if len(group) > 1]


class TemplateProcessor:
    """The `LogitsProcessor` of one template. If no word is left to rhyme, the form alone holds."""

    def __init__(self, template: Template, groups: list[list[int]], lexicon: Lexicon) -> None:
        """Take the groups of verses that are to rhyme, as `rhyme_groups` returns them."""
        form = template.form
        pieces = template.pieces
        self._lexicon = lexicon
        is_fixed = form.revealed | (form.slots == Slot.VERSE_END) | (form.slots == Slot.END)
        self._fixed: list[int] = np.where(is_fixed, form.tokens, _NOT_FIXED).tolist()
        self._is_punctuation: list[bool] = (form.slots == Slot.PUNCTUATION).tolist()
        # By the position of each rhyme slot: the positions of its whole group, and the id of the
        # group's rhyme if a fixed word settles that, or else 0.
        self._partners: dict[int, list[int]] = {}
        self._fixed_rhymes: dict[int, int] = {}
        slots = np.flatnonzero(form.slots == Slot.RHYME)
        slot_of_verse = dict(zip(form.verse_numbers[slots].tolist(), slots.tolist(), strict=True))
        for group in groups:
            partners = [slot_of_verse[verse] for verse in group if verse in slot_of_verse]
            rhymes = (lexicon.rhyme_id(pieces[slot]) for slot in partners if is_fixed[slot])
            self._partners |= dict.fromkeys(partners, partners)
            self._fixed_rhymes |= dict.fromkeys(partners, next(filter(None, rhymes), 0))

    def __call__(self, log_probs: Tensor, tokens: Tensor) -> None:
        """Forbid what cannot follow `[hypotheses, length]` tokens, by changing `log_probs`."""
        position = min(tokens.shape[1], len(self._fixed) - 1)
        fixed = self._fixed[position]
        if fixed != _NOT_FIXED:
            kept = log_probs[:, fixed].nan_to_num(neginf=0.0)  # A penalty cannot forbid it.
            log_probs.fill_(-torch.inf)
            log_probs[:, fixed] = kept
            return
        lexicon = self._lexicon
        allowed = lexicon.is_punctuation if self._is_punctuation[position] else lexicon.is_word
        if position in self._partners:
            for preferred in self._rhyme_preferences(position, tokens):
                narrowed = allowed & preferred
                allowed = torch.where(narrowed.any(-1, keepdim=True), narrowed, allowed)
        log_probs.masked_fill_(~allowed, -torch.inf)

    def _rhyme_preferences(self, position: int, tokens: Tensor) -> list[Tensor]:
        """Return masks of the words that suit a rhyme slot, the most important first.

        Each is `[vocabulary]` for all the hypotheses, or `[hypotheses, vocabulary]`.
        """
        lexicon = self._lexicon
        partners = self._partners[position]
        earlier = [slot for slot in partners if slot < position]
        later_tokens = [self._fixed[slot] for slot in partners if slot > position]
        device = tokens.device
        fixed_later = transfers.indices((n for n in later_tokens if n != _NOT_FIXED), device)
        written = tokens[:, transfers.indices(earlier, device)]
        used = torch.cat((written, fixed_later.expand(len(tokens), -1)), 1)
        is_unused = (lexicon.spellings[used][:, :, None] != lexicon.spellings).all(1)
        if self._fixed_rhymes[position]:
            return [lexicon.rhymes == self._fixed_rhymes[position], is_unused]
        chosen_earlier = [slot for slot in earlier if self._fixed[slot] == _NOT_FIXED]
        if chosen_earlier:
            return [lexicon.rhymes == lexicon.rhymes[tokens[:, chosen_earlier[0], None]], is_unused]
        # This word decides the group's rhyme, so it should leave the other verses enough choice.
        sizes = (1, len(partners), max(len(partners), _MIN_RHYMING_WORDS))
        return [lexicon.rhyme_sizes >= size for size in sizes]

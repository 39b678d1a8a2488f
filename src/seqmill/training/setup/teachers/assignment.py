"""One corpus that a teacher is to complete, and the cache of its translations."""

import math
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import timedelta
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from seqmill.data.cache import TRANSLATIONS, cached_json, is_intact
from seqmill.data.corpus import Row
from seqmill.data.translated import OneSide, TranslatedCorpus, Translation, texts_of
from seqmill.recipe.pairs import PairDataSection
from seqmill.training.setup.teachers.direction import check_direction, digest_of_trial
from seqmill.training.setup.teachers.teacher import FAILED, Teacher, Translator
from seqmill.utils.errors import InputError
from seqmill.utils.files import fingerprint
from seqmill.utils.hardware import Hardware
from seqmill.utils.messages import counted, first_few

_FORMAT = 1  # Raise this when the same text and teacher would give other blocks.
SAMPLE_LINES = 64  # A dry run translates this many.
_MOST_LEFT_OUT = 0.25
_LINES_NAMED = 3


class Assignment:
    """The texts of one corpus, and their teacher.

    Each block of translations is a cache entry that is named after the teacher's files, its options
    and the block's texts. So it does not matter which process, run or corpus wrote it.
    """

    def __init__(self, data: PairDataSection, name: str, cache: Path) -> None:
        """Read the corpus `name` of `data.train` to its end, and open its teacher."""
        members, listed = data.members("train"), data.translated()[name]
        self.name = name
        self.key = f"data.train.{list(members).index(name) + 1}"
        self.given = OneSide.of(self.key, listed, members[name])
        self.teacher = Teacher(self.key, listed.translate_with or (), listed.search or {})
        self._data = data
        self._cache = cache
        digests = (_FORMAT, self.teacher.model_digest, self.teacher.search_digest)
        self._folder = cache / TRANSLATIONS / fingerprint(*digests)
        self._text_digest = fingerprint(_FORMAT, self.given.fingerprint, self.given.side)
        listing = cached_json(cache, f"blocks-{self._text_digest}", self._list_blocks)
        self._blocks: list[tuple[str, int]] = listing["blocks"]  # Each one's name and lines.
        self.lines = sum(lines for _, lines in self._blocks)

    def digests(self) -> dict[str, str]:
        """Return a digest of each thing that decides the translations, by its key in the recipe."""
        return {
            f"{self.key}.translate_with": self.teacher.model_digest,
            f"{self.key}.search": self.teacher.search_digest,
            self.key: fingerprint(self._blocks),
        }

    def missing(self) -> dict[str, int]:
        """Return the number of lines in each block that the cache lacks, by the block's name."""
        return {name: lines for name, lines in self._blocks if not is_intact(self._folder / name)}

    def blocks_named(self, names: Iterable[str]) -> Iterator[list[str]]:
        """Yield the texts of these blocks, once each and in the order of the corpus."""
        wanted = set(names)
        for texts in map(texts_of, self.given.blocks()):
            if (name := fingerprint(texts)) in wanted:
                wanted.remove(name)
                yield texts

    def check_direction(self, translator: Translator) -> None:
        """Raise if the loaded teacher is known to translate the wrong way for this corpus."""
        check_direction(translator, self.given, self._data, self.name)
        cached_json(self._cache, self._verdict_name, dict)

    @property
    def is_checked(self) -> bool:
        """Whether the teacher has passed `check_direction` for this side and these real pairs."""
        return is_intact(self._cache / self._verdict_name)

    @property
    def _verdict_name(self) -> str:
        """The name of the cache entry that records a passed `check_direction`."""
        trial = digest_of_trial(self._data, self.name)
        return f"direction-{fingerprint(self._folder.name, self._text_digest, trial)}"

    def store(self, texts: list[str], translations: list[Translation]) -> None:
        """Add one block's translations to the cache, unless it has that block."""
        self._folder.mkdir(parents=True, exist_ok=True)
        cached_json(self._folder, fingerprint(texts), lambda: {"translations": translations})

    def corpus(self, allows_loss: bool) -> TranslatedCorpus:
        """Return the pairs, once no block is missing. Raise if too many have a fault."""
        digest = fingerprint([fingerprint(self._stored(name)) for name, _ in self._blocks])

        def count() -> dict[str, Any]:
            """Count the faults of the whole corpus."""
            return _count_faults(
                pair
                for rows in self.given.blocks()
                for pair in zip(rows, self._translations_of(texts_of(rows)), strict=True)
            )

        name = f"faults-{fingerprint(self._text_digest, digest)}"
        notes = self._describe(cached_json(self._cache, name, count), self.lines, allows_loss)
        return TranslatedCorpus.of(self.given, self._translations_of, digest, notes)

    def stand_in(self, hardware: Hardware, processes: int, allows_loss: bool) -> TranslatedCorpus:
        """Return pairs for a dry run, with lengths like the real ones', by translating a sample.

        Each text gets the translation of the sampled text that is nearest to it in length.
        """
        rows = list(islice(self.given, 0, None, math.ceil(self.lines / SAMPLE_LINES)))

        def translate() -> dict[str, Any]:
            """Translate the sample, and time that."""
            translator = self.teacher.load(hardware)
            self.check_direction(translator)
            started = time.perf_counter()
            translations = translator.translate(texts_of(rows))
            return {"translations": translations, "seconds": time.perf_counter() - started}

        name = f"sample-{fingerprint(self._verdict_name, texts_of(rows))}"
        stored = cached_json(self._cache, name, translate)
        sample = list(zip(rows, (Translation(*x) for x in stored["translations"]), strict=True))
        notes = self._describe(_count_faults(sample), len(sample), allows_loss)
        sound = [(len(row.cells[0]), written) for row, written in sample if not written.fault]
        lengths = np.array([length for length, _ in sound])

        def nearest(texts: list[str]) -> list[Translation]:
            """Return a sampled translation for each text."""
            return [sound[abs(lengths - len(text)).argmin()][1] for text in texts]

        lines = sum(self.missing().values())
        duration = timedelta(seconds=math.ceil(stored["seconds"] * lines / len(rows) / processes))
        note = (
            f"{counted(lines, 'line')} of {self.given.parts[0][0]} must first be translated, in "
            f"up to about {duration}; the figures here are estimated from {len(rows)} translations"
        )
        return TranslatedCorpus.of(self.given, nearest, fingerprint(sound), (note, *notes))

    def _list_blocks(self) -> dict[str, Any]:
        """Return the name and the number of lines of every block."""
        return {"blocks": [(fingerprint(texts_of(x)), len(x)) for x in self.given.blocks()]}

    def _translations_of(self, texts: list[str]) -> list[Translation]:
        """Return the translations of one block's texts, from the cache."""
        return self._stored(fingerprint(texts))

    def _stored(self, name: str) -> list[Translation]:
        """Return the translations in the block of this name."""

        def fail() -> dict[str, Any]:
            """Raise, since the block was there when the run began."""
            raise InputError(
                f"{self.key}: its text or {self._folder} changed while it was being read; give "
                "the command again"
            )

        return [Translation(*x) for x in cached_json(self._folder, name, fail)["translations"]]

    def _describe(self, faults: dict[str, Any], lines: int, allows_loss: bool) -> tuple[str, ...]:
        """Return a note on each fault that `_count_faults` found, or raise if they are too many."""
        notes = []
        for fault, (count, first) in faults.items():
            places = [self.given.where(part, line) for part, line, _ in first]
            if fault == FAILED:
                places[0] += f" ({first[0][2]})"
            notes.append(f"{counted(count, 'line')} {fault}, left out: {first_few(places, count)}")
        lost = sum(count for count, _ in faults.values())
        if lost == lines or (lost > max(_LINES_NAMED, _MOST_LEFT_OUT * lines) and not allows_loss):
            raise InputError(
                f"{self.key} would lose {lost:,} of {counted(lines, 'line')}: {'; '.join(notes)}. "
                f"Check the teacher and {self.key}.search"
                + (", or set data.strict=false to train on the rest" if lost < lines else "")
            )
        return tuple(notes)


def _count_faults(translated: Iterable[tuple[Row, Translation]]) -> dict[str, Any]:
    """Return, for each fault, its number of rows and the part, line and output of the first few."""
    counts: Counter[str] = Counter()
    first: dict[str, list[tuple[int, int, str]]] = {}
    for row, (text, fault) in translated:
        if fault:
            counts[fault] += 1
            if counts[fault] <= _LINES_NAMED:
                first.setdefault(fault, []).append((row.part, row.line, text))
    return {fault: (count, first[fault]) for fault, count in counts.items()}

"""The models that are timed, and made-up text with the lengths and vocabulary that each needs."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from workloads import BIG, REFERENCE, Workload

LM_CONTEXT = 1024
_SYLLABLES = [onset + vowel for onset in "bdfghjklmnprstvwz" for vowel in "aeiouy"]


class Race(NamedTuple):
    """A model that every contender trains on the same text."""

    workload: Workload
    words: int  # A line has this many words on average, and a word is about one token.
    lines: int
    updates: int  # A peer is timed over this many updates.
    is_language_model: bool = False
    optimiser: str = "adamw"  # This is seqmill's. The peers have Adam.
    share_goal: int | None = None  # The share of the matmul rate that seqmill aims at, in per cent.
    fairseq_goal: int | None = None  # The lead over fairseq that it aims at.

    def on(self, device: str) -> "Race":
        """Return the race as it is on a GPU, or shrunk until a CPU takes a moment over it."""
        if device == "cuda":
            return self._replace(workload=self.workload._replace(device=device, precision="bf16"))
        batch_tokens = LM_CONTEXT if self.is_language_model else 256
        tiny = Workload(1, 32, 2, 64, 400, batch_tokens, self.workload.dropout)
        return self._replace(workload=tiny, lines=8000 // self.words + 8, updates=4)

    def flop(self, sources_per_target: float) -> float:
        """Return the FLOP of training on one target token, leaving out attention's own products."""
        shape = self.workload
        if not self.is_language_model:
            return shape.flop(sources_per_target)
        block = 4 * shape.width**2 + 2 * shape.width * shape.ffn
        return 6 * (shape.layers * block + shape.width * shape.vocabulary)


RACES = {
    # Its sentences are as long as those of WMT.
    "big": Race(BIG, 26, 30_000, 16, share_goal=60, fairseq_goal=2),
    # It is GPT-2's smallest shape.
    "lm": Race(
        Workload(12, 768, 12, 3072, 32_000, 32 * LM_CONTEXT, dropout=0.0),
        words=4000,
        lines=200,
        updates=16,
        is_language_model=True,
        share_goal=60,
    ),
    # The model, the batch size and the optimiser are those that seqmill chooses for Multi30k.
    "default": Race(
        REFERENCE._replace(batch_tokens=2048), 14, 29_000, 100, optimiser="muon", fairseq_goal=5
    ),
}


def write_text(folder: Path, race: Race) -> None:
    """Write `train.en` and `train.de`, whose lines have like lengths and words by Zipf's law."""
    rng = np.random.default_rng(0)
    size = race.workload.vocabulary
    lexicon = np.array(["".join(word) for word in rng.choice(_SYLLABLES, (size, 3))])
    frequencies = 1 / (np.arange(size) + 10)
    lengths = rng.gamma(6, race.words / 6, race.lines)
    for side in ("en", "de"):
        counts = np.maximum(1, lengths * rng.normal(1, 0.1, race.lines)).astype(int)
        words = rng.choice(lexicon, counts.sum(), p=frequencies / frequencies.sum())
        lines = (" ".join(line.tolist()) for line in np.split(words, counts.cumsum()[:-1]))
        (folder / f"train.{side}").write_text("".join(f"{line}\n" for line in lines), "utf-8")

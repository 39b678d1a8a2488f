"""`seqmill demo`: learn English pronunciation from spelling, through an ordinary run.

The data is the CMU Pronouncing Dictionary (Carnegie Mellon University, BSD licence), with stress
marks removed, as is usual for this task.
"""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from seqmill.api import load
from seqmill.data.pronunciations import pronunciations
from seqmill.data.tokenizers.learning import learn_tokenizer
from seqmill.training.run import Run, train
from seqmill.utils import rng
from seqmill.utils.errors import InputError
from seqmill.utils.files import atomic_write, names_in, user_path
from seqmill.utils.messages import log

_RECIPE = {
    "task": "seq2seq",
    "model": {"preset": "tiny", "width": 96, "ffn": 256, "dropout": 0},
    "train": {"steps": 1500, "batch_tokens": 1024},
    "optim": {"warmup": 0.04},
    "valid": {"every": 250, "metric": "loss"},
    "checkpoint": {"every": 250},
    "log": {"every": 50},
}
_HELD_OUT = {"test": 2000, "valid": 500}  # The number of words in each split but training.
_EXAMPLES_SHOWN = 12

Lexicon = dict[str, list[str]]  # Each word's pronunciations, as phonemes separated by spaces.


@dataclass(frozen=True, repr=False)
class Demo:
    """The result of `demo`. Its errors are against each held-out word's nearest pronunciation."""

    run: Run
    words: int  # The number of held-out words.
    phoneme_error_rate: float
    word_error_rate: float
    examples: list[tuple[str, str, str]]  # Each is a word, its output and its reference.

    def __repr__(self) -> str:
        lines = [f"{'word':<16}{'predicted':<34}dictionary"]
        for word, output, reference in self.examples:
            is_right = output.split() == reference.split()
            lines.append(f"{word:<15} {output:<33} {'(the same)' if is_right else reference}")
        summary = (
            f"On {self.words:,} held-out words: {self.phoneme_error_rate:.1%} phoneme error rate, "
            f"{self.word_error_rate:.1%} word error rate"
        )
        advice = f"Try your own:  echo seqmill | seqmill generate {self.run.path}"
        return "\n".join([*lines, "", summary, "", advice])


def demo(out: str | os.PathLike[str] = "runs/demo") -> Demo:
    """Train a model that pronounces English words, in `out/run`, and test it on unseen words."""
    out = user_path(out)
    lexicon = read_lexicon()
    splits = _split_words(lexicon)
    data = out / "data"
    _write_data(data, splits, lexicon)
    overrides = {
        "data.train": data / "train.tsv",
        "data.valid": data / "valid.tsv",
        "tokenizer.path": data / "tokenizer.json",
        "out": out / "run",
    }
    run = train(_RECIPE, overrides)

    log.info(f"Pronouncing {len(splits['test']):,} words that the model has never seen")
    hypotheses = load(run.path).generate(splits["test"], beam=3, batch_size=256)
    return _score(run, splits["test"], hypotheses, lexicon)


def read_lexicon() -> Lexicon:
    """Read the dictionary's alphabetic words and their pronunciations, without stress marks."""
    lexicon: Lexicon = defaultdict(list)
    for word, stressed in pronunciations("the demo", "demo"):
        if re.fullmatch("[a-z]+", word):
            phonemes = re.sub(r"\d", "", stressed)
            if phonemes not in lexicon[word]:
                lexicon[word].append(phonemes)
    return dict(lexicon)


def _split_words(lexicon: Lexicon) -> dict[str, list[str]]:
    """Divide the words into `test`, `valid` and `train`, in the same random way every time."""
    words = sorted(lexicon)
    words = [words[index] for index in rng.permutation(len(words), "demo")]
    splits = {}
    for name, size in _HELD_OUT.items():
        splits[name] = words[:size]
        words = words[size:]
    splits["train"] = words
    return splits


def _write_data(folder: Path, splits: dict[str, list[str]], lexicon: Lexicon) -> None:
    """Write a TSV file for each split and a tokenizer to `folder`, unless they exist."""
    out = folder.parent
    if (folder / "tokenizer.json").is_file() and (folder / "test.tsv").is_file():
        return
    if out.exists() and (not out.is_dir() or names_in(out)):
        raise InputError(f"--out {out} holds files that are not the demo's; name a new folder")
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"--out {out} cannot be written: {error.strerror}") from error
    with atomic_write(folder) as tmp_path:
        tmp_path.mkdir()
        for name, words in splits.items():
            rows = [f"{word}\t{phonemes}\n" for word in words for phonemes in lexicon[word]]
            (tmp_path / f"{name}.tsv").write_text("source\ttarget\n" + "".join(rows), "utf-8")
        # Learnt from phonemes alone, it has one token for each and leaves spellings as letters.
        learn_tokenizer((lexicon[word][0] for word in splits["train"]), 500).save(tmp_path)


def _score(run: Run, words: list[str], hypotheses: list[str], lexicon: Lexicon) -> Demo:
    """Return a few examples and the error rates, against each word's nearest pronunciation."""
    examples: list[tuple[str, str, str]] = []
    word_errors = 0
    phoneme_errors = 0
    phonemes = 0
    for word, hypothesis in zip(words, hypotheses, strict=True):
        edits, reference = min(
            (edit_distance(hypothesis.split(), pronunciation.split()), pronunciation)
            for pronunciation in lexicon[word]
        )
        if edits:
            word_errors += 1
        phoneme_errors += edits
        phonemes += len(reference.split())
        if len(examples) < _EXAMPLES_SHOWN:
            examples.append((word, hypothesis, reference))
    return Demo(run, len(words), phoneme_errors / phonemes, word_errors / len(words), examples)


def edit_distance(first: Sequence[str], second: Sequence[str]) -> int:
    """Return the Levenshtein distance: the fewest insertions, deletions and substitutions."""
    previous_row = list(range(len(second) + 1))
    for row_number, first_item in enumerate(first, 1):
        row = [row_number]
        for column, second_item in enumerate(second):
            substitution = previous_row[column] + (first_item != second_item)
            deletion = previous_row[column + 1] + 1
            insertion = row[-1] + 1
            row.append(min(substitution, deletion, insertion))
        previous_row = row
    return previous_row[-1]

"""`seqmill demo`: learn English pronunciation from spelling, through an ordinary run.

The data is the CMU Pronouncing Dictionary (Carnegie Mellon University, BSD licence), with stress
marks removed, as is usual for this task.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from seqmill.api import load
from seqmill.data.pronunciations import pronunciations
from seqmill.data.tokenizers.base import learn_tokenizer
from seqmill.training.run import train
from seqmill.utils import rng
from seqmill.utils.errors import InputError
from seqmill.utils.files import atomic_write, is_temporary
from seqmill.utils.messages import log

_RECIPE = {
    "task": "seq2seq",
    "model": {"preset": "tiny", "width": 96, "ffn": 256, "dropout": 0},
    "train": {"steps": 1500, "batch_tokens": 1024},
    "valid": {"every": 250, "metric": "loss"},
    "checkpoint": {"every": 250},
    "log": {"every": 50},
}
_HELD_OUT = {"test": 2000, "valid": 500}
_SHOWN = 12

Lexicon = dict[str, list[str]]  # From a word to its pronunciations.


def run_demo(out: Path, steps: int | None = None) -> str:
    """Train into `out/run` on files written to `out/data`, and describe the result."""
    lexicon = read_lexicon()
    words = sorted(lexicon)
    words = [words[index] for index in rng.permutation(len(words), "demo")]
    splits = {}
    for name, size in _HELD_OUT.items():
        splits[name], words = words[:size], words[size:]
    splits["train"] = words

    data = out / "data"
    _write_data(data, splits, lexicon)
    files = {"data.train": data / "train.tsv", "data.valid": data / "valid.tsv"}
    settings = {**files, "tokenizer.path": data / "tokenizer.json", "out": out / "run"}
    run = train(_RECIPE, settings | ({"train.steps": steps} if steps else {}))

    log.info(f"Pronouncing {len(splits['test']):,} words that the model has never seen")
    guesses = load(run.path).generate(splits["test"], beam=3, batch_size=256)
    return _report(splits["test"], guesses, lexicon) + (
        f"\n\nTry your own:  echo seqmill | seqmill generate {run.path}"
    )


def read_lexicon() -> Lexicon:
    lexicon: Lexicon = defaultdict(list)
    for word, stressed in pronunciations("the demo", "demo"):
        if re.fullmatch("[a-z]+", word):
            sounds = re.sub(r"\d", "", stressed)
            if sounds not in lexicon[word]:
                lexicon[word].append(sounds)
    return dict(lexicon)


def _write_data(folder: Path, splits: dict[str, list[str]], lexicon: Lexicon) -> None:
    out = folder.parent
    if (folder / "tokenizer.json").is_file() and (folder / "test.tsv").is_file():
        return
    if out.exists() and (not out.is_dir() or not all(map(is_temporary, out.iterdir()))):
        raise InputError(f"--out {out} holds files that are not the demo's; name a new folder")
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"--out {out} cannot be written: {error.strerror}") from error
    with atomic_write(folder) as tmp_path:
        tmp_path.mkdir()
        for name, words in splits.items():
            rows = [f"{word}\t{sounds}\n" for word in words for sounds in lexicon[word]]
            (tmp_path / f"{name}.tsv").write_text("source\ttarget\n" + "".join(rows), "utf-8")
        # Learnt from the sounds alone, it has one piece for each and leaves spellings as letters.
        learn_tokenizer((lexicon[word][0] for word in splits["train"]), 500).save(tmp_path)


def _report(words: list[str], guesses: list[str], lexicon: Lexicon) -> str:
    """Each guess is judged against the nearest of its word's pronunciations."""
    lines = [f"{'word':<16}{'predicted':<34}dictionary"]
    wrong_words = wrong_sounds = sounds = 0
    for word, guess in zip(words, guesses, strict=True):
        edits, truth = min((edit_distance(guess.split(), p.split()), p) for p in lexicon[word])
        wrong_words += edits > 0
        wrong_sounds += edits
        sounds += len(truth.split())
        if len(lines) <= _SHOWN:
            lines.append(f"{word:<15} {guess:<33} {truth if edits else '(the same)'}")
    return "\n".join(lines) + (
        f"\n\nOn {len(words):,} held-out words: {wrong_sounds / sounds:.1%} phoneme error rate, "
        f"{wrong_words / len(words):.1%} word error rate"
    )


def edit_distance(first: Sequence[str], second: Sequence[str]) -> int:
    costs = list(range(len(second) + 1))
    for row, item in enumerate(first, 1):
        above, costs = costs, [row]
        for column, other in enumerate(second):
            costs.append(min(above[column] + (item != other), above[column + 1] + 1, costs[-1] + 1))
    return costs[-1]

"""`seqmill export`: write a model for another library, and check it there before keeping it."""

import math
from importlib.metadata import version
from itertools import islice
from pathlib import Path

import numpy as np
import torch

from seqmill import keys
from seqmill.decode.search import Search
from seqmill.errors import InputError, TrainingError
from seqmill.files import check_new_folder, new_folder
from seqmill.hardware import Hardware
from seqmill.interop.target import Target
from seqmill.interop.to_ctranslate2 import ToCtranslate2
from seqmill.interop.to_transformers import ToTransformers
from seqmill.messages import counted, log
from seqmill.tasks.folder import ModelFolder
from seqmill.tasks.seq2seq.task import Seq2Seq
from seqmill.text import read_lines

_MADE_UP_LINES, _MOST_LINES, _OUTPUT_TOKENS = 12, 100, 32
# In nats: for any one token if the weights are exact, and for the mean over tokens if rounded.
_EXACT_LIMIT, _ROUNDED_LIMIT = 2e-3, 0.05


def export(location: str, library: str, out: Path, int8: bool, lines: Path | None) -> None:
    if int8 and library != "ctranslate2":
        raise InputError("--int8 is for --to ctranslate2")
    check_new_folder(out)
    folder = ModelFolder.open(location)
    if type(task := folder.task) is not Seq2Seq:
        raise InputError(f"{location} is a {type(task).__name__} model; only seq2seq is exported")
    model = folder.load()
    try:
        target = (
            ToCtranslate2(task, model, int8)
            if library == "ctranslate2"
            else ToTransformers(task, model)
        )
    except ValueError as error:
        raise InputError(f"{location} cannot be exported to {library}: {error}") from error
    texts = _probes(task, lines)
    with new_folder(out) as draft, torch.no_grad():
        target.write(draft)
        target.reload(draft)
        agreement = compare(target, texts, _EXACT_LIMIT if target.exact else _ROUNDED_LIMIT)
        verdict = (
            f"Reloaded in {target.library} and compared with seqmill on "
            f"{counted(len(texts), 'line')}: {agreement}."
        )
        if int8 and isinstance(target, ToCtranslate2):
            # This depends on the processor, so it is reported and not judged.
            target.reload(draft, "int8")
            verdict += f" With int8 arithmetic too, {compare(target, texts, math.inf)}."
        (draft / "README.md").write_text(_card(target, out, verdict), "utf-8")
    log.info(f"{verdict}\nThe model is in {out}, and its README.md shows how to use it")


def compare(target: Target, texts: list[str], bound: float) -> str:
    """Say how closely the library follows us on these lines, or raise if it does not."""
    search = Search(beam=1, max_length=_OUTPUT_TOKENS)
    generator = target.task.generator([target.model], search, Hardware.choose("cpu"))
    limit = min(_OUTPUT_TOKENS, generator.limits.target)
    sources, errors, same = target.tokenizer.source.encode(texts), list[float](), 0
    for text, source, (ours,) in zip(texts, sources, generator.find(sources), strict=True):
        problem = target.check_tokenizer(text, ours.tokens)
        errors += np.abs(np.subtract(target.log_probs(text, ours.tokens), ours.log_probs)).tolist()
        theirs = target.greedy(text, limit)
        same += theirs == ours.tokens
        if target.exact and theirs != ours.tokens:
            pairs = zip([*theirs, -1], [*ours.tokens, -2], strict=False)
            fork = next(place for place, (a, b) in enumerate(pairs) if a != b)
            rival = float(generator.force([source], [theirs])[0][fork, 0])
            if not abs(ours.log_probs[fork] - rival) <= _EXACT_LIMIT:
                problem = problem or "its greedy output differs, and not at a near-tie"
        if problem:
            raise TrainingError(
                f"{target.library} disagrees on {text!r}: {problem}; nothing is kept"
            )
    error = np.max(errors) if target.exact else np.mean(errors)
    gap = f"log-probabilities differ by {error:.1e} {'at most' if target.exact else 'on average'}"
    if not error <= bound:
        raise TrainingError(f"{target.library} disagrees: {gap}; nothing is kept")
    return f"{gap}, and {same} of the greedy outputs are the same"


def _probes(task: Seq2Seq, lines: Path | None) -> list[str]:
    """The user's first lines, or lines of random pieces. None is empty or too long."""
    tokenizer = task.tokenizer.source
    if lines is not None:
        texts = list(islice(read_lines(lines, option=None), _MOST_LINES))
    else:
        markers = {"<s>", "<unk>", *tokenizer.pieces(list(tokenizer.control))}
        pieces = [x for x in tokenizer.pieces(range(tokenizer.size)) if x not in markers]
        pieces = [piece for piece in pieces if "\ufffd" not in tokenizer.join([piece])]
        draws = (keys.mix("probe", n, np.arange(1 + 2 * n)) for n in range(_MADE_UP_LINES))
        texts = [tokenizer.join([pieces[x % len(pieces)] for x in own.tolist()]) for own in draws]
    sizes = zip(texts, map(len, tokenizer.encode(texts)), strict=True)
    texts = [text for text, size in sizes if text.strip() and 0 < size < task.config.max_length]
    if not texts:
        raise InputError(f"{lines} begins with no line that the model can take")
    return texts


def _card(target: Target, out: Path, verdict: str) -> str:
    config, tokenizer = target.config, target.tokenizer
    parameters = sum(x.numel() for x in target.model.parameters())
    takes = (
        "text that is cut into its dictionary's tokens" if tokenizer.takes_tokens else "raw text"
    )
    about = (
        f"An encoder-decoder Transformer of {parameters:,} parameters"
        f"{'' if target.exact else ' in int8'}: {config.encoder_layers}+{config.decoder_layers} "
        f"layers of width {config.width}, and a vocabulary of {config.vocab_size:,}. It takes "
        f"{takes}, of up to {config.max_length - 1:,} tokens. seqmill {version('seqmill')} "
        "exported it, and is not needed to run it."
    )
    return f"""---
library_name: {target.library.lower()}
tags: [seqmill, text2text-generation]
---

# {out.resolve().name}

{about}

```python
folder, text = "path/to/this/folder", "Your text."

{target.usage()}```

{verdict}

This card does not know the model's training data, licence or intended use. Add them before sharing.
"""

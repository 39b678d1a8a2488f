"""`seqmill export`: write a model for another library, and check it there before keeping it."""

import math
from collections.abc import Callable
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from seqmill.core.model_folder import ModelFolder
from seqmill.core.registry import UnknownTaskError
from seqmill.decode.options import GenerationOptions
from seqmill.interop.ct2.exporter import ToCtranslate2
from seqmill.interop.hf.encoders import MaskedToTransformers, ScoringToTransformers
from seqmill.interop.hf.generators import CausalToTransformers, Seq2SeqToTransformers
from seqmill.interop.target import EXACT_LIMIT, Exporter
from seqmill.models.convs2s import ConvConfig
from seqmill.tasks.common.transformer import TransformerTask
from seqmill.tasks.seq2seq.task import Seq2Seq
from seqmill.utils import rng
from seqmill.utils.errors import InputError
from seqmill.utils.files import check_new_folder, new_folder
from seqmill.utils.messages import counted, log
from seqmill.utils.text import read_lines

_MADE_UP_LINES, _MOST_LINES = 12, 100
_ROUNDED_LIMIT = 0.05  # In nats, for the mean over the tokens.
_TO_TRANSFORMERS: dict[str, Callable[[Any, Any], Exporter]] = {
    "seq2seq": Seq2SeqToTransformers,
    "causal": CausalToTransformers,
    "masked": MaskedToTransformers,
    "scoring": ScoringToTransformers,
}
_KINDS = {
    "seq2seq": ("An encoder-decoder Transformer", "text2text-generation"),
    "causal": ("A causal language model", "text-generation"),
    "masked": ("A masked language model", "fill-mask"),
    "scoring": ("A cross-encoder", "text-ranking"),
}


def export(
    location: str, library: str, out: Path, int8: bool, lines: Path | None, tags: GenerationOptions
) -> None:
    if int8 and library != "ctranslate2":
        raise InputError("--int8 is for --to ctranslate2")
    check_new_folder(out)
    try:
        folder = ModelFolder.open(location)
    except UnknownTaskError:
        raise InputError(f"{location} has no export: its task is not one of seqmill's") from None
    if not isinstance(task := folder.task, TransformerTask) or task.kind is None:
        raise InputError(f"{location} has no export: {library} has no {type(task).__name__} model")
    if isinstance(task.config, ConvConfig):
        raise InputError(f"{location} has no export: {library} has no ConvS2S model")
    if isinstance(task, Seq2Seq):
        framing = task.stored.framing.under(tags)
        task = type(task)(task.settings | {"framing": framing}, task.tokenizer)
    elif tags.source_tag or tags.target_tag:
        raise InputError("--source-tag and --target-tag are for a model of task=seq2seq")
    model = folder.load()
    try:
        target = (
            ToCtranslate2(task, model, int8)
            if library == "ctranslate2"
            else _TO_TRANSFORMERS[str(task.kind)](task, model)
        )
    except ValueError as error:
        raise InputError(f"{location} cannot be exported to {library}: {error}") from error
    texts = _probes(task, lines)
    with new_folder(out) as tmp_path, torch.no_grad():
        target.write(tmp_path)
        target.reload(tmp_path)
        agreement = target.compare(texts, EXACT_LIMIT if target.exact else _ROUNDED_LIMIT)
        verdict = (
            f"Reloaded in {target.library} and compared with seqmill on "
            f"{counted(len(texts), 'line')}: {agreement}."
        )
        if int8 and isinstance(target, ToCtranslate2):
            # This depends on the processor, so it is reported and not judged.
            target.reload(tmp_path, "int8")
            verdict += f" With int8 arithmetic too, {target.compare(texts, math.inf)}."
        (tmp_path / "README.md").write_text(_card(target, out, verdict), "utf-8")
    log.info(f"{verdict}\nThe model is in {out}, and its README.md shows how to use it")


def _probes(task: TransformerTask, lines: Path | None) -> list[str]:
    """The user's first lines, or lines of random pieces. None is empty or too long."""
    tokenizer = task.tokenizer.source
    reserved = tokenizer.pieces(
        [n for n in (*tokenizer.special_ids, tokenizer.unk) if n is not None]
    )
    if lines is not None:
        texts = list(islice(read_lines(lines, option=None), _MOST_LINES))
    else:
        markers = {"<s>", "<unk>", *reserved}
        pieces = [x for x in tokenizer.pieces(range(tokenizer.size)) if x not in markers]
        pieces = [piece for piece in pieces if "\ufffd" not in tokenizer.join([piece])]
        draws = (rng.mix("probe", n, np.arange(1 + 2 * n)) for n in range(_MADE_UP_LINES))
        texts = [tokenizer.join([pieces[x % len(pieces)] for x in own.tolist()]) for own in draws]
        texts[-1] += " " + tokenizer.join(pieces[-1:])  # If tokens were added, it is one of them.
    sizes = zip(texts, map(len, tokenizer.encode(texts)), strict=True)
    texts = [text for text, size in sizes if text.strip() and 0 < size < task.length // 2]
    if task.stored.hub or task.kind in (
        "masked",
        "scoring",
    ):  # Their tokenizers take typed markers for markers.
        texts = [text for text in texts if not any(marker in text for marker in reserved)]
    if not texts:
        raise InputError(f"{lines} begins with no line that the model can take")
    return texts


def _card(target: Exporter, out: Path, verdict: str) -> str:
    config, tokenizer = target.config, target.tokenizer
    name, tag = _KINDS[str(target.task.kind)]
    parameters = sum(x.numel() for x in target.model.parameters())
    takes = (
        "text that is cut into its dictionary's tokens" if tokenizer.takes_tokens else "raw text"
    )
    about = (
        f"{name} of {parameters:,} parameters{'' if target.exact else ' in int8'}, with a width "
        f"of {config.width} and a vocabulary of {config.vocab_size:,}. It takes {takes}, of up "
        f"to {config.max_length:,} tokens with their markers. seqmill {version('seqmill')} "
        "exported it, and is not needed to run it."
    )
    return f"""---
library_name: {target.library.lower()}
tags: [seqmill, {tag}]
---

# {out.resolve().name}

{about}

```python
folder, text = "path/to/this/folder", "Your text."

{target.usage()}```

{verdict}

This card does not know the model's training data, licence or intended use. Add them before sharing.
"""

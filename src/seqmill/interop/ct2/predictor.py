"""Beam search by CTranslate2, on a model that is exported to it on the spot."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from seqmill.core.results import Hypothesis, Prompt
from seqmill.decode.constraints import Constraints, TokenHypothesis
from seqmill.decode.options import LENGTH_OPTIONS, GenerationOptions
from seqmill.interop.ct2.exporter import ToCtranslate2
from seqmill.interop.target import vocabulary
from seqmill.models.config import TransformerConfig
from seqmill.tasks.common.generation import Tokens, length_sorted_batches
from seqmill.tasks.seq2seq.predictor import Generator
from seqmill.utils.errors import InputError
from seqmill.utils.extras import require
from seqmill.utils.hardware import Hardware, keeping_threads

_OPTIONS = ["length_penalty", "no_repeat", "mbr", "prefix_tokens", "source_prefix", "remove_marks"]
_OPTIONS += [*LENGTH_OPTIONS, "alignment", "replace_unknown", "dictionary"]
_ARITHMETIC = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


class InCtranslate2:
    """It stands in for a task's `generate`."""

    def __init__(self, task: Any, model: Any, hardware: Hardware, int8: bool) -> None:
        """`model` is in fp32, on the CPU."""
        library, device = require("ctranslate2", "this engine", "ctranslate2"), hardware.device
        if task.kind != "seq2seq" or not isinstance(task.config, TransformerConfig):
            raise InputError("the CTranslate2 engine is for Transformers of task=seq2seq")
        with tempfile.TemporaryDirectory(prefix="seqmill-") as folder, keeping_threads():
            try:
                ToCtranslate2(task, model).write(Path(folder))
                self._translator = library.Translator(
                    folder,
                    device.type,
                    device_index=device.index or 0,
                    compute_type="int8" if int8 else _ARITHMETIC[hardware.precision],
                    inter_threads=torch.get_num_threads() if device.type == "cpu" else 1,
                    intra_threads=1,
                )
            except ValueError as error:
                raise InputError(f"CTranslate2 cannot run this model here: {error}") from error
        self._task, self._pieces = task, vocabulary(task.tokenizer)
        self._source_pieces = vocabulary(task.tokenizer.source)
        self._ids = {piece: index for index, piece in enumerate(self._pieces)}

    def generate(
        self,
        models: Sequence[Any],
        prompts: Sequence[Prompt],
        options: GenerationOptions,
        hardware: Hardware,
    ) -> list[list[Hypothesis]]:
        options.allow("the CTranslate2 engine", *_OPTIONS)
        ours = self._task.generator(models, options, hardware)
        return _Delegating(**vars(ours), finder=self._find).generate(prompts)

    def _find(self, sources: Tokens, rules: Constraints) -> list[list[TokenHypothesis]]:
        options, pending = rules.options, dict[int, Any]()
        for ids in length_sorted_batches(sources, options):
            own = rules.of(ids)
            prefixes = [[self._pieces[n] for n in prefix] for prefix in own.prefixes]
            results = self._translator.translate_batch(
                [[self._source_pieces[n] for n in sources[index]] for index in ids],
                prefixes if any(prefixes) else None,
                asynchronous=True,
                beam_size=options.beam,
                num_hypotheses=options.beam if options.mbr else options.nbest,
                length_penalty=options.length_penalty,
                no_repeat_ngram_size=options.no_repeat,
                suppress_sequences=[[self._pieces[n]] for n in own.banned if n != own.eos],
                max_input_length=0,
                min_decoding_length=options.min_length,
                max_decoding_length=max(own.limits) + 1,  # It has one limit for a batch.
                return_scores=True,
            )
            pending |= dict(zip(ids, results, strict=True))
        found: list[list[TokenHypothesis]] = [[] for _ in sources]
        for index, result in ((index, x.result()) for index, x in pending.items()):
            for pieces, score in zip(result.hypotheses, result.scores, strict=True):
                tokens = [self._ids[piece] for piece in pieces[: rules.limits[index]]]
                found[index].append(TokenHypothesis(tokens, score, []))
        return found


@dataclass(frozen=True)
class _Delegating(Generator):
    finder: Callable[[Tokens, Constraints], list[list[TokenHypothesis]]]

    def find(self, sources: Tokens, prefixes: Tokens | None = None) -> list[list[TokenHypothesis]]:
        rules = self.rules(np.array([*map(len, sources)]), prefixes or [[] for _ in sources])
        return self.finder(sources, rules)

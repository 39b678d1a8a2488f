"""Filling the blanks in lines, and embedding lines."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from seqmill.core.pooling import Embedded, EmbeddingOptions
from seqmill.core.results import Hypothesis, Prompt
from seqmill.data.sampling.batch_sampler import make_micro_batches
from seqmill.data.tokenizers.base import Tokenizer
from seqmill.decode.options import GenerationOptions
from seqmill.models.hf_model import HfModel
from seqmill.models.masked import MaskedLm
from seqmill.tasks.common import generation
from seqmill.tasks.common.blanks import Blanks, Window
from seqmill.tasks.encoder.bert.examples import SpecialTokens
from seqmill.utils.hardware import Hardware
from seqmill.utils.messages import log

MaskedNetwork = MaskedLm | HfModel


@dataclass(frozen=True)
class Reader:
    models: Sequence[MaskedNetwork]
    tokenizer: Tokenizer
    markers: SpecialTokens
    hardware: Hardware

    @property
    def room(self) -> int:
        return min(model.config.max_length for model in self.models) - 2

    def fill(self, prompts: Sequence[Prompt], options: GenerationOptions) -> list[list[Hypothesis]]:
        guesses = [partial(self._guess, model) for model in self.models]
        sizes = self.models[0].config.vocab_size, self.room
        blanks = Blanks(guesses, self.tokenizer, self.markers.mask, *sizes, self.hardware)
        return blanks.fill(prompts, options)

    def embed(self, prompts: Sequence[Prompt], pooling: EmbeddingOptions) -> list[Embedded]:
        lines = self.tokenizer.encode([prompt.source for prompt in prompts])
        for prompt, ids in zip(prompts, lines, strict=True):
            if len(ids) > self.room:
                log.warning(
                    f"line {prompt.line} has {len(ids):,} tokens; using the first {self.room:,}"
                )
        lines = [self.markers.around(ids[: self.room]) for ids in lines]
        lengths, vectors = np.array([*map(len, lines)], np.int64), dict[int, Any]()
        for batch in make_micro_batches(
            np.arange(len(lines)), lengths, generation.FORCED_BATCH_TOKENS
        ):
            layers = self.models[0].layers(
                *generation.packed([lines[n] for n in batch], self.hardware)
            )
            vectors |= dict(zip(batch, pooling.apply(layers, lengths[batch].tolist()), strict=True))
        return [Embedded(self.tokenizer.pieces(ids), vectors[n]) for n, ids in enumerate(lines)]

    def _guess(self, model: MaskedNetwork, windows: Sequence[Window]) -> Tensor:
        ids, layout = generation.packed(
            [self.markers.around(x.filled) for x in windows], self.hardware
        )
        rows = layout.bounds[:-1] + ids.new_tensor([x.place + 1 for x in windows])
        return model.log_probs(model.guess(model.read(ids, layout, rows)))

"""Embedding lines with an encoder, which needs none of its heads."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seqmill.core.pooling import EmbeddingOptions
from seqmill.core.predictor import Predictor
from seqmill.core.results import Embedded, Prompt
from seqmill.data.sampling.batch_sampler import make_micro_batches
from seqmill.data.tokenizers.base import Tokenizer
from seqmill.models.protocols import EncoderModel
from seqmill.tasks.common.search import SCORING_BATCH_TOKENS, pack
from seqmill.tasks.encoder.special_tokens import SpecialTokens
from seqmill.utils.errors import InputError
from seqmill.utils.hardware import Hardware
from seqmill.utils.messages import log


class EncoderPredictor(Predictor):
    """A predictor that embeds lines. A task's subclass adds what its head can do."""

    name = "this encoder"
    models: Sequence[EncoderModel]

    def __init__(
        self,
        models: Sequence[Any],
        tokenizer: Tokenizer,
        hardware: Hardware,
        special_tokens: SpecialTokens,
    ) -> None:
        super().__init__(models, tokenizer, hardware)
        self.special_tokens = special_tokens

    @property
    def longest_text(self) -> int:
        """The most tokens that fit between the CLS and SEP tokens, in every model."""
        return min(int(model.config.max_length) for model in self.models) - 2

    def embed_block(
        self, prompts: Sequence[Prompt], options: EmbeddingOptions, state: Any
    ) -> list[Embedded]:
        """Return each line's tokens and its vectors, pooled from the first model's layers."""
        if options.carry:
            raise InputError("carry is for an elmo model; this one has no state between lines")
        lines = self._encode_lines(prompts)
        lengths = np.array([len(ids) for ids in lines], np.int64)
        vectors: dict[int, NDArray[np.float32]] = {}
        for batch in make_micro_batches(np.arange(len(lines)), lengths, SCORING_BATCH_TOKENS):
            layers = self.models[0].hidden_states(pack([lines[n] for n in batch], self.hardware))
            pooled = options.pool(layers, lengths[batch].tolist())
            vectors.update(zip(batch.tolist(), pooled, strict=True))
        return [Embedded(self.tokenizer.pieces(ids), vectors[n]) for n, ids in enumerate(lines)]

    def _encode_lines(self, prompts: Sequence[Prompt]) -> list[list[int]]:
        """Return each prompt's ids between CLS and SEP tokens, cut with a warning if too long."""
        longest = self.longest_text
        lines = self.tokenizer.encode([prompt.source for prompt in prompts])
        for prompt, ids in zip(prompts, lines, strict=True):
            if len(ids) > longest:
                log.warning(
                    f"line {prompt.line} has {len(ids):,} tokens; using the first {longest:,}"
                )
        return [self.special_tokens.around(ids[:longest]) for ids in lines]

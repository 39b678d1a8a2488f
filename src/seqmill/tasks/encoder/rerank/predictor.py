"""Scoring candidate documents with a cross-encoder."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from seqmill.core.predictor import CandidateLists
from seqmill.data.sampling.batch_sampler import make_micro_batches
from seqmill.data.sequences import Ids
from seqmill.data.tokenizers.base import Tokenizer
from seqmill.tasks.common.search import SCORING_BATCH_TOKENS
from seqmill.tasks.encoder.predictor import EncoderPredictor
from seqmill.tasks.encoder.rerank.pairs import Pairing
from seqmill.utils.hardware import Hardware


class RerankPredictor(EncoderPredictor):
    """The predictor of `task=rerank`, which scores candidates and also embeds lines."""

    name = "task=rerank"
    models: Sequence[Any]

    def __init__(
        self, models: Sequence[Any], tokenizer: Tokenizer, hardware: Hardware, pairing: Pairing
    ) -> None:
        super().__init__(models, tokenizer, hardware, pairing.markers)
        self.pairing = pairing

    def rerank_block(self, candidates: CandidateLists) -> list[float]:
        """Return the score of each candidate, computed in batches of like length."""
        candidates.report_cuts(self.pairing.query_length, self.pairing.doc_length)
        sizes = self.pairing.token_counts(*candidates.lengths())
        # The slowest batch goes first, so that the threads finish at about the same time.
        batches = make_micro_batches(np.arange(len(sizes)), sizes, SCORING_BATCH_TOKENS)[::-1]
        by_batch = self.hardware.infer_each(partial(self.score_batch, candidates), batches)
        scores = np.zeros(len(sizes))
        for ids, batch_scores in zip(batches, by_batch, strict=True):
            scores[ids] = batch_scores
        return scores.tolist()

    def score_batch(self, candidates: CandidateLists, ids: Ids) -> list[float]:
        """Return the scores of the candidates with these numbers, from one forward pass."""
        batch = self.pairing.pack([candidates.tokens(index) for index in ids])
        scores: list[float] = self.models[0](self.hardware.to_device(batch)).scores.tolist()
        return scores

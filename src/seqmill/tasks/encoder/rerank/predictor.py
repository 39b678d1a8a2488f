"""From pairs to scores: a model's logits, a CEDR head's addition, and one score from chunks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from seqmill.data.corpus import encode_cells
from seqmill.data.sampling.batch_sampler import make_micro_batches
from seqmill.data.sequences import Ids, Sequences
from seqmill.data.tokenizers.base import Tokenizer
from seqmill.tasks.common.generation import FORCED_BATCH_TOKENS
from seqmill.tasks.encoder.rerank.pairs import Pairing, PairInputs
from seqmill.utils.hardware import Hardware
from seqmill.utils.messages import log


@dataclass(frozen=True)
class Scorer:
    model: Any
    pairing: Pairing
    tokenizer: Tokenizer

    def scores(self, inputs: PairInputs) -> Tensor:
        """`[pairs]`, in fp32."""
        model, matches = self.model, inputs.matches
        logits, layers = model.classify(inputs.tokens, inputs.layout, matches is not None)
        if matches is None:
            return self.plain(logits, inputs)
        firsts = layers[-1][inputs.layout.bounds[:-1]]
        if self.pairing.chunks == "best":
            return self._joined(_score(logits) + model.cedr(layers, firsts, matches), inputs)
        return self.plain(logits, inputs) + model.cedr(
            layers, self._joined(firsts, inputs), matches
        )

    def plain(self, logits: Tensor, inputs: PairInputs) -> Tensor:
        return self._joined(_score(logits), inputs)

    def each(
        self, costs: NDArray[np.integer], pack: Callable[[Ids], PairInputs], hardware: Hardware
    ) -> list[float]:
        """The scores of numbered pairs, found in batches of like length."""
        scores = np.zeros(len(costs))
        batches = make_micro_batches(np.arange(len(costs)), costs, FORCED_BATCH_TOKENS)[::-1]
        found = hardware.infer_each(
            lambda ids: self.scores(hardware.to_device(pack(ids))).tolist(), batches
        )
        for ids, own in zip(batches, found, strict=True):
            scores[ids] = own
        return scores.tolist()

    def of_texts(self, query: str, documents: list[str], hardware: Hardware) -> list[float]:
        texts, pairing = (
            Sequences.of(encode_cells(self.tokenizer, [*documents, query])),
            self.pairing,
        )
        lengths, asked = texts.lengths().astype(np.int64), texts[len(documents)]
        if len(asked) > pairing.query_length or lengths[:-1].max(initial=0) > pairing.doc_length:
            limits = f"{pairing.query_length:,} tokens, and a document to {pairing.doc_length:,}"
            log.warning(f"a text is too long: the query is cut to {limits}")
        costs = pairing.sizes(lengths[-1:], lengths[:-1])[1]
        return self.each(
            costs, lambda ids: pairing.pack([(asked, texts[n]) for n in ids]), hardware
        )

    def _joined(self, values: Tensor, inputs: PairInputs) -> Tensor:
        """From `[chunks, ...]` to `[pairs, ...]`."""
        owners = inputs.owners.view(-1, *[1] * (values.ndim - 1)).expand_as(values)
        how = "amax" if self.pairing.chunks == "best" else "mean"
        joined = values.new_full((inputs.pairs, *values.shape[1:]), -torch.inf)
        return joined.scatter_reduce(0, owners, values, how, include_self=False)


def _score(logits: Tensor) -> Tensor:
    return logits[:, 0] if logits.shape[1] == 1 else logits[:, 1] - logits[:, 0]

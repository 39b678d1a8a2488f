"""`model.start=corpus`: first weights with which a Transformer knows each word's translations.

A token's embedding says which tokens it stands beside, and a target token's also which source
tokens it translates. Cross-attention passes the encoder's states on unchanged, so the output layer
gives each source token's translations high logits, and the model has only to learn where to look.
"""

from collections.abc import Iterable
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from seqmill.data.alignment.model import WordAlignment
from seqmill.data.sequences import Sequences
from seqmill.models.transformer import Transformer
from seqmill.nn.attention import CrossAttention
from seqmill.nn.batch import PackedBatch
from seqmill.nn.layout import Layout
from seqmill.tasks.common.context_vectors import SparseRows, first_embeddings
from seqmill.utils import rng

_ALIGNMENT_WEIGHT = 2.5  # The length of what a token translates, beside its own unit vector.
_CROSS_ATTENTION_GAIN = 0.7


@torch.no_grad()
def start_as_translator(model: Transformer, batches: Iterable[PackedBatch], seed: int) -> None:
    """Set the embeddings and the cross-attention of a new model, from a sample of its batches."""
    config = model.config
    # A source vocabulary of its own is numbered on from the target's.
    offset = config.vocab_size if config.source_vocab_size else 0
    size = config.vocab_size + (config.source_vocab_size or 0)
    sources, targets = _sides(batches, offset)
    generator = torch.Generator().manual_seed(rng.key(seed, "start"))

    text = np.concatenate((sources.tokens, targets.tokens))
    vectors = first_embeddings(text, size, config.width, generator)
    alignment = WordAlignment.learn(sources, targets, size, shares_vocabulary=not offset)
    vectors = normalize(vectors + _ALIGNMENT_WEIGHT * _what_each_translates(alignment, vectors))

    model.embedding.weight.copy_(vectors[: config.vocab_size])
    model.encoder_embedding.weight.copy_(vectors[offset:])
    # The last norm of a tied model has these signs, lest a token predict itself.
    signs = 1.0 - 2 * (torch.arange(config.width) % 2)
    if not config.tie_output:
        model.output.weight.copy_(model.embedding.weight * signs)
    for layer in model.decoder.modules():
        if isinstance(layer, CrossAttention):
            nn.init.eye_(layer.kv.weight[config.width :])
            layer.out.weight.copy_(torch.diag(_CROSS_ATTENTION_GAIN * signs))


def _sides(batches: Iterable[PackedBatch], source_offset: int) -> tuple[Sequences, Sequences]:
    """Return the sources and the targets of some batches, with their special tokens."""
    sources, targets = [], []
    for batch in batches:
        assert batch.source is not None
        sources.append(_unpacked(batch.source.tokens + source_offset, batch.source.layout))
        targets.append(_unpacked(cast(Tensor, batch.targets), batch.layout))
    return Sequences.joined(sources), Sequences.joined(targets)


def _unpacked(tokens: Tensor, layout: Layout) -> Sequences:
    """Return a packed tensor's sequences as a ragged array."""
    return Sequences(tokens.numpy(), layout.bounds.long().numpy())


def _what_each_translates(alignment: WordAlignment, vectors: Tensor) -> Tensor:
    """Return the direction of the source tokens that each token is linked with, as a target.

    Its length is the share of the token's occurrences that are in targets.
    """
    links = SparseRows(alignment.target_ids, alignment.source_ids, alignment.counts, len(vectors))
    in_sources, in_targets = torch.from_numpy(alignment.occurrences)
    shares = in_targets / (in_sources + in_targets).clamp_min(1)
    return shares[:, None] * normalize(links @ vectors)

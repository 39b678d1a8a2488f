"""The conditional masked language model of Mask-Predict (Ghazvininejad et al. 2019)."""

import torch
from torch import Tensor, nn

from seqmill.models.config import TransformerConfig
from seqmill.models.transformer import Transformer
from seqmill.nn.batch import ModelOutput, PackedBatch, PackedSequences
from seqmill.nn.layered import Activations
from seqmill.nn.logits import as_output
from seqmill.nn.loss import cross_entropy
from seqmill.nn.packed import EncoderOutput, PackedAttention

MASK = -1  # This is no id of the vocabulary, so a real unknown token is never taken for a mask.
# A target's length is predicted as one of this many classes. The middle one is the source's length.
LENGTH_CLASSES = 256


class MaskPredictModel(Transformer):
    """An encoder-decoder that fills the masked positions of a target, and predicts its length."""

    causal = False

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__(config)
        self.mask = nn.Embedding(1, config.width)
        self.length = as_output(nn.Linear(config.width, LENGTH_CLASSES))

    @property
    def input_modules(self) -> list[nn.Module]:
        """The token embedding and the mask embedding, which embed the decoder's input."""
        return [self.embedding, self.mask]

    def embed_inputs(self, batch: PackedBatch, encoded: Activations) -> Activations:
        """Return the partly masked target's embeddings, followed by the encoder output."""
        return self._embed_masked(batch.tokens), *encoded

    @property
    def head_modules(self) -> list[nn.Module]:
        """The modules that predict tokens, and the one that predicts the target's length."""
        return [*super().head_modules, self.length]

    def apply_head(
        self, states: Tensor, batch: PackedBatch, memory: EncoderOutput | None
    ) -> ModelOutput:
        """Return the losses of the masked tokens and, given `batch.labels`, of the lengths."""
        output: ModelOutput = super().apply_head(states, batch, memory)
        if batch.labels is None or memory is None:
            return output
        length_loss = cross_entropy(self.length_logits(memory), batch.labels, 0.0)
        return ModelOutput(states, {**output.losses, "labels": length_loss})

    def refine(self, targets: PackedSequences, memory: EncoderOutput, rows: Tensor) -> Tensor:
        """Run one pass of the search, and return the `[rows, width]` states of masked positions."""
        context = PackedAttention(targets.layout, memory)
        return self.decoder(self._embed_masked(targets.tokens), context, rows)

    def length_logits(self, memory: EncoderOutput) -> Tensor:
        """Return `[sequences, LENGTH_CLASSES]` logits, from the mean of the encoder's states."""
        real = memory.layout.real[:, :, None]
        return self.length((memory.layout.pad(memory.states) * real).sum(1) / real.sum(1))

    def _embed_masked(self, tokens: Tensor) -> Tensor:
        """Look up `[tokens]` ids, some of which are `MASK`."""
        return torch.where(tokens[:, None] == MASK, self.mask.weight, self.embedding(tokens.relu()))

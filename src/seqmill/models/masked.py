"""A BERT-style encoder, alone and with BERT's heads for masked tokens and the next sentence."""

import torch
from torch import Tensor, nn

from seqmill.models.config import TransformerConfig
from seqmill.models.transformer import Transformer, build_norm
from seqmill.nn.batch import ModelOutput, PackedBatch, PackedSequences
from seqmill.nn.blocks import ACTIVATIONS
from seqmill.nn.logits import as_output
from seqmill.nn.loss import CrossEntropy, cross_entropy
from seqmill.nn.packed import EncoderOutput, PackedAttention
from seqmill.nn.positions import Sinusoids


class Encoder(Transformer):
    """A Transformer with only a bidirectional stack, to which a subclass adds its heads."""

    def hidden_states(self, sequences: PackedSequences) -> list[Tensor]:
        """Return the `[tokens, width]` states of the embeddings and of each block."""
        vectors = self.embedding(sequences.tokens)
        return list(self.encoder.hidden_states(vectors, PackedAttention(sequences.layout)))

    @torch.no_grad()
    def initialise(self, seed: int, zero_branches: bool) -> None:
        """Draw the weights as a `Transformer` does, but start learned positions as sinusoids.

        From random ones, a model predicts little but token frequencies until it has found out
        which positions are neighbours.
        """
        super().initialise(seed, zero_branches)
        config = self.config
        if isinstance(self.encoder.positions, nn.Embedding):
            waves = Sinusoids(config.width, "marian")(torch.arange(config.max_length))
            self.encoder.positions.weight.copy_(waves * (2 / config.width) ** 0.5)
        if self.encoder.segments is not None:
            self.encoder.segments.weight.mul_(0.25)


class MaskedLm(Encoder):
    """A masked language model (MLM), which may also have a head for next-sentence prediction.

    The MLM head exists only if `config.output_bias` is set. A batch's `rows` are the tokens whose
    `targets` are given, followed by the first token of each pair whose `labels` are given.
    """

    def __init__(self, config: TransformerConfig, next_sentence: bool) -> None:
        super().__init__(config)
        self.heads = nn.ModuleDict()
        if config.output_bias:
            self.heads["dense"] = nn.Linear(config.width, config.width)
            self.heads["norm"] = build_norm(config)
        if next_sentence:
            self.heads["pooler"] = nn.Linear(config.width, config.width)
            self.heads["next_sentence"] = as_output(nn.Linear(config.width, 2))
        # The MLM head has a single matrix, and so nothing to gate with.
        activation = "gelu" if config.activation == "swiglu" else config.activation
        self._activation = ACTIVATIONS[activation]

    @property
    def head_modules(self) -> list[nn.Module]:
        """The pre-training heads, and the modules that project to the vocabulary."""
        return [self.heads, *super().head_modules]

    def apply_head(
        self, states: Tensor, batch: PackedBatch, memory: EncoderOutput | None
    ) -> ModelOutput:
        """Return the losses of the masked tokens and, given `batch.labels`, of the pairs."""
        if batch.labels is None:
            output: ModelOutput = super().apply_head(states, batch, memory)
            return output
        pairs = len(batch.labels)
        masked_states, first_states = states.split([len(states) - pairs, pairs])
        output = super().apply_head(masked_states, batch, memory)
        pair_loss = cross_entropy(self.next_sentence(first_states), batch.labels, 0.0)
        return ModelOutput(states, {**output.losses, "labels": pair_loss})

    def log_probs(self, states: Tensor) -> Tensor:
        """Turn final states into `[rows, vocabulary]` log-probabilities, through the MLM head."""
        return super().log_probs(self._transform(states))

    def cross_entropy(self, states: Tensor, targets: Tensor, smoothing: float) -> CrossEntropy:
        """Return the summed loss of the masked tokens, from their final states."""
        return super().cross_entropy(self._transform(states), targets, smoothing)

    def next_sentence(self, states: Tensor) -> Tensor:
        """Turn first tokens' states into `[pairs, 2]` logits: the text follows, or is random."""
        return self.heads["next_sentence"](self.heads["pooler"](states).tanh())

    def _transform(self, states: Tensor) -> Tensor:
        """Apply the MLM head's dense layer and norm, which come before the output projection."""
        return self.heads["norm"](self._activation(self.heads["dense"](states)))

"""What a model's `forward` takes and returns."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from seqmill.nn.layout import Layout
from seqmill.nn.loss import CrossEntropy


class PackedSequences(NamedTuple):
    """Several token sequences, back to back with no padding."""

    tokens: Tensor  # [tokens]
    layout: Layout


class PackedBatch(NamedTuple):
    """The input of one forward pass. A model reads only the fields that it has a use for."""

    tokens: Tensor  # [tokens]: the input of the decoder, or of an encoder that stands alone
    layout: Layout
    source: PackedSequences | None = None  # The encoder's input, if there is a decoder too.
    rows: Tensor | None = None  # [rows]: the tokens whose final states are wanted; None is all
    targets: Tensor | None = None  # [rows]: the tokens to predict; without them there is no loss
    labels: Tensor | None = None  # [sequences]: the classes to predict, such as a target's length
    label_smoothing: float = 0.0  # Applies to the loss of `targets`.
    extra: Any = None  # Tensors that only one architecture or task needs, such as a poem's form.


class ModelOutput(NamedTuple):
    """The result of one forward pass."""

    states: Tensor  # [rows, width]: the final states, which the model's `log_probs` takes
    # The summed cross-entropy of the batch's `targets` and of its `labels`, under those names.
    losses: Mapping[str, CrossEntropy]

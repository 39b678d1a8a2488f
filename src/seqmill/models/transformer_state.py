"""A Transformer part-way through generating, as a search sees it."""

from typing import TYPE_CHECKING

from torch import Tensor

from seqmill.nn.batch import PackedSequences
from seqmill.nn.captured_cache import new_cache
from seqmill.nn.linear import linear
from seqmill.nn.logits import projected_log_softmax
from seqmill.nn.packed import EncoderOutput
from seqmill.nn.products import cast_weight
from seqmill.nn.workspace import Room

if TYPE_CHECKING:
    from seqmill.models.transformer import Transformer


class TransformerDecoderState:
    """A Transformer's `DecoderState`, which keeps earlier keys and values in a KV cache."""

    def __init__(
        self,
        model: "Transformer",
        memory: EncoderOutput | None,
        prompts: PackedSequences | None,
        room: Room | None,
    ) -> None:
        self._embedding = model.embedding
        self._cache = new_cache(model.decoder, memory, room)
        # Autocast might cast this table again at every step.
        self._weight = cast_weight(model.projection.weight, self._cache.dtype)
        self._bias = model.logits.bias
        if prompts is not None and prompts.layout.longest > 1:
            self._cache.prefill(model.embedding(prompts.tokens), prompts.layout)

    def step(self, tokens: Tensor) -> Tensor:
        """Append `[hypotheses]` tokens, and return `[hypotheses, vocabulary]` log-probabilities."""
        states = self._cache.step(self._embedding(tokens))
        return projected_log_softmax(states, self._weight, self._bias)

    def step_logits(self, tokens: Tensor) -> Tensor:
        """Append `[hypotheses]` tokens, and return `[hypotheses, vocabulary]` logits in fp32."""
        states = self._cache.step(self._embedding(tokens))
        return linear(states, self._weight, self._bias).float()

    def select(self, hypotheses: Tensor, sentences: Tensor | None) -> None:
        """Keep these hypotheses, which belong to these sentences, or to all if that is None."""
        self._cache.select(hypotheses, sentences)

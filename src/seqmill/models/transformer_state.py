"""A Transformer part-way through generating, as a search sees it."""

from typing import TYPE_CHECKING

from torch import Tensor, nn

from seqmill.nn.batch import PackedSequences
from seqmill.nn.packed import EncoderOutput, Prefill

if TYPE_CHECKING:
    from seqmill.models.transformer import Transformer


class TransformerDecoderState:
    """A Transformer's `DecoderState`, which keeps earlier keys and values in a KV cache."""

    def __init__(
        self, model: "Transformer", memory: EncoderOutput | None, prompts: PackedSequences | None
    ) -> None:
        self._model = model
        self._cache = model.decoder.new_cache(memory)
        if prompts is not None and prompts.layout.longest > 1:
            prefill = Prefill(prompts.layout, memory)
            model.decoder(model.embedding(prompts.tokens), prefill, rows=prompts.tokens[:0])
            self._cache.resume(prefill)

    def step(self, tokens: Tensor) -> Tensor:
        """Append `[hypotheses]` tokens, and return `[hypotheses, vocabulary]` log-probabilities."""
        return self._model.log_probs(self._advance(tokens))

    def step_logits(self, tokens: Tensor) -> Tensor:
        """Append `[hypotheses]` tokens, and return `[hypotheses, vocabulary]` logits in fp32."""
        model = self._model
        states = self._advance(tokens)
        return nn.functional.linear(states, model.projection.weight, model.logits.bias).float()

    def select(self, hypotheses: Tensor, sentences: Tensor | None) -> None:
        """Keep these hypotheses, which belong to these sentences, or to all if that is None."""
        self._cache.select(hypotheses, sentences)

    def _advance(self, tokens: Tensor) -> Tensor:
        """Append `[hypotheses]` tokens, and return their `[hypotheses, width]` final states."""
        self._cache.advance(len(tokens), tokens.device)
        return self._model.decoder(self._model.embedding(tokens), self._cache)

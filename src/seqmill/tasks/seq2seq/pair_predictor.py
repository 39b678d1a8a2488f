"""What the predictors of encoder-decoders share: reading sources, and limiting outputs."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from seqmill.core.predictor import Predictor
from seqmill.core.results import Prompt
from seqmill.data.corpus import encode_cells
from seqmill.data.sequences import Ids
from seqmill.data.tokenizers.base import Tokenizer
from seqmill.decode.options import GenerationOptions
from seqmill.decode.text import join_subwords, one_line
from seqmill.tasks.common.search import TokenLists
from seqmill.tasks.seq2seq.settings import Seq2SeqSettings
from seqmill.tasks.seq2seq.template import PairTemplate
from seqmill.utils.hardware import Hardware
from seqmill.utils.messages import log


class PairPredictor(Predictor):
    """A predictor that maps a source text to a target text."""

    spare_positions = 0  # The positions that the decoder needs beyond a target's tokens.

    def __init__(
        self,
        models: Sequence[Any],
        tokenizer: Tokenizer,
        hardware: Hardware,
        settings: Seq2SeqSettings,
    ) -> None:
        super().__init__(models, tokenizer, hardware)
        self.settings = settings
        positions = min(model.config.max_length for model in models)
        source_length, target_length = settings.side_lengths or (positions, positions)
        self._source_length = min(source_length, positions)
        self._target_length = min(target_length, positions) - self.spare_positions

    def template(self, options: GenerationOptions) -> PairTemplate:
        """Return the model's own template, with any prefix and tags that the options set."""
        settings = self.settings.framing.overridden_by(options)
        return settings.template(self.tokenizer, from_hub=self.settings.hub is not None)

    def longest_target(self, options: GenerationOptions) -> int:
        """Return the most tokens of text that the model can take in a target."""
        return self._target_length - 1 - self.template(options).target_offset

    def output_limits(self, source_lengths: Ids, options: GenerationOptions) -> Ids:
        """Return the most tokens in each output, from the options or else the model's own rule."""
        ratio = options.max_length_ratio
        if ratio is None:
            ratio = self.settings.length_ratio if options.max_length is None else 0
        slack = self.settings.length_slack if options.max_length is None else options.max_length
        limits = np.maximum(ratio * source_lengths.astype(float) + slack, options.min_length)
        return np.minimum(limits, self.longest_target(options)).astype(np.int64)

    def encode_sources(self, prompts: Sequence[Prompt], options: GenerationOptions) -> TokenLists:
        """Tokenise each prompt's source, cut to the model's limit, without special tokens."""
        template = self.template(options)
        texts = [template.with_prefix(prompt.source) for prompt in prompts]
        longest = self._source_length - 1 - template.source_offset
        return cut_with_warning(prompts, encode_cells(self.tokenizer.source, texts), longest)

    def model_input(self, source: list[int], options: GenerationOptions) -> list[int]:
        """Return a source's ids with the special tokens that the encoder is given around them."""
        return self.template(options).encoder_input(source)

    def detokenize(self, tokens: list[int], options: GenerationOptions) -> str:
        """Turn an output's ids into one line of text."""
        return tidied(self.tokenizer.decode(tokens), options)

    def best_texts(self, sources: TokenLists, options: GenerationOptions) -> list[str]:
        """Return the text of each source's best output, or an empty string if it has none."""
        return [
            self.detokenize(hypotheses[0].tokens, options) if hypotheses else ""
            for hypotheses in self.search(sources, options)
        ]

    def search(self, sources: TokenLists, options: GenerationOptions) -> Sequence[Sequence[Any]]:
        """Return each source's hypotheses, best first, each of which has `tokens`."""
        raise NotImplementedError


def tidied(text: str, options: GenerationOptions) -> str:
    """Put a text on one line, with its subwords joined if the options ask for that."""
    return one_line(join_subwords(text, options.remove_marks))


def cut_with_warning(
    prompts: Sequence[Prompt], encoded: TokenLists, longest: int, label: str = "line"
) -> TokenLists:
    """Cut each prompt's ids to `longest`, and warn of each cut as `label` and its line number."""
    for prompt, ids in zip(prompts, encoded, strict=True):
        if len(ids) > longest:
            log.warning(
                f"{label} {prompt.line} has {len(ids):,} tokens; using the first {longest:,}"
            )
    return [ids[:longest] for ids in encoded]

"""Continuing prompts and scoring text, with one language model or an ensemble."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from seqmill.core.predictor import Predictor
from seqmill.core.results import Hypothesis, Prompt, Scored
from seqmill.data.corpus import encode_cells
from seqmill.data.sampling.batch_sampler import make_micro_batches
from seqmill.data.sequences import spans
from seqmill.data.tokenizers.base import Tokenizer
from seqmill.decode.constraints import Constraints, TokenHypothesis
from seqmill.decode.options import LEFT_TO_RIGHT_OPTIONS, LENGTH_OPTIONS, GenerationOptions
from seqmill.models.protocols import DecoderModel, DecoderState
from seqmill.nn.batch import PackedBatch
from seqmill.tasks.common.search import (
    SCORING_BATCH_TOKENS,
    TokenLists,
    as_hypothesis,
    as_scored,
    banned_ids,
    pack,
    search_in_batches,
    select_nbest,
    token_stats,
)
from seqmill.utils.errors import InputError
from seqmill.utils.hardware import Hardware
from seqmill.utils.messages import log

_DEFAULT_NEW_TOKENS = 64


class _ScoringWindow(NamedTuple):
    """A stretch of a text that is short enough for the model to read in one forward pass."""

    text: int  # The number of the text that it comes from.
    tokens: list[int]  # The model reads all but the last.
    scored: int  # This many of the last tokens are scored, and the others are their context.


class CausalLmPredictor(Predictor):
    """The predictor of `task=causal_lm`, which is also a `TokenGenerator`."""

    name = "task=causal_lm"
    generate_options = (*LEFT_TO_RIGHT_OPTIONS, *LENGTH_OPTIONS, "unknown_penalty")
    models: Sequence[DecoderModel]

    def __init__(
        self,
        models: Sequence[DecoderModel],
        tokenizer: Tokenizer,
        hardware: Hardware,
        start: int,
        starts_prompts: bool,
    ) -> None:
        """Take the token that begins a document, and whether it also goes before a prompt."""
        super().__init__(models, tokenizer, hardware)
        self._start = start
        self._starts_prompts = starts_prompts
        self._max_length: int = min(model.config.max_length for model in models)

    def generate_block(
        self, prompts: Sequence[Prompt], options: GenerationOptions
    ) -> list[list[Hypothesis]]:
        """Return the n best continuations of each prompt, by beam search or sampling."""
        if any(prompt.prefix is not None for prompt in prompts):
            raise InputError("a language model's input is its prefix; give no other")
        if options.min_length >= self._max_length:
            raise InputError(
                f"the minimum length is over this model's limit of {self._max_length - 1:,}"
            )
        return [
            [
                as_hypothesis(best, self._text_of(best), self.tokenizer.pieces(best.tokens))
                for best in select_nbest(hypotheses, options, self._text_of)
            ]
            for hypotheses in self.search(self.encode_sources(prompts, options), options)
        ]

    def score_block(self, prompts: Sequence[Prompt], options: GenerationOptions) -> list[Scored]:
        """Score each reference as its line's continuation, or without one the line itself."""
        contexts = []
        targets = []
        lines = encode_cells(self.tokenizer, [prompt.source for prompt in prompts])
        for prompt, line in zip(prompts, lines, strict=True):
            context, target = self._split_for_scoring(prompt, line)
            contexts.append(self.model_input(context, options))
            targets.append(target)
        stats = self._token_stats(contexts, targets)
        return [
            as_scored(
                prompt.source if prompt.reference is None else prompt.reference,
                self.tokenizer.pieces(targets[n]),
                stats[n],
            )
            for n, prompt in enumerate(prompts)
        ]

    def encode_sources(self, prompts: Sequence[Prompt], options: GenerationOptions) -> TokenLists:
        """Tokenise the prompts. A long one loses its beginning, to leave room for the output."""
        most_reserved = max(self._max_length // 2, options.min_length)
        reserved = min(_requested_tokens(0, options), most_reserved)
        longest = max(1, self._max_length - reserved - int(self._starts_prompts))
        encoded = encode_cells(self.tokenizer, [prompt.source for prompt in prompts])
        for prompt, ids in zip(prompts, encoded, strict=True):
            if len(ids) > longest:
                log.warning(
                    f"line {prompt.line} has {len(ids):,} tokens; using the last {longest:,}"
                )
        return [ids[-longest:] for ids in encoded]

    def model_input(self, source: list[int], options: GenerationOptions) -> list[int]:
        """Return a prompt's ids, after the start token if the model expects it or has no other."""
        return [self._start, *source] if self._starts_prompts or not source else source

    def search(
        self, sources: TokenLists, options: GenerationOptions
    ) -> list[list[TokenHypothesis]]:
        """Return each prompt's continuations. An empty prompt has none."""
        inputs = [self.model_input(source, options) for source in sources]
        limits = [
            max(1, min(_requested_tokens(len(source), options), self._max_length - len(ids)))
            for source, ids in zip(sources, inputs, strict=True)
        ]
        constraints = Constraints(
            options,
            limits,
            [[] for _ in sources],
            self.tokenizer.eos,
            self.tokenizer.unk,
            banned_ids(self.tokenizer, self.models[0]),
            first=[ids[-1] for ids in inputs],
            open_ended=True,
        )
        start_decoding = partial(self._start_decoding, options)
        return search_in_batches(sources, constraints, start_decoding, self.hardware)

    def teacher_force(
        self, sources: TokenLists, targets: TokenLists, options: GenerationOptions
    ) -> list[Tensor]:
        """Return the `token_stats` of each target and its EOS token, given its prompt."""
        contexts = [self.model_input(source, options) for source in sources]
        return self._token_stats(contexts, [[*ids, self.tokenizer.eos] for ids in targets])

    def _text_of(self, hypothesis: TokenHypothesis) -> str:
        """Decode a continuation, with the space that joins it to its prompt."""
        return self.tokenizer.decode_continuation(hypothesis.tokens)

    def _start_decoding(
        self, options: GenerationOptions, sources: TokenLists
    ) -> list[DecoderState]:
        """Read a batch of prompts, and return each model's decoder state."""
        prompts = pack([self.model_input(source, options) for source in sources], self.hardware)
        return [model.start_decoding(None, prompts) for model in self.models]

    def _split_for_scoring(self, prompt: Prompt, line: list[int]) -> tuple[list[int], list[int]]:
        """Return the ids of a prompt's context and of the text to score. `line` is its source's."""
        if prompt.reference is None:
            return [], line
        if not line:
            return [], encode_cells(self.tokenizer, [prompt.reference])[0]
        (whole,) = self.tokenizer.encode([prompt.source + prompt.reference])
        # The line's last token may merge with the reference's first.
        shared = 0
        while shared < min(len(line), len(whole)) and line[shared] == whole[shared]:
            shared += 1
        return whole[:shared], whole[shared:]

    def _token_stats(self, contexts: TokenLists, targets: TokenLists) -> list[Tensor]:
        """Return the `token_stats` of each target, of any length, after its non-empty context."""
        windows = list(self._scoring_windows(contexts, targets))
        lengths = np.array([len(window.tokens) - 1 for window in windows], np.int64)
        by_window: dict[int, Tensor] = {}
        for ids in make_micro_batches(np.arange(len(windows)), lengths, SCORING_BATCH_TOKENS):
            stats = self._score_windows([windows[n] for n in ids])
            by_window.update(zip(ids.tolist(), stats, strict=True))
        by_text = [[torch.zeros(0, 3, dtype=torch.float64)] for _ in targets]
        for number, window in enumerate(windows):
            by_text[window.text].append(by_window[number])
        return [torch.cat(stats) for stats in by_text]

    def _scoring_windows(
        self, contexts: TokenLists, targets: TokenLists
    ) -> Iterator[_ScoringWindow]:
        """Yield windows that score each target token once. Those of a long text overlap by half."""
        longest = self._max_length + 1  # A window's last token is only predicted.
        for number, (context, target) in enumerate(zip(contexts, targets, strict=True)):
            whole = [*context, *target]
            done = len(context)
            while done < len(whole):
                end = min(len(whole), max(longest, done + self._max_length // 2))
                yield _ScoringWindow(number, whole[max(0, end - longest) : end], end - done)
                done = end

    def _score_windows(self, windows: Sequence[_ScoringWindow]) -> Sequence[Tensor]:
        """Return the `token_stats` of each window's scored tokens, from one forward pass."""
        inputs = [window.tokens[:-1] for window in windows]
        counts = [window.scored for window in windows]
        ends = np.cumsum([len(tokens) for tokens in inputs])
        rows = torch.from_numpy(spans(ends - counts, np.array(counts))).to(self.hardware.device)
        tokens, layout = pack(inputs, self.hardware)
        states = [model(PackedBatch(tokens, layout, rows=rows)).states for model in self.models]
        targets = [token for window in windows for token in window.tokens[-window.scored :]]
        return token_stats(self.models, states, tokens.new_tensor(targets)).split(counts)


def _requested_tokens(prompt_length: int, options: GenerationOptions) -> int:
    """Return the most new tokens that the options allow after a prompt, whatever the model."""
    fixed = _DEFAULT_NEW_TOKENS if options.max_length is None else options.max_length
    limit = (options.max_length_ratio or 0) * prompt_length + fixed
    return max(int(limit), options.min_length)

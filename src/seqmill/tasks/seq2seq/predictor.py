"""Searching for outputs and scoring given ones, with one model or an ensemble."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from seqmill.core.results import Hypothesis, Prompt, Scored, one_line, without_marks
from seqmill.data.corpus import encode_cells
from seqmill.data.sampling.batch_sampler import make_micro_batches
from seqmill.data.sequences import Sequences
from seqmill.data.tokenizers.base import Tokenizer
from seqmill.decode.constraints import Constraints, TokenHypothesis
from seqmill.decode.options import GenerationOptions
from seqmill.models.decoding import DecoderState
from seqmill.nn.packed import Memory
from seqmill.tasks.common import generation
from seqmill.tasks.common.generation import Tokens
from seqmill.tasks.common.transformer import Network
from seqmill.tasks.seq2seq.pairs import PairInputs, Pairs
from seqmill.tasks.seq2seq.template import PairTemplate
from seqmill.utils.errors import InputError
from seqmill.utils.hardware import Hardware
from seqmill.utils.messages import log


class Limits(NamedTuple):
    """In tokens, without the frame."""

    source: int
    target: int
    # Unless the search says otherwise, an output has at most ratio x its source + slack.
    ratio: float
    slack: int


@dataclass(frozen=True)
class Generator:
    models: Sequence[Network]
    tokenizer: Tokenizer
    hardware: Hardware
    options: GenerationOptions
    limits: Limits
    template: PairTemplate

    def generate(self, prompts: Sequence[Prompt]) -> list[list[Hypothesis]]:
        options, sources = self.options, self.encode(prompts)
        if options.min_length > (most := self.limits.target):
            raise InputError(f"the minimum length is over this model's limit of {most:,} tokens")
        found = self.find(sources, self._prefixes(prompts))
        owners = [
            (n, x)
            for n, own in enumerate(found)
            for x in generation.select_nbest(own, options, self.text)
        ]
        alignments = self._align([sources[n] for n, _ in owners], [x.tokens for _, x in owners])
        results: list[list[Hypothesis]] = [[] for _ in prompts]
        for (index, item), alignment in zip(owners, alignments, strict=True):
            pieces = self._pieces(prompts[index], item.tokens, alignment)
            changed = pieces != self.tokenizer.pieces(item.tokens)
            text = self._finished(self.tokenizer.join(pieces)) if changed else self.text(item)
            shown = alignment if options.alignment else None
            results[index].append(Hypothesis(text, item.score, pieces, item.log_probs, shown))
        return results

    def score(self, prompts: Sequence[Prompt]) -> list[Scored]:
        sources, targets = self.encode(prompts), self.encode(prompts, "reference")
        figures, alignments = self.force(sources, targets), self._align(sources, targets)
        return [
            generation.scored(
                self._finished(self.tokenizer.plain(prompt.reference or "")),
                self.tokenizer.pieces(ids),
                own,
                alignment,
            )
            for prompt, ids, own, alignment in zip(
                prompts, targets, figures, alignments, strict=True
            )
        ]

    def text(self, found: TokenHypothesis) -> str:
        return self._finished(self.tokenizer.decode(found.tokens))

    def find(self, sources: Tokens, prefixes: Tokens | None = None) -> list[list[TokenHypothesis]]:
        rules = self.rules(np.array([*map(len, sources)]), prefixes or [[] for _ in sources])
        return generation.search_in_batches(sources, rules, self._begin, self.hardware)

    def rules(self, lengths: np.ndarray, prefixes: Tokens) -> Constraints:
        """For sources of these lengths."""
        options, tokenizer, limits = self.options, self.tokenizer, self._output_limits(lengths)
        limits = np.maximum(limits, [*map(len, prefixes)]).clip(options.min_length)
        return Constraints(
            options,
            limits.clip(None, self.limits.target).tolist(),
            prefixes,
            tokenizer.eos,
            tokenizer.unk,
            generation.banned_ids(tokenizer, self.models[0]),
            first=self.template.prompt[-1:] * len(lengths),
        )

    def force(self, sources: Tokens, targets: Tokens) -> list[Tensor]:
        """For each pair, `[target tokens + 1, 3]`: log-probability, rank and entropy."""
        results, lead = dict[int, Tensor](), self.template.prefix_lengths[1]
        for ids, inputs, memories in self._forced_batches(sources, targets):
            states = [
                model.decode(inputs.previous, inputs.target_layout, memory)
                for model, memory in zip(self.models, memories, strict=True)
            ]
            found = generation.token_stats(self.models, states, inputs.target)
            sizes = [lead + len(targets[n]) + 1 for n in ids]
            results |= dict(zip(ids, found.split(sizes), strict=True))
        return [results[n][lead:] for n in range(len(sources))]

    def framed(self, source: list[int]) -> list[int]:
        tag = self.template.source_tag
        return [*([] if tag is None else [tag]), *source, self.template.eos]

    def _begin(self, sources: Tokens) -> list[DecoderState]:
        inputs = generation.packed([*map(self.framed, sources)], self.hardware)
        prompts = generation.packed([self.template.prompt] * len(sources), self.hardware)
        return [model.begin(model.encode(*inputs), prompts) for model in self.models]

    def _pieces(self, prompt: Prompt, tokens: list[int], alignment: list[int] | None) -> list[str]:
        """An unknown token is what the prefix had there; or, if asked, what it attends to."""
        tokenizer, pieces = self.tokenizer, self.tokenizer.pieces(tokens)
        if tokenizer.unk in tokens:
            given, words = (
                tokenizer.split(prompt.prefix or ""),
                tokenizer.source.split(self._prefixed(prompt.source)),
            )
            for place in (place for place, token in enumerate(tokens) if token == tokenizer.unk):
                if place < len(given):
                    pieces[place] = given[place]
                elif self.options.replace_unknown and alignment:
                    word = words[alignment[place]]
                    pieces[place] = (self.options.dictionary or {}).get(word, word)
        return pieces

    def _align(self, sources: Tokens, targets: Tokens) -> list[list[int] | None]:
        """By the last layer's attention, averaged over heads and models, less the end markers."""
        results: list[list[int] | None] = [None for _ in sources]
        if not self.options.alignment and not self.options.replace_unknown:
            return results
        for n, weights in self.attention(sources, targets):
            results[n] = weights.argmax(1).tolist() if weights.numel() else []
        return results

    def attention(self, sources: Tokens, targets: Tokens) -> Iterator[tuple[int, Tensor]]:
        """Each pair's index, with its `[target tokens, source tokens]` weights."""
        for ids, inputs, memories in self._forced_batches(sources, targets):
            each = [
                model.attention(inputs.previous, inputs.target_layout, memory)
                for model, memory in zip(self.models, memories, strict=True)
            ]
            for n, weights in zip(ids, torch.stack(each).mean(0).cpu(), strict=True):
                unframed = weights[
                    self.template.prefix_lengths[1] :, self.template.prefix_lengths[0] :
                ]
                yield n, unframed[: len(targets[n]), : len(sources[n])]

    def _forced_batches(
        self, sources: Tokens, targets: Tokens
    ) -> Iterator[tuple[list[int], PairInputs, list[Memory]]]:
        columns, rows = [Sequences.of(sources), Sequences.of(targets)], np.arange(len(sources))
        pairs = Pairs(columns, rows, [self.template])
        for ids in make_micro_batches(rows, pairs.costs, generation.FORCED_BATCH_TOKENS):
            inputs = self.hardware.to_device(pairs.batch(ids, None).inputs)
            memories = [model.encode(inputs.source, inputs.source_layout) for model in self.models]
            yield ids.tolist(), inputs, memories

    def _output_limits(self, lengths: np.ndarray) -> np.ndarray:
        ratio, slack = self.options.max_length_ratio, self.options.max_length
        if ratio is None:
            ratio = self.limits.ratio if slack is None else 0
        limits = ratio * lengths.astype(float) + (self.limits.slack if slack is None else slack)
        return limits.clip(0, self.limits.target).astype(np.int64)

    def encode(self, prompts: Sequence[Prompt], field: str = "source") -> list[list[int]]:
        tokenizer = self.tokenizer.source if field == "source" else self.tokenizer
        texts = [getattr(prompt, field) or "" for prompt in prompts]
        encoded = encode_cells(
            tokenizer, [*map(self._prefixed, texts)] if field == "source" else texts
        )
        most = self.limits.source if field == "source" else self.limits.target
        what = "" if field == "source" else f"the {field} of "
        for prompt, ids in zip(prompts, encoded, strict=True):
            if len(ids) > most:
                log.warning(
                    f"{what}line {prompt.line} has {len(ids):,} tokens; using the first {most:,}"
                )
        return [ids[:most] for ids in encoded]

    def _prefixed(self, source: str) -> str:
        return self.template.prefix + source if self.template.prefix and source.strip() else source

    def _prefixes(self, prompts: Sequence[Prompt]) -> list[list[int]]:
        if not (count := self.options.prefix_tokens):
            return self.encode(prompts, "prefix")
        if any(prompt.reference is None for prompt in prompts):
            raise InputError("prefix tokens are taken from references; give those too")
        if any(prompt.prefix is not None for prompt in prompts):
            raise InputError("give prefixes or a number of prefix tokens, not both")
        return [[*ids, self.tokenizer.eos][:count] for ids in self.encode(prompts, "reference")]

    def _finished(self, text: str) -> str:
        return one_line(without_marks(text, self.options.remove_marks))

"""Continuing prompts, and scoring text, with one model or an ensemble."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from operator import eq

import numpy as np
import torch
from torch import Tensor

from seqmill.core.results import Hypothesis, Prompt, Scored
from seqmill.data.corpus import encode_cells
from seqmill.data.sampling.batch_sampler import make_micro_batches
from seqmill.data.sequences import spans
from seqmill.data.tokenizers.base import Tokenizer
from seqmill.decode.constraints import Constraints, TokenHypothesis
from seqmill.decode.options import GenerationOptions
from seqmill.models.protocols import DecoderState
from seqmill.tasks.common import generation
from seqmill.tasks.common.generation import Tokens
from seqmill.tasks.common.transformer import Network
from seqmill.utils.errors import InputError
from seqmill.utils.hardware import Hardware
from seqmill.utils.messages import log

_USUAL_TOKENS = 64


@dataclass(frozen=True)
class Continuer:
    models: Sequence[Network]
    tokenizer: Tokenizer
    hardware: Hardware
    options: GenerationOptions
    start: int
    starts_prompts: bool

    def generate(self, prompts: Sequence[Prompt]) -> list[list[Hypothesis]]:
        if any(prompt.prefix is not None for prompt in prompts):
            raise InputError("a language model's input is its prefix; give no other")
        if self.options.min_length >= self._most:
            raise InputError(f"the minimum length is over this model's limit of {self._most - 1:,}")
        return [
            [
                Hypothesis(
                    self.text(x), x.score, self.tokenizer.pieces(x.tokens), x.log_probs, None
                )
                for x in generation.select_nbest(found, self.options, self.text)
            ]
            for found in self.find(self.encode(prompts))
        ]

    def score(self, prompts: Sequence[Prompt]) -> list[Scored]:
        """Each reference as its line's continuation; without references, the lines themselves."""
        sources, targets = list[list[int]](), []
        lines = encode_cells(self.tokenizer, [prompt.source for prompt in prompts])
        for prompt, ids in zip(prompts, lines, strict=True):
            if prompt.reference is None or not ids:
                sources.append([])
                targets.append(ids or encode_cells(self.tokenizer, [prompt.reference or ""])[0])
            else:
                (whole,) = self.tokenizer.encode([prompt.source + prompt.reference])
                # The line's last token may merge with the reference's first.
                shared = sum(takewhile(bool, map(eq, ids, whole)))
                sources.append(whole[:shared])
                targets.append(whole[shared:])
        texts = [x.source if x.reference is None else x.reference for x in prompts]
        found = zip(texts, targets, self._figures(sources, targets), strict=True)
        return [
            generation.scored(text, self.tokenizer.pieces(ids), own, None)
            for text, ids, own in found
        ]

    def text(self, found: TokenHypothesis) -> str:
        return self.tokenizer.decode_onward(found.tokens)

    def encode(self, prompts: Sequence[Prompt]) -> list[list[int]]:
        """A long prompt loses its beginning, to leave room for the output."""
        wanted = min(self._limit(0), max(self._most // 2, self.options.min_length))
        most = max(1, self._most - wanted - self.starts_prompts)
        encoded = encode_cells(self.tokenizer, [prompt.source for prompt in prompts])
        for prompt, ids in zip(prompts, encoded, strict=True):
            if len(ids) > most:
                log.warning(f"line {prompt.line} has {len(ids):,} tokens; using the last {most:,}")
        return [ids[-most:] for ids in encoded]

    def find(self, sources: Tokens) -> list[list[TokenHypothesis]]:
        tokenizer = self.tokenizer
        rules = Constraints(
            self.options,
            [max(1, min(self._limit(len(x)), self._most - len(self.framed(x)))) for x in sources],
            [[] for _ in sources],
            tokenizer.eos,
            tokenizer.unk,
            generation.banned_ids(tokenizer, self.models[0]),
            first=[self.framed(source)[-1] for source in sources],
            open_ended=True,
        )
        return generation.search_in_batches(sources, rules, self._begin, self.hardware)

    def force(self, sources: Tokens, targets: Tokens) -> list[Tensor]:
        """For each pair, `[target tokens + 1, 3]`: log-probability, rank and entropy."""
        return self._figures(sources, [[*ids, self.tokenizer.eos] for ids in targets])

    def framed(self, source: list[int]) -> list[int]:
        return [self.start, *source] if self.starts_prompts or not source else source

    @property
    def _most(self) -> int:
        return min(model.config.max_length for model in self.models)

    def _limit(self, prompt_tokens: int) -> int:
        ratio, slack = self.options.max_length_ratio or 0, self.options.max_length
        limit = ratio * prompt_tokens + (_USUAL_TOKENS if slack is None else slack)
        return max(int(limit), self.options.min_length)

    def _begin(self, sources: Tokens) -> list[DecoderState]:
        prompts = generation.packed([*map(self.framed, sources)], self.hardware)
        return [model.begin(None, prompts) for model in self.models]

    def _figures(self, sources: Tokens, targets: Tokens) -> list[Tensor]:
        """A text beyond the model's length is read in windows that overlap by half."""
        windows: list[tuple[int, list[int], int]] = []  # An owner, its tokens, and how many count.
        for owner, (source, target) in enumerate(zip(sources, targets, strict=True)):
            whole = [*self.framed(source), *target]
            done = len(whole) - len(target)
            while done < len(whole):
                end = min(len(whole), max(self._most + 1, done + self._most // 2))
                windows.append((owner, whole[max(0, end - self._most - 1) : end], end - done))
                done = end
        lengths, found = (
            np.array([len(x) - 1 for _, x, _ in windows], np.int64),
            dict[int, Tensor](),
        )
        batches = make_micro_batches(
            np.arange(len(windows)), lengths, generation.FORCED_BATCH_TOKENS
        )
        for ids in (batch.tolist() for batch in batches):
            inputs = generation.packed([windows[n][1][:-1] for n in ids], self.hardware)
            counts, device = [windows[n][2] for n in ids], self.hardware.device
            rows = torch.from_numpy(spans(np.cumsum(lengths[ids]) - counts, np.array(counts))).to(
                device
            )
            wanted = [token for n in ids for token in windows[n][1][-windows[n][2] :]]
            states = [model.decode(*inputs)[rows] for model in self.models]
            own = generation.token_stats(self.models, states, torch.tensor(wanted, device=device))
            found |= dict(zip(ids, own.split(counts), strict=True))
        results = [[torch.zeros(0, 3, dtype=torch.float64)] for _ in sources]
        for number, (owner, _, _) in enumerate(windows):
            results[owner].append(found[number])
        return [*map(torch.cat, results)]

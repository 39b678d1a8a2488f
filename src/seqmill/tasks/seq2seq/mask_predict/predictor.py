"""Translating by refinement, over several lengths, with one model or an ensemble."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from seqmill.core.results import Hypothesis, Prompt, Refined
from seqmill.data.sampling.batch_sampler import batch_bounds
from seqmill.data.sequences import spans
from seqmill.decode.constraints import TokenHypothesis
from seqmill.decode.ensemble import mean_probability
from seqmill.decode.refinement import Refinement, refine
from seqmill.models.mask_predict import MASK, OFFSETS
from seqmill.nn.layout import Layout
from seqmill.nn.packed import Memory
from seqmill.tasks.common import generation
from seqmill.tasks.common.generation import Tokens
from seqmill.tasks.seq2seq.predictor import Generator
from seqmill.utils.errors import InputError

_BATCH_TOKENS = 4096  # Of the sources, times the lengths that are tried.


@dataclass(frozen=True)
class Refiner:
    base: Generator  # For the models and the search, and for reading and writing text.

    def generate(self, prompts: Sequence[Prompt]) -> list[list[Hypothesis]]:
        if any(prompt.prefix is not None for prompt in prompts):
            raise InputError("prefixes are not for task=mask_predict")
        found = self.find(self.base.encode(prompts))
        return [[*map(self._shown, own[: self.base.options.nbest])] for own in found]

    def find(self, sources: Tokens) -> list[list[Refinement]]:
        """Each source's candidates, best first. An empty source has none."""
        options, lengths = self.base.options, np.array([*map(len, sources)])
        order = np.argsort(lengths, kind="stable")[np.count_nonzero(lengths == 0) :]
        bounds = batch_bounds(lengths[order] * options.beam, _BATCH_TOKENS, options.batch_size)
        batches = [order[start:end].tolist() for start, end in pairwise(bounds)]
        each = self.base.hardware.infer_each(lambda x: self._run([sources[n] for n in x]), batches)
        found = {
            n: x
            for ids, own in zip(batches, each, strict=True)
            for n, x in zip(ids, own, strict=True)
        }
        return [found.get(n, []) for n in range(len(sources))]

    def text(self, found: Refinement) -> str:
        return self.base.text(TokenHypothesis(found.tokens, found.score, found.log_probs))

    def _run(self, sources: Tokens) -> list[list[Refinement]]:
        base, hardware = self.base, self.base.hardware
        models: Sequence[Any] = base.models
        framed = [*map(base.framed, sources)]
        memories = [model.encode(*generation.packed(framed, hardware)) for model in models]
        owners, lengths = self._lengths(sources, memories)
        sizes, prompt = np.array([*map(len, framed)]), torch.tensor(base.template.prompt)
        banned = generation.banned_ids(base.tokenizer, models[0])

        def fill(canvases: Tensor, numbers: Tensor) -> Tensor:
            own, inner = owners[numbers.cpu().numpy()], lengths[numbers.cpu().numpy()]
            grid = torch.cat(
                (prompt.to(canvases).expand(len(own), -1), canvases, canvases[:, :1]), 1
            )
            grid[np.arange(len(own)), len(prompt) + inner] = base.template.eos
            read = torch.from_numpy(spans((np.cumsum(sizes) - sizes)[own], sizes[own]))
            layouts = Layout.of(len(prompt) + inner + 1), Layout.of(sizes[own])
            (layout, source), read = hardware.to_device((layouts, read))
            canvas = grid[:, : layout.longest][layout.real]
            rows = (canvas == MASK).nonzero()[:, 0]
            states = (
                x.fill(canvas, layout, Memory(m.states[read], source), rows)
                for x, m in zip(models, memories, strict=True)
            )
            log_probs = mean_probability(
                [x.log_probs(y) for x, y in zip(models, states, strict=True)]
            )
            log_probs[:, banned] = -torch.inf
            if base.options.unknown_penalty and base.tokenizer.unk is not None:
                log_probs[:, base.tokenizer.unk] -= base.options.unknown_penalty
            return log_probs

        wanted = torch.from_numpy(lengths).to(hardware.device)
        results: list[list[Refinement]] = [[] for _ in sources]
        for owner, item in zip(
            owners, refine(fill, wanted, base.options.passes, base.options.history), strict=True
        ):
            results[owner].append(item)
        return [sorted(own, key=lambda item: -item.score) for own in results]

    def _lengths(self, sources: Tokens, memories: list[Memory]) -> tuple[np.ndarray, np.ndarray]:
        """The likeliest lengths that are allowed, each with its source's number."""
        base, sizes = self.base, np.array([*map(len, sources)])
        models: Sequence[Any] = base.models
        each = [x.offsets(m).float().log_softmax(1) for x, m in zip(models, memories, strict=True)]
        most = np.array(base.rules(sizes, [[] for _ in sizes]).limits).clip(1)
        lengths = sizes[:, None] + np.arange(OFFSETS) - OFFSETS // 2
        lengths = lengths.clip(
            np.minimum(max(1, base.options.min_length), most)[:, None], most[:, None]
        )
        order = mean_probability(each).argsort(dim=1, descending=True, stable=True).cpu().numpy()
        ranked = np.take_along_axis(lengths, order, 1).tolist()
        chosen = [[*dict.fromkeys(own)][: base.options.beam] for own in ranked]
        return np.repeat(np.arange(len(chosen)), [*map(len, chosen)]), np.concatenate(chosen)

    def _shown(self, found: Refinement) -> Refined:
        def pieces(ids: list[int]) -> list[str]:
            return ["<mask>" if n == MASK else self.base.tokenizer.pieces([n])[0] for n in ids]

        history = [*map(pieces, found.history)] or None
        own = self.text(found), found.score, pieces(found.tokens), found.log_probs
        return Refined(*own, None, found.steps, history)

"""Searching for outputs and scoring given ones, with one model or an ensemble."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from seqmill import keys
from seqmill.data.plan import cut, split
from seqmill.data.sequences import Ids, Sequences
from seqmill.data.store import encode_cells
from seqmill.data.tokenizer import Tokenizer
from seqmill.decode.beam import beam_search
from seqmill.decode.ensemble import Ensemble, mean_probability
from seqmill.decode.mbr import by_consensus
from seqmill.decode.output import Hypothesis, Prompt, Scored, one_line, without_marks
from seqmill.decode.rules import Found, Rules
from seqmill.decode.sampling import sample
from seqmill.decode.search import Search
from seqmill.errors import InputError
from seqmill.hardware import Hardware
from seqmill.messages import log
from seqmill.models.transformer import Transformer
from seqmill.nn.layout import Layout
from seqmill.nn.packed import Memory
from seqmill.tasks.seq2seq.pairs import PairInputs, Pairs

Tokens = Sequence[list[int]]
_SEARCH_BATCH_TOKENS = 8192
_FORCED_BATCH_TOKENS = 2048
_LOGITS_AT_ONCE = 2**22


class Limits(NamedTuple):
    """In tokens, without the end marker."""

    source: int
    target: int
    # Unless the search says otherwise, an output has at most ratio x its source + slack.
    ratio: float
    slack: int


@dataclass(frozen=True)
class Generator:
    models: Sequence[Transformer]
    tokenizer: Tokenizer
    hardware: Hardware
    search: Search
    limits: Limits

    def generate(self, prompts: Sequence[Prompt]) -> list[list[Hypothesis]]:
        search, sources = self.search, self._encode(prompts, "source")
        if search.min_length > (most := self.limits.target):
            raise InputError(f"the minimum length is over this model's limit of {most:,} tokens")
        found = self.find(sources, self._prefixes(prompts))
        if search.mbr:
            found = [[own[n] for n in by_consensus([self.text(x) for x in own])] for own in found]
        owners = [(index, item) for index, own in enumerate(found) for item in own[: search.nbest]]
        alignments = self._align([sources[n] for n, _ in owners], [x.tokens for _, x in owners])
        results: list[list[Hypothesis]] = [[] for _ in prompts]
        for (index, item), alignment in zip(owners, alignments, strict=True):
            pieces = self._pieces(prompts[index], item.tokens, alignment)
            changed = pieces != self.tokenizer.pieces(item.tokens)
            text = self._finished(self.tokenizer.join(pieces)) if changed else self.text(item)
            shown = alignment if search.alignment else None
            results[index].append(Hypothesis(text, item.score, pieces, item.log_probs, shown))
        return results

    def score(self, prompts: Sequence[Prompt]) -> list[Scored]:
        sources, targets = self._encode(prompts, "source"), self._encode(prompts, "reference")
        figures, alignments = self.force(sources, targets), self._align(sources, targets)
        return [
            Scored(
                text=self._finished(self.tokenizer.plain(prompt.reference or "")),
                score=float(own[:, 0].mean()),
                tokens=self.tokenizer.pieces(ids),
                log_probs=own[:, 0].tolist(),
                alignment=alignment,
                rank=float(own[:, 1].mean()),
                entropy=float(own[:, 2].mean()),
            )
            for prompt, ids, own, alignment in zip(
                prompts, targets, figures, alignments, strict=True
            )
        ]

    def text(self, found: Found) -> str:
        return self._finished(self.tokenizer.decode(found.tokens))

    def find(self, sources: Tokens, prefixes: Tokens | None = None) -> list[list[Found]]:
        """Search in batches of like length. An empty source has no hypotheses."""
        search, tokenizer, device = self.search, self.tokenizer, self.hardware.device
        sequences, prefixes = Sequences.of(sources), prefixes or [[] for _ in sources]
        lengths = sequences.lengths()
        limits = np.maximum(self._output_limits(lengths), [len(prefix) for prefix in prefixes])
        limits = limits.clip(search.min_length).clip(None, self.limits.target)
        order = np.argsort(lengths, kind="stable")[np.count_nonzero(lengths == 0) :]

        def run(ids: Ids) -> list[list[Found]]:
            tokens, sizes = sequences.pack(ids, tokenizer.eos)
            inputs = self.hardware.send((torch.from_numpy(tokens), Layout.of(sizes)))
            members = [model.begin(model.encode(*inputs)) for model in self.models]
            decoding, begun = Ensemble(members, search.temperature), [prefixes[n] for n in ids]
            rules = Rules(
                search, limits[ids].tolist(), begun, tokenizer.eos, tokenizer.unk, tokenizer.control
            )
            if not search.sample:
                return beam_search(decoding, rules, device)
            # Keyed by content, so that neither order nor sharding changes a line's samples.
            own_keys = [keys.key(search.seed, "sample", str(sources[n])) for n in ids]
            return sample(decoding, rules, np.array(own_keys, np.uint64), device)

        bounds = cut(lengths[order], _SEARCH_BATCH_TOKENS, search.batch_size)
        batches = [order[start:end] for start, end in pairwise(bounds)][::-1]  # Slowest first.
        results: list[list[Found]] = [[] for _ in sources]
        for ids, found in zip(batches, self.hardware.infer_each(run, batches), strict=True):
            for index, own in zip(ids, found, strict=True):
                results[index] = own
        return results

    def force(self, sources: Tokens, targets: Tokens) -> list[Tensor]:
        """For each pair, `[target tokens + 1, 3]`: log-probability, rank and entropy."""
        results: dict[int, Tensor] = {}
        for ids, inputs, memories in self._forced_batches(sources, targets):
            rows, parts = max(1, _LOGITS_AT_ONCE // self.tokenizer.size), []
            states = [
                model.decode(inputs.previous, inputs.target_layout, memory).split(rows)
                for model, memory in zip(self.models, memories, strict=True)
            ]
            for wanted, *each in zip(inputs.target.split(rows), *states, strict=True):
                log_probs = mean_probability([*map(Transformer.log_probs, self.models, each)])
                own = log_probs.gather(1, wanted[:, None])
                rank = 1 + (log_probs > own).sum(1, keepdim=True)
                entropy = torch.special.entr(log_probs.exp()).sum(1, keepdim=True)
                parts.append(torch.cat((own, rank, entropy), 1))
            sizes = [len(targets[n]) + 1 for n in ids]
            results |= dict(zip(ids, torch.cat(parts).cpu().double().split(sizes), strict=True))
        return [results[n] for n in range(len(sources))]

    def _pieces(self, prompt: Prompt, tokens: list[int], alignment: list[int] | None) -> list[str]:
        """An unknown token is what the prefix had there; or, if asked, what it attends to."""
        tokenizer, pieces = self.tokenizer, self.tokenizer.pieces(tokens)
        if tokenizer.unk in tokens:
            given, words = (
                tokenizer.split(prompt.prefix or ""),
                tokenizer.source.split(prompt.source),
            )
            for place in (place for place, token in enumerate(tokens) if token == tokenizer.unk):
                if place < len(given):
                    pieces[place] = given[place]
                elif self.search.replace_unknown and alignment:
                    word = words[alignment[place]]
                    pieces[place] = (self.search.dictionary or {}).get(word, word)
        return pieces

    def _align(self, sources: Tokens, targets: Tokens) -> list[list[int] | None]:
        """By the last layer's attention, averaged over heads and models, less the end markers."""
        results: list[list[int] | None] = [None for _ in sources]
        if not self.search.alignment and not self.search.replace_unknown:
            return results
        for ids, inputs, memories in self._forced_batches(sources, targets):
            each = [
                model.attention(inputs.previous, inputs.target_layout, memory)
                for model, memory in zip(self.models, memories, strict=True)
            ]
            for n, weights in zip(ids, torch.stack(each).sum(0).cpu(), strict=True):
                weights = weights[: len(targets[n]), : len(sources[n])]
                results[n] = weights.argmax(1).tolist() if weights.numel() else []
        return results

    def _forced_batches(
        self, sources: Tokens, targets: Tokens
    ) -> Iterator[tuple[list[int], PairInputs, list[Memory]]]:
        columns, rows = [Sequences.of(sources), Sequences.of(targets)], np.arange(len(sources))
        pairs = Pairs(columns, rows, self.tokenizer.eos, "", lambda *_: "")
        for ids in split(rows, pairs.costs, _FORCED_BATCH_TOKENS):
            inputs = self.hardware.send(pairs.batch(ids, None).inputs)
            memories = [model.encode(inputs.source, inputs.source_layout) for model in self.models]
            yield ids.tolist(), inputs, memories

    def _output_limits(self, lengths: np.ndarray) -> np.ndarray:
        ratio, slack = self.search.max_length_ratio, self.search.max_length
        if ratio is None:
            ratio = self.limits.ratio if slack is None else 0
        limits = ratio * lengths.astype(float) + (self.limits.slack if slack is None else slack)
        return limits.clip(0, self.limits.target).astype(np.int64)

    def _encode(self, prompts: Sequence[Prompt], field: str) -> list[list[int]]:
        tokenizer = self.tokenizer.source if field == "source" else self.tokenizer
        encoded = encode_cells(tokenizer, [getattr(prompt, field) or "" for prompt in prompts])
        most = self.limits.source if field == "source" else self.limits.target
        what = "" if field == "source" else f"the {field} of "
        for prompt, ids in zip(prompts, encoded, strict=True):
            if len(ids) > most:
                log.warning(
                    f"{what}line {prompt.line} has {len(ids):,} tokens; using the first {most:,}"
                )
        return [ids[:most] for ids in encoded]

    def _prefixes(self, prompts: Sequence[Prompt]) -> list[list[int]]:
        if not (count := self.search.prefix_tokens):
            return self._encode(prompts, "prefix")
        if any(prompt.reference is None for prompt in prompts):
            raise InputError("prefix tokens are taken from references; give those too")
        if any(prompt.prefix is not None for prompt in prompts):
            raise InputError("give prefixes or a number of prefix tokens, not both")
        return [[*ids, self.tokenizer.eos][:count] for ids in self._encode(prompts, "reference")]

    def _finished(self, text: str) -> str:
        return one_line(without_marks(text, self.search.remove_marks))

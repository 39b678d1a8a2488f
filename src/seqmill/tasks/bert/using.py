"""Filling the blanks in lines, and embedding lines."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from seqmill.data.plan import split
from seqmill.data.tokenizer import Tokenizer
from seqmill.decode.output import Hypothesis, Prompt
from seqmill.decode.pooling import Embedded, Pooling
from seqmill.decode.rules import Found, Rules
from seqmill.decode.search import Search
from seqmill.hardware import Hardware
from seqmill.messages import first_few, log
from seqmill.models.foreign import Foreign
from seqmill.models.masked import MaskedLm
from seqmill.tasks import generation
from seqmill.tasks.bert.examples import NAMES, Markers
from seqmill.tasks.generation import Tokens

MaskedNetwork = MaskedLm | Foreign


@dataclass(frozen=True)
class Reader:
    models: Sequence[MaskedNetwork]
    tokenizer: Tokenizer
    markers: Markers
    hardware: Hardware

    @property
    def room(self) -> int:
        return min(model.config.max_length for model in self.models) - 2

    def fill(self, prompts: Sequence[Prompt], search: Search) -> list[list[Hypothesis]]:
        """Each blank becomes one token. The rest of a line stays as it was written."""
        tokenizer, mask = self.tokenizer, self.markers.mask
        blank = "|".join(map(re.escape, [search.blank] if search.blank else NAMES["mask"]))
        lines = [re.split(blank, prompt.source) for prompt in prompts]
        sources = [self._encode(texts) if texts[1:] else [] for texts in lines]
        if whole := [
            str(x.line)
            for x, ids in zip(prompts, sources, strict=True)
            if x.source.strip() and not ids
        ]:
            sign = search.blank or NAMES["mask"][0]
            log.warning(f"there is no {sign} to fill in line {first_few(whole[:3], len(whole))}")
        for prompt, ids in zip(prompts, sources, strict=True):
            if len(ids) > self.room:
                log.warning(
                    f"line {prompt.line} has {len(ids):,} tokens; "
                    f"each blank sees the nearest {self.room:,}"
                )
        banned = [*generation.unwritable(tokenizer, self.models[0]), *{tokenizer.unk} - {None}]
        limits, prefixes = [ids.count(mask) for ids in sources], [list[int]() for _ in sources]
        rules = Rules(search, limits, prefixes, tokenizer.eos, None, banned, open_ended=True)  # type: ignore[arg-type]
        found = generation.find_each(
            sources,
            rules,
            lambda batch: [_Filling(self, x, batch) for x in self.models],
            self.hardware,
        )
        results = []
        for texts, own in zip(lines, found, strict=True):
            text = partial(self._filled, texts)
            own = generation.chosen(own, search, text) or [Found([], 0.0, [])] * bool(
                texts[0].strip()
            )
            results.append(
                [
                    Hypothesis(text(x), x.score, tokenizer.pieces(x.tokens), x.log_probs, None)
                    for x in own
                ]
            )
        return results

    def embed(self, prompts: Sequence[Prompt], pooling: Pooling) -> list[Embedded]:
        lines = self.tokenizer.encode([prompt.source for prompt in prompts])
        for prompt, ids in zip(prompts, lines, strict=True):
            if len(ids) > self.room:
                log.warning(
                    f"line {prompt.line} has {len(ids):,} tokens; using the first {self.room:,}"
                )
        lines = [self.markers.around(ids[: self.room]) for ids in lines]
        lengths, vectors = np.array([*map(len, lines)], np.int64), dict[int, Any]()
        for batch in split(np.arange(len(lines)), lengths, generation.FORCED_BATCH_TOKENS):
            layers = self.models[0].layers(
                *generation.packed([lines[n] for n in batch], self.hardware)
            )
            vectors |= dict(zip(batch, pooling.apply(layers, lengths[batch].tolist()), strict=True))
        return [Embedded(self.tokenizer.pieces(ids), vectors[n]) for n, ids in enumerate(lines)]

    def _encode(self, texts: list[str]) -> list[int]:
        """A blank takes the space before it, as the piece that fills it will have one."""
        first, *rest = [*(text.rstrip() for text in texts[:-1]), texts[-1]]
        (ids,) = self.tokenizer.encode([first])
        for text in rest:
            ids += [self.markers.mask, *self.tokenizer.encode_onward(text)]
        return ids

    def _filled(self, texts: list[str], found: Found) -> str:
        line = texts[0]
        for token, text in zip(found.tokens, texts[1:], strict=True):
            piece = self.tokenizer.decode_onward([token])
            if not piece.startswith(" "):
                line = line.rstrip(" ")
            elif not line[-1:].isalnum() or not piece.strip():
                piece = piece[1:]
            line += piece + text
        return line


class _Filling:
    """A `models.decoding.Decoding` whose steps fill a line's blanks from left to right."""

    def __init__(self, reader: Reader, model: MaskedNetwork, lines: Tokens) -> None:
        self._reader, self._model, self._lines, self._begun = (
            reader,
            model,
            [*map(list, lines)],
            False,
        )

    def step(self, tokens: Tensor) -> Tensor:
        reader, model, mask = self._reader, self._model, self._reader.markers.mask
        for line, token in zip(self._lines, tokens.tolist(), strict=True):
            if self._begun and mask in line:
                line[line.index(mask)] = token
        self._begun = True
        log_probs = torch.zeros(len(tokens), model.config.vocab_size, device=tokens.device)
        blanks = {n: line.index(mask) for n, line in enumerate(self._lines) if mask in line}
        if blanks:
            seen, places = [], []
            for n, place in blanks.items():
                start = max(0, min(place - reader.room // 2, len(self._lines[n]) - reader.room))
                seen.append(reader.markers.around(self._lines[n][start : start + reader.room]))
                places.append(place - start + 1)
            ids, layout = generation.packed(seen, reader.hardware)
            rows = layout.bounds[:-1] + torch.tensor(places, device=tokens.device)
            log_probs[list(blanks)] = model.log_probs(model.guess(model.read(ids, layout, rows)))
        log_probs[:, reader.tokenizer.eos] = -torch.inf  # Until the rules force it.
        return log_probs

    def select(self, hypotheses: Tensor, sentences: Tensor | None) -> None:
        self._lines = [list(self._lines[n]) for n in hypotheses.tolist()]

"""Passing the input through a model, block by block, and summing up at the end."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from seqmill.api import Model
from seqmill.cli.formats import Formats
from seqmill.cli.streams import Prompts, opened
from seqmill.core.results import Prompt, best_text
from seqmill.decode.options import GenerationOptions
from seqmill.metrics.text import METRICS
from seqmill.utils.errors import InputError, LineError
from seqmill.utils.messages import counted, log

_USUAL_UNKNOWN_SHARE = 0.05


@dataclass(frozen=True)
class Answering:
    model: Model
    prompts: Prompts
    options: GenerationOptions
    style: str
    output: Path | None
    quiet: bool  # Nothing goes to stdout.

    def generate(self, metric_names: Sequence[str]) -> None:
        if metric_names and not self.prompts.has_references:
            raise InputError("--metric needs --reference")
        usual = ["bleu", "chrf", *["token-bleu"] * (self.style == "fairseq")]
        names = (metric_names or usual) if self.prompts.has_references else []
        metrics, formats, lines = {name: METRICS[name]() for name in names}, self._formats, 0
        for block, results in self._answers("generate"):
            lines += len(block)
            references = [prompt.reference or "" for prompt in block]
            for name, metric in metrics.items():
                if name == "token-bleu":
                    outputs = [formats.tokens(found[0]) if found else "" for found in results]
                    metric.add(outputs, [*map(formats.reference_tokens, references)])
                else:
                    metric.add(
                        [*map(best_text, results)], [*map(formats.reference_text, references)]
                    )
        for metric in metrics.values() if lines else ():
            log.info(metric.describe())

    def score(self) -> None:
        if not self.prompts.has_references and self.model._task.needs_references:
            raise InputError("--reference is missing; name the lines to score")
        totals = np.zeros(4)
        for _, results in self._answers("score"):
            for (item,) in results:
                totals += len(item.log_probs) * np.array([1, item.score, item.rank, item.entropy])
        if totals[0]:
            log_prob, rank, entropy = totals[1:] / totals[0]
            log.info(
                f"Means over the tokens: log-probability {log_prob:.4f} nats (perplexity "
                f"{math.exp(min(-log_prob, 700)):.2f}), rank {rank:.4f}, entropy {entropy:.4f} nats"
            )

    @property
    def _formats(self) -> Formats:
        return Formats(self.model._task.tokenizer, self.options, self.prompts.keeps_line_breaks)

    def _answers(self, verb: str) -> Iterator[tuple[list[Prompt], list[Any]]]:
        """Write each block's results, and give them: a list for each prompt."""
        if self.prompts.binarised:
            self.prompts.binarised.check_tokenizer(self._formats.tokenizer)
            log.info(f"Reading {self.prompts.binarised.parts[0][0]}")
        render, lines, tokens, seconds = getattr(self._formats, self.style), 0, 0, 1e-9
        task = self.model._task
        reader, read, unknown = task.tokenizer.source, 0, 0
        with opened(self.output, self.prompts.files) as file:
            for block in self.prompts.blocks():
                started = time.perf_counter()
                try:
                    results = self.model._each(verb, block, self.options)
                except LineError as error:
                    raise InputError(f"{self.prompts.name}:{error.line}: {error.reason}") from None
                results = [[item] for item in results] if verb == "score" else results
                seconds += time.perf_counter() - started
                if reader.unk is not None:
                    for ids in reader.encode([task.text_in(prompt) for prompt in block]):
                        read, unknown = read + len(ids), unknown + ids.count(reader.unk)
                lines += len(block)
                best = [found[0] for found in results if found]
                tokens += sum(max(len(item.log_probs), len(item.tokens)) for item in best)
                if self.output is not None or not self.quiet:
                    file.write("".join(map(render, block, results)).encode())
                    file.flush()
                yield block, results
        log.info(
            f"{counted(lines, 'line')} and {counted(tokens, 'token')} in {seconds:.1f} s "
            f"({lines / seconds:,.1f} sentences/s, {tokens / seconds:,.0f} tokens/s)"
        )
        if unknown > _USUAL_UNKNOWN_SHARE * read:
            advice = "; it takes text that is cut into its own tokens" * reader.takes_tokens
            log.warning(
                f"{unknown / read:.0%} of the input's tokens are unknown to the model{advice}"
            )

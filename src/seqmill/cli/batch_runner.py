"""Passing the input of `generate` or `score` through a predictor, a block of lines at a time."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from seqmill.cli.failures import Failures
from seqmill.cli.formats import Formatter
from seqmill.cli.prompts import Prompts
from seqmill.cli.reference_scores import ReferenceScores
from seqmill.cli.streams import open_output
from seqmill.core.predictor import Predictor
from seqmill.core.results import Hypothesis, Prompt, Result, best_text
from seqmill.data.seen.record import SeenRecord
from seqmill.decode.options import GenerationOptions
from seqmill.decode.text import one_line
from seqmill.inference.outcomes import Outcomes
from seqmill.metrics.text import perplexity
from seqmill.utils.errors import InputError
from seqmill.utils.messages import counted, log

Predict = Callable[[Sequence[Prompt], GenerationOptions], list[Result[Any]]]
_USUAL_UNKNOWN_SHARE = 0.05  # More unknown tokens than this suggest the wrong kind of input.


class BatchRunner:
    """Writes a predictor's results as they come, and a summary at the end."""

    def __init__(
        self,
        predictor: Predictor,
        prompts: Prompts,
        options: GenerationOptions,
        output_format: str,
        output: Path | None,
        quiet: bool,
    ) -> None:
        """Prepare to write to `output`, or else to stdout unless `quiet` is set."""
        self._predictor = predictor
        self._prompts = prompts
        self._options = options
        self._format = output_format
        self._output = output
        self._writes = output is not None or not quiet
        self._formatter = Formatter(predictor.tokenizer, options, prompts.keeps_line_breaks)
        self._failures = Failures(prompts.name)

    def generate(self, metric_names: Sequence[str], language: str | None, model: Path) -> None:
        """Generate for every prompt, and score the outputs of the folder `model` if asked to."""
        self._predictor.require("generate")
        if not metric_names and self._prompts.has_references:
            metric_names = ["bleu", "chrf"] + (["token-bleu"] if self._format == "fairseq" else [])
        record = (SeenRecord.read(model) if metric_names else None) or SeenRecord()
        scores = ReferenceScores(metric_names, language, record, self._texts_to_compare)
        for prompts, results in self._answer_blocks(self._predictor.generate):
            scores.add(prompts, results)
        scores.log()
        self._failures.raise_if_any()

    def score(self) -> None:
        """Score every prompt, and report the means over all the tokens."""
        self._predictor.require("score")
        if self._predictor.needs_references and not self._prompts.has_references:
            raise InputError("--reference is missing; name the lines or the table to score")
        self._formatter = replace(self._formatter, is_scoring=True)
        tokens = 0
        totals = np.zeros(3)
        for _, results in self._answer_blocks(self._predictor.score):
            for scored in (output for result in results for output in result.outputs):
                tokens += len(scored.log_probs)
                means = np.array([scored.score, scored.rank, scored.entropy])
                totals += len(scored.log_probs) * means
        if tokens:
            log_prob, rank, entropy = totals / tokens
            log.info(
                f"Means over the tokens: log-probability {log_prob:.4f} nats (perplexity "
                f"{perplexity(-log_prob):.2f}), rank {rank:.4f}, entropy {entropy:.4f} nats"
            )
        self._failures.raise_if_any()

    def _answer_blocks(self, predict: Predict) -> Iterator[tuple[list[Prompt], list[Result[Any]]]]:
        """Write each block's results, and yield them with its prompts. Log the speed at the end."""
        if self._prompts.binarised:
            self._prompts.binarised.check_tokenizer(self._predictor.tokenizer)
            log.info(f"Reading {self._prompts.binarised.parts[0][0]}")
        render = self._formatter.renderer(self._format)
        summary = _Summary(self._predictor)
        outcomes = Outcomes()
        output = open_output(self._output, self._prompts.files) if self._writes else nullcontext()
        with output as file:
            for entries in self._prompts.blocks():
                prompts = [entry.prompt for entry in entries]
                started = time.perf_counter()
                results = predict(prompts, self._options)
                summary.add(prompts, results, time.perf_counter() - started)
                outcomes.add(results)
                for result in results:
                    self._failures.add(result)
                if file is not None:
                    file.write("".join(map(render, entries, results)).encode())
                    file.flush()
                yield prompts, results
        summary.log()
        outcomes.log()

    def _texts_to_compare(
        self, prompts: list[Prompt], results: list[Result[Hypothesis]], as_tokens: bool
    ) -> tuple[list[str], list[list[str]]]:
        """Return the best outputs and the references of each, as text or as tokens."""
        formatter = self._formatter
        if as_tokens:
            outputs = [formatter.tokens(r.outputs[0]) if r.outputs else "" for r in results]
        else:
            outputs = [best_text(result.outputs) for result in results]
            if not self._prompts.has_cells_as_references:
                # A reference is one line of a file, so its output is compared as one line too.
                outputs = list(map(one_line, outputs))
        prepare = formatter.reference_tokens if as_tokens else formatter.reference_text
        by_line = [(prompt.reference or "", *prompt.other_references) for prompt in prompts]
        return outputs, [list(map(prepare, texts)) for texts in by_line]


@dataclass
class _Summary:
    """The counts behind a command's closing lines."""

    predictor: Predictor
    lines: int = 0
    output_tokens: int = 0
    input_tokens: int = 0
    unknown_tokens: int = 0
    seconds: float = 1e-9

    def add(self, prompts: list[Prompt], results: list[Result[Any]], seconds: float) -> None:
        """Count one block, which the predictor took this long to answer."""
        self.seconds += seconds
        self.lines += len(prompts)
        best = [result.outputs[0] for result in results if result.outputs]
        self.output_tokens += sum(max(len(output.log_probs), len(output.tokens)) for output in best)
        tokenizer = self.predictor.tokenizer.source
        if tokenizer.unk is not None:
            answered = [p for p, result in zip(prompts, results, strict=True) if not result.error]
            for ids in tokenizer.encode([self.predictor.tokenized_text(p) for p in answered]):
                self.input_tokens += len(ids)
                self.unknown_tokens += ids.count(tokenizer.unk)

    def log(self) -> None:
        """Log the speed, and warn if too many of the input's tokens are unknown."""
        log.info(
            f"{counted(self.lines, 'line')} and {counted(self.output_tokens, 'token')} in "
            f"{self.seconds:.1f} s ({self.lines / self.seconds:,.1f} sentences/s, "
            f"{self.output_tokens / self.seconds:,.0f} tokens/s)"
        )
        if self.unknown_tokens > _USUAL_UNKNOWN_SHARE * self.input_tokens:
            share = self.unknown_tokens / self.input_tokens
            message = f"{share:.0%} of the input's tokens are unknown to the model"
            if self.predictor.tokenizer.source.is_pretokenized:
                message += "; it takes text that is cut into its own tokens"
            log.warning(message)

"""`seqmill.load` and `seqmill.Model`: a trained model, used from Python."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from seqmill.core.pooling import EmbeddingOptions, Pooling
from seqmill.core.results import Hypothesis, Prompt, Ranked, Result, Scored, best_text
from seqmill.decode.options import Engine, GenerationOptions
from seqmill.inference.candidates import TextCandidates
from seqmill.inference.evaluate_command import evaluate_model
from seqmill.inference.loading import LoadedModel, load_model
from seqmill.utils.errors import InputError, LineError
from seqmill.utils.hardware import Precision

Output = TypeVar("Output")


class Model:
    """A trained model or an ensemble, as `load` returns it.

    The keyword `options` of its methods are those of `seqmill generate`, with underscores. A method
    raises `InputError` for a bad option, and for a line that the model cannot take.
    """

    def __init__(self, loaded: LoadedModel) -> None:
        self._loaded = loaded
        self._predictor = loaded.predictor

    def generate(self, lines: Iterable[str], **options: Any) -> list[str]:
        """Return the best output for each line, in order. A blank line gives an empty string."""
        return [best_text(hypotheses) for hypotheses in self.search(lines, **options)]

    def search(
        self,
        lines: Iterable[str],
        *,
        prefixes: Iterable[str] | None = None,
        references: Iterable[str] | None = None,
        **options: Any,
    ) -> list[list[Hypothesis]]:
        """Return the `nbest` hypotheses of each line, best first. A blank line has none.

        Each output begins with its line's text in `prefixes`, or with the first `prefix_tokens`
        tokens of its text in `references`.
        """
        prompts = _as_prompts(lines, references, prefixes)
        return _outputs_of(self._predictor.generate(prompts, GenerationOptions.checked(options)))

    def score(
        self, lines: Iterable[str], references: Iterable[str] | None = None, **options: Any
    ) -> list[Scored]:
        """Return how likely the model finds each reference, given its line.

        A language model can do without references, and then scores the lines themselves.
        """
        prompts = _as_prompts(lines, references)
        results = self._predictor.score(prompts, GenerationOptions.checked(options))
        return [scored for (scored,) in _outputs_of(results)]

    def embed(
        self,
        lines: Iterable[str],
        *,
        pooling: Pooling = "auto",
        layer: int | str = "top",
        normalise: bool = False,
        carry: bool = False,
        prompt: str | None = None,
        prompt_name: str | None = None,
    ) -> Any:
        """Return a float32 array of `[lines, width]` vectors.

        With `pooling="none"` the result is a list of `[tokens, width]` arrays instead. With
        `layer="all"`, a dimension of layers follows that of lines. `prompt` goes before every
        line, and `prompt_name` chooses one that the model declares.
        """
        options = EmbeddingOptions(pooling, layer, normalise, carry, prompt, prompt_name)
        results = self._predictor.embed(_as_prompts(lines), options)
        vectors = [embedded.vectors for (embedded,) in _outputs_of(results)]
        return vectors if pooling == "none" else np.array(vectors, np.float32)

    def rerank(self, query: str, documents: Iterable[str]) -> list[Ranked]:
        """Return the `index` and the `score` of each document, best first."""
        texts = list(documents)
        if isinstance(documents, str) or not all(isinstance(t, str) for t in (query, *texts)):
            raise InputError("rerank takes a query, and a list of documents; each is one string")
        candidates = TextCandidates(query, texts, self._predictor.tokenizer)
        (ranking,) = _outputs_of(self._predictor.rerank(candidates))
        return ranking

    def evaluate(self, settings: Mapping[str, Any] | None = None) -> dict[str, float]:
        """Return the task's validation metrics on the `data.valid` of `settings`.

        A model that was loaded from a run folder falls back on that run's settings.
        """
        return evaluate_model(self._loaded, settings or {})


def load(
    path: str | os.PathLike[str],
    *others: str | os.PathLike[str],
    device: str = "auto",
    precision: Precision = "fp32",
    task: str | None = None,
    engine: Engine = "seqmill",
) -> Model:
    """Load a run folder's best model, a model folder, a checkpoint or a hub model.

    Several make an ensemble. `engine` chooses the library that searches in `generate` and `search`.

    No code that a folder names is run. For a task that is neither built in nor installed, pass
    `task="module:Class"` yourself.
    """
    return Model(load_model([path, *others], device, precision, task, engine))


def _as_prompts(
    lines: Iterable[str],
    references: Iterable[str] | None = None,
    prefixes: Iterable[str] | None = None,
) -> list[Prompt]:
    """Number the lines from 1, each with its reference and prefix if there are any."""
    columns: list[Sequence[Any]] = []
    for name, texts in (("lines", lines), ("references", references), ("prefixes", prefixes)):
        if isinstance(texts, str):
            raise InputError(f"expected a list of {name}, not one string")
        columns.append([None] * len(columns[0]) if texts is None else list(texts))
        if len(columns[-1]) != len(columns[0]):
            raise InputError(f"there are {len(columns[0])} lines but {len(columns[-1])} {name}")
    return [Prompt(number, *row) for number, row in enumerate(zip(*columns, strict=True), 1)]


def _outputs_of(results: list[Result[Output]]) -> list[list[Output]]:
    """Return each result's outputs, or raise the error of the first that has one."""
    for result in results:
        if result.error is not None:
            raise LineError(result.line, result.error)
    return [result.outputs for result in results]

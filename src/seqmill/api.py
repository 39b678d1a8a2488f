"""`seqmill.load`: a trained model, ready for use."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

import numpy as np
import torch

from seqmill.core.model_folder import ModelFolder
from seqmill.core.pooling import Embedded, Embedder, EmbeddingOptions, Pooling
from seqmill.core.registry import task_named_by_user
from seqmill.core.results import Hypothesis, Prompt, Ranked, Scored, best_text
from seqmill.core.run_folder import RECIPE
from seqmill.decode.options import Engine, GenerationOptions
from seqmill.inference.evaluation import validation_sets
from seqmill.interop.ct2.predictor import InCtranslate2
from seqmill.parallel.data_parallel import DataParallel
from seqmill.parallel.group import ProcessGroup
from seqmill.parallel.strategy import StrategyArgs
from seqmill.recipe import sources
from seqmill.recipe.parse import known_settings, parse
from seqmill.recipe.schema import Recipe
from seqmill.tasks.encoder.rerank.predictor import Scorer
from seqmill.tasks.encoder.rerank.task import Rerank
from seqmill.training.validation import validate
from seqmill.utils.errors import InputError
from seqmill.utils.hardware import Hardware, Precision, keep_freed_memory

_LINES_AT_ONCE = 2048
_EVALUATION_TOKENS = 2048


class Model:
    """Made by `load`. The `options` of its methods are those of `seqmill generate`."""

    def __init__(
        self, folders: list[ModelFolder], hardware: Hardware, recipe: Path | None, engine: Engine
    ) -> None:
        self._task, self._hardware, self._recipe = folders[0].task, hardware, recipe
        for other in folders[1:]:
            same = other.task.tokenizer.fingerprint == self._task.tokenizer.fingerprint
            if not same or type(other.task) is not type(self._task):
                raise InputError(
                    f"{folders[0].path} and {other.path} cannot form an ensemble: their "
                    f"{'tasks' if same else 'vocabularies'} differ"
                )
        modules = [folder.load() for folder in folders]
        self._verbs: dict[str, Any] = {"generate": self._task.generate, "score": self._task.score}
        if engine != "seqmill":
            if modules[1:]:
                raise InputError("the CTranslate2 engine takes one model, and not an ensemble")
            int8 = engine.endswith("int8")
            self._verbs["generate"] = InCtranslate2(self._task, modules[0], hardware, int8).generate
        self._modules = [*map(hardware.for_inference, modules)]

    def generate(self, lines: Iterable[str], **options: Any) -> list[str]:
        """One output for each line, in order. A blank line gives an empty string."""
        return [best_text(found) for found in self.search(lines, **options)]

    def search(
        self,
        lines: Iterable[str],
        *,
        prefixes: Iterable[str] | None = None,
        references: Iterable[str] | None = None,
        **options: Any,
    ) -> list[list[Hypothesis]]:
        """The `nbest` outputs of each line with their scores, best first; none for a blank line."""
        return self._each(
            "generate", _prompts(lines, references, prefixes), GenerationOptions.of(options)
        )

    def score(
        self, lines: Iterable[str], references: Iterable[str] | None = None, **options: Any
    ) -> list[Scored]:
        """How likely the model finds each reference, given its line.

        A language model can do without references, and then scores the lines.
        """
        if references is None and self._task.needs_references:
            raise InputError("references are missing; give the texts to score")
        return self._each("score", _prompts(lines, references, None), GenerationOptions.of(options))

    def embed(
        self,
        lines: Iterable[str],
        *,
        pooling: Pooling = "mean",
        layer: int | str = "top",
        normalise: bool = False,
        carry: bool = False,
    ) -> Any:
        """`[lines, width]` in float32; with `pooling="none"`, a list of `[tokens, width]`.

        `layer="all"` puts the layers after the lines.
        """
        found = self._embedder(EmbeddingOptions(pooling, layer, normalise, carry))(
            _prompts(lines, None, None)
        )
        vectors = [item.vectors for item in found]
        return vectors if pooling == "none" else np.array(vectors, np.float32)

    def rerank(self, query: str, documents: Iterable[str]) -> list[Ranked]:
        """Each document's `index` and `score`, best first."""
        texts = list(documents)
        if isinstance(documents, str) or not all(isinstance(x, str) for x in (query, *texts)):
            raise InputError("rerank takes a query, and a list of documents; each is one string")
        scores = self._scorer().of_texts(query, texts, self._hardware)
        return sorted(map(Ranked, range(len(scores)), scores), key=lambda item: -item.score)

    def evaluate(self, settings: Mapping[str, Any] | None = None) -> dict[str, float]:
        """The task's validation metrics, on the `data.valid` of `settings`.

        A model that was loaded from a run folder falls back on that run's settings.
        """
        if len(self._modules) > 1:
            raise InputError("evaluate takes one model; for an ensemble, use generate or score")
        schema = self._task.recipe_type
        given = sources.from_mapping(settings or {})
        for key in known_settings(schema, given):
            if not key.startswith(schema.evaluation_keys):
                raise InputError(f"{key} has no effect on an evaluation")
        stored = sources.from_file(self._recipe) if self._recipe else {}
        if stages := known_settings(schema, stored).get("stages"):
            stored["data.max_length"] = stages[-1].get("max_length") or stored["data.max_length"]
        stored = {
            key: value
            for key, value in stored.items()
            if key.startswith(schema.evaluation_keys) and key not in schema.code_keys
        }
        if any(key.startswith("data.valid") for key in given):
            # Other data is scored whole, and is not half replaced.
            dropped = ("data.valid.", "valid.max_examples")
            stored = {key: value for key, value in stored.items() if not key.startswith(dropped)}
        recipe = parse(schema, sources.merged(stored, given))
        _check_used(given, recipe)
        if not (sets := validation_sets(self._task, recipe)):
            raise InputError(
                "data.valid is missing; name a file, or set data.valid.source and data.valid.target"
            )
        micro_tokens = recipe.train.micro_tokens or _EVALUATION_TOKENS
        alone = DataParallel(
            StrategyArgs(
                self._task, self._modules[0], self._hardware, ProcessGroup(), recipe.parallel
            )
        )
        return validate(alone, sets, recipe, micro_tokens).metrics

    def _scorer(self) -> Scorer:
        if not isinstance(self._task, Rerank) or len(self._modules) > 1:
            raise InputError(
                "rerank takes one model with a scoring head; task=rerank trains one on any encoder"
            )
        return self._task.scorer(self._modules[0])

    def _embedder(self, pooling: EmbeddingOptions) -> Embedder:
        if len(self._modules) > 1:
            raise InputError("embed takes one model")
        embedder = self._task.embedder(self._modules[0], pooling, self._hardware)

        def embed(prompts: Sequence[Prompt]) -> list[Embedded]:
            with torch.inference_mode(), self._hardware.autocast():
                return embedder(prompts)

        return embed

    def _each(self, verb: str, prompts: Sequence[Prompt], search: GenerationOptions) -> list[Any]:
        results = []
        for start in range(0, len(prompts), _LINES_AT_ONCE):
            block = prompts[start : start + _LINES_AT_ONCE]
            with torch.inference_mode(), self._hardware.autocast():
                results += self._verbs[verb](self._modules, block, search, self._hardware)
        return results


def _prompts(
    lines: Iterable[str], references: Iterable[str] | None, prefixes: Iterable[str] | None
) -> list[Prompt]:
    columns: list[Sequence[Any]] = []
    for name, given in (("lines", lines), ("references", references), ("prefixes", prefixes)):
        if isinstance(given, str):
            raise InputError(f"expected a list of {name}, not one string")
        columns.append([None] * len(columns[0]) if given is None else list(given))
        if len(columns[-1]) != len(columns[0]):
            raise InputError(f"there are {len(columns[0])} lines but {len(columns[-1])} {name}")
    return [Prompt(number, *row) for number, row in enumerate(zip(*columns, strict=True), 1)]


def _check_used(keys: Iterable[str], recipe: Recipe) -> None:
    """Refuse a key of `data` that every validation set of a list has its own value for."""
    shared, sets = recipe.data.flat(), [x.flat() for x in recipe.data.validation_sets().values()]
    lists = ("data.train", "data.valid")
    for key in (key.removeprefix("data.") for key in keys if not key.startswith(lists)):
        if sets and key in shared and all(own[key] != shared[key] for own in sets):
            raise InputError(
                f"data.{key} has no effect, since each validation set has its own; "
                "to evaluate on other data, give data.valid too"
            )


def load(
    path: str | os.PathLike[str],
    *others: str | os.PathLike[str],
    device: str = "auto",
    precision: Precision = "fp32",
    task: str | None = None,
    engine: Engine = "seqmill",
) -> Model:
    """Load a run folder's best model, a model folder, a checkpoint or a hub model.

    Several make an ensemble. `engine` is what searches, in `generate` and `search`.

    No code that a folder names is run. For a task that is neither built in nor installed,
    say `task="module:Class"` yourself.
    """
    for name, value, kind in (("precision", precision, Precision), ("engine", engine, Engine)):
        if value not in get_args(kind):
            raise InputError(f"{name}={value}: should be one of {', '.join(get_args(kind))}")
    hardware, task_type = (
        Hardware.choose(device, precision),
        task_named_by_user(task) if task else None,
    )
    folders = [ModelFolder.open(location, task_type) for location in (path, *others)]
    recipe = Path(path).expanduser() / RECIPE
    keep_freed_memory()
    return Model(folders, hardware, recipe if recipe.is_file() else None, engine)

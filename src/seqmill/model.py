"""`seqmill.load`: a trained model, ready for use."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from seqmill.decode.output import Hypothesis, Search, best_text
from seqmill.errors import InputError
from seqmill.hardware import Hardware, keep_freed_memory
from seqmill.parallel.data import Data
from seqmill.parallel.group import Group
from seqmill.parallel.strategy import Kit
from seqmill.recipe import sources
from seqmill.recipe.parse import known_settings, parse
from seqmill.tasks.folder import ModelFolder, build_model
from seqmill.tasks.registry import task_named_by_user
from seqmill.training.run_folder import RECIPE
from seqmill.training.validation import validate

_LINES_AT_ONCE = 2048
_EVALUATION_TOKENS = 2048
# The keys that bear on an evaluation, by prefix.
_EVALUATION_KEYS = (
    "data.valid.",
    "data.encoding",
    "data.columns.",
    "valid.beam",
    "valid.max_examples",
    "train.micro_tokens",
)


class Model:
    """Made by `load`."""

    def __init__(self, folder: ModelFolder, hardware: Hardware, recipe: Path | None) -> None:
        self._task, self._hardware, self._recipe = folder.task, hardware, recipe
        self._module = build_model(folder.task, seed=0)
        folder.load_weights(self._module)
        self._module.to(hardware.device).eval()

    def generate(
        self, lines: Iterable[str], *, beam: int = Search.beam, batch_size: int = Search.batch_size
    ) -> list[str]:
        """One output for each line, in order. A blank line gives an empty string."""
        return [best_text(found) for found in self.search(lines, beam=beam, batch_size=batch_size)]

    def search(
        self,
        lines: Iterable[str],
        *,
        beam: int = Search.beam,
        nbest: int = Search.nbest,
        batch_size: int = Search.batch_size,
    ) -> list[list[Hypothesis]]:
        """The `nbest` outputs of each line with their scores, best first; none for a blank line."""
        if isinstance(lines, str):
            raise InputError("expected a list of lines, not one string")
        reader = iter(lines)
        blocks = iter(lambda: list(islice(reader, _LINES_AT_ONCE)), [])
        results = self._stream(blocks, Search(beam, nbest, batch_size))
        return [found for _, block in results for found in block]

    def evaluate(self, settings: Mapping[str, Any] | None = None) -> dict[str, float]:
        """The task's validation metrics, on the `data.valid` of `settings`.

        A model that was loaded from a run folder falls back on that run's settings.
        """
        schema = self._task.recipe_type
        given = sources.from_mapping(settings or {})
        for key in known_settings(schema, given):
            if not key.startswith(_EVALUATION_KEYS):
                raise InputError(f"{key} has no effect on an evaluation")
        stored = sources.from_file(self._recipe) if self._recipe else {}
        stored = {key: value for key, value in stored.items() if key.startswith(_EVALUATION_KEYS)}
        if any(key.startswith("data.valid") for key in given):
            # Other data is scored whole, and is not half replaced.
            dropped = ("data.valid.", "valid.max_examples")
            stored = {key: value for key, value in stored.items() if not key.startswith(dropped)}
        recipe = parse(schema, sources.merged(stored, given))
        if not recipe.data.valid.given:
            raise InputError(
                "data.valid is missing; name a file, or set data.valid.source and data.valid.target"
            )
        examples = self._task.validation(recipe)
        micro_tokens = recipe.train.micro_tokens or _EVALUATION_TOKENS
        alone = Data(Kit(self._task, self._module, self._hardware, Group(), recipe.parallel))
        return validate(alone, examples, recipe, micro_tokens)

    def _stream(
        self, blocks: Iterable[Sequence[str]], search: Search
    ) -> Iterator[tuple[Sequence[str], list[list[Hypothesis]]]]:
        """Each block of lines with its results, as soon as they are ready."""
        first_line = 1
        for block in blocks:
            for start in range(0, len(block), _LINES_AT_ONCE):
                lines = block[start : start + _LINES_AT_ONCE]
                with torch.inference_mode(), self._hardware.autocast():
                    found = self._task.generate(
                        self._module, lines, first_line, search, self._hardware
                    )
                yield lines, found
                first_line += len(lines)


def load(path: str | os.PathLike[str], *, device: str = "auto", task: str | None = None) -> Model:
    """Load a run folder's best model, a model folder, or a checkpoint.

    No code that the folder names is run. For a task that is neither built in nor installed,
    say `task="module:Class"` yourself.
    """
    hardware = Hardware.choose(device, "fp32")
    folder = ModelFolder.open(path, task_named_by_user(task) if task else None)
    recipe = Path(path).expanduser() / RECIPE
    keep_freed_memory()
    return Model(folder, hardware, recipe if recipe.is_file() else None)

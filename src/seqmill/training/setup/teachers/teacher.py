"""A teacher: a model or an ensemble, with the options of its search."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from seqmill.core.lora.base import digest_of
from seqmill.core.model_folder import ModelFolder
from seqmill.core.model_record import identify
from seqmill.core.predictor import Predictor
from seqmill.core.results import Hypothesis, Prompt, Result, best_text
from seqmill.data.translated import Translation
from seqmill.decode.options import (
    LENGTH_OPTIONS,
    SAMPLING_OPTIONS,
    TEMPLATE_OPTIONS,
    GenerationOptions,
)
from seqmill.decode.text import LINE_BREAKS, one_line
from seqmill.inference.loading import check_loading_options, load_model
from seqmill.recipe.pairs import PairDataSection
from seqmill.recipe.parse import suggestion
from seqmill.utils.errors import InputError
from seqmill.utils.escaping import shown
from seqmill.utils.files import fingerprint
from seqmill.utils.hardware import Hardware

# A line gets one translation. With several, its text would count as a common one, which matches
# no validation example.
_SEARCH_OPTIONS = (
    *("beam", "length_penalty", "unknown_penalty", "no_repeat", "mbr", "passes", "batch_size"),
    *(*SAMPLING_OPTIONS, *LENGTH_OPTIONS, *TEMPLATE_OPTIONS, "split", "remove_marks"),
)
_LOADING_OPTIONS = {"precision": "fp32", "engine": "seqmill"}  # The defaults are `generate`'s.
# A CPU's own choice would follow its threads, and so the number of processes that share them.
_CPU_BATCH_SIZE = 64
FAILED = "that the teacher could not translate"  # Such a translation's text is the reason.
_FAULTS = {"error": FAILED, "length": "whose translation reached the length limit"}
_EMPTY = "whose translation is empty"


class Teacher:
    """The models that one corpus's `translate_with` names, whose weights are not yet loaded."""

    def __init__(self, key: str, locations: Sequence[str], search: Mapping[str, str]) -> None:
        """Open the models of the corpus listed at `key`, and check the options in `search`."""
        self.key = key
        self.name = ",".join(locations)
        known = (*_SEARCH_OPTIONS, *_LOADING_OPTIONS)
        if unknown := min(search.keys() - known, default=None):
            hint = suggestion(unknown, known) or f"; the options are {', '.join(sorted(known))}"
            raise InputError(f"unknown key {key}.search.{shown(unknown)}{hint}")
        self._loading: dict[str, Any] = {x: search.get(x, y) for x, y in _LOADING_OPTIONS.items()}
        check_loading_options(**self._loading, prefix=f"{key}.search.")
        self.options = GenerationOptions.checked(
            {name: value for name, value in search.items() if name in _SEARCH_OPTIONS},
            lambda name: f"{key}.search.{name}",
            from_text=True,
        )
        with self.naming_errors():
            self.folders = list(map(_open_translator, locations))
        self.identities, self.records = zip(*(identify(x.path) for x in self.folders), strict=True)
        self.model_digest = self._hash_models()
        self.search_digest = fingerprint(self.options.model_dump(exclude_unset=True), self._loading)

    def load(self, hardware: Hardware) -> "Translator":
        """Put the models on this process's device."""
        with self.naming_errors():
            paths = [folder.path for folder in self.folders]
            predictor = load_model(paths, str(hardware.device), **self._loading).predictor
            if self._hash_models() != self.model_digest:
                raise InputError(f"{self.name} changed while it was being read; let its run end")
            options = self.options
            if hardware.device.type == "cpu" and not options.is_given("batch_size"):
                options = options.model_copy(update={"batch_size": _CPU_BATCH_SIZE})
        return Translator(self, predictor, options)

    @contextmanager
    def naming_errors(self) -> Iterator[None]:
        """Begin any `InputError` inside this context with the key that names the teacher."""
        try:
            yield
        except InputError as error:
            raise InputError(f"{self.key}.translate_with: {error}") from error

    def _hash_models(self) -> str:
        """Return a hash of all in the models' files that decides their outputs, and of no path."""
        return fingerprint(
            [
                (
                    digest_of(folder.path),
                    folder.lora and folder.lora.model_dump(exclude={"base": {"path"}}),
                    folder.task.settings,
                    folder.task.tokenizer.fingerprint,
                )
                for folder in self.folders
            ]
        )


@dataclass(frozen=True)
class Translator:
    """A teacher whose weights are on the device."""

    teacher: Teacher
    predictor: Predictor
    options: GenerationOptions

    def translate(self, texts: Sequence[str]) -> list[Translation]:
        """Return what `seqmill generate` writes for each text, or the fault of that."""
        prompts = [Prompt(number, text) for number, text in enumerate(texts, 1)]
        with self.teacher.naming_errors():
            results = self.predictor.generate(prompts, self.options)
        return list(map(_as_translation, texts, results))


def _open_translator(location: str) -> ModelFolder:
    """Open a model, and raise unless it is of a task that maps one text to another."""
    folder = ModelFolder.open(location)
    if not isinstance(folder.task.recipe_type().data, PairDataSection):
        raise InputError(
            f"{location} does not translate; name an encoder-decoder, such as a model of "
            "task=seq2seq"
        )
    return folder


def _as_translation(source: str, result: Result[Hypothesis]) -> Translation:
    """Return a text's best output. One that was cut off, or is an error's message, has a fault."""
    text = result.error or best_text(result.outputs)
    fault = _FAULTS.get(result.finish_reason, "" if text.strip() else _EMPTY)
    return Translation(text if LINE_BREAKS.search(source) else one_line(text), fault)

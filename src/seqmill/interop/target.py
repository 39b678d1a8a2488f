"""What an export needs to know of the library that it writes for."""

from abc import ABC, abstractmethod
from collections import Counter
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from seqmill.core.results import Prompt
from seqmill.data.tokenizers.base import Tokenizer
from seqmill.decode.options import GenerationOptions
from seqmill.utils.errors import TrainingError
from seqmill.utils.hardware import Hardware

_OUTPUT_TOKENS = 32
EXACT_LIMIT = 2e-3  # In nats, for any one token.


class Exporter(ABC):
    """Raises a ValueError, when made, if the library cannot express the model.

    After `reload`, answers come from the written files alone.
    """

    library: ClassVar[str]
    exact: bool = True  # False if the weights are rounded.

    def __init__(self, task: Any, model: Any) -> None:
        self.task, self.model = task, model
        self.config = task.config
        self.tokenizer: Tokenizer = task.tokenizer

    @abstractmethod
    def write(self, folder: Path) -> None: ...

    @abstractmethod
    def usage(self) -> str:
        """Python for the model card. It sets `output` from `text`, with the files in `folder`."""

    @abstractmethod
    def reload(self, folder: Path) -> None: ...

    @abstractmethod
    def compare(self, texts: list[str], bound: float) -> str:
        """Say how closely the library follows us on these lines, or raise if it does not."""

    def disagreement(self, problem: str, text: str | None = None) -> TrainingError:
        where = "" if text is None else f" on {text!r}"
        return TrainingError(f"{self.library} disagrees{where}: {problem}; nothing is kept")


class GeneratorExporter(Exporter):
    """The export of a model that writes text. Ids are ours, and have no end marker."""

    def __init__(self, task: Any, model: Any) -> None:
        super().__init__(task, model)
        options = GenerationOptions(
            beam=1, max_length=max(1, min(_OUTPUT_TOKENS, task.length // 2 - 2))
        )
        self.generator = task.generator([model], options, Hardware.choose("cpu"))

    @abstractmethod
    def log_probs(self, text: str, target: list[int]) -> list[float]:
        """Of each token of the target, and of its end marker."""

    @abstractmethod
    def greedy(self, text: str, limit: int) -> list[int]: ...

    def check_tokenizer(self, text: str, source: list[int], target: list[int]) -> str | None:
        """What is wrong with the library's own tokenizer on this pair, if it has one."""

    def compare(self, texts: list[str], bound: float) -> str:
        generator, errors, same = self.generator, list[float](), 0
        sources = generator.encode([Prompt(*item) for item in enumerate(texts, 1)])
        for text, source, (ours,) in zip(texts, sources, generator.find(sources), strict=True):
            if problem := self.check_tokenizer(text, source, ours.tokens):
                raise self.disagreement(problem, text)
            found = self.log_probs(text, ours.tokens)[: len(ours.log_probs)]
            errors += np.abs(np.subtract(found, ours.log_probs)).tolist()
            theirs = self.greedy(text, generator.options.max_length)
            same += theirs == ours.tokens
            if self.exact and theirs != ours.tokens:
                pairs = zip([*theirs, -1], [*ours.tokens, -2], strict=False)
                fork = next(place for place, (a, b) in enumerate(pairs) if a != b)
                rival = float(generator.force([source], [theirs])[0][fork, 0])
                if not abs(ours.log_probs[fork] - rival) <= EXACT_LIMIT:
                    raise self.disagreement(
                        "its greedy output differs, and not at a near-tie", text
                    )
        error = np.max(errors) if self.exact else np.mean(errors)
        gap = f"log-probabilities differ by {error:.1e} {'at most' if self.exact else 'on average'}"
        if not error <= bound:
            raise self.disagreement(gap)
        return f"{gap}, and {same} of the greedy outputs are the same"


def vocabulary(tokenizer: Tokenizer) -> list[str]:
    """The pieces by id. One that a later id has taken over is renamed, to keep them distinct."""
    pieces = tokenizer.pieces(range(tokenizer.size))
    left = Counter(pieces)
    for index, piece in enumerate(pieces):
        left[piece] -= 1
        if left[piece]:
            later = index in tokenizer.special_ids or index == tokenizer.unk
            place = pieces.index(piece, index + 1) if later else index
            pieces[place] = f"<unused{place}>"
    return pieces

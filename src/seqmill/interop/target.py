"""What an export needs to know of the library that it writes for."""

from abc import ABC, abstractmethod
from collections import Counter
from pathlib import Path
from typing import ClassVar

from seqmill.data.tokenizer import Tokenizer
from seqmill.models.transformer import Transformer
from seqmill.tasks.seq2seq.task import Seq2Seq


class Target(ABC):
    """Raises a ValueError, when made, if the library cannot express the model.

    Ids are ours, and have no end marker. After `reload`, answers come from the written files alone.
    """

    library: ClassVar[str]
    exact: bool = True  # False if the weights are rounded.

    def __init__(self, task: Seq2Seq, model: Transformer) -> None:
        self.task, self.model = task, model
        self.config, self.tokenizer = task.config, task.tokenizer

    @abstractmethod
    def write(self, folder: Path) -> None: ...

    @abstractmethod
    def usage(self) -> str:
        """Python for the model card. It sets `output` from `text`, with the files in `folder`."""

    @abstractmethod
    def reload(self, folder: Path) -> None: ...

    @abstractmethod
    def log_probs(self, text: str, target: list[int]) -> list[float]:
        """Of each token of the target, and of its end marker."""

    @abstractmethod
    def greedy(self, text: str, limit: int) -> list[int]: ...

    def check_tokenizer(self, text: str, target: list[int]) -> str | None:  # noqa: B027
        """What is wrong with the library's own tokenizer on this pair, if it has one."""


def vocabulary(tokenizer: Tokenizer) -> list[str]:
    """The pieces by id. One that a later id has taken over is renamed, to keep them distinct."""
    pieces = tokenizer.pieces(range(tokenizer.size))
    left = Counter(pieces)
    for index, piece in enumerate(pieces):
        left[piece] -= 1
        if left[piece]:
            later = index in tokenizer.control or index == tokenizer.unk
            place = pieces.index(piece, index + 1) if later else index
            pieces[place] = f"<unused{place}>"
    return pieces

"""The `data.*` keys of the tasks that learn from documents."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal

from seqmill.data.corpus import expand, reading_of
from seqmill.data.documents import Documents, Texts
from seqmill.data.tables.columns import Columns, Reading
from seqmill.data.tokenizers.base import Tokenizer
from seqmill.recipe.data import CorpusSection
from seqmill.recipe.section import Name, Section, setting
from seqmill.tasks.common.transformer import describe_vocabulary
from seqmill.utils.errors import InputError
from seqmill.utils.messages import counted


class TextColumnSection(Section):
    text: Name = setting("text", "In a table, the field or column of the documents.", free=True)


class TextDataSection(CorpusSection):
    columns: TextColumnSection = TextColumnSection()

    def text_files(self, split: str) -> list[tuple[Path, ...]]:
        """As the parts of a corpus."""
        files = getattr(self, split)
        if files.source is not None or files.target is not None:
            raise InputError(f"this task has no pairs; name its documents as data.{split}=FILE")
        return [(path,) for path in expand(f"data.{split}", files.path)]

    def described(self, split: str) -> tuple[str, list[tuple[Path, ...]], Columns, Reading]:
        """The first fields of any `Corpus`."""
        return f"data.{split}", self.text_files(split), self.columns.model_dump(), reading_of(self)


class DocumentDataSection(TextDataSection):
    document: Literal["block", "line"] = setting(
        "block", "In running text, a document is the lines between blank ones, or each line."
    )

    def documents(self, split: str) -> Documents:
        return Documents(*self.described(split), self.document == "line", sentences=False)

    def sentences(self, split: str) -> Documents:
        return Documents(*self.described(split), self.document == "line", sentences=True)


def synthetic_text(
    lengths: Sequence[int], lines: Callable[[int], str], markers: int = 0
) -> dict[str, Any]:
    """`Task.synthetic`, for sequences that have so many markers."""
    if len(lengths) > 1:
        raise InputError("--synthetic: this task has no pairs, so give one length")
    return {"data.train": lines(lengths[0] - markers), "data.max_length": lengths[0]}


def describe_texts(texts: Texts, sequences: int, max_length: int, tokenizer: Tokenizer) -> str:
    return (
        f"Data: {counted(len(texts.documents) - 1, 'document')}, as "
        f"{counted(sequences, 'sequence')} of up to {max_length:,}; "
        f"{counted(len(texts.tokens), 'token')}{describe_vocabulary(texts.store, tokenizer)}"
    )

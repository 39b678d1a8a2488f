"""The `data.*` keys of the tasks that learn from documents."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal

from seqmill.data.corpus import expand
from seqmill.data.documents import Documents, Texts
from seqmill.data.tokenizer import Tokenizer
from seqmill.errors import InputError
from seqmill.messages import counted
from seqmill.recipe.schema import DataSection
from seqmill.recipe.section import Name, Section, setting
from seqmill.tasks.transformer import describe_vocabulary


class TextColumnSection(Section):
    text: Name = setting("text", "In a table, the field or column of the documents.", free=True)


class TextDataSection(DataSection):
    columns: TextColumnSection = TextColumnSection()

    def pattern(self, split: str) -> str:
        files = getattr(self, split)
        if files.source is not None or files.target is not None:
            raise InputError(f"this task has no pairs; name its documents as data.{split}=FILE")
        return files.path

    def text_files(self, split: str) -> list[tuple[Path, ...]]:
        """As the parts of a corpus."""
        paths = expand(f"data.{split}", self.pattern(split))
        if tables := [path for path in paths if ".csv" in path.suffixes]:
            raise InputError(f"data.{split}: {tables[0]} is CSV; save it as TSV or JSON Lines")
        return [(path,) for path in paths]


class DocumentDataSection(TextDataSection):
    document: Literal["block", "line"] = setting(
        "block", "In running text, a document is the lines between blank ones, or each line."
    )

    def corpus(self, split: str, sentences: bool) -> Documents:
        parts, columns = self.text_files(split), self.columns.model_dump()
        one_a_line = self.document == "line"
        return Documents(f"data.{split}", parts, columns, self.encoding, one_a_line, sentences)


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

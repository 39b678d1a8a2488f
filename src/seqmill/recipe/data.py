"""The `data.*` keys that tasks share."""

from typing import Annotated, Any, ClassVar, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    model_validator,
)

from seqmill.recipe.section import Length, Name, Section, setting
from seqmill.utils.errors import InputError
from seqmill.utils.text import check_encoding


def _one_character(value: Any) -> str:
    value = {"tab": "\t", "\\t": "\t"}.get(str(value).lower(), str(value))
    if len(value) != 1 or value in '"\r\n\0':
        raise ValueError("should be one character, or tab")
    return value


def _word(name: str) -> str:
    if not all(letter.isalnum() or letter in "-_" for letter in name):
        raise ValueError("should be of letters, digits, - and _")
    return name


Encoding = Annotated[Name, AfterValidator(check_encoding)]
Delimiter = Annotated[str, BeforeValidator(_one_character)]


class OneCorpus(Section):
    """On resuming, its content is compared and not its names."""

    path: Name | None = setting(None, "A file or a glob.", free=True)
    source: Name | None = setting(
        None, "For pairs, instead: files with one source a line.", free=True
    )
    target: Name | None = setting(None, "The targets, line for line.", free=True)

    @property
    def given(self) -> bool:
        return self.path is not None or self.source is not None or self.target is not None


class Member(OneCorpus):
    """One of a list of corpora. What it leaves out, it takes from `data`."""

    name: Annotated[Name, AfterValidator(_word)] | None = setting(
        None, "In metrics and statistics. Default: its number.", free=True
    )
    weight: PositiveFloat | None = setting(None, "Its share of the examples, beside the others'.")
    source_tag: Name | None = setting(None, "Its `data.source_tag`.")
    target_tag: Name | None = setting(None, "Its `data.target_tag`.")
    columns: dict[str, Name] | None = setting(None, "Its `data.columns`.", free=True)
    encoding: Encoding | None = setting(None, "Its `data.encoding`.", free=True)
    delimiter: Delimiter | None = setting(None, "Its `data.delimiter`.", free=True)
    quoted: bool | None = setting(None, "Its `data.quoted`.", free=True)
    queries: Name | None = setting(None, "For `rerank`: its `data.queries`.", free=True)
    docs: Name | None = setting(None, "For `rerank`: its `data.docs`.", free=True)
    qrels: Name | None = setting(None, "For `rerank`: its `data.qrels`.", free=True)


class Files(OneCorpus):
    corpora: Annotated[list[Member], Field(min_length=1)] | None = setting(
        None, "Instead, [a list of corpora](#lists-of-corpora).", free=True
    )

    @property
    def given(self) -> bool:
        return super().given or self.corpora is not None


class DataSection(Section):
    train: Files = Files()
    valid: Files = Files()
    encoding: Encoding = setting("utf-8", "Encoding of files without a byte-order mark.", free=True)
    max_length: Length | None = setting(
        None, "Most tokens in a sequence, markers included. Default: the task's."
    )
    cache: Name | None = setting(
        None, "Folder for tokenised data, which runs can share. Default: `OUT/cache`.", free=True
    )

    def check_given(self) -> None:
        """Refuse a run that lacks what it needs to train on."""
        if not self.train.given:
            raise InputError(
                "data.train is missing; name a file, or set data.train.source and data.train.target"
            )

    def validation_sets(self) -> dict[str, Self]:
        """For each, the keys that describe it alone. An only one has the name ""."""
        return {"": self} if self.valid.given else {}

    def unvalidated(self) -> dict[str, Any]:
        """The settings that leave a run without validation."""
        return {"data.valid": None, "valid.patience": None}

    def shares(self, examples: list[int]) -> list[float] | None:
        """Of an epoch, for corpora of these sizes; None if each is simply read once."""
        return None


class MixtureSection(DataSection):
    """For tasks that take lists of corpora."""

    temperature: PositiveFloat | None = setting(
        None, "Draw from several corpora by their sizes to the power of 1 over this."
    )

    instead_of_path: ClassVar[tuple[str, ...]] = ("source", "target")  # Keys of a `Member`.

    @model_validator(mode="after")
    def _lists_are_whole(self) -> Self:
        for split, files in (("train", self.train), ("valid", self.valid)):
            if files.corpora:
                _check_list(f"data.{split}", files, files.corpora, self.instead_of_path)
        if any(member.weight for member in self.valid.corpora or ()):
            raise ValueError("data.valid has no weights; its sets count alike")
        if self.temperature and any(member.weight for member in self.train.corpora or ()):
            raise ValueError("give data.temperature or weights, not both")
        return self

    def members(self, split: str) -> dict[str, Self]:
        """Each corpus of a split by name, with the keys that describe it alone."""
        if not (corpora := getattr(self, split).corpora):
            return {"": self}
        views, known = {}, self.flat()
        for number, member in enumerate(corpora, 1):
            own = member.model_dump(exclude={"name", "weight"}, exclude_none=True)
            files = {f"{split}.{key}": own.pop(key, None) for key in Files.model_fields}
            own |= {f"columns.{key}": name for key, name in own.pop("columns", {}).items()}
            for key in own.keys() - known.keys():
                raise InputError(f"data.{split}.{number}.{key} is no key of this task")
            views[member.name or str(number)] = self.changed(own | files)
        return views

    def shares(self, examples: list[int]) -> list[float] | None:
        weights = [member.weight for member in self.train.corpora or () if member.weight]
        if self.temperature:
            weights = [(count / max(examples)) ** (1 / self.temperature) for count in examples]
        return [weight / sum(weights) for weight in weights] if weights[1:] else None


class CorpusSection(MixtureSection):
    """For tasks that read through `data.gathering`."""

    delimiter: Delimiter | None = setting(
        None, "Between a table's cells, as `;` or `tab`. Default: found from the file.", free=True
    )
    quoted: bool | None = setting(
        None, 'Whether `"` encloses cells. Default: in CSV, and not in TSV.', free=True
    )
    deduplicate: bool = setting(False, "Leave out what a training corpus repeats exactly.")
    hold_out: NonNegativeInt = setting(
        1000, "Without `data.valid`, the most examples of a corpus to validate on; 0 is none."
    )

    def validation_sets(self) -> dict[str, Self]:
        if self.valid.given:
            return self.members("valid")
        return self.members("train") if self.hold_out and self.train.given else {}

    def unvalidated(self) -> dict[str, Any]:
        return super().unvalidated() | {"data.hold_out": 0}


def _check_list(key: str, files: Files, corpora: list[Member], instead: tuple[str, ...]) -> None:
    if files.path or files.source or files.target:
        raise ValueError(f"give {key} as one corpus or as a list, not both")
    names = [member.name or str(number) for number, member in enumerate(corpora, 1)]
    for number, member in enumerate(corpora, 1):
        if not member.given and not any(getattr(member, own) for own in instead):
            raise ValueError(f"{key}.{number} needs a path, or {' and '.join(instead)}")
        if names.count(names[number - 1]) > 1:
            raise ValueError(f"{key} has two corpora called {names[number - 1]}")
        if member.weight is None and any(other.weight for other in corpora):
            raise ValueError(f"{key}.{number}.weight is missing, since another corpus has one")

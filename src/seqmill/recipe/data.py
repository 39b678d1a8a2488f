"""The `data.*` keys that tasks share."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    model_validator,
)

from seqmill.recipe.section import Length, Name, Names, Section, Text, setting
from seqmill.utils import limits
from seqmill.utils.errors import InputError
from seqmill.utils.numbers import (
    CountOrZero,
    Magnitude,
)
from seqmill.utils.text import check_encoding


def parse_delimiter(value: object) -> str:
    """Return the one character that a delimiter setting names, where `tab` is a tab."""
    delimiter = "\t" if str(value).lower() in ("tab", "\\t") else str(value)
    if len(delimiter) != 1 or delimiter in '"\r\n\0':
        raise ValueError("should be one character, or tab")
    return delimiter


def _check_corpus_name(name: str) -> str:
    """Return a corpus's name if it is safe in the names of files and metrics, and else raise."""
    if not all(letter.isalnum() or letter in "-_" for letter in name):
        raise ValueError("should be of letters, digits, - and _")
    return name


def _flag_as_text(value: object) -> object:
    """Return `True` or `False` as a command line would give it, and any other value as it is."""
    return str(value).lower() if isinstance(value, bool) else value


OptionValue = Annotated[Text, BeforeValidator(_flag_as_text)]
Encoding = Annotated[Name, AfterValidator(check_encoding)]
Delimiter = Annotated[str, BeforeValidator(parse_delimiter)]
Format = Literal["text", "csv", "tsv", "json", "parquet", "xlsx", "tmx"]
GIVEN_TABLE = ".from-python.jsonl"  # This ends the name of a table that was given as `data=`.
TEACHER_KEYS = ("translate_with", "search", "tag")


class CorpusPaths(Section):
    """The files of one corpus. On resuming, their content is compared and not their names."""

    path: Name | None = setting(None, "The corpus's file, or a glob of its files.", free=True)
    source: Name | None = setting(
        None,
        "For a parallel corpus, instead of `path`: the files with one source text a line.",
        free=True,
    )
    target: Name | None = setting(
        None, "The files with the target texts, line for line with `source`.", free=True
    )

    @property
    def given(self) -> bool:
        """Whether any file is named."""
        return self.path is not None or self.source is not None or self.target is not None


class ListedCorpus(CorpusPaths):
    """One corpus in a list of corpora, which takes the keys that it leaves out from `data`."""

    name: Annotated[Name, AfterValidator(_check_corpus_name)] | None = setting(
        None, "The corpus's name in metrics and statistics. Default: its number.", free=True
    )
    weight: Magnitude | None = setting(
        None, "The corpus's share of the training examples, relative to the others' weights."
    )
    source_tag: Name | None = setting(None, "The `data.source_tag` of this corpus alone.")
    target_tag: Name | None = setting(None, "The `data.target_tag` of this corpus alone.")
    columns: dict[str, Name] | None = setting(
        None, "The `data.columns` of this corpus alone.", free=True
    )
    encoding: Encoding | None = setting(
        None, "The `data.encoding` of this corpus alone.", free=True
    )
    format: Format | None = setting(None, "The `data.format` of this corpus alone.", free=True)
    delimiter: Delimiter | None = setting(
        None, "The `data.delimiter` of this corpus alone.", free=True
    )
    quoted: bool | None = setting(None, "The `data.quoted` of this corpus alone.", free=True)
    queries: Name | None = setting(
        None, "For `rerank` and `embed`, the `data.queries` of this corpus alone.", free=True
    )
    docs: Name | None = setting(
        None, "For `rerank` and `embed`, the `data.docs` of this corpus alone.", free=True
    )
    qrels: Name | None = setting(
        None, "For `rerank` and `embed`, the `data.qrels` of this corpus alone.", free=True
    )
    translate_with: Annotated[Names, Field(min_length=1)] | None = setting(
        None,
        "For a training corpus of only sources or only targets, the [model that writes the other "
        "side](teachers.md), or several for an ensemble. On resuming, its content is compared.",
        free=True,
    )
    search: dict[str, OptionValue] | None = setting(
        None, "The options of `generate` for `translate_with`, such as `search.beam`."
    )
    tag: Name | None = setting(
        None, "With `translate_with`, a text such as `<BT>` to put before each of its sources."
    )

    @property
    def sides(self) -> list[str]:
        """The sides, `source` and `target`, that this corpus names as line files or columns."""
        named = (self.columns or {}) if self.path else self.model_dump(exclude_none=True)
        return [side for side in ("source", "target") if side in named]


class SplitFiles(CorpusPaths):
    """The keys of `data.train` or `data.valid`, which name one corpus or a list of corpora."""

    encoding: Encoding | None = setting(None, "The `data.encoding` of this split alone.", free=True)
    corpora: (
        Annotated[list[ListedCorpus], Field(min_length=1, max_length=limits.CORPORA)] | None
    ) = setting(
        None, "The split as [a list of corpora](#lists-of-corpora), instead of `path`.", free=True
    )

    @property
    def given(self) -> bool:
        """Whether any file, or a list of corpora, is named."""
        return super().given or self.corpora is not None


class ChatColumnSection(Section):
    """The `data.columns.*` keys that find conversations in a table."""

    prompt: Name | None = setting(
        None, "The table's column of the user's prompts. Default: `prompt`.", free=True
    )
    response: Name | None = setting(
        None,
        "The table's column of the responses to learn. Default: `response` or `completion`.",
        free=True,
    )
    messages: Name | None = setting(
        None,
        "The table's column of whole conversations, each a list of messages. Default: `messages` "
        "or `conversations`.",
        free=True,
    )
    system: Name | None = setting(
        None,
        "The table's column of system messages. Default: `system`, if the table has it.",
        free=True,
    )

    @property
    def named(self) -> dict[str, str]:
        """The names that these keys give, by the last word of each key that is set."""
        return self.model_dump(include=set(ChatColumnSection.model_fields), exclude_none=True)


class DataSection(Section):
    """The `data.*` keys that every task has."""

    train: SplitFiles = SplitFiles()
    valid: SplitFiles = SplitFiles()
    encoding: Encoding = setting(
        "utf-8", "The text encoding of data files that have no byte-order mark.", free=True
    )
    max_length: Length | None = setting(
        None,
        "The most tokens in a sequence, special tokens included. Default: 1024 for seq2seq and "
        "mask_predict, 512 for rerank, classify and tag, 300 for songnet, 256 for embed and "
        "causal_lm (1024 on conversations), 128 for bert and 32 for maskgan. With `model.init` it "
        "is that model's limit, but at most 1024 for a hub model and 512 for rerank and classify; "
        "a sentence-transformers model keeps its own.",
    )
    cache: Name | None = setting(
        None,
        "The folder for tokenised data, which several runs can share. Default: `OUT/cache`.",
        free=True,
    )

    def check_given(self) -> None:
        """Raise if the recipe names nothing to train on."""
        if not self.train.given:
            raise InputError(f"data.train is missing; {self.how_to_give('train')}")

    def how_to_give(self, split: str) -> str:
        """Return the advice for a recipe that lacks `train` or `valid`."""
        return "name a file"

    def validation_sets(self) -> dict[str, Self]:
        """Return the `data.*` keys of each validation set by name, which is "" for an only set."""
        return {"": self} if self.valid.given else {}

    def overrides_without_validation(self) -> dict[str, Any]:
        """Return the overrides that turn a run's validation off."""
        return {"data.valid": None, "valid.patience": None}

    def shares(self, examples: list[int]) -> list[float] | None:
        """Return each training corpus's share of an epoch, given how many examples each has.

        None means that an epoch simply reads every corpus once.
        """
        return None


class MixtureSection(DataSection):
    """The `data.*` keys of tasks that can train on a weighted list of corpora."""

    temperature: Magnitude | None = setting(
        None,
        "The sampling temperature T for several corpora: each is drawn in proportion to its size "
        "to the power of 1/T.",
    )

    # The keys of a `ListedCorpus` that can name its files when it has no `path`.
    instead_of_path: ClassVar[tuple[str, ...]] = ("source", "target")
    takes_teachers: ClassVar[bool] = False  # Whether a training corpus may have `translate_with`.

    @model_validator(mode="after")
    def _check_lists_and_weights(self) -> Self:
        """Raise if a list of corpora is malformed, or has weights where none can apply."""
        for split, files in (("train", self.train), ("valid", self.valid)):
            if files.corpora:
                _check_corpus_list(f"data.{split}", files, files.corpora, self.instead_of_path)
                _check_teachers(split, files.corpora, self.takes_teachers)
        if any(member.weight for member in self.valid.corpora or ()):
            raise ValueError("data.valid has no weights; its sets count alike")
        if self.temperature and any(member.weight for member in self.train.corpora or ()):
            raise ValueError("give data.temperature or weights, not both")
        return self

    def members(self, split: str) -> dict[str, Self]:
        """Return, by name, the `data.*` keys that each corpus of a split would have if alone.

        `split` is `train` or `valid`. A corpus that is not in a list has the name "".
        """
        corpora: list[ListedCorpus] | None = getattr(self, split).corpora
        encoding = getattr(self, split).encoding
        if not corpora:
            return {"": self.changed({"encoding": encoding}) if encoding else self}
        section_keys = self.flat().keys()
        sections = {}
        for number, member in enumerate(corpora, 1):
            overrides = member.model_dump(
                exclude={"name", "weight", *TEACHER_KEYS}, exclude_none=True
            )
            files = {f"{split}.{key}": overrides.pop(key, None) for key in SplitFiles.model_fields}
            overrides["encoding"] = member.encoding or encoding or self.encoding
            columns = overrides.pop("columns", {})
            overrides |= {f"columns.{key}": name for key, name in columns.items()}
            if unknown := overrides.keys() - section_keys:
                raise InputError(f"data.{split}.{number}.{min(unknown)} is no key of this task")
            sections[member.name or str(number)] = self.changed(overrides | files)
        return sections

    def translated(self) -> dict[str, ListedCorpus]:
        """Return, by name, the training corpora of which a teacher writes one side."""
        numbered = enumerate(self.train.corpora or (), 1)
        return {each.name or str(number): each for number, each in numbered if each.translate_with}

    def shares(self, examples: list[int]) -> list[float] | None:
        """Return each corpus's sampling share, from temperature or weights, or else None."""
        weights = [member.weight for member in self.train.corpora or () if member.weight]
        if self.temperature:
            weights = [(count / max(examples)) ** (1 / self.temperature) for count in examples]
        return [weight / sum(weights) for weight in weights] if len(weights) > 1 else None


class CorpusSection(MixtureSection):
    """The `data.*` keys of tasks that read their corpora from text files and tables."""

    format: Format | None = setting(
        None,
        "The format of data files: `text`, `csv`, `tsv`, `json`, `parquet`, `xlsx` or `tmx`. "
        "Default: from the ending of each file's name.",
        free=True,
    )
    delimiter: Delimiter | None = setting(
        None,
        "The character between a table's cells, such as `;` or `tab`. Default: from the file.",
        free=True,
    )
    quoted: bool | None = setting(
        None,
        "Whether `\"` may enclose a table's cells. Default: true for CSV, and false for TSV.",
        free=True,
    )
    strict: bool = setting(
        True,
        "Whether to refuse a data file that could be read in two ways. With false, it is "
        "[read as it stands](data.md#files-that-are-in-doubt).",
    )
    deduplicate: bool = setting(
        False, "Whether to leave out the examples that a training corpus repeats exactly."
    )
    hold_out: CountOrZero = setting(
        1000,
        "The most examples of each training corpus to hold out for validation when there is no "
        "`data.valid`; 0 holds out none.",
    )

    # Whether the first of `data.columns` is what the trained model is to read from other tables.
    has_input_column: ClassVar[bool] = True

    def validation_sets(self) -> dict[str, Self]:
        """Return the validation corpora, or else the training corpora that hold some rows out."""
        if self.valid.given:
            return self.members("valid")
        members = self.members("train") if self.hold_out and self.train.given else {}
        return {name: member for name, member in members.items() if name not in self.translated()}

    def overrides_without_validation(self) -> dict[str, Any]:
        """Return the overrides that remove the validation data and hold nothing out."""
        return super().overrides_without_validation() | {"data.hold_out": 0}


def _check_corpus_list(
    key: str, files: SplitFiles, corpora: list[ListedCorpus], instead_of_path: tuple[str, ...]
) -> None:
    """Raise unless every corpus listed at `key` has files, its own name, and a weight if any do."""
    if files.path or files.source or files.target:
        raise ValueError(f"give {key} as one corpus or as a list, not both")
    names = [member.name or str(number) for number, member in enumerate(corpora, 1)]
    for number, (name, member) in enumerate(zip(names, corpora, strict=True), 1):
        if not member.given and not any(getattr(member, field) for field in instead_of_path):
            raise ValueError(f"{key}.{number} needs a path, or {' and '.join(instead_of_path)}")
        if names.count(name) > 1:
            raise ValueError(f"{key} has two corpora called {name}")
        if member.weight is None and any(other.weight for other in corpora):
            raise ValueError(f"{key}.{number}.weight is missing, since another corpus has one")


def _check_teachers(split: str, corpora: list[ListedCorpus], takes_teachers: bool) -> None:
    """Raise unless each corpus with a teacher lacks just one side, and no other has its keys."""
    for number, member in enumerate(corpora, 1):
        key = f"data.{split}.{number}"
        named = [name for name in TEACHER_KEYS if getattr(member, name)]
        if not named:
            continue
        if not takes_teachers:
            raise ValueError(f"{key}.{named[0]} is no key of this task")
        if split == "valid":
            raise ValueError(f"{key}.{named[0]} is only for training; validation needs real pairs")
        if not member.translate_with:
            raise ValueError(f"{key}.{named[0]} has no effect without {key}.translate_with")
        if member.path and (member.source or member.target):
            raise ValueError(f"give {key} as a path or as line files, not both")
        if len(member.sides) != 1:
            group = f"{key}.columns" if member.path else key
            raise ValueError(
                f"{key}.translate_with writes a missing side, so give only {group}.target, to "
                f"back-translate, or only {group}.source, to distil"
                + (f"; a file of lines goes in {key}.target or {key}.source" if member.path else "")
            )
    if all(member.tag for member in corpora):
        raise ValueError(
            "every corpus has a tag, so the model would need one in every input; take "
            "data.train.N.tag off at least one, such as the real pairs"
        )

"""The recipe keys of `task=rerank`."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, ClassVar, Literal, Self

from pydantic import AfterValidator, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from seqmill.data.corpus import expand
from seqmill.data.retrieval.pools import USUAL_DEPTH, Choice, Library
from seqmill.errors import InputError
from seqmill.models.cedr import HeadName
from seqmill.recipe.data import MixtureSection
from seqmill.recipe.schema import OptimSection, Recipe, ValidSection
from seqmill.recipe.section import Name, Names, Section, setting
from seqmill.tasks.bert.recipe import BertModelSection
from seqmill.tasks.transformer import TransformerRecipe

_CEDR, _PLAIN = "cedr.", ("heads.score.", "inner.classifier.")
_HELD_OUT = 5  # Without `data.train` and `data.valid`, one judged query in this many validates.
_FILES = ("queries", "docs", "qrels")


class RerankDataSection(MixtureSection):
    queries: Name | None = setting(None, "The queries' ids and texts.", free=True)
    docs: Name | None = setting(None, "The documents'.", free=True)
    qrels: Name | None = setting(None, "The judgements.", free=True)
    depth: PositiveInt = setting(USUAL_DEPTH, "Candidates for each query, of a run or of BM25.")
    positives: Literal["candidates", "judged"] = setting(
        "candidates", "Whether relevant documents that are no candidates are drawn too."
    )
    judged_negatives: NonNegativeInt = setting(
        0, "How many of a group's negatives are first sought among those judged not relevant."
    )
    query_length: PositiveInt | None = setting(
        None, "Most tokens of a query. Default: 64, or as in `model.init`."
    )
    doc_length: PositiveInt | None = setting(
        None, "Most tokens of a document, over all its chunks. Default: 4,096."
    )

    def validation_sets(self) -> dict[str, Self]:
        if not self.valid.given:
            return {name: own for name, own in self.members("train").items() if not own.train.given}
        return {
            name: own if own.valid.given else own.changed({"valid.path": own.qrels})
            for name, own in self.members("valid").items()
        }

    def check_given(self) -> None:
        for name, own in [*self.members("train").items(), *self.validation_sets().items()]:
            own._check_files(f" for the corpus {name}" * bool(name))

    def library(self, cache: Path | None, known: Iterable[Library] = ()) -> Library:
        """One of `known` if it has the same files, since that has read them already."""
        self._check_files()
        queries, docs, qrels = (expand(f"data.{x}", getattr(self, x)) for x in _FILES)
        library = Library(queries, docs, qrels, self.encoding, cache)
        return next((own for own in known if own == library), library)

    def training_queries(self, cache: Path) -> dict[str, tuple[Library, Choice]]:
        """Of each corpus. One that names none has the judged queries that do not validate."""
        found: dict[str, tuple[Library, Choice]] = {}
        for name, own in self.members("train").items():
            library = own.library(cache, (known for known, _ in found.values()))
            found[name] = library, own._named("train") or self._not_validating(library)
        return found

    def validation_queries(self, library: Library) -> Choice:
        """For one of the `validation_sets`."""
        return self._named("valid") or _held_out(_judged(library))

    def _check_files(self, whose: str = "") -> None:
        for key in (key for key in _FILES if getattr(self, key) is None):
            raise InputError(
                f"data.{key} is missing{whose}; task=rerank needs queries, docs and qrels"
            )

    def _named(self, split: str) -> list[Path]:
        files = getattr(self, split)
        if files.source or files.target:
            raise InputError(f"this task has no pairs; name a run or a list as data.{split}=FILE")
        return expand(f"data.{split}", files.path) if files.path else []

    def _not_validating(self, library: Library) -> list[str]:
        judged = _judged(library)
        held = set() if self.valid.given else set(_held_out(judged))
        for own in self.validation_sets().values() if self.valid.given else ():
            if (other := own.library(library.cache, [library])).has_queries_of(library):
                held.update(other.names_in(own._named("valid")))
        if not (chosen := [name for name in judged if name not in held]):
            raise InputError("every judged query is for validation; name others as data.train")
        return chosen


def _judged(library: Library) -> list[str]:
    if library.judgements[1:]:
        raise InputError("data.train is missing, and data.qrels may hold test queries; name it")
    return library.judged()


def _held_out(judged: list[str]) -> list[str]:
    return judged[_HELD_OUT - 1 :: _HELD_OUT] or judged[-1:]


class RerankModelSection(BertModelSection):
    head: HeadName | None = setting(None, "Default: `plain`, or that of `model.init`.")
    chunks: Literal["best", "mean"] | None = setting(
        None, "How a long document's chunks make one score. Default: `best`."
    )


class RerankLossSection(Section):
    name: Literal["listwise", "pairwise_softmax", "pairwise_margin"] = setting(
        "listwise", "The loss."
    )
    negatives: PositiveInt | None = setting(
        None, "For each positive. Default: 7 for `listwise`, else 1."
    )
    margin: NonNegativeFloat = setting(1.0, "Of `pairwise_margin`.")


class RerankOptimSection(OptimSection):
    head_lr: PositiveFloat | None = setting(
        None, "The head's peak rate. Default: 0.001 for a new head on a trained encoder, else `lr`."
    )

    def rate_factors(self, parameters: list[str]) -> dict[str, float]:
        """Under a CEDR head the plain one counts as encoder, so as to keep what it knows."""
        head = (_CEDR,) if any(name.startswith(_CEDR) for name in parameters) else _PLAIN
        factor = self.head_lr / self.lr if self.head_lr and self.lr else 1.0
        return {name: factor if name.startswith(head) else 1.0 for name in parameters}


class RerankValidSection(ValidSection):
    metric: Annotated[Name, AfterValidator(str.lower)] = setting(
        "ndcg@20", "Chooses the best model: `map`, `mrr`, `mrr@K`, `ndcg@K`, `p@K` or `recall@K`."
    )
    extra_metrics: Names | None = setting(
        None, "Others to report. Default: `map,mrr,p@10,recall@20`.", free=True
    )
    depth: PositiveInt | None = setting(None, "Candidates for each query. Default: `data.depth`.")
    max_examples: PositiveInt | None = setting(None, "Validate on only this many first queries.")


class RerankRecipe(TransformerRecipe):
    data: RerankDataSection = RerankDataSection()
    model: RerankModelSection = RerankModelSection()
    optim: RerankOptimSection = RerankOptimSection()
    valid: RerankValidSection = RerankValidSection()
    loss: RerankLossSection = RerankLossSection()

    evaluation_keys: ClassVar[tuple[str, ...]] = (
        *Recipe.evaluation_keys,
        *("data.queries", "data.docs", "data.qrels", "data.depth"),
        *("valid.metric", "valid.extra_metrics", "valid.depth"),
    )

"""The recipe keys of `task=rerank`."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import AfterValidator, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from seqmill.data.retrieval.pools import USUAL_DEPTH
from seqmill.models.cedr import HeadName
from seqmill.recipe.data import MixtureSection
from seqmill.recipe.schema import OptimSection, Recipe, ValidSection
from seqmill.recipe.section import Name, Names, Section, setting
from seqmill.tasks.common.transformer import TransformerRecipe
from seqmill.tasks.encoder.bert.recipe import BertModelSection
from seqmill.utils.errors import InputError
from seqmill.utils.messages import concerning

_CEDR, _PLAIN = "cedr.", ("heads.score.", "inner.classifier.")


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

    instead_of_path: ClassVar[tuple[str, ...]] = ("qrels",)

    def validation_sets(self) -> dict[str, Self]:
        """Without `data.valid`, each corpus that names no queries to train on spares some."""
        if not self.valid.given:
            return {name: own for name, own in self.members("train").items() if not own.train.given}
        return {
            name: own if own.valid.given else own.changed({"valid.path": own.qrels})
            for name, own in self.members("valid").items()
        }

    def check_given(self) -> None:
        for name, own in self.members("train").items():
            with concerning("corpus", name):
                own.files()
        for name, own in self.validation_sets().items():
            with concerning("validation set", name or "data.valid"):
                own.files()

    def files(self) -> dict[str, str]:
        """The collection's, by key."""
        files = {f"data.{key}": getattr(self, key) for key in ("queries", "docs", "qrels")}
        for key in (key for key, name in files.items() if name is None):
            raise InputError(f"{key} is missing; task=rerank needs queries, docs and qrels")
        return files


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

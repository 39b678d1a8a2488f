"""`task=rerank`: a cross-encoder, with or without one of CEDR's heads."""

from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar, Literal

from torch import Tensor

from seqmill.core.pooling import Embedded, EmbeddingOptions
from seqmill.core.results import Prompt
from seqmill.core.task import SAMPLES, Sample, Setup
from seqmill.data.corpus import Corpus
from seqmill.data.retrieval.pools import RetrievalDataset
from seqmill.data.retrieval.runs import run_lines
from seqmill.data.sequences import Ids
from seqmill.data.splits import concat_corpora
from seqmill.data.tokenizers.base import Tokenizer
from seqmill.hub.pretrained import ONE_LABEL, Pretrained, scoring_labels
from seqmill.metrics.ranking import USUAL, Measures, check_measures, per_query
from seqmill.models.cedr import HEADS
from seqmill.models.config import TransformerConfig
from seqmill.models.cross_encoder import CrossEncoder
from seqmill.models.hf_model import HfConfig, transformers_config
from seqmill.nn.layered import PipelineLayer
from seqmill.tasks.common.parts import Side, transformer_parts
from seqmill.tasks.common.shape import TransformerSection
from seqmill.tasks.common.transformer import (
    TransformerSettings,
    TransformerTask,
    describe_vocabulary,
)
from seqmill.tasks.encoder.bert.examples import NAMES, SpecialTokens, with_special_tokens
from seqmill.tasks.encoder.bert.predictor import Reader
from seqmill.tasks.encoder.bert.task import Bert
from seqmill.tasks.encoder.rerank.defaults import DOC_LENGTH, MOST_LENGTH, pairing_of, with_defaults
from seqmill.tasks.encoder.rerank.examples import Draws, GroupInputs, Groups, Rankings, report_cuts
from seqmill.tasks.encoder.rerank.losses import ranking_losses
from seqmill.tasks.encoder.rerank.pairs import Pairing
from seqmill.tasks.encoder.rerank.predictor import Scorer
from seqmill.tasks.encoder.rerank.recipe import RerankLossSection, RerankRecipe
from seqmill.tasks.encoder.rerank.splits import Splits
from seqmill.utils.errors import InputError
from seqmill.utils.hardware import Hardware
from seqmill.utils.messages import concerning, log

_SHOWN_TOKENS = 60


class RerankSettings(TransformerSettings):
    pairing: Pairing
    labels: Literal[1, 2] = 1  # With two, the score is their difference.
    scores: bool = True  # False for a hub encoder that has no scoring head yet.
    loss: RerankLossSection = RerankLossSection()


class Rerank(TransformerTask):
    recipe_type, settings_type, kind, default_length = (
        RerankRecipe,
        RerankSettings,
        "scoring",
        MOST_LENGTH,
    )
    metrics: ClassVar[Mapping[str, bool]] = Measures()
    decodes, validates_losses, starts_from = True, False, ("bert",)
    why_whole = "a CEDR head reads every layer"
    stored: RerankSettings
    _splits: Splits | None = None  # While it trains.

    @classmethod
    def setup(cls, recipe: RerankRecipe, cache: Path, origin: Any) -> Setup:
        """`origin` may be a `Bert`."""
        _check_stages(recipe)
        chosen = (splits := Splits(cache)).training(recipe.data)
        libraries = [own.library for own in chosen.values()]
        _measures(recipe)
        tokenizer = cls._tokenizer(recipe, _texts(libraries), cache, origin, NAMES["mask"][:1])
        tokenizer = with_special_tokens(tokenizer)
        old = (
            (origin.stored.pairing, origin.stored.scores)
            if isinstance(origin, Rerank)
            else (None, False)
        )
        width = origin.config.width if origin else None
        recipe = with_defaults(recipe, cls._max_length(recipe, origin), width, *old)
        data, loss, judged = recipe.data, recipe.loss, recipe.data.positives == "judged"
        pairing = pairing_of(recipe, SpecialTokens.of(tokenizer))
        assert loss.negatives is not None
        corpora, tokens = {}, 0
        for name, (library, choice) in chosen.items():
            with concerning("corpus", name):
                pools = library.pools(choice, data.depth, tokenizer, judged)
                report_cuts(pools, pairing)
                own = Draws(pools, pairing, loss.negatives, judged, data.judged_negatives)
                corpora[name], store = own, pools.collection.store
                tokens += (count := len(store.columns[0].tokens))
                log.info(
                    f"Data: {len(own.queries):,} queries to train on, from {library.queries[0]}; "
                    f"{len(store.places):,} documents of {count:,} tokens"
                    + describe_vocabulary(store, tokenizer)
                )
        recipe, settings = cls._settle(recipe, origin, tokenizer, tokens)
        if isinstance(origin, Bert):
            settings["transformer"] = _without_its_head(settings["transformer"])
        labels = origin.stored.labels if isinstance(origin, Rerank) else 1
        task = cls(settings | {"pairing": pairing, "labels": labels, "loss": loss}, tokenizer)
        task._splits = splits
        return Setup(task, recipe, Groups(corpora, pairing, loss.name == "listwise"))

    @classmethod
    def _architecture(cls, model: TransformerSection, tokenizer: Tokenizer) -> dict[str, Any]:
        return Bert._architecture(model, tokenizer)

    @classmethod
    def _hub_settings(cls, pretrained: Pretrained) -> dict[str, Any]:
        length = min(pretrained.config.max_length, MOST_LENGTH)
        pairing = Pairing(
            markers=SpecialTokens.of(pretrained.tokenizer),
            max_length=length,
            query_length=length // 2,
            doc_length=DOC_LENGTH,
            chunks="best",
            head="plain",
        )
        labels = scoring_labels(pretrained.provenance.config)
        return {"pairing": pairing, "labels": labels or 1, "scores": labels > 0}

    def build_model(self) -> Any:
        model, config, pairing = super().build_model(), self.config, self.stored.pairing
        if pairing.head != "plain":
            if isinstance(config, HfConfig):
                layers = transformers_config(config.library).num_hidden_layers
            else:
                assert isinstance(config, TransformerConfig)
                layers = config.encoder_layers
            model.cedr = HEADS[pairing.head](layers + 1, config.width, max(2, pairing.query_length))
        return model

    def _build(self, config: TransformerConfig) -> CrossEncoder:
        hub = self.stored.hub
        return CrossEncoder(
            config, self.stored.labels, bool(hub and hub.config["model_type"] == "distilbert")
        )

    @property
    def length(self) -> int:
        return self.stored.pairing.max_length

    def validation(self, recipe: RerankRecipe) -> Rankings:
        library, choice = (self._splits or Splits(None)).validation(recipe.data)
        depth, pairing = recipe.valid.depth or recipe.data.depth, self.stored.pairing
        pools = library.pools(choice, depth, self.tokenizer)
        report_cuts(pools, pairing)
        rankings = Rankings(pools, pairing, _measures(recipe), recipe.valid.max_examples)
        if not rankings.qrels:
            raise InputError("valid.max_examples leaves no judged query")
        rankings.report_gaps()
        if self._splits:
            log.info(f"Validation: {len(rankings.qrels):,} judged queries")
        return rankings

    def losses(self, model: Any, inputs: GroupInputs) -> dict[str, Tensor]:
        return ranking_losses(
            self.scorer(model).scores(inputs.pairs), inputs.real, self.stored.loss
        )

    def _parts(self, model: CrossEncoder) -> list[PipelineLayer]:
        def head(states: Tensor, inputs: GroupInputs) -> dict[str, Tensor]:
            layout = inputs.pairs.layout
            logits = model.logits_of(states[layout.bounds[:-1]], layout)
            scores = self.scorer(model).plain(logits, inputs.pairs)
            return ranking_losses(scores, inputs.real, self.stored.loss)

        sides: list[Side] = [lambda inputs: (inputs.pairs.tokens, inputs.pairs.layout)]
        plain = self.stored.pairing.head == "plain"
        return transformer_parts(model, sides, head, [model.heads]) if plain else []

    def finalize_metrics(self, means: dict[str, float]) -> dict[str, float]:
        return {name: means[name] for name in ("loss", "accuracy")}

    def predict(
        self, model: Any, examples: Rankings, ids: Ids, recipe: Any, hardware: Hardware
    ) -> list[float]:
        return (
            self.scorer(model).scores(hardware.to_device(examples.batch(ids, None).inputs)).tolist()
        )

    def judge(self, examples: Rankings, outputs: list[float]) -> dict[str, float]:
        rankings = {"": examples.ranking(outputs), "first_stage_": examples.ranking()}
        return {
            label + name: float(per_query(name, ranking, examples.qrels).mean())
            for label, ranking in rankings.items()
            for name in examples.measures
        }

    def reports(self, examples: Rankings, outputs: list[float]) -> dict[str, str]:
        return {"run": "".join(run_lines(examples.ranking(outputs), "seqmill"))}

    def samples(
        self, model: Any, examples: Rankings, outputs: list[float], hardware: Hardware
    ) -> list[Sample]:
        found = []
        for query, document, grade in islice(examples.firsts(outputs), SAMPLES):
            texts = self.tokenizer.decode(query), self.tokenizer.decode(document[:_SHOWN_TOKENS])
            grading = "not judged" if grade is None else str(grade)
            found.append(Sample({"Query": texts[0], "Ranked first": texts[1], "Grade": grading}))
        return found

    def embed(
        self, model: Any, prompts: Sequence[Prompt], pooling: EmbeddingOptions, hardware: Hardware
    ) -> list[Embedded]:
        return Reader([model], self.tokenizer, self.stored.pairing.markers, hardware).embed(
            prompts, pooling
        )

    def scorer(self, model: Any) -> Scorer:
        if not self.stored.scores:
            raise InputError("this model has no scoring head; task=rerank trains one")
        return Scorer(model, self.stored.pairing, self.tokenizer)


def _check_stages(recipe: RerankRecipe) -> None:
    set_aside = recipe.data.validation_sets() and not recipe.data.valid.given
    if set_aside and any(stage.data for stage in recipe.stages or ()):
        raise InputError(
            "a stage has its own data, which could hold the queries that are set aside to "
            "validate on; name those as data.valid"
        )


def _texts(libraries: list[RetrievalDataset]) -> Corpus:
    """To learn a vocabulary from: the documents, once however many corpora share them."""
    distinct = [*{tuple(own.docs): own.texts for own in libraries}.values()]
    return (
        concat_corpora({str(n): own for n, own in enumerate(distinct)})
        if distinct[1:]
        else distinct[0]
    )


def _measures(recipe: RerankRecipe) -> list[str]:
    if not recipe.data.validation_sets():
        return []
    return check_measures(
        [recipe.valid.metric, *(recipe.valid.extra_metrics or USUAL[1:])], "valid.extra_metrics"
    )


def _without_its_head(
    config: TransformerConfig | HfConfig,
) -> TransformerConfig | HfConfig:
    if isinstance(config, TransformerConfig):
        return config.model_copy(update={"output_bias": False, "tie_output": True})
    return config.model_copy(
        update={"kind": "scoring", "tied": {}, "library": config.library | ONE_LABEL}
    )

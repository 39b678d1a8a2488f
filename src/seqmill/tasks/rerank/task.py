"""`task=rerank`: a cross-encoder, with or without one of CEDR's heads."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from torch import Tensor, nn

from seqmill.data.corpus import encode_cells
from seqmill.data.plan import split
from seqmill.data.retrieval.pools import Library
from seqmill.data.retrieval.runs import run_lines
from seqmill.data.sequences import Ids, Sequences
from seqmill.data.tokenizer import Tokenizer
from seqmill.decode.output import Prompt
from seqmill.decode.pooling import Embedded, Pooling
from seqmill.errors import InputError
from seqmill.hardware import Hardware
from seqmill.hub.pretrained import ONE_LABEL, Pretrained, scoring_labels
from seqmill.messages import first_few, log
from seqmill.models.cedr import HEADS
from seqmill.models.config import TransformerConfig
from seqmill.models.cross_encoder import CrossEncoder
from seqmill.models.foreign import ForeignConfig, library_config
from seqmill.recipe.schema import Stage
from seqmill.tasks.base import Part, Setup
from seqmill.tasks.bert.examples import NAMES, Markers, with_markers
from seqmill.tasks.bert.task import Bert
from seqmill.tasks.bert.using import Reader
from seqmill.tasks.generation import FORCED_BATCH_TOKENS
from seqmill.tasks.parts import Side, transformer_parts
from seqmill.tasks.rerank.examples import GroupInputs, Groups, Rankings, report_cuts
from seqmill.tasks.rerank.losses import ranking_losses
from seqmill.tasks.rerank.measures import USUAL, Measures, check_measures, per_query
from seqmill.tasks.rerank.pairs import Pairing, PairInputs
from seqmill.tasks.rerank.recipe import RerankLossSection, RerankRecipe
from seqmill.tasks.shape import TransformerSection
from seqmill.tasks.transformer import TransformerSettings, TransformerTask, describe_vocabulary

_QUERY_LENGTH, _DOC_LENGTH, _MOST_LENGTH = 64, 4096, 512
_RATE_AT_WIDTH_768, _NEW_HEAD_RATE, _EPOCHS = 2e-5, 1e-3, 5


class Stored(TransformerSettings):
    pairing: Pairing
    labels: Literal[1, 2] = 1  # With two, the score is their difference.
    scores: bool = True  # False for a hub encoder that has no scoring head yet.
    loss: RerankLossSection = RerankLossSection()


class Rerank(TransformerTask):
    recipe_type, settings_type, kind, default_length = RerankRecipe, Stored, "scoring", _MOST_LENGTH
    metrics: ClassVar[Mapping[str, bool]] = Measures()
    decodes, validates_losses, starts_from = True, False, ("bert",)
    why_whole = "a CEDR head reads every layer"
    stored: Stored

    @classmethod
    def setup(cls, recipe: RerankRecipe, cache: Path, origin: Any) -> Setup:
        """`origin` may be a `Bert`."""
        library = recipe.data.library(cache)
        _measures(recipe)
        tokenizer = cls._tokenizer(recipe, [library.texts], cache, origin, NAMES["mask"][:1])
        tokenizer = with_markers(tokenizer)
        recipe = cls._with_defaults(recipe, origin)
        data, loss, judged = recipe.data, recipe.loss, recipe.data.positives == "judged"
        pairing = _pairing(recipe, Markers.of(tokenizer))
        pools = library.pools(data.choice("train", library), data.depth, tokenizer, judged)
        report_cuts(pools, pairing)
        assert loss.negatives is not None
        train = Groups(pools, pairing, loss.negatives, loss.name == "listwise", judged)
        store = pools.collection.store
        recipe, settings = cls._settle(recipe, origin, tokenizer, len(store.columns[0].tokens))
        if isinstance(origin, Bert):
            settings["transformer"] = _without_its_head(settings["transformer"])
        labels = origin.stored.labels if isinstance(origin, Rerank) else 1
        task = cls(settings | {"pairing": pairing, "labels": labels, "loss": loss}, tokenizer)
        valid = task._rankings(recipe, library) if data.validates else None
        if both := valid and [name for name in pools.asked if name in valid.qrels]:
            log.warning(f"these queries both train and validate: {first_few(both[:3], len(both))}")
        held = f" and {len(valid.qrels):,} to validate on" if valid else ""
        log.info(
            f"Data: {len(train):,} queries to train on{held}; {len(store.places):,} documents of "
            f"{len(store.columns[0].tokens):,} tokens{describe_vocabulary(store, tokenizer)}"
        )
        return Setup(task, recipe, train, valid)

    @classmethod
    def _with_defaults(cls, recipe: RerankRecipe, origin: Any) -> RerankRecipe:
        length = cls._max_length(recipe, origin)
        length = recipe.data.max_length or min(length, _MOST_LENGTH)
        choices: dict[str, Any] = {"data.max_length": length, "data.doc_length": _DOC_LENGTH}
        half = min(stage.max_length or length for stage in recipe.stages or [Stage()]) // 2
        choices["data.query_length"] = min(_QUERY_LENGTH, half)
        choices |= {"model.head": "plain", "model.chunks": "best"}
        choices["loss.negatives"] = 7 if recipe.loss.name == "listwise" else 1
        new_head = True
        if isinstance(origin, Rerank):
            old = origin.stored.pairing
            new_head = not origin.stored.scores or recipe.model.head not in (None, old.head)
            if old.head != "plain" and new_head:
                raise InputError(
                    f"model.head={recipe.model.head}, but the run starts from {old.head}"
                )
            if old.head == "pacrr" and recipe.data.query_length not in (None, old.query_length):
                raise InputError(f"this pacrr head needs data.query_length={old.query_length}")
            choices |= {"model.head": old.head, "model.chunks": old.chunks}
            choices["data.doc_length"] = old.doc_length
            if old.head == "pacrr":
                choices["data.query_length"] = old.query_length
            elif recipe.model.head != "pacrr":  # That head grows with the length.
                choices["data.query_length"] = min(old.query_length, half)
        if origin is not None:
            choices["optim.name"] = "adamw"
            if recipe.optim.name in (None, "adamw"):
                choices["optim.lr"] = float(f"{_RATE_AT_WIDTH_768 * 768 / origin.config.width:.2g}")
            if new_head:
                choices["optim.head_lr"] = _NEW_HEAD_RATE
        train, valid = recipe.train, recipe.valid
        choices |= {} if train.steps else {"train.epochs": _EPOCHS}
        choices |= {} if train.batch_tokens else {"train.batch_examples": 8}
        choices |= {} if valid.every or valid.at else {"valid.epochs": 1}
        return recipe.filled(choices)

    @classmethod
    def _architecture(cls, model: TransformerSection, tokenizer: Tokenizer) -> dict[str, Any]:
        return Bert._architecture(model, tokenizer)

    @classmethod
    def _hub_settings(cls, pretrained: Pretrained) -> dict[str, Any]:
        length = min(pretrained.config.max_length, _MOST_LENGTH)
        pairing = Pairing(
            markers=Markers.of(pretrained.tokenizer),
            max_length=length,
            query_length=length // 2,
            doc_length=_DOC_LENGTH,
            chunks="best",
            head="plain",
        )
        labels = scoring_labels(pretrained.provenance.config)
        return {"pairing": pairing, "labels": labels or 1, "scores": labels > 0}

    def build_model(self) -> Any:
        model, config, pairing = super().build_model(), self.config, self.stored.pairing
        if pairing.head != "plain":
            if isinstance(config, ForeignConfig):
                layers = library_config(config.library).num_hidden_layers
            else:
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
        self.need_head()
        return self._rankings(recipe, recipe.data.library(None))

    def _rankings(self, recipe: RerankRecipe, library: Library) -> Rankings:
        depth, pairing = recipe.valid.depth or recipe.data.depth, self.stored.pairing
        pools = library.pools(recipe.data.choice("valid", library), depth, self.tokenizer)
        report_cuts(pools, pairing)
        rankings = Rankings(pools, pairing, _measures(recipe), recipe.valid.max_examples)
        if not rankings.qrels:
            raise InputError("valid.max_examples leaves no judged query")
        rankings.report_gaps()
        return rankings

    def losses(self, model: Any, inputs: GroupInputs) -> dict[str, Tensor]:
        return ranking_losses(self.scores(model, inputs.pairs), inputs.real, self.stored.loss)

    def scores(self, model: Any, inputs: PairInputs) -> Tensor:
        """`[pairs]`, in fp32."""
        logits, layers = model.classify(inputs.tokens, inputs.layout, inputs.matches is not None)
        if inputs.matches is None:
            return self._joined(_score(logits), inputs)
        firsts = layers[-1][inputs.layout.bounds[:-1]]
        if self.stored.pairing.chunks == "best":
            return self._joined(_score(logits) + model.cedr(layers, firsts, inputs.matches), inputs)
        added = model.cedr(layers, self._joined(firsts, inputs), inputs.matches)
        return self._joined(_score(logits), inputs) + added

    def _joined(self, values: Tensor, inputs: PairInputs) -> Tensor:
        """From `[chunks, ...]` to `[pairs, ...]`."""
        owners = inputs.owners.view(-1, *[1] * (values.ndim - 1)).expand_as(values)
        how = "amax" if self.stored.pairing.chunks == "best" else "mean"
        joined = values.new_full((inputs.pairs, *values.shape[1:]), -torch.inf)
        return joined.scatter_reduce(0, owners, values, how, include_self=False)

    def _parts(self, model: CrossEncoder) -> list[Part]:
        def head(states: Tensor, inputs: GroupInputs) -> dict[str, Tensor]:
            layout = inputs.pairs.layout
            scores = _score(model.logits_of(states[layout.bounds[:-1]], layout))
            return ranking_losses(self._joined(scores, inputs.pairs), inputs.real, self.stored.loss)

        sides: list[Side] = [lambda inputs: (inputs.pairs.tokens, inputs.pairs.layout)]
        plain = self.stored.pairing.head == "plain"
        return transformer_parts(model, sides, head, [model.heads]) if plain else []

    def summarise(self, means: dict[str, float]) -> dict[str, float]:
        return {name: means[name] for name in ("loss", "accuracy")}

    def predict(
        self, model: Any, examples: Rankings, ids: Ids, recipe: Any, hardware: Hardware
    ) -> list[float]:
        return self.scores(model, hardware.send(examples.batch(ids, None).inputs)).tolist()

    def judge(self, examples: Rankings, outputs: list[float]) -> dict[str, float]:
        rankings = {"": examples.ranking(outputs), "first_stage_": examples.ranking()}
        return {
            label + name: float(per_query(name, ranking, examples.qrels).mean())
            for label, ranking in rankings.items()
            for name in examples.measures
        }

    def reports(self, examples: Rankings, outputs: list[float]) -> dict[str, str]:
        return {"run": "".join(run_lines(examples.ranking(outputs), "seqmill"))}

    def score_all(
        self, model: nn.Module, costs: np.ndarray, inputs: Any, hardware: Hardware
    ) -> list[float]:
        """Of numbered pairs, in batches of like length. `inputs` packs those that it is given."""
        self.need_head()
        scores = np.zeros(len(costs))
        batches = split(np.arange(len(costs)), costs, FORCED_BATCH_TOKENS)[::-1]
        found = hardware.infer_each(
            lambda ids: self.scores(model, hardware.send(inputs(ids))).tolist(), batches
        )
        for ids, own in zip(batches, found, strict=True):
            scores[ids] = own
        return scores.tolist()

    def score_texts(
        self, model: nn.Module, query: str, documents: list[str], hardware: Hardware
    ) -> list[float]:
        texts, pairing = (
            Sequences.of(encode_cells(self.tokenizer, [*documents, query])),
            self.stored.pairing,
        )
        lengths, asked = texts.lengths().astype(np.int64), texts[len(documents)]
        if len(asked) > pairing.query_length or lengths[:-1].max(initial=0) > pairing.doc_length:
            limits = f"{pairing.query_length:,} tokens, and a document to {pairing.doc_length:,}"
            log.warning(f"a text is too long: the query is cut to {limits}")
        costs = pairing.sizes(lengths[-1:], lengths[:-1])[1]
        return self.score_all(
            model, costs, lambda ids: pairing.pack([(asked, texts[n]) for n in ids]), hardware
        )

    def embed(
        self, model: Any, prompts: Sequence[Prompt], pooling: Pooling, hardware: Hardware
    ) -> list[Embedded]:
        return Reader([model], self.tokenizer, self.stored.pairing.markers, hardware).embed(
            prompts, pooling
        )

    def need_head(self) -> None:
        if not self.stored.scores:
            raise InputError("this model has no scoring head; task=rerank trains one")


def _score(logits: Tensor) -> Tensor:
    return logits[:, 0] if logits.shape[1] == 1 else logits[:, 1] - logits[:, 0]


def _measures(recipe: RerankRecipe) -> list[str]:
    if not recipe.data.validates:
        return []
    return check_measures(
        [recipe.valid.metric, *(recipe.valid.report or USUAL[1:])], "valid.report"
    )


def _pairing(recipe: RerankRecipe, markers: Markers) -> Pairing:
    lengths = recipe.data.model_dump(include={"max_length", "query_length", "doc_length"})
    pairing = Pairing(
        markers=markers, **lengths, **recipe.model.model_dump(include={"head", "chunks"})
    )
    if pairing.query_length + markers.between + 2 >= pairing.max_length:
        raise InputError(
            f"data.query_length={pairing.query_length} leaves no room for a document in "
            f"data.max_length={pairing.max_length}"
        )
    return pairing


def _without_its_head(
    config: TransformerConfig | ForeignConfig,
) -> TransformerConfig | ForeignConfig:
    if isinstance(config, TransformerConfig):
        return config.model_copy(update={"output_bias": False, "tie_output": True})
    return config.model_copy(
        update={"kind": "scoring", "tied": {}, "library": config.library | ONE_LABEL}
    )

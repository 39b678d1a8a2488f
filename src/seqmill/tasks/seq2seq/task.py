"""`task=seq2seq`: an encoder-decoder Transformer trained by teacher forcing."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict, NonNegativeInt
from torch import Tensor

from seqmill.data.corpus import Corpus
from seqmill.data.plan import cut
from seqmill.data.sequences import Ids, Sequences
from seqmill.data.store import encode_cells, open_store
from seqmill.data.tokenizer import Tokenizer
from seqmill.data.vocabulary import check_agrees, obtain_tokenizer
from seqmill.decode.beam import beam_search
from seqmill.decode.metrics import text_scores
from seqmill.decode.output import Hypothesis, Search, best_text, one_line
from seqmill.errors import InputError
from seqmill.hardware import Hardware
from seqmill.messages import counted, log
from seqmill.models.transformer import Transformer, TransformerConfig
from seqmill.nn.layout import Layout
from seqmill.nn.loss import projected_cross_entropy
from seqmill.recipe.schema import Files
from seqmill.tasks.base import Part, Setup, Task
from seqmill.tasks.parts import Side, transformer_parts
from seqmill.tasks.seq2seq.pairs import PairInputs, ValidPairs, training_pairs
from seqmill.tasks.seq2seq.recipe import Seq2SeqRecipe

_DEFAULT_MAX_LENGTH = 1024
_SEARCH_BATCH_TOKENS = 8192
_LENGTH_RATIO = 2
_LENGTH_MARGIN = 10


class Stored(BaseModel):
    """The task's part of a model folder's `config.json`."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    transformer: TransformerConfig
    smoothing: float
    # An output has at most `length_ratio` x source tokens + `length_slack` tokens.
    length_ratio: NonNegativeInt
    length_slack: NonNegativeInt


class Seq2Seq(Task):
    recipe_type = Seq2SeqRecipe
    decodes = True
    metrics: ClassVar[Mapping[str, bool]] = {
        "chrf": True,
        "bleu": True,
        "loss": False,
        "nll": False,
        "perplexity": False,
    }

    def __init__(self, settings: dict[str, Any], tokenizer: Tokenizer) -> None:
        super().__init__(settings, tokenizer)
        self.stored = Stored.model_validate(settings)
        self.config = self.stored.transformer
        if tokenizer.size != self.config.vocab_size:
            raise ValueError(
                f"the model has {self.config.vocab_size} pieces and its tokenizer {tokenizer.size}"
            )

    @classmethod
    def setup(cls, recipe: Seq2SeqRecipe, cache: Path, origin: Self | None) -> Setup:
        corpus = _corpus("data.train", recipe.data.train, recipe)
        valid = (
            _corpus("data.valid", recipe.data.valid, recipe) if recipe.data.valid.given else None
        )
        max_length = _max_length(recipe, origin.config if origin else None)
        # Cheap checks first, since tokenising a large corpus takes minutes.
        if origin or recipe.model.width or recipe.model.preset:
            recipe.model.resolved(0, origin.config if origin else None)
        for _ in valid or ():
            pass
        if origin is None:
            tokenizer = obtain_tokenizer(recipe.tokenizer, corpus, cache)
        else:
            tokenizer = origin.tokenizer
            if recipe.model.init is not None:
                check_agrees(recipe.tokenizer, tokenizer)
        store = open_store(corpus, tokenizer, cache)
        train = training_pairs(store, tokenizer.eos, max_length)
        model = recipe.model.resolved(int(train.sizes.sum()), origin.config if origin else None)
        assert model.layers is not None

        # Search may go a little beyond anything that the training pairs needed.
        overshoot = int((train.sizes - _LENGTH_RATIO * train.source_sizes).max()) + _LENGTH_RATIO
        slack = max(0, overshoot) + _LENGTH_MARGIN
        stored = Stored(
            transformer=model.config(
                vocab_size=tokenizer.size,
                max_length=max_length,
                encoder_layers=model.layers,
                decoder_layers=model.layers,
            ),
            smoothing=recipe.loss.smoothing,
            length_ratio=_LENGTH_RATIO,
            length_slack=max(slack, origin.stored.length_slack if origin else 0),
        )
        task = cls(stored.model_dump(), tokenizer)
        if recipe.loss.per == "sentence":
            task.objective = {"sentence_loss": 1.0}

        choices = {"data.max_length": max_length}
        if recipe.tokenizer.path is None and recipe.model.init is None:
            choices["tokenizer.vocab_size"] = tokenizer.size
        recipe = recipe.model_copy(update={"model": model}).filled(choices)
        valid_pairs = task.validation(recipe) if valid else None

        total = sum(len(column.tokens) for column in store.columns)
        unknown = "" if tokenizer.unk is None else f", {store.unknown / total:.3%} of them unknown"
        log.info(
            f"Data: {counted(len(train), 'pair')} of {train.source_sizes.sum():,} source and "
            f"{train.sizes.sum():,} target tokens{unknown}; a vocabulary of {tokenizer.size:,}"
        )
        return Setup(task, recipe, train, valid_pairs)

    def validation(self, recipe: Seq2SeqRecipe) -> ValidPairs:
        corpus = _corpus("data.valid", recipe.data.valid, recipe)
        return ValidPairs(corpus, self.tokenizer, self.config.max_length, recipe.valid.max_examples)

    def build_model(self) -> Transformer:
        return Transformer(self.config)

    def initialise(self, model: Transformer, recipe: Seq2SeqRecipe) -> None:
        model.initialise(recipe.seed, zero_branches=recipe.optim.name == "muon")

    def losses(self, model: Transformer, inputs: PairInputs) -> dict[str, Tensor]:
        memory = model.encode(inputs.source, inputs.source_layout)
        return self._head(
            model, model.decode(inputs.previous, inputs.target_layout, memory), inputs
        )

    def parts(self, model: Transformer) -> list[Part]:
        sides: list[Side] = [
            lambda inputs: (inputs.source, inputs.source_layout),
            lambda inputs: (inputs.previous, inputs.target_layout),
        ]
        return transformer_parts(model, sides, partial(self._head, model), [model.projection])

    def _head(self, model: Transformer, states: Tensor, inputs: PairInputs) -> dict[str, Tensor]:
        loss, nll = projected_cross_entropy(
            states, model.output_weight, inputs.target, self.stored.smoothing
        )
        return {"loss": loss, "nll": nll, "sentence_loss": loss}

    def summarise(self, means: dict[str, float]) -> dict[str, float]:
        nll = means["nll"]
        return {"loss": means["loss"], "nll": nll, "perplexity": math.exp(min(nll, 700))}

    def predict(
        self,
        model: Transformer,
        examples: ValidPairs,
        ids: Ids,
        recipe: Seq2SeqRecipe,
        hardware: Hardware,
    ) -> list[str]:
        sources = [examples.sources[index] for index in ids]
        found = self._search(model, sources, Search(beam=recipe.valid.beam), hardware)
        return [best_text(hypotheses) for hypotheses in found]

    def judge(self, examples: ValidPairs, outputs: list[str]) -> dict[str, float]:
        scores = text_scores(outputs, examples.references)
        return {name: score for name, (score, _) in scores.items()}

    def generate(
        self,
        model: Transformer,
        lines: Sequence[str],
        first_line: int,
        search: Search,
        hardware: Hardware,
    ) -> list[list[Hypothesis]]:
        sources = encode_cells(self.tokenizer, list(lines))
        most = self.config.max_length - 1
        for number, ids in enumerate(sources, first_line):
            if len(ids) > most:
                log.warning(f"line {number} has {len(ids):,} tokens; using the first {most:,}")
        return self._search(model, [ids[:most] for ids in sources], search, hardware)

    def _search(
        self, model: Transformer, sources: list[list[int]], search: Search, hardware: Hardware
    ) -> list[list[Hypothesis]]:
        """Search in batches of like length. An empty source has no hypotheses."""
        sequences, eos = Sequences.of(sources), self.tokenizer.eos
        lengths = sequences.lengths()
        order = np.argsort(lengths, kind="stable")[np.count_nonzero(lengths == 0) :]
        limits = self.stored.length_ratio * lengths + self.stored.length_slack
        limits = limits.clip(1, self.config.max_length - 1)
        results: list[list[Hypothesis]] = [[] for _ in sources]
        bounds = cut(lengths[order], _SEARCH_BATCH_TOKENS, search.batch_size)
        for start, end in pairwise(bounds):
            ids = order[start:end]
            tokens, sizes = sequences.pack(ids, eos)
            memory = model.encode(*hardware.send((torch.from_numpy(tokens), Layout.of(sizes))))
            found = beam_search(
                model.begin(memory),
                limits[ids].tolist(),
                beam=search.beam,
                eos=eos,
                banned=self.tokenizer.control,
                device=hardware.device,
            )
            for index, hypotheses in zip(ids, found, strict=True):
                results[index] = [
                    Hypothesis(one_line(self.tokenizer.decode(item.tokens)), item.score)
                    for item in hypotheses[: search.nbest]
                ]
        return results


def _corpus(key: str, files: Files, recipe: Seq2SeqRecipe) -> Corpus:
    return Corpus.find(key, files, recipe.data.columns.model_dump(), recipe.data.encoding)


def _max_length(recipe: Seq2SeqRecipe, origin: TransformerConfig | None) -> int:
    if origin is None:
        return recipe.data.max_length or _DEFAULT_MAX_LENGTH
    if origin.positions == "learned" and recipe.data.max_length not in (None, origin.max_length):
        raise InputError(
            f"data.max_length={recipe.data.max_length}, but the weights that the run starts from "
            f"have {origin.max_length} learned positions"
        )
    return recipe.data.max_length or origin.max_length

"""`task=causal_lm`: a decoder that predicts each next token of a document or an answer."""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from seqmill.core.examples import Examples
from seqmill.core.task import CorpusStartTask, Phase, Sample, Setup, Sums
from seqmill.data.chat.chat_format import ChatFormat
from seqmill.data.chat.corpus import as_plain_text, messages_of, tokenize_conversations
from seqmill.data.chat.template import ChatTemplate
from seqmill.data.corpus import Corpus
from seqmill.data.documents import TokenizedDocuments
from seqmill.data.splits import training_corpus, validation_corpus
from seqmill.data.store import open_store, tokenize_in_memory
from seqmill.data.tokenizers.base import Tokenizer
from seqmill.data.unusable import LONGEST_SCORED
from seqmill.hub.generation import ending_turns_at
from seqmill.hub.pretrained import Pretrained
from seqmill.metrics.text import perplexity
from seqmill.models.protocols import DecoderModel
from seqmill.nn.batch import PackedBatch
from seqmill.tasks.causal_lm.answers import Answers
from seqmill.tasks.causal_lm.chat_predictor import ChatHabits, ChatPredictor
from seqmill.tasks.causal_lm.reading import (
    data_by_stage,
    find_corpus,
    holds_conversations,
    unused_keys,
)
from seqmill.tasks.causal_lm.recipe import CausalDataSection, CausalLmRecipe
from seqmill.tasks.causal_lm.samples import sample_answers, sample_continuations
from seqmill.tasks.causal_lm.validation import StridedWindows, Windowing, running_text
from seqmill.tasks.causal_lm.windows import Windows
from seqmill.tasks.common.documents import describe_texts
from seqmill.tasks.common.language_model_start import (
    start_as_language_model,
    with_language_model_start,
)
from seqmill.tasks.common.shape import TransformerSection
from seqmill.tasks.common.transformer import (
    HubTransformerTask,
    TransformerSettings,
    describe_vocabulary,
)
from seqmill.utils.hardware import Hardware
from seqmill.utils.messages import log
from seqmill.utils.numbers import (
    TokenId,
)

# These settings are also keys of an export's `config.json`, which transformers ignores.
EXPORTED_HABITS = {"chats": "trained_on_conversations", "expects_system": "expects_system_message"}
_CONVERSATION_LENGTH = 1024  # A new model's default, since a conversation is not cut into windows.
# A recipe with the keys that its data decides, and the model's settings, tokenizer and examples.
_TrainingData = tuple[CausalLmRecipe, dict[str, Any], Tokenizer, Examples]


class CausalLmSettings(TransformerSettings):
    """The settings that a language model's folder stores."""

    start: TokenId  # The token from which a document's first token is predicted.
    starts_prompts: bool = True  # Whether `start` also goes before a prompt. In GPT-2 it does not.
    chats: bool = False  # Whether it was last trained on conversations, and so expects them.
    expects_system: bool = False  # Whether each of those began with a system message.
    chat_template: str | None = None  # The template that it was given, if its tokenizer has none.


class CausalLm(HubTransformerTask, CorpusStartTask):
    """A left-to-right language model, such as GPT-2 or Llama."""

    recipe_type = CausalLmRecipe
    settings_type = CausalLmSettings
    hub_head = "causal"
    default_length = 256
    metrics: Mapping[str, bool] = dict.fromkeys(("loss", "perplexity", "bits_per_byte"), False)
    stored: CausalLmSettings

    @classmethod
    def setup(cls, recipe: CausalLmRecipe, cache: Path, origin: Self | None) -> Setup:
        """Tokenise the training documents or conversations, and configure the model."""
        unused = unused_keys(recipe)
        is_chat = holds_conversations(recipe.data, "train")
        corpus = training_corpus(recipe.data, find_corpus, cache)
        set_up = cls._set_up_conversations if is_chat else cls._set_up_documents
        recipe, settings, tokenizer, train = set_up(recipe, corpus, cache, origin)
        task = cls(cls._inherited(origin, tokenizer) | settings, tokenizer)
        setup = Setup(task._after_training_on(data_by_stage(recipe)[-1]), recipe, train, unused)
        return with_language_model_start(setup) if cls._builds_plain_models() else setup

    def start_from_corpus(
        self, model: Any, recipe: CausalLmRecipe, inputs: Iterable[PackedBatch]
    ) -> None:
        """Give like embeddings to the tokens that have like neighbours in these batches."""
        start_as_language_model(model.embedding.weight, (x.tokens for x in inputs), recipe.seed)

    @classmethod
    def _set_up_documents(
        cls, recipe: CausalLmRecipe, corpus: Corpus, cache: Path, origin: Self | None
    ) -> _TrainingData:
        """Tokenise documents, and cut them into windows."""
        recipe = recipe.filled({"data.document": "block"})
        max_length = cls._resolve_max_length(recipe, origin)
        tokenizer = cls._choose_tokenizer(recipe, corpus, cache, origin)
        texts = TokenizedDocuments(open_store(corpus, tokenizer, cache))
        recipe, settings = cls._resolve_config(recipe, origin, tokenizer, len(texts.tokens))
        start = cls._inherited(origin, tokenizer)["start"]
        train = Windows(texts, start, tokenizer.eos, max_length)
        log.info(describe_texts(texts, len(train), max_length, tokenizer))
        return recipe, settings, tokenizer, train

    @classmethod
    def _set_up_conversations(
        cls, recipe: CausalLmRecipe, corpus: Corpus, cache: Path, origin: Self | None
    ) -> _TrainingData:
        """Write conversations out by the model's chat template, and tokenise them."""
        recipe = recipe.filled({} if origin else {"data.max_length": _CONVERSATION_LENGTH})
        max_length = cls._resolve_max_length(recipe, origin)
        tokenizer = cls._choose_tokenizer(recipe, as_plain_text(corpus), cache, origin)
        chat = ChatFormat(_template_of(cls._inherited(origin, tokenizer), tokenizer), tokenizer)
        tokenized = tokenize_conversations(corpus, chat, cache)
        train = Answers.to_train_on(tokenized, tokenizer, max_length, recipe.data.overlong)
        recipe, settings = cls._resolve_config(recipe, origin, tokenizer, int(train.sizes.sum()))
        log.info(f"Data: {train.describe()}{describe_vocabulary(train.store, tokenizer)}")
        return recipe, settings, tokenizer, train

    @staticmethod
    def _inherited(origin: "CausalLm | None", tokenizer: Tokenizer) -> dict[str, Any]:
        """Return the settings of the model that a run starts from, or a new model's start token."""
        return origin.settings if origin else {"start": tokenizer.eos}

    def _after_training_on(self, data: CausalDataSection) -> Self:
        """Return the task of a model that expects its input in the form of this training data."""
        changes: dict[str, Any] = {"chats": holds_conversations(data, "train")}
        corpora = [find_corpus(member, "train") for member in data.members("train").values()]
        openings = (messages_of(row)[0].role for corpus in corpora for row in corpus)
        changes["expects_system"] = changes["chats"] and all(x == "system" for x in openings)
        if changes["chats"] and not self.has_chat_template:
            changes["chat_template"] = self.chat.template.standalone_source
        if changes["chats"] and self.stored.hub:
            ends = (self.tokenizer.eos, self.chat.end_of_turn)
            changes["hub"] = ending_turns_at(self.stored.hub, *ends)
        return type(self)(self.settings | changes, self.tokenizer)

    @cached_property
    def chat(self) -> ChatFormat:
        """The form of this model's conversations, which is the plain one if it has no template."""
        return ChatFormat(_template_of(self.settings, self.tokenizer), self.tokenizer)

    @property
    def has_chat_template(self) -> bool:
        """Whether the model came with a chat template, or has been trained in the plain one."""
        return bool(self.stored.chat_template or ChatTemplate.of_tokenizer(self.tokenizer))

    def validation(self, recipe: CausalLmRecipe) -> StridedWindows | Answers:
        """Return the validation text in strided windows, and say by which protocol it is scored.

        A hub model knows nothing of our documents, so by default it is scored as its library does.
        """
        max_length = self._validation_length(recipe)
        if holds_conversations(recipe.data, "valid" if recipe.data.valid.given else "train"):
            return self._validation_answers(recipe, max_length)
        if self.stored.hub and recipe.data.valid.given and recipe.data.document is None:
            corpus = validation_corpus(recipe, running_text)
            start = self.stored.start if self.stored.starts_prompts else None
            windowing = Windowing.of_running_text(start, max_length, recipe.valid.overlap)
        else:
            corpus = validation_corpus(recipe, find_corpus)
            windowing = Windowing.of_documents(
                self.stored.start, self.tokenizer.eos, max_length, recipe.valid.overlap
            )
        texts = TokenizedDocuments(tokenize_in_memory(corpus, self.tokenizer))
        windows = StridedWindows(texts, windowing, recipe.valid.max_examples)
        log.info(windows.describe())
        return windows

    def _validation_answers(self, recipe: CausalLmRecipe, max_length: int) -> Answers:
        """Return the validation conversations, which may be longer than those of training."""
        corpus = validation_corpus(recipe, find_corpus)
        tokenized = tokenize_conversations(corpus, self.chat, None, recipe.valid.max_examples)
        is_bounded = self.config.bounded or self.stored.hub
        limit = min(self.max_length, LONGEST_SCORED) if is_bounded else LONGEST_SCORED
        answers = Answers.to_score(tokenized, self.tokenizer, max(max_length, limit))
        log.info(f"Perplexity is of the answers, each with its end of turn: {answers.describe()}")
        return answers

    def losses(self, model: DecoderModel, inputs: PackedBatch) -> Sums:
        """Return the cross-entropy in nats, and in bits for validation to divide by its bytes."""
        loss, nll, _ = model(inputs).losses["targets"]
        return {"loss": loss, "bits_per_byte": nll / math.log(2)}

    def phases(self, recipe: CausalLmRecipe) -> list[Phase]:
        """Return one step, whose batches may be filled up to fixed shapes."""
        return [Phase(self.losses, self.objective, takes_filler=True)]

    def finalize_metrics(self, means: dict[str, float]) -> dict[str, float]:
        """Return the mean loss and its perplexity, followed by the other means."""
        return {"loss": means["loss"], "perplexity": perplexity(means["loss"])} | means

    def samples(
        self,
        model: DecoderModel,
        examples: StridedWindows | Answers,
        outputs: list[Any],
        hardware: Hardware,
    ) -> list[Sample]:
        """Return the model's answers to the first few prompts, or continuations of a few texts."""
        predictor = self.predictor([model], hardware)
        predictor.generation = None  # No setting of a hub model may stop its training.
        if isinstance(examples, Answers):
            return sample_answers(predictor, examples)
        return sample_continuations(predictor, examples, self.max_length)

    def predictor(self, models: Sequence[DecoderModel], hardware: Hardware) -> ChatPredictor:
        """Return a predictor that continues texts and answers conversations, and scores both."""
        stored = self.stored
        predictor = ChatPredictor(
            models, self.tokenizer, hardware, stored.start, stored.starts_prompts, stored.hub
        )
        predictor.habits = ChatHabits(
            lambda: self.chat, self.has_chat_template, stored.chats, stored.expects_system
        )
        predictor.writes = "answers" if self.has_chat_template else "continuations"
        return predictor

    @classmethod
    def _architecture(cls, section: TransformerSection, tokenizer: Tokenizer) -> dict[str, Any]:
        """Return a decoder that has no biases, as Llama, unless it has LayerNorm, as GPT-2."""
        has_biases = section.norm == "layer"
        return {
            "encoder_layers": 0,
            "decoder_layers": section.layers,
            "scale_embedding": section.positions == "sinusoidal",
            **dict.fromkeys(("qkv_bias", "attention_out_bias", "ffn_bias"), has_biases),
        }

    @classmethod
    def _hub_settings(cls, pretrained: Pretrained) -> dict[str, Any]:
        """Choose the start token: the one that the tokenizer puts first, or else BOS or EOS."""
        tokenizer = pretrained.tokenizer
        leading = tokenizer.special_token_template()[0]
        candidates = (leading, pretrained.provenance.special_token_id("bos"), tokenizer.eos)
        start = next(token for token in candidates if token in tokenizer.special_ids)
        config = pretrained.provenance.config
        habits = {name: config.get(key) is True for name, key in EXPORTED_HABITS.items()}
        return {"start": start, "starts_prompts": leading is not None} | habits


def _template_of(settings: Mapping[str, Any], tokenizer: Tokenizer) -> ChatTemplate:
    """Return the template that a model was trained in, or came with, or else the plain one."""
    if source := settings.get("chat_template"):
        return ChatTemplate(source)
    start = settings["start"] if settings.get("starts_prompts", True) else None
    return ChatTemplate.of_tokenizer(tokenizer) or ChatTemplate.plain(tokenizer, start)

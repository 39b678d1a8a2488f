"""The task that a sentence-transformers model is opened as. It is run, and never trained."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from seqmill.core.task import Task
from seqmill.data.tokenizers.base import Tokenizer
from seqmill.models.sentence import SentenceConfig, SentenceModel
from seqmill.tasks.encoder.sentence.predictor import SentencePredictor
from seqmill.utils.errors import InputError
from seqmill.utils.hardware import Hardware

_ONLY_EMBEDS = (
    "a sentence-transformers model only embeds; its encoder may be the model.init of task=bert "
    "or task=rerank"
)


class SentenceEncoder(Task):
    """Embedding lines by the modules that a sentence-transformers folder declares."""

    def __init__(self, settings: dict[str, Any], tokenizer: Tokenizer) -> None:
        super().__init__(settings, tokenizer)
        self.config = SentenceConfig.model_validate(settings)

    @classmethod
    def setup(cls, recipe: Any, cache: Path, origin: Any) -> NoReturn:
        """Raise, since the task has no training data."""
        raise InputError(_ONLY_EMBEDS)

    def validation(self, recipe: Any) -> NoReturn:
        """Raise, since the task has no metric."""
        raise InputError(_ONLY_EMBEDS)

    def losses(self, model: Any, inputs: Any) -> NoReturn:
        """Raise, since the task has no loss."""
        raise InputError(_ONLY_EMBEDS)

    def build_model(self) -> SentenceModel:
        """Build the encoder and the layers that follow its pooling."""
        return SentenceModel(self.config)

    def predictor(self, models: Sequence[Any], hardware: Hardware) -> SentencePredictor:
        """Return a predictor that embeds lines."""
        return SentencePredictor(models, self.tokenizer, hardware, self.config.text)

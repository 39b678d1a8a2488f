"""The contract between a task and the engine."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

from torch import Tensor

from seqmill.core.examples import Examples
from seqmill.core.predictor import Predictor
from seqmill.core.results import Hypothesis, Prompt
from seqmill.data.sequences import Ids
from seqmill.data.tokenizers.base import Tokenizer
from seqmill.decode.options import GenerationOptions
from seqmill.hub.pretrained import Pretrained, open_pretrained
from seqmill.models.hf_model import HeadKind
from seqmill.recipe.schema import Recipe
from seqmill.utils.hardware import Hardware

SAMPLES = 4  # The report shows this many samples of each validation set.
MISTAKES = 20  # It shows this many of the worst mistakes.
WHERE = "Where"  # The heading of a mistake's `file:line`, whose folders the report leaves out.
Sums = dict[str, Tensor]  # Scalar sums over a batch, by name.
Features = dict[str, Tensor]  # Tensors by name. Those of two batches join along their first axis.
# A loss in which the examples of an update depend on each other. It maps the features of them all,
# in any order of micro-batches, to sums. It gives those in parts, which are differentiated one at a
# time and so need memory only for one. It runs outside autocast.
Coupling = Callable[[Features], Iterable[Sums]]


class Attention(NamedTuple):
    """The attention of one output over its source, for the report to draw."""

    source: list[str]
    output: list[str]
    weights: list[list[float]]  # [output tokens, source tokens]


class Sample(NamedTuple):
    """What a model made of one validation example, for the report to show."""

    texts: dict[str, str]  # By heading.
    attention: Attention | None = None


class ErrorAnalysis(NamedTuple):
    """Where a model's labels are wrong on one validation set, for the report to show."""

    # How often each true label was predicted as each label. None is no label, so a missed entity
    # is `(label, None)` and a spurious one `(None, label)`.
    confusion: Mapping[tuple[str | None, str | None], int]
    mistakes: Sequence[dict[str, str]]  # The worst comes first. Each has its texts by heading.


class Recurrence(NamedTuple):
    """The state that truncated BPTT carries from one update to the next, in each stream."""

    width: int  # The number of values in one stream's state. They start at zero.
    # Maps the model, the inputs and the `[examples, width]` states to the sums and the new states.
    losses: Callable[[Any, Any, Tensor], tuple[Sums, Tensor]]


class Phase(NamedTuple):
    """One optimiser step within an update. Each has its own gradient, clipping and optimiser."""

    losses: Callable[[Any, Any], Sums]  # Like `Task.losses`. No two phases return the same sum.
    objective: Mapping[str, float]  # The weight of each sum that this phase minimises.
    module: str = ""  # The name of the submodule that it trains, if not the whole model.
    lr_factor: float = 1.0  # Its learning rate, as a multiple of `optim.lr`.
    # If `losses` does more with the model than call `model(inputs)` once, a sentence that says
    # what. Such a model cannot be sharded or pipelined. The same goes for changing a field of the
    # inputs that a layer before the model's head reads.
    needs_whole_model: str | None = None
    recurrence: Recurrence | None = None  # Replaces `losses` for examples that have `runs`.
    delay: int = 0  # For this many updates at the start of a run, its learning rate is zero.
    # Whether `losses` uses nothing of the model's output but the summed losses, to which the filler
    # of `train.fixed_shapes` adds nothing.
    takes_filler: bool = False
    # With this, `losses` returns a micro-batch's features instead of sums, and may run twice on it.
    coupling: Coupling | None = None


class Setup(NamedTuple):
    """What a task makes of a recipe before training."""

    task: "Task"
    recipe: Recipe  # With the task's own defaults filled in. The engine fills in the rest.
    train: Examples
    # The keys that have no effect on this data or origin, each with the end of the sentence "it has
    # no effect ...". A new run refuses any of them that the user gave.
    unused: Mapping[str, str] = {}
    # Whether the model would learn its data by heart before it learnt the task. The engine's
    # defaults then have a strong weight decay, and enough epochs to learn in spite of it.
    overfits: bool = False


class Evaluator(ABC):
    """Computes the metrics of one validation set that are not sums, such as BLEU or F1."""

    with_losses = True  # Whether validation also sums `Task.losses` over the examples.
    description = ""  # A run prints this as it starts. It may name the scorers' tokenizers.
    # What else than its name and the data decides the value of `valid.metric`, such as a tokenizer
    # other than the usual one. A run that resumes with another chooses its best model afresh.
    metric_variant = ""
    # The scorer's settings for each metric that has any, as `compute_metrics` last computed it.
    signatures: Mapping[str, str] = {}

    @abstractmethod
    def predict(self, predictor: Any, ids: Ids) -> Sequence[Any]:
        """Return one JSON value for each of these examples, by using the task's predictor.

        Processes share the examples, and no value may depend on which are predicted together.
        """

    def predict_all(self, predictor: Any, batches: Iterable[Ids]) -> Mapping[int, Any]:
        """Return the predictions for all of this process's batches, by their examples' numbers.

        If those are too large to keep, return one JSON summary under the number of any of them.
        """
        return {
            index: output
            for ids in batches
            for index, output in zip(ids.tolist(), self.predict(predictor, ids), strict=True)
        }

    @abstractmethod
    def compute_metrics(self, outputs: list[Any]) -> dict[str, float]:
        """Return the metrics by name, from the predictions for all the examples in order."""

    def files(self, outputs: list[Any]) -> dict[str, str]:
        """Return texts for the run to keep in `validation/`, by the ending of each file's name."""
        return {}

    def analyse_errors(self, outputs: list[Any]) -> ErrorAnalysis | None:
        """Return the confusion table and the worst mistakes, if the task predicts labels."""
        return None


class Task(ABC):
    """A kind of model, with its data, losses and metrics.

    An instance holds what a model folder holds, less the weights. It never knows how an update is
    divided into micro-batches or among processes: it returns sums with their counts, and the
    engine divides once.
    """

    recipe_type: ClassVar[type[Recipe]] = Recipe
    starts_from: ClassVar[tuple[str, ...]] = ()  # Other tasks whose models `model.init` may name.
    # The metrics that `valid.metric` may name, and whether higher is better for each. A run keeps
    # the last model of an instance that has none, such as a GAN.
    metrics: Mapping[str, bool] = {"loss": False}
    # The weight of each sum that is minimised. Other sums are only logged.
    objective: Mapping[str, float] = {"loss": 1.0}

    def __init__(self, settings: dict[str, Any], tokenizer: Tokenizer) -> None:
        """Take `settings`, which are plain JSON and enough to build the model again."""
        self.settings = settings
        self.tokenizer = tokenizer

    @classmethod
    @abstractmethod
    def setup(cls, recipe: Any, cache: Path, origin: Any) -> Setup:
        """Read and check the training data, and decide the tokenizer and the model's shape.

        `origin` is the task of the weights that the run starts from, which are a checkpoint's or
        those of `model.init`, or None. Its tokenizer and shape must be kept.
        """

    @abstractmethod
    def validation(self, recipe: Any) -> Examples:
        """Return the examples of `data.valid`, which names one set, up to `valid.max_examples`."""

    @abstractmethod
    def build_model(self) -> Any:
        """Return a new `torch.nn.Module` on the CPU. The engine seeds torch before calling this."""

    def initialise(self, model: Any, recipe: Any) -> None:  # noqa: B027
        """Set the first weights of a model that is trained from scratch."""

    def inherit(self, model: Any, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Set the first weights of a model from the named weights of `model.init`."""
        model.load_state_dict(dict(weights))

    @abstractmethod
    def losses(self, model: Any, inputs: Any) -> Sums:
        """Return scalar sums over a batch. None may depend on which examples share the batch."""

    def phases(self, recipe: Any) -> list[Phase]:
        """Return the optimiser steps of one update. Each sees the weights that the last left."""
        return [Phase(self.losses, self.objective)]

    def finalize_metrics(self, means: dict[str, float]) -> dict[str, float]:
        """Return the figures to log, `loss` among them, from each sum divided by its count."""
        return means

    def evaluator(self, examples: Any, recipe: Any) -> Evaluator | None:
        """Return what scores a validation set by its predictions, or None to use only losses."""
        return None

    def samples(
        self, model: Any, examples: Any, outputs: list[Any], hardware: Hardware
    ) -> list[Sample]:
        """Return a few samples for the report, given the evaluator's predictions, if any."""
        return []

    def predictor(self, models: Sequence[Any], hardware: Hardware) -> Predictor:
        """Return what runs these loaded models as an ensemble. By default it calls `generate`."""
        if type(self).generate is Task.generate:
            return Predictor(models, self.tokenizer, hardware)
        return _GeneratingPredictor(self, models, hardware)

    def generate(
        self,
        models: Sequence[Any],
        prompts: Sequence[Prompt],
        options: GenerationOptions,
        hardware: Hardware,
    ) -> list[list[Hypothesis]]:
        """Return each prompt's outputs, best first, in a task with no `predictor` of its own."""
        raise NotImplementedError


class HubTask(Task):
    """A task that a model in transformers' format can be used as, or fine-tuned as."""

    hub_head: ClassVar[HeadKind]  # The head that this task needs on such a model.

    @classmethod
    @abstractmethod
    def from_hub(cls, pretrained: Pretrained) -> Self:
        """Return the task that runs a pretrained model as it stands."""

    @classmethod
    def open_hub_folder(cls, folder: Path, location: str) -> tuple[Self, Callable[[Any], Any]]:
        """Return the task for a model's files, with what reads the weights of some named shapes."""
        pretrained = open_pretrained(folder, location, cls.hub_head)
        return cls.from_hub(pretrained), pretrained.read_weights


class CorpusStartTask(Task):
    """A task whose recipe has `model.start`, so that its first weights can come from its data."""

    @abstractmethod
    def start_from_corpus(self, model: Any, recipe: Any, inputs: Iterable[Any]) -> None:
        """Improve on the weights that `initialise` drew, given some training batches' inputs."""


class _GeneratingPredictor(Predictor):
    """The predictor of a task that only has `generate`, which is handed every option."""

    generate_options = tuple(GenerationOptions.model_fields)

    def __init__(self, task: Task, models: Sequence[Any], hardware: Hardware) -> None:
        super().__init__(models, task.tokenizer, hardware)
        self._task = task

    def generate_block(
        self, prompts: Sequence[Prompt], options: GenerationOptions
    ) -> list[list[Hypothesis]]:
        """Return the hypotheses that the task's own `generate` gives for these prompts."""
        return self._task.generate(self.models, prompts, options, self.hardware)

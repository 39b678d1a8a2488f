"""The contract between a task and the engine."""

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from seqmill.core.pooling import Embedded, Embedder, EmbeddingOptions
from seqmill.core.results import Hypothesis, Prompt, Scored
from seqmill.data.sequences import Ids
from seqmill.data.store import TokenStore
from seqmill.data.tokenizers.base import Tokenizer
from seqmill.decode.options import GenerationOptions
from seqmill.hub.pretrained import Pretrained
from seqmill.models.hf_model import HeadKind
from seqmill.recipe.schema import Recipe
from seqmill.utils.errors import InputError
from seqmill.utils.hardware import Hardware

SAMPLES = 4  # How many a report shows of each validation set.


class Batch(NamedTuple):
    """The examples of one forward pass."""

    inputs: Any  # Host tensors, in any nest of tuples, named tuples, lists and dictionaries.
    counts: dict[str, int]  # For each sum that `Task.losses` gives, the number of things summed.
    streams: Tensor | None = None  # Each example's lane, if they run in lanes. The engine sets it.


class Examples(ABC):
    """A numbered set of examples."""

    sizes: NDArray[np.int32]  # Each example's tokens, as `train.batch_tokens` counts them.
    costs: NDArray[np.int32]  # The same, as `train.micro_tokens` counts them.
    digest: str  # Changes whenever the content does.
    # To train in lanes: the bounds of the runs of examples that must follow one another. Each
    # update then takes the next example of every lane, and `Task.carry` replaces `Task.losses`.
    runs: Ids | None = None
    store: TokenStore | None = None  # What they were made from. Weights and statistics need it.
    problems: Mapping[str, int] = {}  # How many rows were left out or cut, by the reason.

    def __len__(self) -> int:
        return len(self.sizes)

    @abstractmethod
    def batch(self, ids: Ids, key: int | None) -> Batch:
        """Gather examples. This runs on a background thread, ahead of the model.

        In training, `key` stands for the seed and the update, and anything random about an
        example must come from `keys.mix(key, its id)`. In evaluation it is None.
        """

    def row(self, index: int) -> int:
        """The row of `store` in which an example begins. It never falls as the index rises."""
        return index

    def where(self, index: int) -> str:
        """An example's place in the user's files, for messages."""
        return self.store.where(self.row(index)) if self.store else f"example {index + 1}"

    def by_corpus(self) -> dict[str, range]:
        """The examples of each corpus that they were gathered from, by name."""
        starts, every = self.store.starts() if self.store else {"": 0}, range(len(self))
        bounds = [bisect_left(every, row, key=self.row) for row in starts.values()]
        return dict(zip(starts, map(range, bounds, [*bounds[1:], len(self)]), strict=True))


class Attention(NamedTuple):
    source: list[str]
    output: list[str]
    weights: list[list[float]]  # For each token of the output, over those of the source.


class Sample(NamedTuple):
    """Something that a model made of a validation example, for the report."""

    texts: dict[str, str]  # By heading.
    attention: Attention | None = None


Activations = tuple[Tensor, ...]


class PipelineLayer(NamedTuple):
    """One of the consecutive parts of a model, between which a pipeline may be cut."""

    name: str
    modules: list[nn.Module]  # Those whose parameters it uses. Parts may share some.
    # From the fp32 carry of the part before (the first has none) and the batch's inputs, to the
    # next carry. The last part gives the task's sums instead.
    run: Callable[[Activations, Any], Activations | dict[str, Tensor]]
    shapes: Callable[[Any], list[tuple[int, ...]]]  # Of the carry that it gets, from the inputs.
    # A module that it calls and no other part uses, which need only be whole while it runs.
    block: nn.Module | None = None


class Phase(NamedTuple):
    """One of the steps of an update. Each has its own gradient, clipping and optimiser."""

    losses: Callable[[Any, Any], dict[str, Tensor]]  # As `Task.losses`. No two give the same sum.
    objective: Mapping[str, float]
    module: str = ""  # The name of the part of the model that it trains, if not all.
    rate: float = 1.0  # Over `optim.lr`.


class Setup(NamedTuple):
    task: "Task"
    recipe: Recipe  # With the task's own choices filled in. The engine fills in the rest.
    train: Examples


class Task(ABC):
    """A kind of model with its data, losses and metrics.

    An instance holds what a model folder holds, less the weights. It never knows how an update is
    cut up: it gives sums and counts, and the engine divides once.
    """

    recipe_type: ClassVar[type[Recipe]] = Recipe
    # The metrics that may choose the best model, and whether higher is better for each.
    metrics: ClassVar[Mapping[str, bool]] = {"loss": False}
    needs_references: ClassVar[bool] = False  # Whether `score` does.
    decodes: ClassVar[bool] = False  # Whether validation uses `predict` and `judge`.
    validates_losses: ClassVar[bool] = True  # Whether it uses `losses`.
    starts_from: ClassVar[tuple[str, ...]] = ()  # Other tasks whose models `model.init` may name.
    kind: ClassVar[HeadKind | None] = None  # The head that it wants of a hub model.
    # The weight of each sum that is minimised. Other sums are only reported.
    objective: Mapping[str, float] = {"loss": 1.0}

    keeps_last = False  # Whether no metric says which model is best, so that the latest counts.
    stream_width = 0  # How many numbers it carries along a lane. They start at zero.
    why_whole = "this task cannot"  # Why it gives no `parts`, if it gives none.

    def __init__(self, settings: dict[str, Any], tokenizer: Tokenizer) -> None:
        self.settings = settings  # Plain JSON: enough to build the model again.
        self.tokenizer = tokenizer

    @classmethod
    @abstractmethod
    def setup(cls, recipe: Any, cache: Path, origin: Self | None) -> Setup:
        """Read and check the data, and settle the model's shape.

        `origin` is the task of the weights that the run starts from (a checkpoint, or
        `model.init`), whose tokenizer and shape must be kept.
        """

    @classmethod
    def from_hub(cls, pretrained: Pretrained) -> Self:
        """The task that a model in transformers' format is, as it stands."""
        raise InputError(f"{pretrained.location} is a hub model, which this task cannot start from")

    @classmethod
    def synthetic(cls, lengths: Sequence[int], lines: Callable[[int], str]) -> dict[str, Any]:
        """The `data.*` settings that give examples of one length, or pairs of two.

        `lines` names a file whose every line has the number of tokens that it is given.
        """
        raise InputError("--synthetic: this task has no made-up data; profile it on your own")

    @abstractmethod
    def validation(self, recipe: Any) -> Examples:
        """The examples of `data.valid`, which names one set, up to `valid.max_examples`."""

    @abstractmethod
    def build_model(self) -> Any:
        """A `torch.nn.Module` on the CPU. The engine seeds torch before it calls this."""

    def initialise(self, model: Any, recipe: Any) -> None:  # noqa: B027
        """Set the first weights of a model that is trained from scratch."""

    def inherit(self, model: Any, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Set them instead from those of `model.init`."""
        model.load_state_dict(dict(weights))

    def recompute(self, model: Any) -> None:
        """Have the backward pass run each block again, instead of keeping its activations."""
        if not (blocks := self._blocks(model)):
            raise InputError(f"train.recompute: a {type(self).__name__} model has no blocks")
        for block in blocks:
            # Dropout is keyed, so there is no generator's state to keep.
            options: dict[str, Any] = {"use_reentrant": False, "preserve_rng_state": False}
            vars(block)["forward"] = partial(checkpoint, block.forward, **options)

    def _blocks(self, model: Any) -> list[nn.Module]:
        return [part.block for part in self.parts(model) if part.block is not None]

    @abstractmethod
    def losses(self, model: Any, inputs: Any) -> dict[str, Tensor]:
        """Scalar sums over a batch. None may depend on which examples share the batch."""

    def phases(self) -> list[Phase]:
        """In order. Each sees the weights that the one before it left."""
        return [Phase(self.losses, self.objective)]

    def carry(self, model: Any, inputs: Any, states: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        """`losses` for examples in lanes, from and to their `[examples, lane_width]` states."""
        raise NotImplementedError

    def parts(self, model: Any) -> list[PipelineLayer]:
        """`losses` in consecutive parts. Without them, a model cannot be sharded or pipelined."""
        return []

    def finalize_metrics(self, means: dict[str, float]) -> dict[str, float]:
        """The figures to log, `loss` among them, from each sum divided by its count."""
        return means

    def predict(
        self, model: Any, examples: Any, ids: Ids, recipe: Any, hardware: Hardware
    ) -> Sequence[Any]:
        """One JSON value for each of some validation examples, for `judge`."""
        raise NotImplementedError

    def judge(self, examples: Any, outputs: list[Any]) -> dict[str, float]:
        """Metrics that are not sums, from the outputs for all the examples in order."""
        raise NotImplementedError

    def reports(self, examples: Any, outputs: list[Any]) -> dict[str, str]:
        """Texts made from the same, which the run keeps; by the ending of their file's name."""
        return {}

    def samples(
        self, model: Any, examples: Any, outputs: list[Any], hardware: Hardware
    ) -> list[Sample]:
        """A few, of the first validation examples. `outputs` are empty unless the task decodes."""
        return []

    def generate(
        self,
        models: Sequence[Any],
        prompts: Sequence[Prompt],
        options: GenerationOptions,
        hardware: Hardware,
    ) -> list[list[Hypothesis]]:
        """The best outputs for each prompt. Several models are an ensemble."""
        raise InputError("this model's task does not generate text")

    def score(
        self,
        models: Sequence[Any],
        prompts: Sequence[Prompt],
        options: GenerationOptions,
        hardware: Hardware,
    ) -> list[Scored]:
        """How likely each prompt's reference is."""
        raise InputError("this model's task does not score lines")

    def text_in(self, prompt: Prompt) -> str:
        """What its tokenizer is given of a prompt, for counting unknown tokens."""
        return prompt.source

    def embed(
        self, model: Any, prompts: Sequence[Prompt], pooling: EmbeddingOptions, hardware: Hardware
    ) -> list[Embedded]:
        """The vectors of each prompt."""
        raise InputError("this model does not embed text, as a bert or elmo model does")

    def embedder(self, model: Any, pooling: EmbeddingOptions, hardware: Hardware) -> Embedder:
        """`embed` for one input, whose blocks of lines come in order."""
        if pooling.carry:
            raise InputError("carry is for an elmo model; this one has no state between lines")
        return partial(self.embed, model, pooling=pooling, hardware=hardware)

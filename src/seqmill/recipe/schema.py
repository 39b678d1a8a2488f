"""The recipe keys that every task has. A task's recipe subclasses these to add its own.

A value of None is either "off" or "chosen for you"; each description says which. A new key needs
an entry in `seqmill.core.migrations.ADDED_KEYS`, so that stored runs go on as they began.
"""

import re
from collections.abc import Callable, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self, get_args

from pydantic import (
    Field,
    field_validator,
    model_validator,
)

from seqmill.recipe.data import DataSection
from seqmill.recipe.section import (
    Fraction,
    LearningRates,
    Length,
    Name,
    Names,
    Numbers,
    Section,
    StepsOrShare,
    Trackers,
    setting,
)
from seqmill.utils import limits
from seqmill.utils.errors import InputError
from seqmill.utils.numbers import (
    Count,
    CountOrZero,
    Epochs,
    Factor,
    FactorOrZero,
    Layers,
    Magnitude,
    MagnitudeOrZero,
    Precision,
    Real,
    Seed,
    Size,
    Whole,
)

ScheduleName = Literal["wsd", "linear", "cosine", "inverse_sqrt", "noam", "one_cycle", "constant"]
# These schedules go by the whole run's validations or epochs, so a stage cannot have them.
ShrinkingSchedule = Literal["plateau", "anneal"]
Switch = Literal["auto"] | bool
USUAL_WEIGHT_DECAY = 0.01
_FEW_EPOCHS = 2


class TokenizerSection(Section):
    """The `tokenizer.*` keys, which learn a subword vocabulary or name an existing one."""

    vocab_size: Annotated[Whole, Field(ge=260, le=limits.VOCABULARY)] | None = setting(
        None,
        "The largest vocabulary to learn, its 256 bytes and 4 special tokens included. "
        "Default: from the data.",
    )
    path: Name | None = setting(
        None,
        "A tokenizer to use instead of learning one: a `tokenizer.json`, a SentencePiece model, "
        "a `vocab.txt`, a GluonNLP vocabulary or a model folder.",
    )
    add_tokens: Names | None = setting(
        None, "Texts to add to the vocabulary as one token each, as in `a,b`."
    )
    add_tags: Names | None = setting(
        None, "Special tokens to add to the vocabulary, which no text is ever tokenised into."
    )

    @property
    def extends(self) -> bool:
        """Whether the recipe adds any token to the vocabulary."""
        return bool(self.add_tokens or self.add_tags)

    @model_validator(mode="after")
    def _check_one_source(self) -> Self:
        """Raise if both a vocabulary size and an existing tokenizer are given."""
        if self.vocab_size is not None and self.path is not None:
            raise ValueError("give tokenizer.vocab_size or tokenizer.path, not both")
        return self


class LoraSection(Section):
    """The `model.lora.*` keys, which train low-rank adapters on a frozen `model.init`."""

    rank: Annotated[Whole, Field(gt=0, le=limits.LORA_RANK)] | None = setting(
        None,
        "The rank of the LoRA adapters, such as 8. Setting it freezes `model.init`, and trains and "
        "stores only the adapters and any new head.",
    )
    alpha: Magnitude | None = setting(
        None, "The adapters' products are multiplied by this over the rank. Default: 32."
    )
    targets: Names | None = setting(
        None,
        "Patterns for the layers that get adapters, by their names in transformers, as in "
        "`q_proj,v_proj`. Default: every linear layer of the blocks.",
    )
    base_precision: Literal["auto", "fp32", "bf16"] = setting(
        "auto",
        "The number format in which the frozen matrices are held. `auto` is that of "
        "`train.precision`, and `bf16` halves their memory even if that is `fp32`.",
        free=True,
    )

    @property
    def least_weight_bytes(self) -> int:
        """The bytes that a weight of the model must have, before the precision is settled."""
        return 2 if self.rank and self.base_precision != "fp32" else 4

    def unused_keys(self) -> dict[str, str]:
        """Return the other keys, if there is no rank."""
        keys = () if self.rank else ("alpha", "targets", "base_precision")
        return dict.fromkeys(keys, "without model.lora.rank")


class ModelSection(Section):
    """The `model.*` keys that every task has, which are those for fine-tuning."""

    init: Name | None = setting(
        None,
        "The run folder, model folder or hub model to fine-tune, whose weights, shape and "
        "tokenizer the run starts from.",
    )
    freeze: Names | None = setting(
        None, "Patterns for the parameters not to train, as in `embedding,*.blocks.[0-3]`."
    )
    lora: LoraSection = LoraSection()

    def fewest_parameters(self) -> int:
        """Return a lower bound on the model's size, from the keys that are set and no data."""
        return 0


class TrainSection(Section):
    """The `train.*` keys: the length of a run, its batches and its device."""

    steps: Count | None = setting(
        None, "The length of the run, in updates. Raise it to train a run for longer."
    )
    epochs: Epochs | None = setting(
        None,
        "The length of the run, in epochs. With `train.steps` too, the shorter holds. "
        "Default: from the data, or 3 with `model.init`.",
    )
    minutes: Magnitude | None = setting(
        None, "Save and stop after this many minutes; the same command resumes the run.", free=True
    )
    batch_tokens: Count | None = setting(
        None,
        "The batch size, as the most tokens in an update over all processes. "
        "Default: from the data.",
    )
    batch_examples: Count | None = setting(
        None,
        "The batch size, as the most examples in an update. With `train.batch_tokens` too, both "
        "limits hold.",
    )
    micro_tokens: Count | None = setting(
        None,
        "The most tokens in one forward pass. A larger batch is split into micro-batches, with "
        "gradient accumulation, and a longer example runs alone. Default: from the model's shape "
        "and the device.",
        free=True,
    )
    recompute: bool = setting(
        False,
        "Whether to use activation checkpointing, which saves memory by running each block twice.",
        free=True,
    )
    shuffle: bool = setting(
        True, "Whether to shuffle the training examples; if false, they come in file order."
    )
    curriculum: Annotated[Whole, Field(ge=0, le=limits.EPOCHS)] = setting(
        0, "The number of epochs, at the start, that go from short examples to long ones."
    )
    epoch_batches: Count | None = setting(
        None, "Make an epoch this many batches, drawn without replacement across epochs."
    )
    clip: MagnitudeOrZero = setting(
        1.0, "The limit on the gradient's norm; 0 turns gradient clipping off."
    )
    precision: Precision = setting(
        "auto",
        "The number format, where `bf16` and `fp16` mean mixed precision. `auto` is `bf16` where "
        "a GPU or CPU is faster in it, `fp16` on an older GPU, and otherwise `fp32`.",
        free=True,
    )
    device: str = setting(
        "auto", "The device to train on: `auto`, `cpu`, `cuda`, `cuda:N` or `mps`.", free=True
    )
    fixed_shapes: Switch = setting(
        "auto",
        "Whether to fill micro-batches up to one size, so that a GPU can replay updates as CUDA "
        "graphs. `auto` does so in a long run, on a kind of GPU on which it has been checked.",
        free=True,
    )
    compile: Switch = setting(
        "auto",
        "Whether to compile the model with `torch.compile`, which implies fixed shapes. `auto` "
        "does so as for `train.fixed_shapes`, if the run is long enough to repay the wait.",
        free=True,
    )

    @property
    def has_few_epochs(self) -> bool:
        """Whether the epochs are too few to learn the data by heart, and so to need dropout."""
        return self.epochs is not None and self.epochs <= _FEW_EPOCHS

    @field_validator("fixed_shapes", "compile", mode="wrap")
    @classmethod
    def _check_switch(cls, value: object, handler: Callable[[object], Switch]) -> Switch:
        """Raise one error, instead of one for each type, unless the value is `auto` or a bool."""
        try:
            return handler(value)
        except ValueError:
            raise ValueError("should be auto, true or false") from None

    @model_validator(mode="after")
    def _check_compiling_has_fixed_shapes(self) -> Self:
        """Raise if compiling is asked for and fixed shapes are ruled out."""
        if self.compile is True and self.fixed_shapes is False:
            raise ValueError("train.compile=true needs fixed shapes; leave train.fixed_shapes out")
        return self

    @field_validator("device")
    @classmethod
    def _check_device(cls, name: str) -> str:
        """Raise unless the device is `auto`, `cpu`, `mps`, `cuda` or `cuda:N`."""
        if not re.fullmatch(r"auto|cpu|mps|cuda(:\d{1,4})?", name):
            raise ValueError("should be auto, cpu, cuda, cuda:N or mps")
        return name

    @model_validator(mode="after")
    def _check_one_kind_of_epoch(self) -> Self:
        """Raise if a curriculum is combined with epochs of a fixed number of batches."""
        if self.curriculum and self.epoch_batches:
            raise ValueError(
                "train.curriculum orders whole passes over the data, "
                "so it cannot be combined with train.epoch_batches"
            )
        return self


class OptimSection(Section):
    """The `optim.*` keys: the optimiser and its learning-rate schedule."""

    name: Literal["muon", "adamw", "bertadam", "lamb", "sgd", "nag", "adagrad"] | None = setting(
        None,
        "The optimiser. Default: `muon`, or `adamw` for fine-tuning.",
    )
    lr: Factor | None = setting(
        None,
        "The peak learning rate. Default: from the optimiser, the task and the model's width, and "
        "lower with `model.init`.",
    )
    schedule: Literal[ScheduleName, ShrinkingSchedule] = setting(
        "wsd", "The learning-rate schedule after the warm-up; `wsd` holds the peak, then decays."
    )
    warmup: StepsOrShare | None = setting(
        None,
        "The length of the learning rate's warm-up: a number of updates, or below 1 a share of "
        "the run. Default: from the optimiser and the run's length.",
    )
    decay_share: Annotated[float, Field(ge=0, le=1)] = setting(
        0.6, "The last share of the run, over which the `wsd` schedule decays to zero."
    )
    shrink: Annotated[float, Field(gt=0, lt=1)] = setting(
        0.1, "The factor by which the `plateau` and `anneal` schedules shrink the learning rate."
    )
    anneal_from: Epochs | None = setting(
        None, "The first epoch, counted from 1, whose learning rate the `anneal` schedule shrinks."
    )
    epoch_rates: LearningRates | None = setting(
        None,
        "With the `anneal` schedule, the learning rates of epochs 2, 3 and so on before "
        "`optim.anneal_from`; the last one holds until then.",
    )
    min_lr: FactorOrZero = setting(
        0.0,
        "With the `plateau` or `anneal` schedule, end the run when the learning rate falls to "
        "this value.",
    )
    width: Size | None = setting(
        None, "The model width in the `noam` schedule's formula. Default: the model's own."
    )
    cycle: Literal["run", "epoch"] = setting(
        "run", "Whether the warm-up and the schedule span the whole run, or restart each epoch."
    )
    epoch_decay: Annotated[float, Field(gt=0, le=1)] = setting(
        1.0, "The factor by which the learning rate is multiplied after each epoch."
    )
    weight_decay: FactorOrZero | None = setting(
        None,
        "The weight decay, which is decoupled except in SGD and NAG. Norms and biases never have "
        "it, and neither does Adagrad. Default: 0.01, or more for a new translation model of a "
        "small corpus.",
    )
    beta1: Fraction = setting(
        0.9, "The decay of the first moment in AdamW (also beside Muon), BERTAdam and LAMB."
    )
    beta2: Fraction | None = setting(
        None,
        "The decay of the second moment. Default: 0.98 in AdamW (also beside Muon), and 0.999 in "
        "BERTAdam and LAMB.",
    )
    eps: Factor | None = setting(
        None,
        "The epsilon that is added to the root of the second moment. Default: 1e-8 in AdamW (also "
        "beside Muon), and 1e-6 in BERTAdam and LAMB.",
    )
    bias_correction: bool = setting(
        True, "Whether LAMB corrects the bias of its moments, as AdamW does and BERTAdam does not."
    )
    momentum: Fraction = setting(0.9, "The momentum of Muon, SGD and NAG.")
    accumulator: Factor = setting(1.0, "The initial value of Adagrad's sums of squared gradients.")
    average: Fraction = setting(
        0.0,
        "The decay of an exponential moving average (EMA) of the weights, which is what is "
        "validated and saved; 0 keeps no average.",
    )

    @model_validator(mode="after")
    def _check_schedule_keys(self) -> Self:
        """Raise if the schedule lacks a key that it needs, or is given another schedule's."""
        if self.schedule == "noam" and self.lr is None:
            raise ValueError("optim.schedule=noam takes optim.lr as its factor; set it, as to 0.5")
        if (self.schedule == "anneal") != (self.anneal_from is not None):
            raise ValueError("optim.schedule=anneal and optim.anneal_from need each other")
        if self.epoch_rates and self.schedule != "anneal":
            raise ValueError("optim.epoch_rates is for optim.schedule=anneal")
        if self.min_lr and self.schedule not in get_args(ShrinkingSchedule):
            raise ValueError("optim.min_lr is for optim.schedule=plateau or anneal")
        return self

    def lr_factors(self, parameters: list[str]) -> dict[str, float]:
        """Return each named parameter's learning rate over `lr`. A task's section may vary it."""
        return dict.fromkeys(parameters, 1.0)

    def defaults_for_length(self, steps: int) -> dict[str, Any]:
        """Return, by dotted key, any defaults of a task's own keys that go by the run's updates."""
        return {}

    def completed(self) -> Self:
        """Return a copy in which the optimiser's name and constants have their usual values."""
        usual = {"name": "muon", "beta2": 0.98, "eps": 1e-8, "weight_decay": USUAL_WEIGHT_DECAY}
        if self.name in ("bertadam", "lamb"):
            usual |= {"beta2": 0.999, "eps": 1e-6}
        return self.filled(usual)


class Stage(Section):
    """One stage of a run, which takes the keys that it leaves out from the rest of the recipe."""

    steps: StepsOrShare | None = setting(
        None,
        "The stage's length: a number of updates, or below 1 a share of `train.steps`. The last "
        "stage takes what is left.",
    )
    max_length: Length | None = setting(None, "The stage's own `data.max_length`.")
    data: Name | None = setting(None, "The stage's own training corpus, in place of `data.train`.")
    batch_tokens: Count | None = setting(None, "The stage's own `train.batch_tokens`.")
    batch_examples: Count | None = setting(None, "The stage's own `train.batch_examples`.")
    lr: Factor | None = setting(None, "The stage's own peak learning rate, `optim.lr`.")
    warmup: StepsOrShare | None = setting(
        None, "The stage's own warm-up: a number of updates, or below 1 a share of the stage."
    )
    schedule: ScheduleName | None = setting(None, "The stage's own learning-rate schedule.")

    @model_validator(mode="after")
    def _check_noam_has_factor(self) -> Self:
        """Raise if the stage has the noam schedule but no `lr` to use as its factor."""
        if self.schedule == "noam" and self.lr is None:
            raise ValueError("a stage with the noam schedule takes its lr as the factor; set it")
        return self


class ValidSection(Section):
    """The `valid.*` keys: when to validate, which model is best, and early stopping."""

    every: Count | None = setting(
        None,
        "The number of updates between validations. Default: the fewest whole epochs that make "
        "100 updates, and at most 5,000. A short run with `model.init` validates each epoch.",
    )
    every_epochs: Epochs | None = setting(
        None, "The number of epochs between validations, instead of `valid.every`."
    )
    at: Numbers | None = setting(
        None,
        "Further updates after which to validate, as in `100,500`. If no interval is given, the "
        "run validates only then and at its end.",
    )
    snapshots: bool = setting(
        False, "Whether to keep the model of every validation, in `OUT/snapshots`.", free=True
    )
    metric: Name = setting("loss", "The validation metric that chooses the best model.")
    patience: Count | None = setting(
        None,
        "Early stopping: end the run after this many validations in a row without a better "
        "`valid.metric`.",
    )
    max_examples: Count | None = setting(
        None, "Validate on only this many examples, from the start of each set."
    )


class CheckpointSection(Section):
    """The `checkpoint.*` keys: how often to save, and how much to keep."""

    every: Count | None = setting(
        None,
        "The number of updates between checkpoints. Default: from the run's length.",
        free=True,
    )
    keep: Count = setting(
        2,
        "The number of newest checkpoints to keep, beside the one in `OUT/before-decay`.",
        free=True,
    )


class LogSection(Section):
    """The `log.*` keys: what a run records as it trains."""

    every: Count = setting(
        20, "The number of updates that each training row of the logs covers.", free=True
    )
    gradients: bool = setting(
        False, "Whether to add each parameter's gradient norm to the training rows.", free=True
    )
    tensorboard: bool = setting(
        True, "Whether to write TensorBoard events, in `OUT/tensorboard`.", free=True
    )
    trackers: Trackers | None = setting(
        None,
        "The experiment trackers that get the recipe, metrics and samples: `wandb`, `mlflow` or "
        "both.",
        free=True,
    )
    trace: Annotated[Numbers, Field(max_length=2)] | None = setting(
        None,
        "The first and last update for the profiler to trace into `OUT/trace.json`, as in `10,12`.",
        free=True,
    )


class ParallelSection(Section):
    """The `parallel.*` keys: how many processes train, and how they share the work."""

    processes: Annotated[Whole, Field(ge=1, le=limits.PROCESSES)] = setting(
        1,
        "The number of processes to start on this machine. Leave it out under torchrun, mpirun "
        "and srun.",
        free=True,
    )
    strategy: Literal["data", "sharded", "pipeline", "local_sgd"] = setting(
        "data",
        "How the processes share the work: data parallel, fully sharded data parallel, pipeline "
        "parallel, or local SGD.",
        free=True,
    )
    pipeline_stages: Annotated[Whole, Field(ge=1, le=limits.PROCESSES)] | None = setting(
        None, "The number of processes in each pipeline. Default: all of them.", free=True
    )
    split: list[Layers] | None = setting(
        None,
        "The number of the model's layers in each pipeline stage, as in `4,5`. "
        "Default: by their measured cost.",
        free=True,
    )
    schedule: Literal["1f1b", "gpipe"] = setting(
        "1f1b", "The order of a pipeline's forward and backward passes.", free=True
    )
    average_every: Count = setting(
        4, "The number of updates after which `local_sgd` averages the weights.", free=True
    )
    timeout: Annotated[Real, Field(gt=0, le=limits.TIMEOUT_SECONDS)] = setting(
        300, "The seconds that a process waits for another before giving it up.", free=True
    )
    restarts: CountOrZero = setting(
        3,
        "The most times in a row to restart this machine's processes after a failure, with no new "
        "checkpoint in between.",
        free=True,
    )

    @field_validator("split", mode="before")
    @classmethod
    def _parse_split(cls, split: object) -> object:
        """Turn the text `4,5` or `[4,5]` into a list."""
        return split.strip("[]").split(",") if isinstance(split, str) else split

    @model_validator(mode="after")
    def _check_split_fits_stages(self) -> Self:
        """Raise if `parallel.split` is empty or disagrees with the number of pipeline stages."""
        if self.split is not None and (
            not self.split or self.pipeline_stages not in (None, len(self.split))
        ):
            raise ValueError("parallel.split needs one number for each of parallel.pipeline_stages")
        return self

    def stage_count(self, processes: int) -> int:
        """Return the number of stages in each pipeline, in a run of this many processes."""
        return len(self.split) if self.split else self.pipeline_stages or processes


class Recipe(Section):
    """All the settings of a run. A task subclasses this to add keys or to change defaults."""

    task: Name | None = setting(
        None, "The task to train: a built-in one, an installed one, or `module:Class`."
    )
    out: Name | None = setting(
        None, "The run folder, which receives the model, the checkpoints and the logs.", free=True
    )
    seed: Seed = setting(1, "The random seed, which is the run's only source of chance.")
    data: DataSection = DataSection()
    tokenizer: TokenizerSection = TokenizerSection()
    model: ModelSection = ModelSection()
    train: TrainSection = TrainSection()
    optim: OptimSection = OptimSection()
    parallel: ParallelSection = ParallelSection()
    valid: ValidSection = ValidSection()
    checkpoint: CheckpointSection = CheckpointSection()
    log: LogSection = LogSection()
    stages: Annotated[list[Stage], Field(max_length=limits.STAGES)] | None = setting(
        None, "The consecutive stages of the run, each with its own learning-rate schedule."
    )

    # The prefixes of the keys that bear on an evaluation.
    evaluation_keys: ClassVar[tuple[str, ...]] = (
        *("data.valid.", "data.train.", "data.hold_out", "data.columns."),
        *("data.encoding", "data.format", "data.strict", "data.delimiter", "data.quoted"),
        "valid.max_examples",
        "train.micro_tokens",
    )

    # The keys that may name a module to import. Only the user may set them, never a stored file.
    code_keys: ClassVar[tuple[str, ...]] = ("task",)

    @classmethod
    def synthetic_data(
        cls, lengths: Sequence[int], write_lines: Callable[[int], str]
    ) -> dict[str, Any]:
        """Return the `data.*` settings for `profile --synthetic`, with examples of one length.

        `lengths` has two numbers for pairs whose sides differ. `write_lines` makes a file whose
        every line has the given number of tokens, and returns its name.
        """
        raise InputError("--synthetic: this task has no made-up data; profile it on your own")

    @classmethod
    def free_keys(cls) -> set[str]:
        """Return the dotted keys that may change when a run is resumed."""
        return {key for key, field in cls.walk() if field.json_schema_extra == {"free": True}}

"""The recipe keys that every task has. A task's recipe subclasses these to add its own.

A value of None is either "off" or "chosen from the data"; each description says which.
"""

import re
from collections.abc import Callable, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self, get_args

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from seqmill.recipe.data import DataSection
from seqmill.recipe.section import Length, Name, Names, Numbers, Rate, Rates, Section, Span, setting
from seqmill.utils.errors import InputError
from seqmill.utils.hardware import Precision

ScheduleName = Literal["wsd", "linear", "cosine", "inverse_sqrt", "noam", "one_cycle", "constant"]
Shrinking = Literal["plateau", "anneal"]  # These go by the whole run, so no stage has its own.


class TokenizerSection(Section):
    vocab_size: Annotated[int, Field(ge=260)] | None = setting(
        None, "Most pieces to learn, 256 bytes and 4 markers included. Default: from the data."
    )
    path: Name | None = setting(
        None,
        "Use this `tokenizer.json`, SentencePiece model, `vocab.txt`, GluonNLP vocabulary or "
        "model folder instead.",
    )
    add_tokens: Names | None = setting(None, "Texts that become one new token each, as in `a,b`.")
    add_tags: Names | None = setting(None, "New markers, which no text ever becomes.")

    @property
    def extends(self) -> bool:
        return bool(self.add_tokens or self.add_tags)

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.vocab_size is not None and self.path is not None:
            raise ValueError("give tokenizer.vocab_size or tokenizer.path, not both")
        return self


class ModelSection(Section):
    init: Name | None = setting(
        None, "Start from the weights, shape and tokenizer of this folder or hub model."
    )
    freeze: Names | None = setting(
        None, "Parameters to leave as they are, by pattern, as in `embedding,*.blocks.[0-3]`."
    )


class TrainSection(Section):
    steps: PositiveInt | None = setting(None, "Length of the run in updates.")
    epochs: PositiveInt | None = setting(
        None, "Length in epochs. With `steps` too, the shorter holds. Default: from the data."
    )
    minutes: PositiveFloat | None = setting(
        None, "Save and stop after this long; the same command goes on.", free=True
    )
    batch_tokens: PositiveInt | None = setting(
        None,
        "Most tokens in an update, over all processes. Default: from the data.",
    )
    batch_examples: PositiveInt | None = setting(
        None, "Most examples in an update. With `batch_tokens` too, both limits hold."
    )
    micro_tokens: PositiveInt | None = setting(
        None,
        "Most tokens in one forward pass; a longer example runs alone. Default: from the shape.",
        free=True,
    )
    recompute: bool = setting(
        False, "Activation checkpointing: save memory by running each block twice.", free=True
    )
    shuffle: bool = setting(True, "If false, examples come in file order.")
    curriculum: NonNegativeInt = setting(0, "This many first epochs go from short to long.")
    epoch_batches: PositiveInt | None = setting(
        None, "Make an epoch this many batches, drawn without replacement across epochs."
    )
    clip: NonNegativeFloat = setting(1.0, "Limit on the gradient's norm; 0 turns clipping off.")
    precision: Precision = setting(
        "auto",
        "`auto` is `bf16` where a GPU or CPU is faster in it, `fp16` on an older GPU, else `fp32`.",
        free=True,
    )
    device: str = setting("auto", "`auto`, `cpu`, `cuda`, `cuda:N` or `mps`.", free=True)

    @field_validator("device")
    @classmethod
    def _device(cls, name: str) -> str:
        if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", name):
            raise ValueError("should be auto, cpu, cuda, cuda:N or mps")
        return name

    @model_validator(mode="after")
    def _one_kind_of_epoch(self) -> Self:
        if self.curriculum and self.epoch_batches:
            raise ValueError(
                "train.curriculum orders whole passes over the data, "
                "so it cannot be combined with train.epoch_batches"
            )
        return self


class OptimSection(Section):
    name: Literal["muon", "adamw", "bertadam", "lamb", "sgd", "nag", "adagrad"] | None = setting(
        None, "Default: `muon`, and `adamw` for a model from the hub."
    )
    lr: PositiveFloat | None = setting(None, "Peak rate. Default: from optimiser and width.")
    schedule: Literal[ScheduleName, Shrinking] = setting(
        "wsd", "What follows the warm-up; `wsd` holds, then decays."
    )
    warmup: Span | None = setting(
        None, "Updates, or below 1 a share of the run. Default: from optimiser and run length."
    )
    decay_share: Annotated[float, Field(ge=0, le=1)] = setting(
        0.6, "The share of the run over which `wsd` falls to zero."
    )
    shrink: Annotated[float, Field(gt=0, lt=1)] = setting(
        0.1, "What `plateau` and `anneal` multiply the rate by."
    )
    anneal_from: PositiveInt | None = setting(
        None, "The first epoch, from 1, that `anneal` shrinks."
    )
    epoch_rates: Rates | None = setting(
        None, "Under `anneal`, the rates of epochs 2, 3 and so on before that; the last one holds."
    )
    min_lr: NonNegativeFloat = setting(
        0.0, "Those two end the run when they shrink the rate to this."
    )
    width: PositiveInt | None = setting(None, "The d of `noam`. Default: the model's width.")
    cycle: Literal["run", "epoch"] = setting("run", "What one warm-up and its schedule span.")
    epoch_decay: Annotated[float, Field(gt=0, le=1)] = setting(
        1.0, "The rate is multiplied by this after each epoch."
    )
    weight_decay: NonNegativeFloat = setting(
        0.01, "Decoupled, except in SGD and NAG; never in Adagrad, or on norms and biases."
    )
    beta1: Rate = setting(0.9, "Decay of the first moment.")
    beta2: Rate | None = setting(None, "Of the second. Default: 0.98; BERTAdam and LAMB, 0.999.")
    eps: PositiveFloat | None = setting(
        None, "Floor of the denominator. Default: 1e-8; BERTAdam and LAMB, 1e-6."
    )
    bias_correction: bool = setting(True, "Which of its two forms LAMB takes.")
    momentum: Rate = setting(0.9, "Of Muon, SGD and NAG.")
    accumulator: PositiveFloat = setting(1.0, "Where Adagrad's sums of squares start.")
    average: Rate = setting(
        0.0, "Decay of a moving average of the weights, which is validated and saved; 0 is none."
    )

    @model_validator(mode="after")
    def _fits_its_schedule(self) -> Self:
        if self.schedule == "noam" and self.lr is None:
            raise ValueError("optim.schedule=noam takes optim.lr as its factor; set it, as to 0.5")
        if (self.schedule == "anneal") != (self.anneal_from is not None):
            raise ValueError("optim.schedule=anneal and optim.anneal_from need each other")
        if self.epoch_rates and self.schedule != "anneal":
            raise ValueError("optim.epoch_rates is for optim.schedule=anneal")
        if self.min_lr and self.schedule not in get_args(Shrinking):
            raise ValueError("optim.min_lr is for optim.schedule=plateau or anneal")
        return self

    def rate_factors(self, parameters: list[str]) -> dict[str, float]:
        """Each one's own rate over `lr`. A task's section may set some apart."""
        return dict.fromkeys(parameters, 1.0)

    def completed(self) -> Self:
        """With the optimiser's own constants."""
        beta2, eps = (0.999, 1e-6) if self.name in ("bertadam", "lamb") else (0.98, 1e-8)
        return self.filled({"name": "muon", "beta2": beta2, "eps": eps})


class Stage(Section):
    """What a stage leaves out, it takes from the recipe."""

    steps: Span | None = setting(
        None, "Updates, or below 1 a share of `train.steps`. The last stage takes the rest."
    )
    max_length: Length | None = setting(None, "Its `data.max_length`.")
    data: Name | None = setting(None, "Its `data.train`.")
    batch_tokens: PositiveInt | None = setting(None, "Its `train.batch_tokens`.")
    batch_examples: PositiveInt | None = setting(None, "Its `train.batch_examples`.")
    lr: PositiveFloat | None = setting(None, "Its `optim.lr`.")
    warmup: Span | None = setting(None, "Its `optim.warmup`; a share is one of the stage.")
    schedule: ScheduleName | None = setting(None, "Its `optim.schedule`.")

    @model_validator(mode="after")
    def _has_factor(self) -> Self:
        if self.schedule == "noam" and self.lr is None:
            raise ValueError("a stage with the noam schedule takes its lr as the factor; set it")
        return self


class ValidSection(Section):
    every: PositiveInt | None = setting(
        None, "Updates between validations. Default: an epoch, within limits."
    )
    every_epochs: PositiveInt | None = setting(None, "The same in epochs.")
    at: Numbers | None = setting(
        None, "Also validate after these updates, as in `100,500`; alone, only then and at the end."
    )
    snapshots: bool = setting(False, "Keep the model of every validation.", free=True)
    metric: Name = setting("loss", "Chooses the best model.")
    patience: PositiveInt | None = setting(
        None, "Stop after this many validations in a row without a better metric."
    )
    max_examples: PositiveInt | None = setting(None, "Validate on only this many first examples.")


class CheckpointSection(Section):
    every: PositiveInt | None = setting(
        None, "Updates between checkpoints. Default: from the run length.", free=True
    )
    keep: PositiveInt = setting(2, "How many of the newest checkpoints to keep.", free=True)


class LogSection(Section):
    every: PositiveInt = setting(20, "Updates in each training row of the logs.", free=True)
    gradients: bool = setting(False, "Add each parameter's gradient norm to them.", free=True)
    tensorboard: bool = setting(True, "Also write TensorBoard events.", free=True)
    trace: Annotated[Numbers, Field(max_length=2)] | None = setting(
        None, "The first and last update to trace into `OUT/trace.json`, as in `10,12`.", free=True
    )


class ParallelSection(Section):
    processes: PositiveInt = setting(
        1, "Local processes to start. Ignored under torchrun, mpirun and srun.", free=True
    )
    strategy: Literal["data", "sharded", "pipeline", "local_sgd"] = setting(
        "data", "How the processes share the work.", free=True
    )
    pipeline_stages: PositiveInt | None = setting(
        None, "Processes in each pipeline. Default: all of them.", free=True
    )
    split: list[PositiveInt] | None = setting(
        None, "The model's parts in each stage, as in `4,5`. Default: by measured cost.", free=True
    )
    schedule: Literal["1f1b", "gpipe"] = setting(
        "1f1b", "The order of a pipeline's passes.", free=True
    )
    average_every: PositiveInt = setting(
        4, "Updates between the averagings of `local_sgd`.", free=True
    )
    timeout: PositiveFloat = setting(
        300, "Seconds that a process waits for another before giving it up.", free=True
    )
    restarts: NonNegativeInt = setting(
        3, "Most restarts of local processes in a row, with no new checkpoint between.", free=True
    )

    @field_validator("split", mode="before")
    @classmethod
    def _listed(cls, split: Any) -> Any:
        return split.strip("[]").split(",") if isinstance(split, str) else split

    @model_validator(mode="after")
    def _one_stage_count(self) -> Self:
        if self.split is not None and len(self.split) != (
            self.pipeline_stages or max(1, len(self.split))
        ):
            raise ValueError("parallel.split needs one number for each of parallel.pipeline_stages")
        return self

    def stage_count(self, processes: int) -> int:
        return len(self.split) if self.split else self.pipeline_stages or processes


class Recipe(Section):
    task: Name | None = setting(
        None, "One of the tasks at the end of this page, an installed one, or `module:Class`."
    )
    out: Name | None = setting(None, "The run folder.", free=True)
    seed: NonNegativeInt = setting(1, "The one source of randomness.")
    data: DataSection = DataSection()
    tokenizer: TokenizerSection = TokenizerSection()
    model: ModelSection = ModelSection()
    train: TrainSection = TrainSection()
    optim: OptimSection = OptimSection()
    parallel: ParallelSection = ParallelSection()
    valid: ValidSection = ValidSection()
    checkpoint: CheckpointSection = CheckpointSection()
    log: LogSection = LogSection()
    stages: list[Stage] | None = setting(None, "Parts of the run, each with its own schedule.")

    # The keys that bear on an evaluation, by prefix.
    evaluation_keys: ClassVar[tuple[str, ...]] = (
        *("data.valid.", "data.train.", "data.hold_out", "data.columns."),
        *("data.encoding", "data.delimiter", "data.quoted"),
        "valid.max_examples",
        "train.micro_tokens",
    )

    # The keys that may name a module. Only the user's own word counts for them, never a file's.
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
        return {key for key, field in cls.walk() if field.json_schema_extra == {"free": True}}

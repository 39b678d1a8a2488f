"""The recipe keys that every task has. A task's recipe subclasses these to add its own.

A value of None is either "off" or "chosen from the data"; each description says which.
"""

import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)
from pydantic.fields import FieldInfo

from seqmill.text import check_encoding

Rate = Annotated[float, Field(ge=0, lt=1)]
Name = Annotated[str, Field(min_length=1)]
Precision = Literal["auto", "fp32", "bf16", "fp16"]
ScheduleName = Literal["wsd", "linear", "cosine", "inverse_sqrt"]


def setting(default: Any, description: str, *, free: bool = False) -> Any:
    """Declare a key. A `free` key may change when a run is resumed."""
    return Field(default, description=description, json_schema_extra={"free": free})


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True
    )

    @classmethod
    def walk(cls, prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
        """Each dotted key that holds a value, with its declaration."""
        for name, field in cls.model_fields.items():
            if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
                yield from field.annotation.walk(f"{prefix}{name}.")
            else:
                yield prefix + name, field

    def flat(self) -> dict[str, Any]:
        """Every value, by dotted key."""
        values: dict[str, Any] = {}
        for name, value in self:
            if isinstance(value, Section):
                values |= {f"{name}.{key}": item for key, item in value.flat().items()}
            else:
                values[name] = value
        return values

    def filled(self, choices: dict[str, Any]) -> Self:
        """A copy with the choices, by dotted key, in place of the values that are None."""
        current = self.flat()
        chosen = {key: value for key, value in choices.items() if current[key] is None}
        return self.model_validate(nest(current | chosen))


def nest(flat: dict[str, Any]) -> dict[str, Any]:
    """`{"a.b": 1}` to `{"a": {"b": 1}}`."""
    tree: dict[str, Any] = {}
    for key, value in flat.items():
        *parents, name = key.split(".")
        branch = tree
        for parent in parents:
            branch = branch.setdefault(parent, {})
        branch[name] = value
    return tree


class Files(Section):
    """One corpus. On resuming, its content is compared and not its names."""

    path: Name | None = setting(None, "A TSV or JSON Lines file, or a glob.", free=True)
    source: Name | None = setting(None, "A file or glob with one source a line.", free=True)
    target: Name | None = setting(None, "The targets, line for line.", free=True)

    @property
    def given(self) -> bool:
        return self.path is not None or self.source is not None or self.target is not None


class DataSection(Section):
    train: Files = Files()
    valid: Files = Files()
    encoding: Name = setting("utf-8", "Encoding of files without a byte-order mark.", free=True)
    max_length: Annotated[int, Field(ge=2, le=2**16)] | None = setting(
        None, "Most tokens in a sequence, its end marker included. Default: 1,024."
    )
    cache: Name | None = setting(
        None, "Folder for tokenised data, which runs can share. Default: `OUT/cache`.", free=True
    )

    @field_validator("encoding")
    @classmethod
    def _known(cls, name: str) -> str:
        return check_encoding(name)


class TokenizerSection(Section):
    vocab_size: Annotated[int, Field(ge=260)] | None = setting(
        None, "Most pieces to learn, 256 bytes and 4 markers included. Default: from the data."
    )
    path: Name | None = setting(
        None, "Use this `tokenizer.json`, SentencePiece model or model folder instead."
    )

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.vocab_size is not None and self.path is not None:
            raise ValueError("give tokenizer.vocab_size or tokenizer.path, not both")
        return self


class ModelSection(Section):
    init: Name | None = setting(
        None, "Start from the weights, shape and tokenizer of this run or model folder."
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
        None, "Most target tokens in an update, over all processes. Default: from the data."
    )
    batch_examples: PositiveInt | None = setting(
        None, "Most examples in an update. With `batch_tokens` too, both limits hold."
    )
    micro_tokens: PositiveInt | None = setting(
        None,
        "Most tokens in one forward pass; a longer example runs alone. Default: from the shape.",
        free=True,
    )
    shuffle: bool = setting(True, "If false, examples come in file order.")
    curriculum: NonNegativeInt = setting(0, "This many first epochs go from short to long.")
    epoch_batches: PositiveInt | None = setting(
        None, "Make an epoch this many batches, drawn without replacement across epochs."
    )
    clip: NonNegativeFloat = setting(1.0, "Limit on the gradient's norm; 0 turns clipping off.")
    precision: Precision = setting(
        "auto",
        "`auto` is `bf16` on a CUDA GPU that has it, `fp16` on an older one, else `fp32`.",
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
    name: Literal["muon", "adamw"] = setting(
        "muon", "`muon` updates the blocks' matrices and leaves the rest to AdamW."
    )
    lr: PositiveFloat | None = setting(None, "Peak rate. Default: from optimiser and width.")
    schedule: ScheduleName = setting("wsd", "What follows the warm-up; `wsd` holds, then decays.")
    warmup: int | float | None = setting(
        None, "Updates, or below 1 a share of the run. Default: from optimiser and run length."
    )
    decay_share: Annotated[float, Field(ge=0, le=1)] = setting(
        0.6, "The share of the run over which `wsd` falls to zero."
    )
    weight_decay: NonNegativeFloat = setting(0.01, "Decoupled; never on norms and biases.")
    beta1: Rate = setting(0.9, "AdamW's first-moment decay.")
    beta2: Rate = setting(0.98, "AdamW's second-moment decay.")
    eps: PositiveFloat = setting(1e-8, "AdamW's denominator floor.")
    momentum: Rate = setting(0.9, "Muon's momentum.")
    average: Rate = setting(
        0.0, "Decay of a moving average of the weights, which is validated and saved; 0 is none."
    )

    @field_validator("warmup")
    @classmethod
    def _updates_or_share(cls, warmup: float | None) -> float | None:
        if warmup is not None and (warmup < 0 or (warmup > 1 and warmup % 1)):
            raise ValueError("should be a whole number of updates, or a share below 1")
        return warmup


class ValidSection(Section):
    every: PositiveInt | None = setting(
        None, "Updates between validations. Default: an epoch, within limits."
    )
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
    tensorboard: bool = setting(True, "Also write TensorBoard events.", free=True)


class ParallelSection(Section):
    processes: PositiveInt = setting(
        1, "Local processes to start. Ignored under torchrun, mpirun and srun.", free=True
    )
    strategy: Literal["data", "sharded", "pipeline", "local_sgd"] = setting(
        "data", "How the processes share the work.", free=True
    )
    stages: PositiveInt | None = setting(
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
        if self.split is not None and len(self.split) != (self.stages or max(1, len(self.split))):
            raise ValueError("parallel.split needs one number for each of parallel.stages")
        return self

    def stage_count(self, processes: int) -> int:
        return len(self.split) if self.split else self.stages or processes


class Recipe(Section):
    task: Name | None = setting(None, "`seq2seq`, an installed task, or `module:Class`.")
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

    @classmethod
    def free_keys(cls) -> set[str]:
        return {key for key, field in cls.walk() if field.json_schema_extra == {"free": True}}

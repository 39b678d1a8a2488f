"""The engine's defaults, for the keys that every other source has left open.

They come from the data and the model's shape. Only the precision and the micro-batch size, which
change what is learnt by no more than rounding, look at the hardware. A model here may be a meta
model, and the functions that return dictionaries give values by dotted key.
"""

import math
import statistics
from dataclasses import replace
from typing import Any

from torch import nn

from seqmill.core.examples import Examples
from seqmill.core.task import Phase, Setup
from seqmill.data.sampling.batch_sampler import BatchSampler
from seqmill.nn.linear import Linear
from seqmill.parallel.choose import weigh_parameters
from seqmill.recipe.schema import USUAL_WEIGHT_DECAY, Recipe, TrainSection
from seqmill.recipe.start import StartSection, starts_from_corpus
from seqmill.utils.hardware import Hardware

_LR_AT_WIDTH_256 = {"muon": 6e-3, "adamw": 1e-3, "bertadam": 5e-4, "lamb": 1e-2, "sgd": 1e-2}
_LR_AT_ANY_WIDTH = {"adagrad": 0.2, "nag": 0.25}
_FINE_TUNING_LR_AT_WIDTH_512 = 1e-4  # This is AdamW's.
_FINE_TUNING_LR_FACTOR = 0.25  # Another optimiser fine-tunes at this share of its usual rate.
_FINE_TUNING_EPOCHS = 3
# With a fixed alpha, adapters of any rank learn best at about ten times the rate of whole weights
# (Schulman et al. 2025, "LoRA Without Regret").
_LORA_ALPHA = 32.0
_LORA_LR_FACTOR = 10
_MAX_LORA_LR = 1e-3
# A model forgets more with each update, so a fine-tuning run that is longer than this lowers its
# learning rate by the root of its length, down to a floor.
_STEPS_AT_FULL_FINE_TUNING_LR = 40
_MIN_SHARE_OF_FINE_TUNING_LR = 0.5
_MIN_FINE_TUNING_VALIDATIONS = 3
_MUON_WARMUP_SHARE = 0.04
_USUAL_WARMUP_SHARE = 0.1
_MAX_WARMUP_STEPS = 4000
_MIN_STEPS_BETWEEN_VALIDATIONS = 100
_MAX_STEPS_BETWEEN_VALIDATIONS = 5000
_MIN_ROUNDED_STEPS = 100
_START_TOKENS_EXPONENTS = (14, 19)  # The default sample is a power of two in this range.
# Decoupled weight decay makes the weights a moving average of the last 1 / (lr * decay) updates
# (Wang and Aitchison 2024). Where a model overfits, that is to span this many passes over its data.
_REMEMBERED_PASSES = 2
_MAX_WEIGHT_DECAY = 0.5
_STEPS_UNDER_STRONG_DECAY = 2000
_EPOCHS = (8, 40)
_MIN_WIDTH_FOR_BF16 = 128  # In narrower layers, converting costs a CPU what the products save.


def default_batch_and_epochs(recipe: Recipe, setup: Setup) -> dict[str, int]:
    """Return a batch size and a number of epochs that suit the amount of training data."""
    section = recipe.train
    tokens = int(setup.train.sizes.sum())
    usual_batch_tokens = 2 ** _clamp(round(math.log2(3 * math.sqrt(tokens))), 8, 15)
    defaults = {}
    if section.batch_examples is None:
        defaults["train.batch_tokens"] = usual_batch_tokens
    if section.steps is None and recipe.model.init:
        defaults["train.epochs"] = _FINE_TUNING_EPOCHS
    elif section.steps is None:
        # Small corpora need more passes to make enough updates.
        epochs = 5000 / math.sqrt(tokens)
        if setup.overfits:
            epochs = max(epochs, _STEPS_UNDER_STRONG_DECAY * usual_batch_tokens / tokens)
        defaults["train.epochs"] = _clamp(round(epochs), *_EPOCHS)
    return defaults


def default_weight_decay(recipe: Recipe, setup: Setup) -> dict[str, float]:
    """Return the weight decay of a recipe whose batch size and learning rate are settled."""
    decay = USUAL_WEIGHT_DECAY
    # The `noam` schedule's `optim.lr` is a factor, and far above any rate that it gives.
    if setup.overfits and recipe.optim.lr and recipe.optim.schedule != "noam":
        steps_in_pass = len(setup.train) / _examples_in_batch(recipe.train, setup.train)
        strong = 1 / (recipe.optim.lr * steps_in_pass * _REMEMBERED_PASSES)
        decay = max(decay, float(f"{min(strong, _MAX_WEIGHT_DECAY):.2g}"))
    return {"optim.weight_decay": decay}


def _examples_in_batch(section: TrainSection, examples: Examples) -> float:
    """Return about how many examples an update has."""
    by_tokens = (section.batch_tokens or math.inf) / float(examples.sizes.mean())
    return min(len(examples), section.batch_examples or math.inf, by_tokens)


def default_lora(recipe: Recipe) -> dict[str, Any]:
    """Return the keys that a run with adapters has settled before its task chooses any."""
    return (
        {"model.lora.alpha": _LORA_ALPHA, "optim.name": "adamw"} if recipe.model.lora.rank else {}
    )


def with_task_lr_for_lora(before: Recipe, filled: Recipe) -> Recipe:
    """Return a recipe that a task has filled in, with any rate that it chose suited to adapters."""
    if before.optim.lr is not None or filled.optim.lr is None or not filled.model.lora.rank:
        return filled
    return filled.changed({"optim.lr": float(f"{_lora_lr(filled, filled.optim.lr):.2g}")})


def _lora_lr(recipe: Recipe, lr: float) -> float:
    """Return the learning rate of a recipe whose whole weights would be fine-tuned at `lr`."""
    if recipe.model.lora.rank and recipe.optim.name in ("adamw", "bertadam"):
        return min(_LORA_LR_FACTOR * lr, _MAX_LORA_LR)
    return lr


def default_optimiser(recipe: Recipe, steps: int, model: nn.Module) -> dict[str, Any]:
    """Return the optimiser, its constants, learning rate and warm-up, for a run of `steps`."""
    section = recipe.optim.filled({"name": "adamw"} if recipe.model.init else {}).completed()
    optimiser = str(section.name)
    width = statistics.mode([layer.in_features for layer in _linear_layers(model)] or [256])
    nominal_steps = _nominal_steps(recipe, steps)
    if recipe.model.init:
        lr = _lora_lr(recipe, _fine_tuning_lr(optimiser, width, nominal_steps))
    else:
        lr = _usual_lr(optimiser, width)
    # The warm-up stays a share if each stage or epoch has its own, since their lengths differ.
    warmup = _MUON_WARMUP_SHARE if optimiser == "muon" else _USUAL_WARMUP_SHARE
    if not recipe.stages and section.cycle == "run":
        warmup = min(round(warmup * nominal_steps), _MAX_WARMUP_STEPS)
    schedules = [section.schedule, *(stage.schedule for stage in recipe.stages or ())]
    return {
        "optim.name": optimiser,
        "optim.beta2": section.beta2,
        "optim.eps": section.eps,
        "optim.lr": float(f"{lr:.2g}"),
        "optim.warmup": warmup,
        "optim.width": width if "noam" in schedules else None,
        **section.defaults_for_length(steps),
    }


def _nominal_steps(recipe: Recipe, steps: int) -> int:
    """Return the length that the defaults of a run of `steps` updates go by.

    A `train.steps` of 100 to 999 counts as 200, one of 1,000 to 9,999 as 2,000, and so on. So a run
    that is lengthened within such a range has chosen what an unbroken one would.
    """
    if steps != recipe.train.steps or steps < _MIN_ROUNDED_STEPS or recipe.stages:
        return steps
    return int(2 * 10 ** (len(str(steps)) - 1))


def _usual_lr(optimiser: str, width: int) -> float:
    """Return an optimiser's peak learning rate for a new model of this width."""
    if optimiser in _LR_AT_ANY_WIDTH:
        return _LR_AT_ANY_WIDTH[optimiser]
    return _LR_AT_WIDTH_256[optimiser] * math.sqrt(256 / max(width, 64))


def _fine_tuning_lr(optimiser: str, width: int, steps: int) -> float:
    """Return an optimiser's peak learning rate for fine-tuning, in a run of `steps` updates."""
    if optimiser == "adamw":
        lr = _FINE_TUNING_LR_AT_WIDTH_512 * 512 / max(width, 64)
    else:
        lr = _FINE_TUNING_LR_FACTOR * _usual_lr(optimiser, width)
    share = math.sqrt(_STEPS_AT_FULL_FINE_TUNING_LR / steps)
    return lr * min(max(share, _MIN_SHARE_OF_FINE_TUNING_LR), 1)


def default_start(
    recipe: Recipe, steps: int, examples: Examples, model: nn.Module
) -> dict[str, int]:
    """Return the size of the sample for `model.start=corpus`, which is small beside the run."""
    if not starts_from_corpus(recipe):
        return {}
    assert isinstance(recipe.model, StartSection)
    batch_examples = _examples_in_batch(recipe.train, examples)
    tokens = _nominal_steps(recipe, steps) * batch_examples * examples.costs.mean()
    work = tokens * sum(weight.numel() for weight in model.parameters())
    affordable = math.floor(math.log2(work / recipe.model.work_for_each_start_token))
    whole_corpus = math.ceil(math.log2(examples.costs.sum()))
    exponent = _clamp(min(affordable, whole_corpus), *_START_TOKENS_EXPONENTS)
    return {"model.start_tokens": 2**exponent}


def default_intervals(recipe: Recipe, steps: int, epoch_steps: int) -> dict[str, int]:
    """Return how often to save and to validate, given the updates in the run and in an epoch."""
    section = recipe.valid
    # A twentieth of the run, rounded down to hundreds.
    defaults = {"checkpoint.every": _clamp(100 * (steps // 2000), 100, 1000)}
    if section.every_epochs:
        defaults["valid.every"] = section.every_epochs * epoch_steps
    elif not section.at:
        interval = _MIN_STEPS_BETWEEN_VALIDATIONS
        if recipe.model.init:
            interval = _clamp(
                _nominal_steps(recipe, steps) // _MIN_FINE_TUNING_VALIDATIONS, 1, interval
            )
        epochs = math.ceil(interval / epoch_steps)
        defaults["valid.every"] = min(epochs * epoch_steps, _MAX_STEPS_BETWEEN_VALIDATIONS)
    return defaults


def default_micro_tokens(
    model: nn.Module, phases: list[Phase], hardware: Hardware, model_share: float
) -> int:
    """Return a micro-batch size for a process that holds `model_share` of the model's weights."""
    trained, frozen_bytes = weigh_parameters(model, phases)
    return hardware.micro_tokens(
        activation_bytes(model), round(model_share * trained), round(model_share * frozen_bytes)
    )


def activation_bytes(model: nn.Module) -> int:
    """Return about how much memory the backward pass needs kept for each token."""
    # That is close to the inputs and outputs of the linear layers.
    features = sum(layer.in_features + layer.out_features for layer in _linear_layers(model))
    return max(1, 4 * features)


def choose_precision(section: TrainSection, hardware: Hardware, model: nn.Module) -> Hardware:
    """Return the hardware with bf16 for `train.precision=auto`, on a CPU where that is faster."""
    widths = [layer.in_features for layer in model.modules() if isinstance(layer, Linear)]
    is_faster = min(widths, default=0) >= _MIN_WIDTH_FOR_BF16 and hardware.multiplies_in_bf16
    if is_faster and section.precision == "auto":
        return replace(hardware, precision="bf16")
    return hardware


def total_steps(section: TrainSection, sampler: BatchSampler) -> int:
    """Return a run's number of updates, by whichever of `steps` and `epochs` is set and shorter."""
    limits = []
    if section.steps:
        limits.append(section.steps)
    if section.epochs:
        limits.append(sampler.batches_in(section.epochs))
    return min(limits)


def _linear_layers(model: nn.Module) -> list[nn.Linear]:
    """Return every linear layer of a model, from which its width and its memory are estimated."""
    return [layer for layer in model.modules() if isinstance(layer, nn.Linear)]


def _clamp(value: int, lowest: int, highest: int) -> int:
    """Return the number from `lowest` to `highest` that is nearest to `value`."""
    return min(max(value, lowest), highest)

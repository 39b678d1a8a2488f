"""The engine's choices for keys that the user and the task left open.

They come from the data and the model's shape. Only the precision and the micro-batch size, which
change what is learnt by no more than rounding, look at the hardware.
"""

import math
import statistics
from dataclasses import replace

from torch import nn

from seqmill.core.task import Examples
from seqmill.data.sampling.batch_sampler import BatchSampler
from seqmill.nn.linear import Linear
from seqmill.recipe.schema import Recipe, TrainSection
from seqmill.utils.hardware import Hardware

_RATE_AT_WIDTH_256 = {"muon": 6e-3, "adamw": 1e-3, "bertadam": 5e-4, "lamb": 1e-2, "sgd": 1e-2}
_RATE_AT_ANY_WIDTH = {"adagrad": 0.2, "nag": 0.25}
_WARMUP_SHARE = {"muon": 0.04}
_USUAL_WARMUP_SHARE = 0.1
_FINE_TUNING_RATE_SHARE = 0.25
_LEAST_WIDTH_FOR_BF16 = 128  # In narrower layers, converting costs a CPU what the products save.


def default_batch_and_epochs(recipe: Recipe, examples: Examples) -> Recipe:
    """The size of an update, and the length of the run."""
    tokens = int(examples.sizes.sum())
    choices = {}
    if recipe.train.batch_examples is None:
        exponent = round(math.log2(3 * math.sqrt(tokens)))
        choices["train.batch_tokens"] = 1 << min(max(exponent, 8), 15)
    if recipe.train.steps is None:
        # Small corpora need more passes to make enough updates.
        choices["train.epochs"] = min(max(round(5000 / math.sqrt(tokens)), 8), 40)
    return recipe.filled(choices)


def choose_precision(section: TrainSection, hardware: Hardware, model: nn.Module) -> Hardware:
    """On a CPU, `auto` is bf16 where that is known to be faster."""
    widths = [layer.in_features for layer in model.modules() if isinstance(layer, Linear)]
    gains = min(widths, default=0) >= _LEAST_WIDTH_FOR_BF16 and hardware.multiplies_in_bf16
    return (
        replace(hardware, precision="bf16") if gains and section.precision == "auto" else hardware
    )


def total_steps(section: TrainSection, sampler: BatchSampler) -> int:
    limits = [section.steps, section.epochs and sampler.batches_in(section.epochs)]
    return min(limit for limit in limits if limit)


def default_lr_and_intervals(
    recipe: Recipe, sampler: BatchSampler, model: nn.Module, hardware: Hardware, share: float
) -> Recipe:
    """The rate, its warm-up, the micro-batch size, and how often to validate and save.

    `share` is how much of the model one process holds.
    """
    recipe = recipe.model_copy(update={"optim": recipe.optim.completed()})
    steps, optimiser = total_steps(recipe.train, sampler), str(recipe.optim.name)
    warmup = _WARMUP_SHARE.get(optimiser, _USUAL_WARMUP_SHARE)
    if not recipe.stages and recipe.optim.cycle == "run":
        warmup = min(round(warmup * steps), 4000)
    linears = [layer for layer in model.modules() if isinstance(layer, nn.Linear)]
    width = statistics.mode([layer.in_features for layer in linears] or [256])
    if not (rate := _RATE_AT_ANY_WIDTH.get(optimiser)):
        rate = _RATE_AT_WIDTH_256[optimiser] * math.sqrt(256 / max(width, 64))
    schedules = [part.schedule for part in (recipe.optim, *(recipe.stages or ()))]
    if recipe.model.init is not None:
        rate *= _FINE_TUNING_RATE_SHARE
    # What backward keeps for a token is close to the inputs and outputs of the linear layers.
    activation_bytes = 4 * sum(layer.in_features + layer.out_features for layer in linears)
    trained = round(share * sum(p.numel() for p in model.parameters() if p.requires_grad))
    frozen = round(share * sum(p.numel() for p in model.parameters() if not p.requires_grad))
    every = None if recipe.valid.at else min(sampler.epoch * math.ceil(100 / sampler.epoch), 5000)
    return recipe.filled(
        {
            "optim.lr": float(f"{rate:.2g}"),
            "optim.warmup": warmup,
            "optim.width": width if "noam" in schedules else None,
            "train.micro_tokens": hardware.micro_tokens(max(1, activation_bytes), trained, frozen),
            "valid.every": recipe.valid.every_epochs * sampler.epoch
            if recipe.valid.every_epochs
            else every,
            "checkpoint.every": min(max(100 * (steps // 2000), 100), 1000),
        }
    )

"""The course of a run: for each update, its examples and its rate, through one stage or several."""

from bisect import bisect_left, bisect_right
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple, get_args

import numpy as np

from seqmill.core.task import Batch, Examples, Setup
from seqmill.data.sampling.batch_sampler import BatchSampler
from seqmill.data.sampling.mixture import Mixture
from seqmill.data.sampling.mixture_sampler import MixtureSampler
from seqmill.data.sampling.stream_sampler import StreamSampler
from seqmill.data.sequences import Ids
from seqmill.inference.evaluation import Sets, validation_sets
from seqmill.optim.schedules import Schedule
from seqmill.recipe.data import Files
from seqmill.recipe.schema import Recipe, Shrinking
from seqmill.training.setup.defaults import total_steps
from seqmill.utils.errors import InputError
from seqmill.utils.files import fingerprint
from seqmill.utils.messages import concerning


class StageRun(NamedTuple):
    """One stage, with its own recipe."""

    recipe: Recipe
    train: Examples
    valid: Sets
    sampler: BatchSampler
    schedule: Schedule


class Stages:
    def __init__(self, stage_runs: list[StageRun]) -> None:
        self.stage_runs = stage_runs
        self.bounds = list(
            accumulate((stage_run.schedule.total_steps for stage_run in stage_runs), initial=0)
        )
        self.total_steps, self.streams = (
            self.bounds[-1],
            max(stage_run.sampler.streams for stage_run in stage_runs),
        )
        self._offsets = list(
            accumulate((len(stage_run.train) for stage_run in stage_runs[:-1]), initial=0)
        )
        self.examples = (
            _Joined(stage_runs, self._offsets) if stage_runs[1:] else stage_runs[0].train
        )

    def digests(self) -> dict[str, str | None]:
        """They change whenever the examples, their weights or the validation sets do."""
        shares = [corpus_shares(stage_run.train, stage_run.recipe) for stage_run in self.stage_runs]
        sets = [[own.digest for own in stage_run.valid.values()] for stage_run in self.stage_runs]
        train = fingerprint(self.examples.digest, shares)
        return {"data.train": train, "data.valid": fingerprint(sets) if any(sets) else None}

    def stage_of(self, step: int) -> int:
        """From 0, for an update counted from 1."""
        return bisect_left(self.bounds[1:-1], step)

    def stage_run_of(self, step: int) -> StageRun:
        """Return the stage that makes update `step`, counted from 1."""
        return self.stage_runs[self.stage_of(step)]

    def batch(self, number: int) -> Ids:
        """Of `examples`, for a batch counted from 0."""
        stage = self.stage_of(number + 1)
        return (
            self.stage_runs[stage].sampler.batch(number - self.bounds[stage]) + self._offsets[stage]
        )

    def rate(self, step: int) -> float:
        stage = self.stage_of(step)
        return self.stage_runs[stage].schedule.rate(step - self.bounds[stage])

    def epochs_in(self, batches: int) -> float:
        stage = self.stage_of(batches)
        done = sum(
            stage_run.sampler.epochs_in(stage_run.schedule.total_steps)
            for stage_run in self.stage_runs[:stage]
        )
        return done + self.stage_runs[stage].sampler.epochs_in(batches - self.bounds[stage])


class _Joined(Examples):
    """Every stage's examples. A batch never holds those of two."""

    def __init__(self, stage_runs: list[StageRun], offsets: list[int]) -> None:
        self._parts, self._offsets = [stage_run.train for stage_run in stage_runs], offsets
        self.sizes = np.concatenate([part.sizes for part in self._parts])
        self.costs = np.concatenate([part.costs for part in self._parts])
        self.digest = fingerprint([part.digest for part in self._parts])

    def batch(self, ids: Ids, key: int | None) -> Batch:
        stage = bisect_right(self._offsets, ids[0]) - 1
        return self._parts[stage].batch(ids - self._offsets[stage], key)

    def where(self, index: int) -> str:
        stage = bisect_right(self._offsets, index) - 1
        return self._parts[stage].where(index - self._offsets[stage])


def build_sampler(examples: Examples, recipe: Recipe, seed: int) -> BatchSampler:
    mixture = None
    if shares := corpus_shares(examples, recipe):
        if not recipe.train.shuffle:
            raise InputError("weights and data.temperature need train.shuffle")
        mixture = Mixture.of([*map(len, examples.by_corpus().values())], shares)
    if examples.runs is not None:
        return StreamSampler(examples.sizes, examples.runs, recipe.train, seed, mixture)
    if mixture:
        return MixtureSampler(examples.sizes, examples.costs, recipe.train, seed, mixture)
    return BatchSampler(examples.sizes, examples.costs, recipe.train, seed)


def corpus_shares(examples: Examples, recipe: Recipe) -> list[float] | None:
    corpora = examples.by_corpus()
    for name in (name for name, own in corpora.items() if name and not own):
        raise InputError(f"data.train: the corpus {name} gives no example that can be used")
    return recipe.data.shares([*map(len, corpora.values())])


def spanning_stages(recipe: Recipe) -> Recipe:
    """The recipe, with a number of updates and a length that cover its stages."""
    if not recipe.stages:
        return recipe
    schedule = recipe.optim.schedule
    for key, value in (
        ("train.epochs", recipe.train.epochs),
        ("valid.patience", recipe.valid.patience),
        (f"optim.schedule={schedule}", schedule if schedule in get_args(Shrinking) else None),
    ):
        if value is not None:
            raise InputError(f"{key} cannot be combined with stages")
    sizes = [stage.steps or 0 for stage in recipe.stages]
    longest = max(stage.max_length or 0 for stage in recipe.stages)
    unset = [number for number, stage in enumerate(recipe.stages, 1) if not stage.max_length]
    if longest and unset and not recipe.data.max_length:
        raise InputError(f"stages.{unset[0]}.max_length is missing, since another stage has one")
    if longest > (recipe.data.max_length or longest):
        raise InputError(
            f"data.max_length={recipe.data.max_length} is the model's limit, and a stage asks for "
            f"{longest}; give each stage its own max_length instead"
        )
    steps = int(sum(sizes)) if min(sizes) >= 1 else None
    recipe = recipe.filled({"train.steps": steps, "data.max_length": longest or None})
    _stage_steps(recipe)
    return recipe


def build_stages(recipe: Recipe, whole: Setup, sampler: BatchSampler, cache: Path) -> Stages:
    """From a resolved recipe with its own data and plan."""
    if not recipe.stages:
        schedule = Schedule.of(recipe.optim, total_steps(recipe.train, sampler), sampler.epoch)
        return Stages(
            [
                StageRun(
                    recipe,
                    whole.train,
                    validation_sets(whole.task, recipe, cache),
                    sampler,
                    schedule,
                )
            ]
        )
    stage_runs: list[StageRun] = []
    for stage, steps in zip(recipe.stages, _stage_steps(recipe), strict=True):
        changes: dict[str, Any] = {"data.max_length": stage.max_length}
        changes |= {f"optim.{key}": getattr(stage, key) for key in ("lr", "warmup", "schedule")}
        changes = {key: value for key, value in changes.items() if value is not None}
        if (
            recipe.optim.schedule == "noam"
            and stage.schedule not in (None, "noam")
            and not stage.lr
        ):
            raise InputError(
                f"stages.{len(stage_runs) + 1}.lr is missing; optim.lr is noam's factor"
            )
        if stage.data:
            changes |= {f"data.train.{key}": None for key in Files.model_fields}
            changes["data.train.path"] = stage.data
        if stage.batch_tokens or stage.batch_examples:
            changes |= {f"train.{x}": getattr(stage, x) for x in ("batch_tokens", "batch_examples")}
        own = recipe.changed(changes | {"stages": None, "train.steps": steps})
        with concerning("stage", len(stage_runs) + 1):
            task, _, train = (
                whole if own.data == recipe.data else whole.task.setup(own, cache, whole.task)
            )
            valid = validation_sets(task, own, cache)
        sampler = build_sampler(train, own, own.seed + len(stage_runs))
        stage_runs.append(
            StageRun(own, train, valid, sampler, Schedule.of(own.optim, steps, sampler.epoch))
        )
    return Stages(stage_runs)


def _stage_steps(recipe: Recipe) -> list[int]:
    *given, last = [stage.steps for stage in recipe.stages or ()]
    if (total := recipe.train.steps) is None:
        raise InputError("train.steps is missing; set it, or give every stage a number of steps")
    sizes: list[int] = []
    for number, steps in enumerate(given, 1):
        if not steps:
            raise InputError(
                f"stages.{number}.steps is missing; only the last stage takes the rest"
            )
        # A share leaves an update for each later stage.
        left = total - sum(sizes) - (len(given) - number + 1)
        sizes.append(int(steps) if steps >= 1 else max(1, min(round(steps * total), left)))
    rest = total - sum(sizes)
    if rest < 1 or (
        last and abs((last if last >= 1 else last * total) - rest) > (last < 1) * len(given)
    ):
        raise InputError(f"the stages' steps do not add up to train.steps={total}")
    return [*sizes, rest]

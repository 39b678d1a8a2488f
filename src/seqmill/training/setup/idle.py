"""Refusing the settings that a run turns out to have no use for, once its data is known.

`recipe/unused.py` has the keys whose lack of effect follows from the other keys alone.
"""

from seqmill.parallel.choose import unused_keys
from seqmill.recipe.unused import refuse_keys
from seqmill.training.setup.defaults import default_intervals
from seqmill.training.setup.prepare import PreparedRun
from seqmill.utils.errors import InputError


def refuse_idle_settings(run: PreparedRun) -> None:
    """Raise if the run could not do what a setting asks, given its length, validation and layout.

    A resumed run keeps the settings that it began with, and only new values are checked.
    """
    keys = set(run.identity.given)
    if run.checkpoint is None:
        _check_schedules(run)
        _check_phases(run)
    else:
        past = run.checkpoint.identity.recipe
        keys = {key for key in keys if run.identity.recipe.get(key) != past.get(key)}
    reasons = _beyond_the_end(run) | _without_validation(run) | _outside_the_layout(run)
    refuse_keys(run.recipe, keys, reasons)


def _check_schedules(run: PreparedRun) -> None:
    """Raise if a learning rate would never reach its peak, or never fall as its schedule says."""
    if run.recipe.optim.schedule == "plateau" and not run.stages.stage_runs[0].valid:
        raise InputError(
            "optim.schedule=plateau lowers the learning rate when validation stalls, and this run "
            "has nothing to validate on; set data.valid, or choose another schedule"
        )
    stages = run.recipe.stages or None
    for index, stage_run in enumerate(run.stages.stage_runs):
        schedule = stage_run.schedule
        cycle_steps = schedule.total_steps
        cycle = f"stage {index + 1}" if stages else "the run"
        if schedule.restarts and schedule.epoch_steps < cycle_steps:
            cycle_steps, cycle = schedule.epoch_steps, "an epoch"
        is_stages_own = stages is not None and stages[index].warmup is not None
        is_users = is_stages_own or "optim.warmup" in run.identity.given
        if is_users and schedule.warmup_steps > cycle_steps:
            section = f"stages.{index + 1}" if is_stages_own else "optim"
            raise InputError(
                f"{section}.warmup lasts {schedule.warmup_steps:,} updates and {cycle} only "
                f"{cycle_steps:,}, so the learning rate would never reach its peak; shorten it, "
                "or leave it out"
            )


def _check_phases(run: PreparedRun) -> None:
    """Raise if a phase would still be waiting for its turn when the run ends."""
    for phase in run.task.phases(run.recipe):
        if phase.delay >= run.stages.total_steps:
            raise InputError(
                f"the {phase.module or 'model'} would wait {phase.delay:,} updates, in a run of "
                f"{run.stages.total_steps:,}, and so never be trained; shorten its delay"
            )


def _beyond_the_end(run: PreparedRun) -> dict[str, str]:
    """Return the keys that name an update or an epoch which the run never reaches, with reasons."""
    recipe = run.recipe
    steps = run.stages.total_steps
    reasons = {}
    if max(recipe.valid.at or [0]) > steps:
        reasons["valid.at"] = f"after the run's last update, which is {steps:,}"
    if min(recipe.log.trace or [0]) > steps:
        reasons["log.trace"] = f"after the run's last update, which is {steps:,}"
    schedules = [stage_run.schedule for stage_run in run.stages.stage_runs]
    last_epoch = max((each.total_steps - 1) // each.epoch_steps + 1 for each in schedules)
    if (recipe.optim.anneal_from or 0) > last_epoch and not recipe.optim.epoch_rates:
        reasons["optim.anneal_from"] = f"after the run's last epoch, which is {last_epoch:,}"
    if last_epoch == 1:
        keys = ("optim.epoch_decay", "optim.epoch_rates")
        reasons |= dict.fromkeys(keys, "in a run that ends with its first epoch")
    return reasons


def _without_validation(run: PreparedRun) -> dict[str, str]:
    """Return the `valid.*` keys with a reason, if the run has nothing to validate on."""
    if any(stage_run.valid for stage_run in run.stages.stage_runs):
        return {}
    keys = {key for key in run.identity.recipe if key.startswith("valid.")}
    keys.remove("valid.max_examples")  # This is an upper bound, which such a run keeps to.
    # A copy of a run's `recipe.yaml` repeats the interval that was chosen for it.
    epoch_steps = run.stages.stage_runs[0].sampler.batches_per_epoch
    usual = default_intervals(run.recipe, run.stages.total_steps, epoch_steps)
    is_usual = run.recipe.valid.every == usual.get("valid.every")
    # A recipe may be tried on a sample of its corpus that is too small to spare a slice.
    if (is_usual and "valid.every" in run.identity.given) or run.recipe.data.validation_sets():
        keys -= {"valid.every", "valid.every_epochs"}
    return dict.fromkeys(sorted(keys), "in a run that has no data.valid and holds nothing out")


def _outside_the_layout(run: PreparedRun) -> dict[str, str]:
    """Return the `parallel.*` keys that the run's processes and strategy ignore, with reasons."""
    section = run.recipe.parallel
    processes = run.identity.processes
    if processes == section.processes == 1 and "parallel.processes" in run.identity.given:
        return {}  # A recipe for several processes may be tried in one, with the same result.
    where = f"under parallel.strategy={section.strategy}" if processes > 1 else "in one process"
    reasons = dict.fromkeys(unused_keys(section, processes), where)
    if section.processes != processes:
        reasons["parallel.processes"] = f"under a launcher that has started {processes}"
    return reasons

"""Choosing the models to average: those that are named, or a run's last or best."""

from collections.abc import Sequence
from pathlib import Path

from seqmill.core.model_folder import CHECKPOINT_INDEX, CONFIG, ModelFolder
from seqmill.core.model_record import identify
from seqmill.core.run_folder import RunFolder
from seqmill.inference.evaluate_command import run_evaluation
from seqmill.inference.loading import load_model
from seqmill.training.checkpoints import Checkpoints, is_intact, step_of
from seqmill.utils.errors import InputError
from seqmill.utils.messages import counted, log, quiet


def choose_models(locations: Sequence[Path], last: int | None, best: int | None) -> list[Path]:
    """Return the folders of the models that the arguments of `average` ask for, or raise."""
    if last is not None and best is not None:
        raise InputError("give --last or --best, not both")
    if len(locations) > 1:
        if last is not None or best is not None:
            raise InputError("--last and --best choose from one run; leave them out of a list")
        return _named_models(locations)
    run = RunFolder(locations[0])
    if not run.is_marked():
        raise InputError(f"{run.path} is not a run folder; name a run, or two or more models")
    return _last_checkpoints(run, last) if best is None else _best_models(run, best)


def _named_models(locations: Sequence[Path]) -> list[Path]:
    """Return the model folder of each location, and raise if one is unusable or named twice."""
    folders: dict[Path, Path] = {}
    for location in locations:
        folder = RunFolder(location).model if RunFolder(location).is_marked() else location
        if not (folder / CONFIG).is_file():
            raise InputError(
                f"{location} is not a checkpoint, a model folder or a run with a model"
            )
        if (folder / CHECKPOINT_INDEX).exists():
            with quiet():
                if not is_intact(folder):
                    raise InputError(f"{folder} is damaged: it does not match its checksums")
        if folder.resolve() in folders:
            raise InputError(f"{location} is named twice")
        folders[folder.resolve()] = folder
    return list(folders.values())


def _last_checkpoints(run: RunFolder, count: int | None) -> list[Path]:
    """Return a run's last `count` intact checkpoints, or else all of them, oldest first."""
    checkpoints: list[Path] = []
    for path in reversed(Checkpoints(run.checkpoints).all()):
        if len(checkpoints) != count and is_intact(path):
            checkpoints.insert(0, path)
    if len(checkpoints) < (count or 1):
        asked = f", and --last asks for {count}" if count else ""
        raise InputError(
            f"{run.path} has {counted(len(checkpoints), 'whole checkpoint')}{asked}; a run keeps "
            "more with checkpoint.keep and checkpoint.every"
        )
    return checkpoints


def _best_models(run: RunFolder, count: int) -> list[Path]:
    """Return the `count` best of the models that a run has kept, by its `valid.metric`.

    Those that the run validated come first. Only if they are too few are the others scored too.
    """
    metric = run.read_recipe()["valid.metric"]
    recorded = _kept_models(run)
    if len(recorded) < count:
        raise InputError(
            f"{run.path} has kept {counted(len(recorded), 'model')}, and --best asks for {count}; "
            "a run keeps every model that it validates with valid.snapshots=true"
        )
    higher_is_better = ModelFolder.open(next(iter(recorded))).task.metrics.get(metric, False)
    scores = {path: each[metric] for path, each in recorded.items() if metric in each}
    if len(scores) < count:
        scores |= {path: _score(run, path, metric) for path in recorded if path not in scores}
    chosen = sorted(scores, key=scores.__getitem__, reverse=higher_is_better)[:count]
    for path in chosen:
        log.info(f"{path}: {metric} {scores[path]:.4g}")
    return chosen[::-1]


def _kept_models(run: RunFolder) -> dict[Path, dict[str, float]]:
    """Return each distinct model of a run's latest stage, newest first, with any scores it has."""
    checkpoints = [*Checkpoints(run.checkpoints).all(), *Checkpoints(run.before_decay).all()]
    paths = [*filter(is_intact, checkpoints), *Checkpoints(run.snapshots).all()]
    paths.sort(key=step_of, reverse=True)
    if run.model.is_dir():
        paths.append(run.model)
    identified = [(path, *identify(path)) for path in paths]
    # Each stage is validated at its own length, so the scores of two cannot be compared.
    stage = max((record.stage for _, _, record in identified if record), default=0)
    by_digest: dict[str, tuple[Path, dict[str, float]]] = {}
    for path, identity, record in identified:
        is_new = identity.sha256 not in by_digest or not by_digest[identity.sha256][1]
        if is_new and (record is None or record.stage == stage):
            by_digest[identity.sha256] = (path, record.scores if record else {})
    return dict(by_digest.values())


def _score(run: RunFolder, model: Path, metric: str) -> float:
    """Return a metric of a model that its run did not validate, on that run's validation data."""
    log.info(f"Scoring {model}, which the run did not validate")
    try:
        with quiet():
            loaded = load_model([model])._replace(recipe=run.recipe)
            metrics = run_evaluation(loaded, {}).metrics
    except InputError as error:
        raise InputError(f"--best needs the validation data of {run.path}: {error}") from error
    if metric not in metrics:
        raise InputError(f"{model} has no {metric}; train with valid.snapshots=true, or use --last")
    return metrics[metric]

"""Finding out which model a run starts from and what it has seen, even if it has no records."""

from contextlib import suppress
from pathlib import Path

from seqmill.core.model_folder import CHECKPOINT_INDEX, ModelFolder
from seqmill.core.model_record import ModelIdentity, identify
from seqmill.core.run_folder import RunFolder
from seqmill.data.seen.history import History
from seqmill.data.seen.record import SeenRecord
from seqmill.recipe.data import CorpusSection
from seqmill.recipe.parse import parse
from seqmill.training.checkpoints import Checkpoints, RunFingerprint, read_checkpoint
from seqmill.training.stages import set_up_stages, training_digest
from seqmill.utils.errors import InputError
from seqmill.utils.messages import log, quiet


def identify_origin(origin: ModelFolder) -> ModelIdentity:
    """Return which weights `model.init` has. Those of 0.1.0 have their update only in their run."""
    identity, record = identify(origin.path)
    if record is not None:
        return identity
    run = RunFolder(origin.path.parent)
    with suppress(InputError):
        if (origin.path / CHECKPOINT_INDEX).is_file():
            identity.update = read_checkpoint(origin.path).state.step
        elif run.is_marked() and origin.path == run.model:
            for path in Checkpoints(run.checkpoints).all()[-1:]:
                state = read_checkpoint(path).state
                identity.update = state.step if state.best.step is None else state.best.step
    return identity


def inherited_record(origin: ModelFolder, cache: Path) -> SeenRecord | None:
    """Return the record of `model.init`, or else one made from its run's training files."""
    if record := SeenRecord.read(origin.path, cache):
        return record
    # A run keeps its model one folder down, and its checkpoints and snapshots two.
    runs = [run for run in map(RunFolder, origin.path.resolve().parents[:2]) if run.is_marked()]
    has_corpora = isinstance(origin.task.recipe_type().data, CorpusSection)
    if not runs or not has_corpora:
        return None
    log.info(f"Reading the data of {runs[0].path}, to know what its model has seen")
    checkpoints = Checkpoints(runs[0].checkpoints)
    try:
        with quiet():
            checkpoints.find_newest()
            if checkpoints.newest is None:
                raise InputError("it has no checkpoint")
            return _record_of_run(origin, checkpoints.newest.identity, cache)
    except InputError as error:
        log.warning(f"what model.init was trained on is unknown, so scores may count it: {error}")
        return None


def _record_of_run(origin: ModelFolder, past: RunFingerprint, cache: Path) -> SeenRecord:
    """Read a run's training data as it did, and raise unless that gives the same examples."""
    schema = origin.task.recipe_type
    # A stored file may name no code, and the keys beside one that does have no sense without it.
    code_sections = {key.partition(".")[0] for key in schema.code_keys}
    known_keys = {key for key, _ in schema.walk() if key.partition(".")[0] not in code_sections}
    recipe = parse(schema, {key: past.recipe[key] for key in known_keys & past.recipe.keys()})
    history = History(SeenRecord(began_unrecorded=True), cache, is_resuming=True)
    with history.made_current():
        setup = origin.task.setup(recipe, cache, origin.task)
        stages = set_up_stages(setup.recipe, setup, cache)
    digest = training_digest([(stage_recipe, data.train) for stage_recipe, data in stages])
    if digest != past.data["data.train"]:
        raise InputError("the files of its data.train have changed")
    return history.record

"""Refusing a new run that could not fairly be ranked with those that its sweep has already."""

from collections.abc import Iterable, Mapping
from typing import Any

from seqmill.recipe.schema import Recipe
from seqmill.recipe.sources import Settings
from seqmill.reporting.comparability import may_change_data
from seqmill.reporting.summary import Texts
from seqmill.reporting.sweep_folder import SweepFolder, SweepRecord
from seqmill.utils.errors import InputError


def check_same_data(
    given: Texts,
    recipe: Recipe,
    digests: dict[str, str | None],
    record: SweepRecord,
    folder: SweepFolder,
) -> None:
    """Raise if a new run's data differs from a finished one's, and no varied key explains that."""
    keys = list(filter(may_change_data, record.varied))
    for swept in record.runs.values():
        conditions = swept.result and swept.result.conditions
        if conditions and all(swept.settings.get(key) == given.get(key) for key in keys):
            # Training leaves out what validation has, so a change there changes both.
            causes = ("data.valid", "data.train") if recipe.data.valid.given else digests
            for split in causes:
                if digests[split] != conditions.data.get(split):
                    raise InputError(
                        f"{split} has changed since the sweep in {folder.path} began, so new runs "
                        "could not be compared with its others; choose a new out"
                    )


def earlier_data_keys(given: Texts, record: SweepRecord) -> dict[str, str | None]:
    """Return a finished run's values of the varied data keys, if none has a new run's values."""
    keys = list(filter(may_change_data, record.varied))
    finished = [swept.settings for swept in record.runs.values() if swept.result]
    earlier = [{key: settings.get(key) for key in keys} for settings in finished]
    return earlier[0] if earlier and {key: given.get(key) for key in keys} not in earlier else {}


def check_same_defaults(
    chosen: Iterable[Settings], kept: Mapping[str, Any], folder: SweepFolder
) -> None:
    """Raise if a new run has `chosen` another value than one that lengthened runs have `kept`."""
    keys = {key for values in chosen for key in kept if values.get(key, kept[key]) != kept[key]}
    if keys:
        settings = " ".join(f"{key}={kept[key]}" for key in sorted(keys))
        raise InputError(
            f"the runs in {folder.path} began at another length, and keep the defaults that they "
            f"chose then; so that new runs can be compared with them, add {settings}"
        )

"""Having the teachers write what the cache lacks, and handing the pairs to the run's history.

Every way of preparing a run calls `add_translations`, which translates alone if it must. A run of
several processes calls `translate_together` first, so that nothing is left to do.
"""

import gc
import time
from datetime import timedelta
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import torch

from seqmill.core.model_record import ModelIdentity
from seqmill.data.seen.history import History
from seqmill.data.seen.record import SeenRecord
from seqmill.data.translated import Translation
from seqmill.parallel.group import ProcessGroup
from seqmill.recipe.pairs import PairDataSection
from seqmill.training.checkpoints import Checkpoint
from seqmill.training.setup import resume
from seqmill.training.setup.request import Request
from seqmill.training.setup.teachers.assignment import SAMPLE_LINES, Assignment
from seqmill.training.setup.teachers.teacher import Translator
from seqmill.utils.errors import InputError
from seqmill.utils.escaping import quoted
from seqmill.utils.hardware import Hardware
from seqmill.utils.memory import release_freed_memory
from seqmill.utils.messages import counted, log

_SECONDS_BETWEEN_MESSAGES = 15


class Teachers(NamedTuple):
    """What a run records of its teachers."""

    digests: dict[str, str]  # A resumed run knows them by these, which are by key.
    models: list[ModelIdentity]  # Its model card names these.


def add_translations(
    history: History, request: Request, cache: Path, checkpoint: Checkpoint | None
) -> Teachers:
    """Give a history the corpora that teachers complete, and all that those teachers have seen."""
    assignments = _open_assignments(request, cache, checkpoint)
    for assignment in assignments:
        allows_loss = history.is_resuming or not assignment.given.reading.strict
        if request.is_dry_run and sum(assignment.missing().values()) > SAMPLE_LINES:
            corpus = assignment.stand_in(request.hardware, request.processes, allows_loss)
        else:
            _translate_missing(assignment, request.hardware, ProcessGroup())
            corpus = assignment.corpus(allows_loss)
        history.translated[assignment.name] = corpus
        for folder in () if history.is_complete else assignment.teacher.folders:
            if record := SeenRecord.read(folder.path, cache):
                history.add_teacher(record)
    models = {model.sha256: model for each in assignments for model in each.teacher.identities}
    return Teachers(_digests(assignments), list(models.values()))


def translate_together(
    request: Request, cache: Path, checkpoint: Checkpoint | None, group: ProcessGroup
) -> None:
    """Share out the blocks that the cache lacks. Every process must call this."""
    with group.working_apart():
        assignments = _open_assignments(request, cache, checkpoint)
    main_digests, *other_ranks = group.all_gather_json(_digests(assignments))
    for rank, digests in enumerate(other_ranks, 1):
        for key in main_digests | digests:
            if main_digests.get(key) != digests.get(key):
                raise InputError(
                    f"{key} differs between process 0 and process {rank}; every process needs the "
                    "same recipe and the same files"
                )
    for assignment in assignments:
        _translate_missing(assignment, request.hardware, group)


def _open_assignments(
    request: Request, cache: Path, checkpoint: Checkpoint | None
) -> list[Assignment]:
    """Return the corpora that have a teacher, and raise if they are not the resumed run's."""
    data = request.recipe.data
    if not isinstance(data, PairDataSection):
        return []
    assignments = [Assignment(data, name, cache) for name in data.translated()]
    if checkpoint is not None:
        resume.check_teachers(request.recipe, _digests(assignments), checkpoint.identity)
    return assignments


def _digests(assignments: list[Assignment]) -> dict[str, str]:
    """Return the digests of all the assignments, by key."""
    return {key: digest for each in assignments for key, digest in each.digests().items()}


def _translate_missing(assignment: Assignment, hardware: Hardware, group: ProcessGroup) -> None:
    """Translate the blocks that any process's cache lacks, and then free the teacher's memory."""
    with group.working_apart():
        own = assignment.missing()
        # Another recipe may have filled the cache, and this one may use its text the wrong way.
        needs_check = group.is_main and not assignment.is_checked
    missing = {name: lines for each in group.all_gather_json(own) for name, lines in each.items()}
    with group.working_apart():
        translator = assignment.teacher.load(hardware) if missing or needs_check else None
        if translator and needs_check:
            assignment.check_direction(translator)
    if translator is None:
        return
    if missing:
        _translate_in_rounds(assignment, translator, missing, group)
    del translator
    gc.collect()
    release_freed_memory()
    if hardware.device.type == "cuda":
        torch.cuda.empty_cache()


def _translate_in_rounds(
    assignment: Assignment, translator: Translator, missing: dict[str, int], group: ProcessGroup
) -> None:
    """Have each process translate one block at a time, and all store the blocks of each round."""
    progress = _Progress(assignment, sum(missing.values()))
    blocks = assignment.blocks_named(missing)
    for _ in range(0, len(missing), group.world_size):
        with group.working_apart():
            batch = list(islice(blocks, group.world_size))
            own = translator.translate(batch[group.rank]) if group.rank < len(batch) else []
        by_rank = [[Translation(*x) for x in each] for each in group.all_gather_json(own)]
        # The others write only if their machine has a cache of its own.
        for is_turn in (group.is_main, not group.is_main):
            with group.working_apart():
                for texts, translations in zip(batch, by_rank, strict=False) if is_turn else ():
                    assignment.store(texts, translations)
        progress.add(batch, by_rank)


class _Progress:
    """The messages that say how far a teacher has come."""

    def __init__(self, assignment: Assignment, lines: int) -> None:
        """Announce that `lines` of a corpus are to be translated."""
        self.lines_left = lines
        self._lines = lines
        self._faults = 0
        self._assignment = assignment
        self._started = self._last_message = time.monotonic()
        kept = assignment.lines - lines
        log.info(
            f"{assignment.key}: translating {counted(lines, 'line')} with {assignment.teacher.name}"
            + (f"; the cache has the other {kept:,}" if kept else "")
        )

    def add(self, blocks: list[list[str]], translations: list[list[Translation]]) -> None:
        """Count one round. The first shows a translation, for the user to judge early."""
        key = self._assignment.key
        is_first = self.lines_left == self._lines
        if is_first and not translations[0][0].fault:
            log.info(f"{key}: {quoted(blocks[0][0])} gives {quoted(translations[0][0].text)}")
        self.lines_left -= sum(map(len, blocks))
        self._faults += sum(bool(each.fault) for block in translations for each in block)
        now = time.monotonic()
        if is_first or not self.lines_left or now - self._last_message >= _SECONDS_BETWEEN_MESSAGES:
            self._last_message = now
            done = self._lines - self.lines_left
            rate = done / max(now - self._started, 1e-9)
            figures = [f"translated {done:,}/{self._lines:,}", f"{rate:,.1f} lines/s"]
            if self._faults:
                figures.append(f"{self._faults:,} unusable")
            if self.lines_left:
                figures.append(f"{timedelta(seconds=round(self.lines_left / rate))} left")
            log.info(f"{key}: {'  '.join(figures)}")

"""The logger that keeps `OUT/trackers` current, and has a process send the run to each tracker."""

import math
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import Any

from seqmill.core.run_folder import RunFolder
from seqmill.inference.evaluation import Evaluation
from seqmill.reporting.paths import ShortNames
from seqmill.training.logs.logger import RunLogger
from seqmill.training.logs.rows import Row
from seqmill.training.logs.trackers import files
from seqmill.training.logs.trackers.files import Ending, Outcome, SampleTable, TrackedRun
from seqmill.training.logs.trackers.process import SenderProcess
from seqmill.training.logs.trackers.steps import StepReader
from seqmill.training.setup.prepare import TrainContext
from seqmill.training.triggers import Triggers
from seqmill.utils.files import fingerprint


class TrackerLogger(RunLogger):
    """A logger that sends the recipe, the rows and the samples to each of `log.trackers`."""

    def __init__(self, context: TrainContext, folder: RunFolder) -> None:
        """Note how far the last command came, before its rows past the checkpoint are dropped."""
        self._context = context
        self._folder = folder
        self._files = files.TrackerFolder(folder.trackers)
        self._trackers = list(dict.fromkeys(context.recipe.log.trackers or ()))
        self._reached = self._last_logged_step()
        self._senders: list[SenderProcess] = []
        self._outcome: Outcome = "failed"
        self._has_started = False

    def on_start(self) -> None:
        """Store the tracked run, and start each tracker's process."""
        self._has_started = True
        self._store_run()
        self._start_senders(self._trackers)

    def on_row(self, row: Row) -> None:
        """Try again with any tracker that has failed. The row itself is in `metrics.jsonl`."""
        for sender in self._senders:
            sender.restart_if_due()

    def on_validation(self, validation: Evaluation) -> None:
        """Store the validation's samples as one table."""
        rows = [
            ({"Set": name} if name else {}) | sample.texts
            for name, samples in validation.samples.items()
            for sample in samples
        ]
        if rows:
            columns = list(dict.fromkeys(column for row in rows for column in row))
            data = [[row.get(column, "") for column in columns] for row in rows]
            table = SampleTable(columns=columns, data=data)
            files.write(self._files.samples(self._context.state.step), table)

    def on_end(self) -> None:
        """Note how the run ended. One that had finished goes to the trackers that lack some."""
        self._outcome = "finished" if Triggers(self._context).is_finished() else "stopped"
        if not self._has_started:
            self._store_run()
            self._start_senders(self._files.lacking(self._trackers, self._reached))

    def close(self) -> None:
        """Give the trackers some time to take the rest. A run that must leave gives them less."""
        state, triggers = self._context.state, Triggers(self._context)
        best = {} if state.best.step is None else {"step": state.best.step, **state.best.metrics}
        ending = Ending(
            outcome=self._outcome,
            owes_validation=self._outcome != "finished"
            and (triggers.should_validate() or triggers.should_validate_start()),
            best={name: value for name, value in best.items() if math.isfinite(value)},
        )
        seconds = math.inf if self._outcome == "finished" else files.PATIENCE_SECONDS / 2
        deadline = time.monotonic() + seconds
        with ExitStack() as stack:
            for sender in self._senders:
                stack.callback(sender.kill)
            for sender in self._senders:
                sender.end(ending)
            for sender in self._senders:
                sender.wait(deadline)

    def _start_senders(self, trackers: Sequence[str]) -> None:
        """Start a process for each of these trackers."""
        for name in trackers:
            self._senders.append(SenderProcess(name, self._files.path, self._folder.metrics))

    def _last_logged_step(self) -> int:
        """Return the last update in `metrics.jsonl`, or 0 if there is none."""
        with suppress(OSError), self._folder.metrics.open("rb") as metrics:
            reader = StepReader(metrics, self._files)
            while reader.read() is not None:
                pass
            return reader.last.number if reader.last else 0
        return 0

    def _store_run(self) -> None:
        """Write the tracked run, which is a new one if steps that were sent would now differ."""
        context, step = self._context, self._context.state.step
        identity, free_keys = context.identity, context.recipe.free_keys()
        deciding = {key: x for key, x in identity.recipe.items() if key not in free_keys}
        names = ShortNames(_texts_in(identity.recipe))
        recipe = {key: _without_folders(value, names) for key, value in identity.recipe.items()}
        run = TrackedRun(
            id=uuid.uuid4().hex[:16],
            name=self._folder.path.resolve().name,
            fixed={key: x for key, x in recipe.items() if key in deciding and x is not None},
            free={key: x for key, x in recipe.items() if key not in deciding and x is not None},
            fingerprint=fingerprint(deciding, identity.data, identity.total_steps),
            times_lengthened=len(context.state.shorter_runs),
            reached=self._reached,
        )
        if past := files.read(self._files.run, TrackedRun):
            run.reached = max(past.reached, self._reached)
            is_unchanged = past.fingerprint == run.fingerprint or 0 < step >= run.reached
            if is_unchanged and past.times_lengthened == run.times_lengthened:
                run.id, run.name, run.follows = past.id, past.name, past.follows
            else:
                run.name += f" ({identity.total_steps:,} updates)"
                run.follows, run.reached = past.id, step
        run.free |= {"seqmill.follows": run.follows} if run.follows else {}
        files.write(self._files.run, run)


def _texts_in(value: Any) -> Iterator[str]:
    """Yield every text in a nest of lists and dictionaries."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(item)


def _without_folders(value: Any, names: ShortNames) -> Any:
    """Return a recipe's value with the short name of each absolute path in it."""
    if isinstance(value, dict):
        return {key: _without_folders(item, names) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_folders(item, names) for item in value]
    return names.of(value) if isinstance(value, str) else value

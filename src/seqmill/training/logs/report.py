"""What a run keeps for its report: events, the data's statistics and the best model's samples."""

import time
from datetime import datetime
from pathlib import Path

from pydantic import BaseModel

from seqmill.core.run_folder import RunFolder
from seqmill.report.contents import Event, Samples, Shown
from seqmill.report.page import write_report
from seqmill.training.logs.statistics import statistics_of
from seqmill.training.setup.prepare import TrainContext
from seqmill.training.validation import Validation
from seqmill.utils.files import atomic_write

_SECONDS_BETWEEN_REPORTS = 20


class ReportLogger:
    """Only the leader's writes anything."""

    def __init__(self, context: TrainContext, folder: RunFolder) -> None:
        self._job, self._folder, self._leads = context, folder, context.strategy.group.is_main
        self._reported = time.monotonic()

    def begin(self) -> None:
        if not self._leads:
            return
        context, again = self._job, self._folder.events.exists()
        self._folder.write_recipe(context.recipe)
        _write(self._folder.statistics, statistics_of(context.stages.stage_runs[0]))
        kind, processes = "resumed" if again else "started", context.identity.processes
        each = f"{processes} processes, each " * (processes > 1)
        self.note(kind, f"{kind.capitalize()}: {each}{context.hardware}")

    def note(self, kind: str, text: str) -> None:
        """Unlike the rows of `metrics.jsonl`, an event outlasts a return to a checkpoint."""
        if self._leads:
            now = datetime.now().astimezone().isoformat(" ", "seconds")
            event = Event(time=now, step=self._job.state.step, kind=kind, text=text)
            with self._folder.events.open("a", encoding="utf-8") as file:
                file.write(event.model_dump_json() + "\n")

    def validated(self, found: Validation, best: bool) -> None:
        step = self._job.state.step
        for ending, text in found.reports.items():
            self._folder.keep_outputs(step, ending, text)
        if best and self._leads:
            shown = [
                Shown(set=name, texts=texts, attention=attention and attention._asdict())
                for name, own in found.samples.items()
                for texts, attention in own
            ]
            _write(self._folder.samples, Samples(step=step, samples=shown))

    def report(self, at_once: bool = False) -> None:
        if self._leads and (
            at_once or time.monotonic() - self._reported > _SECONDS_BETWEEN_REPORTS
        ):
            write_report([self._folder.path], self._folder.report)
            self._reported = time.monotonic()


def _write(path: Path, content: BaseModel) -> None:
    with atomic_write(path) as tmp_path:
        tmp_path.write_text(content.model_dump_json(), "utf-8")

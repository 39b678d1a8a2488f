"""What a run keeps for its report: events, the data's statistics and the best model's samples."""

import time
from datetime import datetime
from pathlib import Path

from pydantic import BaseModel

from seqmill.core.run_folder import RunFolder
from seqmill.report.contents import Event, Samples, Shown
from seqmill.report.page import write_report
from seqmill.training.logs.statistics import statistics_of
from seqmill.training.setup.prepare import Job
from seqmill.training.validation import Validation
from seqmill.utils.files import staged

_SECONDS_BETWEEN_REPORTS = 20


class Chronicle:
    """Only the leader's writes anything."""

    def __init__(self, job: Job, folder: RunFolder) -> None:
        self._job, self._folder, self._leads = job, folder, job.strategy.group.leads
        self._reported = time.monotonic()

    def begin(self) -> None:
        if not self._leads:
            return
        job, again = self._job, self._folder.events.exists()
        self._folder.write_recipe(job.recipe)
        _write(self._folder.statistics, statistics_of(job.course.legs[0]))
        kind, processes = "resumed" if again else "started", job.identity.processes
        each = f"{processes} processes, each " * (processes > 1)
        self.note(kind, f"{kind.capitalize()}: {each}{job.hardware}")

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
    with staged(path) as draft:
        draft.write_text(content.model_dump_json(), "utf-8")

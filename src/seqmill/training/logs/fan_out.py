"""The one logger that a run talks to, and the list of destinations behind it."""

from collections.abc import Callable
from contextlib import suppress

from seqmill.core.run_folder import RunFolder
from seqmill.inference.evaluation import Evaluation
from seqmill.training.logs.caller import Caller, CallerLogger
from seqmill.training.logs.console import ConsoleLogger
from seqmill.training.logs.logger import RunLogger
from seqmill.training.logs.metrics import MetricsLogger
from seqmill.training.logs.provenance import ProvenanceLogger
from seqmill.training.logs.report import ReportLogger
from seqmill.training.logs.rows import Row
from seqmill.training.logs.trackers.logger import TrackerLogger
from seqmill.training.setup.prepare import TrainContext
from seqmill.utils.messages import log
from seqmill.utils.ownership import check_owned


def build_logger(context: TrainContext, folder: RunFolder, caller: Caller) -> RunLogger:
    """Return this process's logger, which does nothing except on the main process."""
    if not context.strategy.group.is_main:
        return RunLogger()
    loggers: dict[str, RunLogger] = {
        str(folder.metrics): MetricsLogger(context.state, folder.metrics)
    }
    loggers[str(folder.provenance)] = ProvenanceLogger(context, folder)
    if context.recipe.log.tensorboard:
        from seqmill.training.logs.tensorboard import TensorBoardLogger  # It is slow to import.

        loggers[str(folder.tensorboard)] = TensorBoardLogger(context.state, folder.tensorboard)
    # The report reads metrics.jsonl, and the console tells of files that are already written.
    loggers["the report"] = ReportLogger(context, folder)
    loggers["the console"] = ConsoleLogger(context, folder, caller)
    if context.recipe.log.trackers:  # These read metrics.jsonl too, and may be slow to close.
        loggers[str(folder.trackers)] = TrackerLogger(context, folder)
    if caller.wants_rows:
        loggers["the rows for on_row"] = CallerLogger(caller, folder.metrics)
    return FanOutLogger(loggers, folder)


class FanOutLogger(RunLogger):
    """A logger that passes every call on to several others, in order, and outlives their errors.

    No log is worth losing a run for. It raises only if the run has lost its folder.
    """

    def __init__(self, loggers: dict[str, RunLogger], folder: RunFolder) -> None:
        """Take the loggers by the name of what each one writes."""
        self._loggers = loggers
        self._folder = folder
        self._failed: set[str] = set()

    def on_start(self) -> None:
        """Tell every logger that training starts."""
        self._call_if_owned(lambda logger: logger.on_start())

    def on_update(self, row: Row) -> None:
        """Pass an update's figures to every logger, without reading a file for every update."""
        self._call(lambda logger: logger.on_update(row))

    def on_row(self, row: Row) -> None:
        """Pass a row of metrics to every logger."""
        self._call_if_owned(lambda logger: logger.on_row(row))

    def on_validation(self, validation: Evaluation) -> None:
        """Pass a validation's results to every logger."""
        self._call_if_owned(lambda logger: logger.on_validation(validation))

    def on_event(self, kind: str, text: str) -> None:
        """Pass an event to every logger."""
        self._call_if_owned(lambda logger: logger.on_event(kind, text))

    def before_save(self) -> None:
        """Tell every logger that a checkpoint is about to be saved."""
        self._call_if_owned(lambda logger: logger.before_save())

    def on_end(self) -> None:
        """Tell every logger that training has ended."""
        self._call_if_owned(lambda logger: logger.on_end())

    def close(self) -> None:
        """Close every logger, even if closing one of them fails, as it may on a full disk."""
        for logger in self._loggers.values():
            with suppress(OSError):
                logger.close()

    def _call_if_owned(self, hook: Callable[[RunLogger], None]) -> None:
        """Call a hook on every logger, or raise if the run's folder is no longer its own."""
        check_owned(self._folder.path)
        self._call(hook)

    def _call(self, hook: Callable[[RunLogger], None]) -> None:
        """Call a hook on every logger, and warn of each logger's first failure."""
        for name, logger in self._loggers.items():
            try:
                hook(logger)
            except Exception as error:
                check_owned(self._folder.path)
                if name not in self._failed:
                    self._failed.add(name)
                    log.warning(f"{name} could not be written, and the run goes on: {error}")

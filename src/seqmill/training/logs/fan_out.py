"""The one logger that a run talks to, and the list of destinations behind it."""

from contextlib import ExitStack

from seqmill.core.run_folder import RunFolder
from seqmill.inference.evaluation import Evaluation
from seqmill.training.logs.console import ConsoleLogger
from seqmill.training.logs.logger import RunLogger
from seqmill.training.logs.metrics import MetricsLogger
from seqmill.training.logs.report import ReportLogger
from seqmill.training.logs.rows import Row
from seqmill.training.setup.prepare import TrainContext


def build_logger(context: TrainContext, folder: RunFolder) -> RunLogger:
    """Return this process's logger, which does nothing except on the main process."""
    if not context.strategy.group.is_main:
        return FanOutLogger([])
    loggers: list[RunLogger] = [MetricsLogger(context.state, folder.metrics)]
    if context.recipe.log.tensorboard:
        from seqmill.training.logs.tensorboard import TensorBoardLogger  # It is slow to import.

        loggers.append(TensorBoardLogger(context.state, folder.tensorboard))
    # The report reads metrics.jsonl, and the console tells of files that are already written.
    return FanOutLogger([*loggers, ReportLogger(context, folder), ConsoleLogger(context, folder)])


class FanOutLogger(RunLogger):
    """A logger that passes every call on to each logger of a list, in order."""

    def __init__(self, loggers: list[RunLogger]) -> None:
        self._loggers = loggers

    def on_start(self) -> None:
        """Tell every logger that training starts."""
        for logger in self._loggers:
            logger.on_start()

    def on_update(self, row: Row) -> None:
        """Pass an update's figures to every logger."""
        for logger in self._loggers:
            logger.on_update(row)

    def on_row(self, row: Row) -> None:
        """Pass a row of metrics to every logger."""
        for logger in self._loggers:
            logger.on_row(row)

    def on_validation(self, validation: Evaluation) -> None:
        """Pass a validation's results to every logger."""
        for logger in self._loggers:
            logger.on_validation(validation)

    def on_event(self, kind: str, text: str) -> None:
        """Pass an event to every logger."""
        for logger in self._loggers:
            logger.on_event(kind, text)

    def before_save(self) -> None:
        """Tell every logger that a checkpoint is about to be saved."""
        for logger in self._loggers:
            logger.before_save()

    def on_end(self) -> None:
        """Tell every logger that training has ended."""
        for logger in self._loggers:
            logger.on_end()

    def close(self) -> None:
        """Close every logger, even if closing one of them fails, as it may on a full disk."""
        with ExitStack() as stack:
            for logger in self._loggers:
                stack.callback(logger.close)

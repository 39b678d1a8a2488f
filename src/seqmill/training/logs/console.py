"""The logger that talks to the person at the keyboard, on stderr."""

from seqmill.core.run_folder import RunFolder
from seqmill.training.logs.announce import announce_end, announce_start
from seqmill.training.logs.caller import Caller
from seqmill.training.logs.logger import RunLogger
from seqmill.training.logs.progress import ProgressDisplay, validation_lines
from seqmill.training.logs.rows import Row
from seqmill.training.setup.prepare import TrainContext
from seqmill.utils.messages import log


class ConsoleLogger(RunLogger):
    """A logger that describes the run, shows its progress, and says where its results are."""

    def __init__(self, context: TrainContext, folder: RunFolder, caller: Caller) -> None:
        self._context = context
        self._folder = folder
        self._progress = ProgressDisplay(context.state.step, context.stages.total_steps, caller)

    def on_start(self) -> None:
        """Describe the run, and start the progress display."""
        announce_start(self._context, self._folder)
        self._progress.start()

    def on_update(self, row: Row) -> None:
        """Refresh the progress display with this update's figures."""
        self._progress.refresh(row)

    def on_row(self, row: Row) -> None:
        """Print a training row, or a validation's results and whether they are the best yet."""
        if row["split"] == "train":
            self._progress.print_row(row)
        else:
            is_best = row["step"] > 0 and self._context.state.best.is_at(row["step"])
            is_best = is_best and not self._context.keeps_last
            log.info(validation_lines(row, is_best))

    def on_end(self) -> None:
        """Stop the progress display, and say how the run ended and where its results are."""
        self._progress.stop()
        announce_end(self._context, self._folder)

    def close(self) -> None:
        """Stop the progress display."""
        self._progress.stop()

"""The interface between a run and everything that records it."""

from seqmill.inference.evaluation import Evaluation
from seqmill.training.logs.rows import Row


class RunLogger:
    """A destination for a run's progress. A subclass overrides only the hooks that it needs.

    Only the main process has loggers, so a hook must never wait for another process.
    """

    def on_start(self) -> None:
        """Get ready for this command's first update. A run that has finished never calls this."""

    def on_update(self, row: Row) -> None:
        """Take the figures of the training row that is being gathered, after every update."""

    def on_row(self, row: Row) -> None:
        """Take a complete training or validation row, as `metrics.jsonl` stores it."""

    def on_validation(self, validation: Evaluation) -> None:
        """Take a validation's samples and output files, just before its row."""

    def on_event(self, kind: str, text: str) -> None:
        """Take note of a mishap, whose `kind` is `memory`, `skipped` or `failed`."""

    def before_save(self) -> None:
        """Make the rows so far durable, because a checkpoint is about to count on them."""

    def on_end(self) -> None:
        """Record that the run has finished or stopped. A run that fails never calls this."""

    def close(self) -> None:
        """Release any files and the terminal, however the run ended."""

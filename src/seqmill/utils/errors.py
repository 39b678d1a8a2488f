"""The one exception that means "fix your input"."""


class InputError(Exception):
    """A file, setting or argument cannot be used. The message names it and says what to do.

    The command line prints the message alone and exits with status 2.
    """


class LineError(InputError):
    """About a line of an input whose name only the caller knows."""

    def __init__(self, line: int, reason: str) -> None:
        super().__init__(line, reason)
        self.line, self.reason = line, reason

    def __str__(self) -> str:
        return f"line {self.line}: {self.reason}"


class TrainingError(RuntimeError):
    """A run cannot go on, though its inputs were accepted. Its checkpoints are intact."""


class GroupError(TrainingError):
    """These processes cannot go on together, though new ones can resume the run."""

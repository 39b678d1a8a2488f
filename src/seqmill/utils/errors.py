"""The exceptions whose messages are meant for the user: bad input, and a run that cannot go on."""


class InputError(Exception):
    """A file, setting or argument cannot be used. The message names it and says what to do.

    The command line prints the message alone and exits with status 2.
    """


class LineError(InputError):
    """One line of an input cannot be used. Only the caller knows the input's name, and adds it."""

    def __init__(self, line: int, reason: str) -> None:
        super().__init__(line, reason)
        self.line = line
        self.reason = reason

    def __str__(self) -> str:
        return f"line {self.line}: {self.reason}"


class TrainingError(RuntimeError):
    """A run cannot go on, though its inputs were accepted. Its checkpoints are intact."""


class FolderLostError(TrainingError):
    """The folder that a command was writing to has been moved, deleted or taken over."""


class GroupError(TrainingError):
    """A run's processes cannot go on together, though new ones can resume the run."""

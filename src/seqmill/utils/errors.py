"""The exceptions whose messages are meant for the user: bad input, and a run that cannot go on."""

from seqmill.utils.escaping import as_message, shortened

_MESSAGE_CHARACTERS = 2000


class _MessageError(Exception):
    """An error whose text is short and safe to print, whatever of a user's text went into it."""

    def __str__(self) -> str:
        return as_message(shortened(self._message(), _MESSAGE_CHARACTERS))

    def _message(self) -> str:
        """Return the message before it is escaped."""
        return super().__str__()


class InputError(_MessageError):
    """A file, setting or argument cannot be used. The message names it and says what to do.

    The command line prints the message alone and exits with status 2.
    """


class LineError(InputError):
    """One line of an input cannot be used. Only the caller knows the input's name, and adds it."""

    def __init__(self, line: int, reason: str) -> None:
        super().__init__(line, reason)
        self.line = line
        self.reason = reason

    def _message(self) -> str:
        """Return the reason, after the number of the line."""
        return f"line {self.line}: {self.reason}"


class TrainingError(_MessageError, RuntimeError):
    """A run cannot go on, though its inputs were accepted. Its checkpoints are intact."""


class FolderLostError(TrainingError):
    """The folder that a command was writing to has been moved, deleted or taken over."""


class GroupError(TrainingError):
    """A run's processes cannot go on together, though new ones can resume the run."""


class LostPeerError(GroupError):
    """A process has lost contact with another, whose own error, if it has one, is the cause."""

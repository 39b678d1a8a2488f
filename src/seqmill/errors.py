"""The one exception that means "fix your input"."""


class InputError(Exception):
    """A file, setting or argument cannot be used. The message names it and says what to do.

    The command line prints the message alone and exits with status 2.
    """


class TrainingError(RuntimeError):
    """A run cannot go on, though its inputs were accepted. Its checkpoints are intact."""


class GroupError(TrainingError):
    """These processes cannot go on together, though new ones can resume the run."""

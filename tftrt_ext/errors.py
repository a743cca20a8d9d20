"""The errors that a user can fix. Each message names the cause and the fix."""


class TftrtError(Exception):
    """Base of every error that this package raises on purpose."""


class InputError(TftrtError, ValueError):
    """A model, an option, a data set or a file is not what it must be."""


class StateError(TftrtError, RuntimeError):
    """A call came out of order, or this machine lacks what it needs."""


class TftrtWarning(UserWarning):
    """The conversion went on, but gives less than was asked for."""

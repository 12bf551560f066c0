"""The errors that the library raises. Each message is one line, fit to show to a person."""


class KeysweepError(Exception):
    """Base of every error that keysweep raises on purpose."""


class RefusedError(KeysweepError):
    """The request is malformed or unsafe. Nothing was changed."""


class FailedError(KeysweepError):
    """The server could not be reached, or would not do the work."""


class IncompleteError(KeysweepError):
    """A listing ended before it had covered every key."""

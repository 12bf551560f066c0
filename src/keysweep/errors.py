"""The errors that the library raises. Each message is one line, fit to show to a person."""

import traceback
from pathlib import Path


class KeysweepError(Exception):
    """Base of every error that keysweep raises on purpose."""


class RefusedError(KeysweepError):
    """The request is malformed or unsafe. Nothing was changed."""


class FailedError(KeysweepError):
    """The server could not be reached, or would not do the work."""


class IncompleteError(KeysweepError):
    """A listing ended before it had covered every key."""


def unforeseen(error: BaseException) -> FailedError:
    """It names the place and not the text, which can hold a password or a key."""
    frames = traceback.extract_tb(error.__traceback__)
    place = f" at {Path(frames[-1].filename).name}:{frames[-1].lineno}" if frames else ""
    return FailedError(
        f"an unexpected {type(error).__name__}{place} ended the run. This is a bug in keysweep; "
        "please report it. It is safe to run the command again"
    )

"""The errors that the library raises. Each message is one line, fit to show to a person."""

import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


class KeysweepError(Exception):
    """Base of every error that keysweep raises on purpose."""

    result: Any = None  # the Result, if `raise_for_status` has raised this


class RefusedError(KeysweepError):
    """The request is malformed or unsafe. Nothing was changed."""


class FailedError(KeysweepError):
    """The server could not be reached, or would not do the work."""


class IncompleteError(KeysweepError):
    """A run ended before it had covered every key."""


@contextmanager
def refusals_about(where: str) -> Iterator[None]:
    """A refusal from within starts with that file, line or rule."""
    try:
        yield
    except RefusedError as error:
        raise RefusedError(f"{where}: {error}") from None


def is_interruption(error: BaseException) -> bool:
    """From outside, as Ctrl-C or a time limit of Celery or gevent is. It must reach the caller."""
    package = type(error).__module__.partition(".")[0]
    is_foreign = package != "keysweep" and package not in sys.stdlib_module_names
    return is_foreign or isinstance(error, TimeoutError) or not isinstance(error, Exception)


def unforeseen(error: BaseException) -> FailedError:
    """The error's own text is left out: it can hold a password or a key."""
    what, package = type(error).__name__, Path(__file__).parent
    if isinstance(error, OSError) and isinstance(error.errno, int):
        what += f" ({os.strerror(error.errno)})"
    frames = traceback.walk_tb(error.__traceback__)
    places = [(Path(frame.f_code.co_filename), line) for frame, line in frames]
    path, line = [place for place in places if place[0].is_relative_to(package)][-1]
    return FailedError(
        f"an unexpected {what} at {path.relative_to(package)}:{line} ended the command; "
        "please report this as a bug"
    )

"""A private, temporary SQLite file, for sets of keys too large to keep in memory."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager

from keysweep.errors import FailedError


def scratch_database() -> sqlite3.Connection:
    """SQLite makes the file with mode 0600 and unlinks it at once. Callers do their own locking."""
    database = sqlite3.connect("", check_same_thread=False, isolation_level=None)
    database.execute("PRAGMA journal_mode = OFF")
    database.execute("BEGIN")  # never committed: nothing here has to last
    return database


@contextmanager
def scratch_errors() -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        raise FailedError(f"cannot use a temporary file ({error}); make room in TMPDIR") from None

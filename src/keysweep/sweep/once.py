"""Letting each name through once, in flat memory.

Within one walk SCAN repeats only names just behind its cursor, so a window of recent names is
enough. A walk that starts over repeats everything: for that, a hash of each name goes to a
temporary file, which becomes an index on disk only if it is ever needed.
"""

import sqlite3
import tempfile
import threading
from array import array
from collections.abc import Callable

from keysweep.errors import FailedError
from keysweep.journal.scratch import scratch_database, scratch_errors

_WINDOW_NAMES = 30_000
_WINDOW_BYTES = 8 << 20
_CHUNK_BYTES = 1 << 20


class Recent:
    """The window of names just behind a cursor."""

    def __init__(self) -> None:
        self._newer: set[bytes] = set()
        self._older: set[bytes] = set()
        self._size = 0

    def fresh(self, names: list[bytes]) -> list[bytes]:
        if len(self._newer) > _WINDOW_NAMES or self._size > _WINDOW_BYTES:
            self._older, self._newer, self._size = self._newer, set(), 0
        newer, older = self._newer, self._older
        names = [name for name in dict.fromkeys(names) if name not in newer and name not in older]
        newer.update(names)
        self._size += sum(map(len, names))
        return names


class Once:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._spill = tempfile.SpooledTemporaryFile(_CHUNK_BYTES)  # noqa: SIM115
        self._spill_error: OSError | None = None
        self._expects_repeats = False
        self._index: sqlite3.Connection | None = None

    def expect_repeats(self) -> None:
        self._expects_repeats = True

    def for_one_node(self) -> Callable[[list[bytes]], list[bytes]]:
        """A filter that gives back the names that it, and every other one, has not yet seen."""
        recent = Recent()

        def fresh(names: list[bytes]) -> list[bytes]:
            names = recent.fresh(names)
            with self._lock:
                return self._look_up(names) if self._expects_repeats else self._note(names)

        return fresh

    def _note(self, names: list[bytes]) -> list[bytes]:
        try:
            if not self._spill_error:
                self._spill.write(array("q", map(hash, names)).tobytes())
        except OSError as error:
            self._spill_error = error  # no matter, unless the walk has to start over
        return names

    def _look_up(self, names: list[bytes]) -> list[bytes]:
        if self._spill_error:
            raise FailedError(
                "the walk had to start over, and the names so far could not be noted "
                f"({self._spill_error.strerror}); make room in TMPDIR"
            )
        with scratch_errors():
            index = self._index = self._index or self._build_index()
            add = "INSERT OR IGNORE INTO seen VALUES (?)"
            return [name for name in names if index.execute(add, (hash(name),)).rowcount]

    def _build_index(self) -> sqlite3.Connection:
        index = scratch_database()
        index.execute("CREATE TABLE seen (hash INTEGER PRIMARY KEY)")
        self._spill.seek(0)
        while chunk := self._spill.read(_CHUNK_BYTES):
            hashes = zip(sorted(array("q", chunk)))
            index.executemany("INSERT OR IGNORE INTO seen VALUES (?)", hashes)
        return index

    def close(self) -> None:
        self._spill.close()
        if self._index:
            self._index.close()

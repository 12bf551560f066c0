"""Letting each name through once although a walk starts over, in flat memory.

A hash of each name goes to a temporary file, which becomes an index on disk only if it is ever
needed. Repeats within one walk are dropped before they get here.
"""

import sqlite3
import struct
import tempfile
import threading
from array import array

from keysweep.errors import FailedError
from keysweep.journal.scratch import scratch_database, scratch_errors

_CHUNK_BYTES = 1 << 20


class Once:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._spill = tempfile.SpooledTemporaryFile(_CHUNK_BYTES)  # noqa: SIM115
        self._spill_error: OSError | None = None
        self._expects_repeats = False
        self._index: sqlite3.Connection | None = None

    def expect_repeats(self) -> None:
        self._expects_repeats = True

    def fresh(self, names: list[bytes]) -> list[bytes]:
        with self._lock:
            return self._look_up(names) if self._expects_repeats else self._note(names)

    def _note(self, names: list[bytes]) -> list[bytes]:
        try:
            if not self._spill_error:
                self._spill.write(struct.pack(f"{len(names)}q", *map(hash, names)))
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

"""Letting each key through once although a scan starts over, in flat memory.

Two hashes of each key go to a temporary file, which becomes an index on disk only if it is ever
needed. Repeats within one scan are dropped before they get here.
"""

import sqlite3
import struct
import tempfile
import threading
from zlib import crc32

from keysweep.errors import FailedError
from keysweep.storage.scratch import scratch_database, scratch_errors

_MEMORY_BYTES = 1 << 20
_SORTED_KEYS = 1 << 16
_COUNT = struct.Struct("I")
# Among 30 million keys, two share the first hash once in 40,000 runs. The second tells them apart.
_ADD = """INSERT INTO seen VALUES (?, ?)
    ON CONFLICT (hash) DO UPDATE SET crc = excluded.crc WHERE crc != excluded.crc"""


class SeenKeys:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._spill = tempfile.SpooledTemporaryFile(_MEMORY_BYTES)  # noqa: SIM115
        self._spill_error: OSError | None = None
        self._expects_repeats = False
        self._is_empty = True
        self._index: sqlite3.Connection | None = None

    def expect_repeats(self) -> None:
        self._expects_repeats = True

    def fresh(self, keys: list[bytes]) -> list[bytes]:
        """Those that it has not been given before."""
        with self._lock:
            self._is_empty = self._is_empty and not keys
            if not self._expects_repeats:
                return self._note(keys)
            with scratch_errors():
                run = self._indexed().execute
                return [key for key in keys if run(_ADD, (hash(key), crc32(key))).rowcount]

    def repeats(self, keys: list[bytes]) -> set[bytes]:
        """Those that it has been given before. It does not note the others."""
        if self._is_empty or not self._expects_repeats:
            return set()
        with self._lock, scratch_errors():
            run, query = self._indexed().execute, "SELECT 1 FROM seen WHERE hash = ? AND crc = ?"
            return {key for key in keys if run(query, (hash(key), crc32(key))).fetchone()}

    def _note(self, keys: list[bytes]) -> list[bytes]:
        count = len(keys)
        try:
            if not self._spill_error:
                hashes = struct.pack(f"={count}q{count}I", *map(hash, keys), *map(crc32, keys))
                self._spill.write(_COUNT.pack(count) + hashes)
        except OSError as error:
            self._spill_error = error  # no matter, unless the scan has to start over
        return keys

    def _indexed(self) -> sqlite3.Connection:
        if self._spill_error:
            raise FailedError(
                "the scan had to start over, and the keys so far could not be noted in a "
                f"temporary file ({self._spill_error.strerror}); make room in TMPDIR"
            )
        if self._index is None:
            self._index = scratch_database()
            self._index.execute("CREATE TABLE seen (hash INTEGER PRIMARY KEY, crc INTEGER)")
            self._spill.seek(0)
            while rows := self._spilled():
                self._index.executemany(_ADD, sorted(rows))
        return self._index

    def _spilled(self) -> list[tuple[int, int]]:
        rows: list[tuple[int, int]] = []
        while len(rows) < _SORTED_KEYS and (head := self._spill.read(_COUNT.size)):
            (count,) = _COUNT.unpack(head)
            page = struct.Struct(f"={count}q{count}I")
            hashes = page.unpack(self._spill.read(page.size))
            rows += zip(hashes[:count], hashes[count:], strict=True)
        return rows

    def close(self) -> None:
        self._spill.close()
        if self._index:
            self._index.close()

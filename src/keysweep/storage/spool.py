"""A list of keys of any length: each once, and in slot order so that batches share a slot."""

import hashlib
import sqlite3
import threading
from collections import Counter
from functools import cached_property
from zlib import crc32

from keysweep.keys.slots import slot_of
from keysweep.storage.scratch import scratch_database, scratch_errors

SLOT_SHIFT = 32
_PAGE_BYTES = 1 << 20
_SAMPLE_BYTES = 4 << 20
_SORTED_BYTES = 4096  # sorting first is faster, but holds many keys in memory at once
_HASH = "(place * 40503) & 1048575"


class Spool:
    """A key's place depends on the key alone, so a cursor stays good if the list is read anew."""

    def __init__(self) -> None:
        self.count = 0
        self._digest = hashlib.sha256()
        self._lock = threading.Lock()
        self.keys_by_slot: Counter[int] = Counter()  # repeats included, so only for estimates

    @cached_property
    def _database(self) -> sqlite3.Connection:
        database = scratch_database()
        database.execute("CREATE TABLE given (place INTEGER, name BLOB)")
        return database

    @property
    def digest(self) -> str:
        return self._digest.hexdigest()

    def add(self, keys: list[bytes]) -> None:
        rows = [(_place(key), key) for key in keys]
        with self._lock, scratch_errors():
            self.keys_by_slot.update(place >> SLOT_SHIFT for place, _ in rows)
            self._digest.update(b"".join([b"%d:%b" % row for row in rows]))
            self._database.executemany("INSERT INTO given VALUES (?, ?)", rows)

    def sort(self) -> None:
        with self._lock, scratch_errors():
            run = self._database.execute
            run("CREATE TABLE keys (place, name, PRIMARY KEY (place, name)) WITHOUT ROWID")
            copy = "INSERT OR IGNORE INTO keys SELECT * FROM given WHERE length(name)"
            self.count = run(f"{copy} <= {_SORTED_BYTES} ORDER BY 1, 2").rowcount
            self.count += run(f"{copy} > {_SORTED_BYTES}").rowcount

    def __contains__(self, key: object) -> bool:
        assert isinstance(key, bytes)
        query = "SELECT 1 FROM keys WHERE place = ? AND name = ?"
        with self._lock, scratch_errors():
            return bool(self._database.execute(query, (_place(key), key)).fetchone())

    def page(self, start: int, end: int, count: int) -> tuple[int, list[bytes]]:
        """About `count` keys, or fewer if they are long, and the place to go on from."""
        keys: list[bytes] = []
        size, last = 0, start
        query = "SELECT place, name FROM keys WHERE place >= ? AND place < ? ORDER BY place"
        with self._lock, scratch_errors():
            for place, key in self._database.execute(query, (start, end)):
                if (len(keys) > count or size >= _PAGE_BYTES) and place != last:
                    return last + 1, keys
                keys.append(key)
                size, last = size + len(key), place
        return end, keys

    def sample(self, size: int, max_bytes: int = _SAMPLE_BYTES) -> list[bytes]:
        """A fair one, also where `max_bytes` cuts it short: the low bits of a place are a hash."""
        share = min(1.0, size / max(1, self.count))
        query = f"SELECT DISTINCT place FROM keys WHERE {_HASH} < ? ORDER BY {_HASH}"
        keys: list[bytes] = []
        with self._lock, scratch_errors():
            run = self._database.execute
            for place in run(query, (share * 1048576,)).fetchall():
                for (key,) in run("SELECT name FROM keys WHERE place = ?", place):
                    keys.append(key)
                    max_bytes -= len(key)
                if max_bytes <= 0:
                    break
        return keys

    def close(self) -> None:
        self._database.close()


def _place(key: bytes) -> int:
    return slot_of(key) << SLOT_SHIFT | crc32(key)

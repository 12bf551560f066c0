"""A list of names of any length: each once, and in slot order so that batches share a slot."""

import hashlib
import threading
from zlib import crc32

from keysweep.keys.slots import slot_of
from keysweep.storage.scratch import scratch_database, scratch_errors

SLOT_SHIFT = 32
_PAGE_BYTES = 1 << 20
_SAMPLE_BYTES = 4 << 20
_SORTED_BYTES = 4096  # sorting first is faster, but holds many keys in memory at once
_HASH = "(place * 40503) & 1048575"


class Spool:
    """A name's place depends on the name alone, so a cursor stays good if the list is read anew."""

    def __init__(self) -> None:
        self.count = 0
        self._digest = hashlib.sha256()
        self._lock = threading.Lock()
        self._database = scratch_database()
        self._database.execute("CREATE TABLE given (place INTEGER, name BLOB)")

    @property
    def digest(self) -> str:
        return self._digest.hexdigest()

    def add(self, names: list[bytes]) -> None:
        rows = [(_place(name), name) for name in names]
        with self._lock, scratch_errors():
            self._digest.update(b"".join([b"%d:%b" % row for row in rows]))
            self._database.executemany("INSERT INTO given VALUES (?, ?)", rows)

    def seal(self) -> None:
        with self._lock, scratch_errors():
            run = self._database.execute
            run("CREATE TABLE names (place, name, PRIMARY KEY (place, name)) WITHOUT ROWID")
            copy = "INSERT OR IGNORE INTO names SELECT * FROM given WHERE length(name)"
            self.count = run(f"{copy} <= {_SORTED_BYTES} ORDER BY 1, 2").rowcount
            self.count += run(f"{copy} > {_SORTED_BYTES}").rowcount

    def __contains__(self, name: object) -> bool:
        assert isinstance(name, bytes)
        query = "SELECT 1 FROM names WHERE place = ? AND name = ?"
        with self._lock, scratch_errors():
            return bool(self._database.execute(query, (_place(name), name)).fetchone())

    def page(self, start: int, end: int, count: int) -> tuple[int, list[bytes]]:
        """About `count` keys, or fewer if they are long, and the place to go on from."""
        names: list[bytes] = []
        size, last = 0, start
        query = "SELECT place, name FROM names WHERE place >= ? AND place < ? ORDER BY place"
        with self._lock, scratch_errors():
            for place, name in self._database.execute(query, (start, end)):
                if (len(names) > count or size >= _PAGE_BYTES) and place != last:
                    return last + 1, names
                names.append(name)
                size, last = size + len(name), place
        return end, names

    def sample(self, size: int, max_bytes: int = _SAMPLE_BYTES) -> list[bytes]:
        """A fair one, also where `max_bytes` cuts it short: the low bits of a place are a hash."""
        share = min(1.0, size / max(1, self.count))
        query = f"SELECT DISTINCT place FROM names WHERE {_HASH} < ? ORDER BY {_HASH}"
        names: list[bytes] = []
        with self._lock, scratch_errors():
            run = self._database.execute
            for place in run(query, (share * 1048576,)).fetchall():
                for (name,) in run("SELECT name FROM names WHERE place = ?", place):
                    names.append(name)
                    max_bytes -= len(name)
                if max_bytes <= 0:
                    break
        return names

    def close(self) -> None:
        self._database.close()


def _place(name: bytes) -> int:
    return slot_of(name) << SLOT_SHIFT | crc32(name)

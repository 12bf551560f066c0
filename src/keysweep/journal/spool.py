"""A list of names of any length: each once, and in slot order so that batches share a slot."""

import hashlib
import threading
from zlib import crc32

from keysweep.journal.scratch import scratch_database, scratch_errors
from keysweep.keys.slots import slot_of

SLOT_SHIFT = 32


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
        rows = [(slot_of(name) << SLOT_SHIFT | crc32(name), name) for name in names]
        with self._lock, scratch_errors():
            self._digest.update(b"".join([b"%d:%b" % row for row in rows]))
            self._database.executemany("INSERT INTO given VALUES (?, ?)", rows)

    def seal(self) -> None:
        with self._lock, scratch_errors():
            run = self._database.execute
            run("CREATE TABLE names (place, name, PRIMARY KEY (place, name)) WITHOUT ROWID")
            self.count = run(
                "INSERT OR IGNORE INTO names SELECT * FROM given ORDER BY 1, 2"
            ).rowcount

    def page(self, start: int, end: int, count: int) -> tuple[int, list[bytes]]:
        """About `count` names from the places start to end, and the place to go on from."""
        with self._lock, scratch_errors():
            run = self._database.execute
            span = "FROM names WHERE place >= ? AND place < ? ORDER BY place"
            last = run(f"SELECT place {span} LIMIT 1 OFFSET ?", (start, end, count)).fetchone()
            end = last[0] + 1 if last else end
            return end, [name for (name,) in run(f"SELECT name {span}", (start, end))]

    def sample(self, size: int) -> list[bytes]:
        """A fair one: the low bits of a place are a hash."""
        share = min(1.0, size / max(1, self.count))
        query = "SELECT name FROM names WHERE (place * 40503) & 1048575 < ?"
        with self._lock, scratch_errors():
            return [name for (name,) in self._database.execute(query, (share * 1048576,))]

    def close(self) -> None:
        self._database.close()

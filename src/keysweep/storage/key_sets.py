"""Sets of keys that are too large to keep in memory, each in a private, temporary SQLite file."""

import hashlib
import sqlite3
import struct
import tempfile
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from zlib import crc32

from keysweep.errors import FailedError
from keysweep.keys.slots import slots_of

_MEMORY_BYTES = 1 << 20
_SORTED_KEYS = 1 << 16
_COUNT = struct.Struct("I")
# Among 30 million keys, two share the first hash once in 40,000 runs. The second tells them apart.
_ADD = """INSERT INTO seen VALUES (?, ?)
    ON CONFLICT (hash) DO UPDATE SET crc = excluded.crc WHERE crc != excluded.crc"""

SLOT_SHIFT = 32
_PAGE_BYTES = 1 << 20
_SAMPLE_BYTES = 4 << 20
_SORTED_BYTES = 4096  # sorting first is faster, but holds many keys in memory at once
_HASH = "(place * 40503) & 1048575"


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

    def add(self, keys: list[bytes], places: list[int] | None = None) -> None:
        """Keys that are given one place come side by side, in one page. `in` will not find them."""
        rows = list(zip(places or _places(keys), keys, strict=True))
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
            return bool(self._database.execute(query, (*_places([key]), key)).fetchone())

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


def _places(keys: list[bytes]) -> list[int]:
    return [slot << SLOT_SHIFT | crc32(key) for slot, key in zip(slots_of(keys), keys, strict=True)]

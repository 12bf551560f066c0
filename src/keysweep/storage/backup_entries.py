"""A backup of entries from many keys: its records, and what they say about each key.

A list has no names for its entries, and `restore` keeps no state on the server. So each entry is
saved with a checksum of what the list's end looked like while it was there, and once it was gone.
The end of the live list then shows how many are back already.
"""

import sqlite3
import struct
import threading
from collections.abc import Iterator
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple
from zlib import crc32

from keysweep.storage.backup_format import Container, Frame, Record, member_value
from keysweep.storage.key_sets import scratch_database, scratch_errors

END_ENTRIES = 8  # that a list's end is known by
# From the head; first of its key since the run connected; the list's length; the two checksums.
_PLACE = struct.Struct("<??QII")
_SIGN = 1 << 63  # SQLite's integers are signed, and record ids are not
_PAGE_ENTRIES, _PAGE_BYTES = 2000, 1 << 20


class Entry(NamedTuple):
    member: bytes  # or a field, or a list's element
    value: bytes = b""  # or a score, or the element's place
    expires_at_ms: int = -1  # of a field
    record_id: int = 0


def _marks(elements: list[bytes]) -> bytes:
    return struct.pack(f"<{len(elements)}I", *map(crc32, elements))


def list_entries(
    end: list[bytes], count: int, length: int, *, from_head: bool, is_first: bool
) -> list[Entry]:
    """The first `count` of the elements at a list's end, which go from there inwards."""
    marks = _marks(end)
    ends = [crc32(marks[4 * at : 4 * (at + END_ENTRIES)]) for at in range(count + 1)]
    return [
        Entry(end[at], _PLACE.pack(from_head, is_first and not at, length - at, *ends[at : at + 2]))
        for at in range(count)
    ]


def is_from_head(entry: Entry) -> bool:
    return bool(_PLACE.unpack(entry.value)[0])


class SavedEntries:
    """They are kept by key in a temporary file. Any thread may read them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()

    @cached_property
    def _database(self) -> sqlite3.Connection:
        database = scratch_database()
        columns = "key, member, id, payload, expiry, length, with_it, without_it"
        database.execute(f"CREATE TABLE saved ({columns})")
        database.execute("CREATE INDEX by_key ON saved (key)")
        database.execute("CREATE INDEX by_id ON saved (id)")
        return database

    def _query(self, query: str, *values: object) -> list[Any]:
        with self._lock, scratch_errors():
            return self._database.execute(query, values).fetchall()

    def add(self, frame: Frame) -> None:
        """In the file's order."""
        rows: list[tuple[object, ...]] = []
        insert = "INSERT INTO saved VALUES (?, ?, ?, ?, ?, ?, ?, ?)"
        with scratch_errors():
            for are_saved, records in groupby(frame, lambda record: bool(record.payload)):
                if not are_saved:
                    ids = [(record.record_id - _SIGN,) for record in records]
                    self._database.executemany("DELETE FROM saved WHERE id = ?", ids)
                    continue
                for record in records:
                    member, is_first, *place = _place_of(record)
                    if is_first:  # a run that was cut short may have saved these, and left them
                        self._database.executemany(insert, rows)
                        rows.clear()
                        if start := self._first_present(record.key, place[0], place[1:2]):
                            drop = "DELETE FROM saved WHERE key = ? AND rowid >= ?"
                            self._query(drop, record.key, start)
                    key, payload, expires_at_ms, id = record
                    rows.append((key, member, id - _SIGN, payload, expires_at_ms, *place))
                self._database.executemany(insert, rows)
                rows.clear()

    def finish(self) -> None:
        """Of a member that was saved twice, the last counts."""
        self._query("""DELETE FROM saved WHERE member NOT NULL AND rowid NOT IN
            (SELECT max(rowid) FROM saved WHERE member NOT NULL GROUP BY key, member)""")

    def keys(self) -> Iterator[dict[bytes, int]]:
        """Page by page, each with the number of its entries."""
        with scratch_errors():
            rows = self._database.execute("SELECT key, count(*) FROM saved GROUP BY key")
            while page := rows.fetchmany(_PAGE_ENTRIES):
                yield dict(page)

    def last(self, key: bytes) -> tuple[Container, Entry]:
        """The key as it was last saved, and that entry."""
        query = "SELECT payload, expiry FROM saved WHERE key = ? ORDER BY rowid DESC LIMIT 1"
        ((payload, expires_at_ms),) = self._query(query, key)
        return Container.decode(payload)._replace(key=key), _entry(payload, expires_at_ms)

    def missing_from(self, key: bytes, length: int, end: list[bytes]) -> tuple[int | None, int]:
        """Where the entries that a list lacks end, for `entries`, and how many others it has."""
        marks = _marks(end)  # a short list was known by fewer, and may have grown
        ends = [crc32(marks[: 4 * count]) for count in range(1, len(end) + 1)]
        if not (start := self._first_present(key, length, ends)):
            return None, 0
        query = "SELECT count(*) FROM saved WHERE key = ? AND rowid >= ?"
        return start, self._query(query, key, start)[0][0]

    def _first_present(self, key: bytes, length: int, ends: list[int]) -> int | None:
        """Where the end fits in several places, the length decides, or else the fewest count."""
        among = ", ".join(map(str, ends))
        found = self._query(
            f"""SELECT rowid AS start, length = ?2 AS fits FROM saved
                WHERE key = ?1 AND with_it IN ({among})
            UNION ALL SELECT rowid + 1, length - 1 = ?2 FROM saved
                WHERE key = ?1 AND without_it IN ({among})
            ORDER BY fits DESC, start DESC LIMIT 1""",
            key,
            length,
        )
        return found[0][0] if found else None

    def entries(self, key: bytes, before: int | None) -> Iterator[tuple[bytes, list[Entry]]]:
        """Page by page, each with the key's type at the time. The last saved come first."""
        query = """SELECT rowid, payload, expiry FROM saved WHERE key = ? AND rowid < ?
            ORDER BY rowid DESC"""
        rows = [(before or _SIGN - 1, b"", 0)]
        while rows:
            last, rows, size = rows[-1][0], [], 0
            with self._lock, scratch_errors():
                for row in self._database.execute(query, (key, last)):
                    rows.append(row)
                    if (size := size + len(row[1])) > _PAGE_BYTES or len(rows) == _PAGE_ENTRIES:
                        break
            for type, alike in groupby(rows, lambda row: Container.decode(row[1]).type):
                yield type, [_entry(*row[1:]) for row in alike]

    def close(self) -> None:
        if database := vars(self).pop("_database", None):
            database.close()


def _entry(payload: bytes, expires_at_ms: int) -> Entry:
    return Entry(Container.decode(payload).key, member_value(payload), expires_at_ms)


def _place_of(record: Record) -> tuple[Any, ...]:
    """A member has only its name, and a list's entry only the rest."""
    if (saved := Container.decode(record.payload)).type != b"list":
        return saved.key, None, None, None, None
    return None, *_PLACE.unpack(member_value(record.payload))[1:]

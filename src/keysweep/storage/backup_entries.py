"""A backup of entries from many keys: its records, and what they say about each key.

A list has no names for its entries, and `restore` keeps no state on the server. So each entry is
saved with a checksum of what the list's end looked like while it was there, and once it was gone.
The end of the live list then shows how many are back already. An entry that was removed counts as
back only in a list that a restore has pushed to. All else is reported, and not guessed.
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
from keysweep.storage.checkpoint import BegunLists, digest
from keysweep.storage.key_sets import scratch_database, scratch_errors

END_ENTRIES = 8  # that a list's end is known by
SEARCHED_ENTRIES = 5000  # from a list's end, for saved entries that newer ones hide
# From the head; first of its key since the run connected; the list's length; the two checksums.
_PLACE = struct.Struct("<??QII")
REMOVED = 1  # as the expiry time of a record with no payload, which is then no tombstone
_SIGN = 1 << 63  # SQLite's integers are signed, and record ids are not
AFTER_ALL = _SIGN - 1  # a row beyond the last
_PAGE_ENTRIES, _PAGE_BYTES = 2000, 1 << 20


class Entry(NamedTuple):
    member: bytes  # or a field, or a list's element
    value: bytes = b""  # or a score, or the element's place
    expires_at_ms: int = -1  # of a field
    record_id: int = 0


class ListEnd(NamedTuple):
    length: int
    entries: list[bytes]  # going inwards
    has_saved: bool  # the search has found the first or the last saved entry
    repeats: bool  # and the outermost entry a second time


class _Fit(NamedTuple):
    """A list as it was with the saved entries from the row `start` on."""

    start: int
    length: int
    end: int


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
        columns = "key, member, id, payload, expiry, mark, length, with_it, without_it"
        database.execute(f"CREATE TABLE saved (row INTEGER PRIMARY KEY AUTOINCREMENT, {columns})")
        database.execute(f"CREATE TABLE came_again (row, {columns})")  # or so it seemed
        database.execute("CREATE TABLE doubtful (key PRIMARY KEY)")  # may hold entries twice
        database.execute("CREATE TABLE removed (key PRIMARY KEY, last_row)")
        database.execute("CREATE TABLE begun (digest PRIMARY KEY, by_this_run)")
        database.execute("CREATE INDEX by_key ON saved (key)")
        database.execute("CREATE INDEX by_id ON saved (id)")
        return database

    def _query(self, query: str, *values: object) -> list[Any]:
        with self._lock, scratch_errors():
            return self._database.execute(query, values).fetchall()

    def add(self, frame: Frame) -> None:
        """In the file's order."""
        rows: list[tuple[object, ...]] = []
        insert = "INSERT INTO saved VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?)"
        with scratch_errors():
            for are_saved, records in groupby(frame, lambda record: bool(record.payload)):
                if not are_saved:
                    self._settle(list(records))
                    continue
                for record in records:
                    member, is_first, *place = _place_of(record)
                    if is_first:  # a run that was cut short may have saved these, and left them
                        self._database.executemany(insert, rows)
                        rows.clear()
                        self._drop_unremoved(record.key, *place[1:3])
                    key, payload, expires_at_ms, id = record
                    rows.append((key, member, id - _SIGN, payload, expires_at_ms, *place))
                self._database.executemany(insert, rows)
                rows.clear()

    def _settle(self, records: list[Record]) -> None:
        for is_removed, query in (
            (True, "INSERT OR REPLACE INTO removed SELECT key, row FROM saved WHERE id = ?"),
            (False, "DELETE FROM saved WHERE id = ?"),
        ):
            ids = [
                (r.record_id - _SIGN,)
                for r in records
                if (r.expires_at_ms == REMOVED) is is_removed
            ]
            self._database.executemany(query, ids)

    def _drop_unremoved(self, key: bytes, length: int, end: int) -> None:
        """Those that a later run found at the list's end again."""
        left, fits = self._as_left(key), self._fits(key, [end])
        if not fits or (end == left.end and length <= left.length):
            return
        query = "SELECT mark FROM saved WHERE key = ? AND row >= ? ORDER BY row LIMIT ?"
        marks = self._query(query, key, fits[0].start, END_ENTRIES)
        # Entries that were removed come again if the server loses writes, or if the list cycles.
        removed = self._last_removed(key)
        may_have_stayed = fits[0].start > removed and len(set(marks)) == len(marks)
        has_grown = may_have_stayed and length > fits[0].length
        if len(fits) == 1 and end != left.end and (length == fits[0].length or has_grown):
            query = (
                "INSERT INTO came_again SELECT * FROM saved WHERE key = ? AND row BETWEEN ? AND ?"
            )
            self._query(query, key, fits[0].start, removed)
            self._query("DELETE FROM saved WHERE key = ? AND row >= ?", key, fits[0].start)
        else:
            self._query("INSERT OR IGNORE INTO doubtful VALUES (?)", key)

    def finish(self) -> None:
        """A member that was saved twice counts once, and so does a removed entry that came back."""
        if self._query("SELECT 1 FROM came_again LIMIT 1"):
            self._query("""INSERT OR IGNORE INTO doubtful SELECT key FROM
                (SELECT key, mark FROM came_again EXCEPT SELECT key, mark FROM saved)""")
            self._query("INSERT INTO saved SELECT * FROM came_again WHERE key IN doubtful")
        self._query("""DELETE FROM saved WHERE member NOT NULL AND row NOT IN
            (SELECT max(row) FROM saved WHERE member NOT NULL GROUP BY key, member)""")

    def keys(self) -> Iterator[dict[bytes, int]]:
        """Page by page, each with the number of its entries."""
        with scratch_errors():
            rows = self._database.execute("SELECT key, count(*) FROM saved GROUP BY key")
            while page := rows.fetchmany(_PAGE_ENTRIES):
                yield dict(page)

    def last(self, key: bytes) -> tuple[Container, Entry]:
        """The key as it was last saved, and that entry."""
        query = "SELECT payload, expiry FROM saved WHERE key = ? ORDER BY row DESC LIMIT 1"
        ((payload, expires_at_ms),) = self._query(query, key)
        return Container.decode(payload)._replace(key=key), _entry(payload, expires_at_ms)

    def first(self, key: bytes) -> Entry:
        query = "SELECT payload, expiry FROM saved WHERE key = ? ORDER BY row LIMIT 1"
        return _entry(*self._query(query, key)[0])

    def count(self, key: bytes, start: int = 0) -> int:
        query = "SELECT count(*) FROM saved WHERE key = ? AND row >= ?"
        return int(self._query(query, key, start)[0][0])

    def recall(self, begun: BegunLists, *, is_resumed: bool) -> None:
        """What earlier restores have begun."""
        self._begun = begun
        rows = ((each, is_resumed) for each in begun)
        with scratch_errors():
            self._database.executemany("INSERT OR IGNORE INTO begun VALUES (?, ?)", rows)

    def begin(self, keys: list[bytes]) -> None:
        """Before the first push to those lists."""
        for key in keys:
            self._query("INSERT OR REPLACE INTO begun VALUES (?, 1)", digest(key))
        if keys:
            self._begun.add(keys)

    def first_back(self, key: bytes, now: ListEnd, *, replace: bool) -> int | None:
        """The row from which on a list's entries are back, or None if that cannot be known.

        The last saved goes back first. `replace` says that none is, unless this run has pushed it.
        """
        begun = self._query("SELECT by_this_run FROM begun WHERE digest = ?", digest(key))
        start = self._shown_by_end(key, now, was_begun=bool(begun))
        if start and not begun and start <= self._last_removed(key):
            start = None  # the application has written the like
        return start or (AFTER_ALL if replace and begun != [(1,)] else None)

    def _last_removed(self, key: bytes) -> int:
        return self._query("SELECT max(last_row) FROM removed WHERE key = ?", key)[0][0] or 0

    def _shown_by_end(self, key: bytes, now: ListEnd, *, was_begun: bool) -> int | None:
        length, end, has_saved, repeats = now
        if self._query("SELECT 1 FROM doubtful WHERE key = ?", key):
            return None
        if not end:
            return AFTER_ALL
        marks = _marks(end)  # a short list was known by fewer, and may have grown
        ends = [crc32(marks[: 4 * count]) for count in range(1, len(end) + 1)]
        left, fits = self._as_left(key), self._fits(key, ends)
        # Saved entries may look like those that were left. Only the same length settles that.
        if ends[-1] == left.end and (not fits or (length == left.length and not was_begun)):
            return AFTER_ALL
        if fits:
            (start, its_length, its_end), *others = fits
            # Any end can come about again, as when the entries cycle and are popped up to there.
            is_distinct = its_end == ends[-1] and len(set(end)) == END_ENTRIES
            has_grown = was_begun and is_distinct and length > its_length
            query = """SELECT 1 FROM saved WHERE key = ? AND mark =
                (SELECT mark FROM saved WHERE key = ? ORDER BY row LIMIT 1) LIMIT 1 OFFSET 1"""
            repeats = repeats or bool(self._query(query, key, key))
            is_ambiguous = repeats or others or left.end in ends
            return start if not is_ambiguous and (its_length == length or has_grown) else None
        # That end has changed since, or is known by too few entries, so some could be anywhere.
        query = "SELECT 1 FROM saved WHERE key = ? AND mark = ? LIMIT 1"
        if has_saved or self._query(query, key, ends[0]) or (was_begun and left.end not in ends):
            return None
        has_no_room = not was_begun and length <= left.length
        return AFTER_ALL if length <= SEARCHED_ENTRIES or left.end in ends or has_no_room else None

    def _as_left(self, key: bytes) -> _Fit:
        query = "SELECT length - 1, without_it FROM saved WHERE key = ? ORDER BY row DESC LIMIT 1"
        return _Fit(AFTER_ALL, *(self._query(query, key) or [(0, None)])[0])

    def _fits(self, key: bytes, ends: list[int]) -> list[_Fit]:
        """The saved entries at which the list had such an end: none, one, or two of several."""
        query = f"""SELECT row, length, with_it FROM saved
            WHERE key = ? AND with_it IN ({", ".join(map(str, ends))}) LIMIT 2"""
        return [_Fit(*row) for row in self._query(query, key)]

    def entries(self, key: bytes, before: int) -> Iterator[tuple[bytes, list[Entry]]]:
        """Page by page, each with the key's type at the time. The last saved come first."""
        query = """SELECT row, payload, expiry FROM saved WHERE key = ? AND row < ?
            ORDER BY row DESC"""
        rows = [(before, b"", 0)]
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
        return saved.key, None, None, None, None, None
    _, is_first, *place = _PLACE.unpack(member_value(record.payload))
    return None, is_first, crc32(_marks([saved.key])), *place

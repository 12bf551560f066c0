"""What a backup says about each key, once its repeated and cancelled records are resolved."""

import hashlib
import sqlite3
import threading
from array import array
from bisect import bisect_left
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import chain, groupby
from operator import itemgetter

from keysweep.keys.slots import slots_of
from keysweep.storage.backup_format import ENTRY_MARK, TOMBSTONE, Frame, Record, is_entry
from keysweep.storage.backup_reader import BackupFile
from keysweep.storage.key_sets import scratch_database, scratch_errors

_SIGN = 1 << 63  # SQLite's integers are signed, and record ids are not
_ROWS_AT_ONCE = 500  # an INSERT for each row takes four times as long
_Saved = tuple[int, int, bytes]  # a record's number in the file, its expiry time and its payload
_SHARED_BYTES = 16 << 20
_RECORD_BYTES = 200  # what Python adds to each


class Contents:
    """Records are numbered from 1. What is known about them stays in a temporary file."""

    def __init__(self, file: BackupFile) -> None:
        self.offsets = array("Q")
        self._file = file
        self.slack_ms = 0
        self.deleted_twice = 0  # keys with several values, of which only the last is restored
        self._firsts = array("Q", [1])  # the number of each frame's first record, and one more
        self._has_repeats = False
        self._lock, self._sharing = threading.Lock(), threading.Lock()
        # By offset: a frame, the order of its records by slot, their slots, and its size.
        self._shared: dict[int, tuple[Frame, list[int], list[int], int]] = {}
        self._shared_bytes = 0

    @cached_property
    def _database(self) -> sqlite3.Connection:
        return scratch_database()

    def fraction_before(self, offset: int) -> float:
        return (self._firsts[bisect_left(self.offsets, offset)] - 1) / max(1, self._firsts[-1] - 1)

    def close(self) -> None:
        self._shared, self._shared_bytes = {}, 0
        if database := vars(self).pop("_database", None):
            database.close()

    def reopen(self, check: Callable[[], None]) -> None:
        """After `close`. Only a file with repeated keys has to be read again."""
        if self._has_repeats and "_database" not in vars(self):
            del self.offsets[:], self._firsts[1:]
            self.deleted_twice = 0
            self.read(self.slack_ms, lambda frame: None, check)

    def read(
        self, slack_ms: int, on_frame: Callable[[Frame], None], check: Callable[[], None]
    ) -> None:
        """An expiry time that has shifted by up to `slack_ms` is still the same one."""
        self.slack_ms = slack_ms
        with scratch_errors():
            run = self._database.execute
            run("CREATE TABLE hashes (hash INTEGER)")
            for offset, records in self._file.frames():
                check()
                self.offsets.append(offset)
                self._firsts.append(self._firsts[-1] + len(records))
                self._add_hashes(records)
                on_frame(records)
            # A verdict with no payload drops its record. For TTLs, any other rewrites it.
            run("CREATE TABLE verdicts (number INTEGER PRIMARY KEY, expiry INTEGER, payload)")
            repeated = run(
                "INSERT INTO verdicts (number) SELECT rowid FROM hashes WHERE hash IN "
                "(SELECT hash FROM hashes GROUP BY hash HAVING count(*) > 1)"
            )
            self._has_repeats = repeated.rowcount > 0
            if self._has_repeats:
                self._resolve(check)

    def _add_hashes(self, frame: Frame) -> None:
        hashes = list(map(hash, frame.keys))
        if ENTRY_MARK in frame.marks:
            hashes = [hash(record.key) ^ is_entry(record) for record in frame]
        at_once = len(hashes) - len(hashes) % _ROWS_AT_ONCE
        self._database.executemany(
            "INSERT INTO hashes VALUES " + ",".join(["(?)"] * _ROWS_AT_ONCE),
            [hashes[at : at + _ROWS_AT_ONCE] for at in range(0, at_once, _ROWS_AT_ONCE)],
        )
        self._database.executemany("INSERT INTO hashes VALUES (?)", zip(hashes[at_once:]))

    def records(self, offset: int) -> Frame:
        """Those of one frame that are to be restored."""
        frame = self._file.frame(offset)
        if verdicts := self._verdicts(offset):
            payloads, expiry_times = frame.payloads.copy(), frame.expiry_times.copy()
            for at, expires_at_ms, payload in verdicts:
                payloads[at], expiry_times[at] = payload or TOMBSTONE, expires_at_ms
            frame = Frame(frame.keys, payloads, expiry_times, frame.record_ids)
        return frame.without(TOMBSTONE)

    def records_in_slots(
        self, offset: int, ranges: list[tuple[int, int]], read: Callable[[int], Frame]
    ) -> Frame:
        """Shards go through the file at about the same pace, so most frames are read only once."""
        with self._sharing:
            if offset not in self._shared:
                frame = read(offset)
                slots = slots_of(frame.keys)
                order = sorted(range(len(slots)), key=slots.__getitem__)
                size = sum(map(len, chain(frame.keys, frame.payloads))) + _RECORD_BYTES * len(frame)
                self._shared[offset] = frame, order, sorted(slots), size
                self._shared_bytes += size
            frame, order, slots, _ = self._shared[offset]
            while self._shared_bytes > _SHARED_BYTES:
                self._shared_bytes -= self._shared.pop(next(iter(self._shared)))[-1]
        runs = (order[bisect_left(slots, a) : bisect_left(slots, b + 1)] for a, b in ranges)
        return frame.only(list(chain.from_iterable(runs)))

    def overruled(self) -> Iterator[list[Record]]:
        """Frame by frame, the saved records that are not to be restored."""
        for offset in self.offsets:
            if dropped := [at for at, _, payload in self._verdicts(offset) if not payload]:
                records = self._file.frame(offset)
                yield [records[at] for at in dropped if records[at].payload]

    def _verdicts(self, offset: int) -> list[tuple[int, int, bytes | None]]:
        """With each record's place in its frame."""
        if not self._has_repeats:
            return []
        frame = bisect_left(self.offsets, offset)
        query = (
            "SELECT number - ?1, expiry, payload FROM verdicts WHERE number >= ?1 AND number < ?2"
        )
        with self._lock, scratch_errors():
            return self._database.execute(query, tuple(self._firsts[frame : frame + 2])).fetchall()

    def _resolve(self, check: Callable[[], None]) -> None:
        run, of_values = self._database.execute, self._file.header.kind != "ttls"
        run("CREATE TABLE repeats (key BLOB, record_id INTEGER, number INTEGER, expiry, payload)")
        for offset, first in zip(self.offsets, self._firsts, strict=False):
            check()
            if places := [at for at, _, _ in self._verdicts(offset)]:
                records = self._file.frame(offset)
                rows = [_row(first + at, records[at], of_values=of_values) for at in places]
                self._database.executemany("INSERT INTO repeats VALUES (?, ?, ?, ?, ?)", rows)
        for _, group in groupby(run("SELECT * FROM repeats ORDER BY key, number"), itemgetter(0)):
            check()
            standing: dict[int, _Saved] = {}
            for _, record_id, number, expires_at_ms, payload in group:
                if payload:
                    standing[record_id] = (number, expires_at_ms, payload)
                else:
                    standing.pop(record_id, None)
            saved = list(standing.values())
            if saved and of_values:
                run("DELETE FROM verdicts WHERE number = ?", (saved[-1][0],))
                self.deleted_twice += len(saved) > 1
            elif saved:
                run("REPLACE INTO verdicts VALUES (?, ?, ?)", self._before_the_run(saved))

    def _before_the_run(self, saved: list[_Saved]) -> _Saved:
        """A key that is scanned again is saved with the expiry time that the run itself gave it.

        Returns the time that it had before all those, and each time that the run may have left.
        """
        origins: list[tuple[int, int]] = []  # a time that the run set; what it takes the place of
        for _, old, payload in saved:
            ours = (origin for new, origin in reversed(origins) if self._is_near(new, old))
            origins.append((int(payload), next(ours, old)))
        last = origins[-1][1]
        times = [b"%d" % new for new, origin in origins if self._is_near(origin, last)]
        return saved[-1][0], last, b",".join(times)

    def _is_near(self, a: int, b: int) -> bool:
        return a == b or (min(a, b) >= 0 and abs(a - b) <= self.slack_ms)


def _row(number: int, record: Record, *, of_values: bool) -> tuple[bytes, int, int, int, bytes]:
    key = hashlib.blake2b(record.key, digest_size=16).digest() + bytes([is_entry(record)])
    payload = record.payload[:1] if of_values else record.payload
    return key, record.record_id - _SIGN, number, record.expires_at_ms, payload

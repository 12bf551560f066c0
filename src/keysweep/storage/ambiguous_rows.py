"""The ambiguous rows of a key list, kept on disk and grouped by what is odd about them."""

import hashlib
import sqlite3
from collections.abc import Iterator
from typing import NamedTuple

from keysweep.keys import list_forms
from keysweep.keys.list_forms import OTHER_COLUMN, Form
from keysweep.storage.scratch import scratch_database, scratch_errors

_BATCH_ROWS = 2000
_BATCH_BYTES = 256 << 10
_TABLE_ROWS = 200  # the wrong column shows in any of a table's rows
_TABLE_BYTES = 1 << 20
_MANY_SEPARATORS = 4


class Row(NamedTuple):
    line: int
    key: bytes
    other_readings: set[bytes]


class Group(NamedTuple):
    """Rows that are judged together. A key with one space says nothing about a row with three."""

    form: Form
    separators: int


class AmbiguousRows:
    def __init__(self) -> None:
        self._numbers: dict[Group, int] = {}
        self._digests: dict[Group, hashlib._Hash] = {}
        self._table: list[Row] = []
        self._table_bytes = 0
        self._database: sqlite3.Connection | None = None  # most lists never need one

    @property
    def groups(self) -> list[Group]:
        return list(self._digests)

    def digest(self, group: Group) -> str:
        return self._digests[group].hexdigest()

    def see(self, line: int, key: bytes, *, is_exact: bool = False) -> None:
        """A key that `is_exact` came from a program, which does not join keys by mistake."""
        if list_forms.is_plain(key) or not (form := list_forms.form_of(key)):
            return
        separators = 0
        if form.is_common_in_keys:
            if is_exact:
                return
            separators = min(list_forms.separators_in(key), _MANY_SEPARATORS)
        row = (self._add_to_group(Group(form, separators), key), line, key)
        with scratch_errors():
            self._open_database().execute("INSERT INTO ambiguous VALUES (?, ?, ?)", row)

    def see_cells(self, line: int, key: bytes, cells: list[str]) -> None:
        if len(self._table) < _TABLE_ROWS and self._table_bytes < _TABLE_BYTES and len(cells) > 1:
            others = {cell.strip().encode() for cell in cells} - {key.strip(), b""}
            self._table.append(Row(line, key, others))
            self._table_bytes += sum(map(len, cells)) + len(cells)
            self._add_to_group(Group(OTHER_COLUMN, 0), key)

    def _add_to_group(self, group: Group, key: bytes) -> int:
        if group not in self._numbers:
            self._numbers[group] = len(self._numbers)
            self._digests[group] = hashlib.sha256()
        self._digests[group].update(b"%d:%b" % (len(key), key))
        return self._numbers[group]

    def batches(self, group: Group) -> Iterator[list[Row]]:
        if group.form is OTHER_COLUMN:
            yield self._table
            return
        batch: list[Row] = []
        size = 0
        query = "SELECT line, key FROM ambiguous WHERE number = ? ORDER BY rowid"
        with scratch_errors():
            for line, key in self._open_database().execute(query, (self._numbers[group],)):
                batch.append(Row(line, key, list_forms.other_readings(key)))
                size += len(key)
                if len(batch) == _BATCH_ROWS or size >= _BATCH_BYTES:
                    yield batch
                    batch, size = [], 0
        if batch:
            yield batch

    def close(self) -> None:
        if self._database:
            self._database.close()

    def _open_database(self) -> sqlite3.Connection:
        if self._database is None:
            self._database = scratch_database()
            self._database.execute(
                "CREATE TABLE ambiguous (number INTEGER, line INTEGER, key BLOB)"
            )
            self._database.execute("CREATE INDEX by_group ON ambiguous (number)")
        return self._database

"""The rows of a list or the members of an index, grouped by shape and by unusual characters."""

import hashlib
import sqlite3
import threading
from collections import defaultdict
from collections.abc import Container, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from typing import Any, Self
from zlib import crc32

from keysweep.keys.key_template import WHOLE_KEYS, KeyTemplate
from keysweep.keys.shape_tree import ShapeTree
from keysweep.keys.shapes import Shape
from keysweep.keys.unusual import is_plain, unusual_in
from keysweep.storage.key_sets import scratch_database, scratch_errors

MANY_ROWS = 5
CHANCE = 5  # of numbers or lone words, up to one in this many may be keys by chance
_WHOLE_SAMPLE = 2000  # of a larger group, fewer and fewer of the later rows are kept
_BATCH_ROWS = 500
_BATCH_BYTES = 256 << 10
_EXAMPLE_BYTES = 120


@dataclass(eq=False)
class Group:
    numbers: list[int]  # that its sample is stored under; several, once shapes have merged
    unusual: tuple[str, ...] = ()
    shape: bytes = b""
    first: tuple[int, bytes] = (0, b"")  # the line, and the start of the row
    rows: int = 0
    selected: int = 0
    bare: int = 0  # rows that are a number, or whose key is one word
    sampled: int = 0
    checked: int = 0
    found: int = 0

    def extend(self, other: Self) -> None:
        self.numbers += other.numbers
        self.first = min(self.first, other.first)
        self.rows += other.rows
        self.selected += other.selected
        self.bare += other.bare

    @property
    def has_keys(self) -> bool:
        """One key settles it, except among numbers, which are the ids of many things."""
        return self.found > (self.sampled // CHANCE if self.bare * 2 > self.rows else 0)


class RowGroups:
    """A sample of each group is kept on disk. The same rows always give the same sample."""

    def __init__(self, template: KeyTemplate = WHOLE_KEYS) -> None:
        self.template = template
        self.groups: list[Group] = []  # after `finish`, in the list's order
        numbers = count()
        self._trees: dict[tuple[str, ...], ShapeTree[Group]] = defaultdict(
            lambda: ShapeTree(lambda: Group([next(numbers)]))
        )
        self._by_number: dict[int, Group] = {}
        self._digest = hashlib.sha256()
        self._lock = threading.Lock()

    @cached_property
    def _database(self) -> sqlite3.Connection:
        database = scratch_database()
        database.execute("CREATE TABLE sample (rank INTEGER, number INTEGER, name BLOB UNIQUE)")
        database.execute("CREATE INDEX by_rank ON sample (rank)")
        return database

    @property
    def digest(self) -> str:
        return self._digest.hexdigest()

    def add(self, rows: list[tuple[int, bytes]], selected: Container[bytes]) -> None:
        """Each row comes with its line. `selected` holds keys."""
        by_unusual: dict[tuple[str, ...], list[tuple[int, bytes]]] = defaultdict(list)
        if rows and is_plain(b"".join([row for _, row in rows])):
            by_unusual[()] = rows
        else:
            for line, row in rows:
                by_unusual[unusual_in(row)].append((line, row))
        with self._lock, scratch_errors():
            for unusual, alike in by_unusual.items():
                keys, sample = self.template.keys_of([row for _, row in alike]), []
                self._digest.update(b"\n".join([*keys, b""]))
                groups = self._trees[unusual].place(keys)
                for (line, row), key, group in zip(alike, keys, groups, strict=True):
                    if not group.rows:
                        group.first = (line, row[:_EXAMPLE_BYTES])
                    group.rows += 1
                    group.selected += key in selected
                    group.bare += row.isdigit() or key.isalpha()
                    if crc32(key) % group.rows < _WHOLE_SAMPLE:
                        sample.append((group.rows, group.numbers[0], key))
                self._database.executemany("INSERT OR IGNORE INTO sample VALUES (?, ?, ?)", sample)

    def finish(self) -> None:
        for unusual, tree in self._trees.items():
            for shape, group in Shape.top(tree).leaves():
                group.unusual, group.shape = unusual, shape.text
                self.groups.append(group)
                self._by_number |= dict.fromkeys(group.numbers, group)
        self.groups.sort(key=lambda group: group.first)
        for number, rows in self._query("SELECT number, count(*) FROM sample GROUP BY number"):
            self._by_number[number].sampled += rows

    def unsettled(self) -> Iterator[dict[bytes, Group]]:
        """Batches of keys from the groups that still lack one, taken from each group in turn."""
        batch: dict[bytes, Group] = {}
        size = 0
        for number, key in self._query("SELECT number, name FROM sample ORDER BY rank"):
            if not (group := self._by_number[number]).has_keys:
                batch[key], size = group, size + len(key)
            if len(batch) == _BATCH_ROWS or size >= _BATCH_BYTES:
                yield batch
                batch, size = {}, 0
                if all(group.has_keys for group in self.groups):
                    return
        if batch:
            yield batch

    def see(self, existing: list[bytes]) -> None:
        """For keys that come unasked, from a scan or a backup."""
        with self._lock:
            for key in existing:
                for (number,) in self._query("SELECT number FROM sample WHERE name = ?", key):
                    self._by_number[number].found += 1

    def _query(self, query: str, *values: bytes) -> Iterator[Any]:
        with scratch_errors():
            yield from self._database.execute(query, values) if self._trees else ()

    def close(self) -> None:
        if self._trees:
            self._database.close()

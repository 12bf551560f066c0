"""Keys that are given by name: in a list, or as the members of an index. Nothing is scanned."""

import threading
from bisect import bisect_left
from collections.abc import Iterable
from contextlib import ExitStack, closing
from itertools import accumulate
from typing import Self
from zlib import crc32

from keysweep.client.link import Command, Reply
from keysweep.client.node import Node
from keysweep.keys.conditions import Fact
from keysweep.keys.glob import Glob, any_of
from keysweep.keys.key_template import APP_MARK, WHOLE_KEYS, KeyTemplate, Templates
from keysweep.keys.selection import Selection
from keysweep.keys.slots import each_slot, slot_ranges, slots_of
from keysweep.sources import Look, Reader, Sample, Source
from keysweep.sources.members import Members
from keysweep.storage.key_lists import KeyList, Row
from keysweep.storage.key_sets import SLOT_SHIFT, Spool
from keysweep.storage.row_groups import RowGroups

_SAMPLE_KEYS = 5000
_CHUNK_KEYS = 10_000
_CHUNK_BYTES = 1 << 20


class Listed(Source):
    """It is filled before the run, and keeps the selected keys in a temporary file."""

    def __init__(self, template: KeyTemplate = WHOLE_KEYS) -> None:
        self.spool = Spool()
        self.grouped = RowGroups(template)
        self.given = self._selected = 0

    def add(self, keys: list[bytes], selection: Selection, rows: list[Row]) -> list[bytes]:
        """Returns the selected ones. They were made of `rows`, which must be shown to exist."""
        selected = selection.pick(keys)
        self.given, self._selected = self.given + len(keys), self._selected + len(selected)
        self.spool.add(selected, self._places(selected))
        if selection.excludes:  # a row that the user has left out need not be a key
            is_excluded = any_of([Glob.parse(text) for text in selection.excludes]).fullmatch
            rows = [row for row in rows if not is_excluded(row[1].join(self.grouped.template))]
        self.grouped.add(rows, set(selected))
        return selected

    def _places(self, keys: list[bytes]) -> list[int] | None:
        return None

    def finish(self) -> None:
        self.spool.sort()
        self.grouped.finish()

    def reader(self, node: Node, slots: int, selection: Selection) -> Reader:
        return _SpoolReader(self.spool, slots)

    def unchecked(self, selection: Selection) -> frozenset[Fact]:
        return selection.conditions.needs or frozenset({"type"})  # the key may not exist

    @property
    def unselected(self) -> dict[str, int]:
        return {
            "not selected by the patterns": self.given - self._selected,
            f"repeated in {self.whole}": self._selected - self.spool.count,
        }

    def sample(self, selection: Selection) -> Sample:
        keys, count = self.spool.sample(_SAMPLE_KEYS), self.spool.count
        weights = dict.fromkeys(keys, count / max(1, len(keys)))
        unchecked = self.unchecked(selection)
        return Sample(weights, is_whole=True, examined=len(keys), total=count, unchecked=unchecked)

    def why_nothing(self, selection: Selection, look: Look, elsewhere: list[str]) -> list[str]:
        if self.spool.count:
            filters = " and passes the filters" if selection.conditions.given else ""
            return [f"None of the keys that were sampled exists{filters}.", *elsewhere]
        if self.given:
            return [f"No key in {self.whole} matches the patterns, which only narrow it."]
        return [f"{self.whole.capitalize()} is empty."]

    def close(self) -> None:
        self.spool.close()
        self.grouped.close()


class UserList(Listed):
    """From `keys_from`: a file, or keys from Python."""

    whole = "the list"
    is_pinned = True

    @classmethod
    def read(cls, selection: Selection, picking: Selection | None = None) -> Self:
        """That selection's list. Its keys are picked by the same one, unless another is given."""
        with ExitStack() as on_failure:
            listed = on_failure.enter_context(closing(cls(KeyList(selection))))
            listed._read(picking or selection)
            on_failure.pop_all()
        return listed

    def __init__(self, rows: KeyList) -> None:
        super().__init__()
        self.rows, self.text = rows, rows.text
        self.checking = threading.Lock()  # the databases of one call share a list

    def _read(self, selection: Selection) -> None:
        """All of it at once, so that a bad line stops the run before any change."""
        chunk: list[Row] = []
        size = 0
        with closing(self.rows.rows()) as rows:
            for row in rows:
                chunk.append(row)
                size += len(row[1])
                if len(chunk) == _CHUNK_KEYS or size >= _CHUNK_BYTES:
                    self._add_rows(chunk, selection)
                    chunk, size = [], 0
        self._add_rows(chunk, selection)
        self.finish()

    def _add_rows(self, rows: list[Row], selection: Selection) -> None:
        # A program's own keys are taken as they are, unless they are the raw lines of a file.
        lines = rows if self.rows.is_file else [row for row in rows if row[1].endswith(b"\n")]
        self.add([key for _, key in rows], selection, lines)

    @property
    def digest(self) -> str:
        """Of the rows that are not excluded, and of those that are selected."""
        return self.grouped.digest[:32] + self.spool.digest[:32]

    def identity(self, selection: Selection) -> str:
        return repr((selection.identity, self.spool.digest))


class IndexedKeys(Listed):
    """The keys that the members of a set or sorted set stand for."""

    whole = "the index"

    def __init__(self, index: bytes, templates: Iterable[KeyTemplate] = ()) -> None:
        self.templates = Templates(templates)
        self.template = self.templates.each[0]  # its keys must exist
        super().__init__(self.template)
        self.members = Members(index, (b"set", b"zset"))
        self.id_of = self.templates.id_of if self.templates.each[1:] else None
        self.passed_over = Listed()  # of ids with several keys, those that are not selected
        self.is_cluster = False
        self.is_split = False  # some id has keys in several slots of a cluster
        self.lists_itself = False
        self.holds_keys = False  # else its members may be ids, and must not be removed
        self.hint = ""  # about a template that would fit better
        self.key_share = 1.0  # of the members, those that have a key; an estimate

    def add_members(self, members: list[bytes], selection: Selection) -> None:
        members = [member for member in members if member != APP_MARK]
        self.templates.learn(members)
        keys = self.templates.keys_of(members)
        selected = set(self.add(keys, selection, [(0, each) for each in members]))
        self.lists_itself |= self.members.key in selected
        if self.id_of and self.is_cluster:
            self.passed_over.spool.add([key for key in keys if key not in selected])

    def _places(self, keys: list[bytes]) -> list[int] | None:
        """One for all the keys of an id, as far as one script can reach them."""
        if not self.id_of:
            return None
        places = []
        first_slots: dict[bytes, int] = {}
        for id, slot in zip(map(self.id_of, keys), slots_of(keys), strict=True):
            first = first_slots.setdefault(id, slot)
            self.is_split |= self.is_cluster and slot != first
            places.append((slot if self.is_cluster else first) << SLOT_SHIFT | crc32(id))
        return places

    def finish(self) -> None:
        super().finish()
        if self.id_of and self.is_cluster:
            self.passed_over.finish()

    def close(self) -> None:
        super().close()
        self.passed_over.close()

    def reach(self, selection: Selection) -> int:
        return self.slots(selection) | self.members.slots(selection)

    def why_nothing(self, selection: Selection, look: Look, elsewhere: list[str]) -> list[str]:
        has_index = self.members.collection  # else a note says that there is no such key
        return super().why_nothing(selection, look, elsewhere) if has_index else []


class _SpoolReader(Reader):
    sends = False

    def __init__(self, spool: Spool, slots: int) -> None:
        self._spool = spool
        self._slots = each_slot(slots)
        self._spans = [(a << SLOT_SHIFT, b + 1 << SLOT_SHIFT) for a, b in slot_ranges(slots)]
        self._keys_before = [0, *accumulate(spool.keys_by_slot[slot] for slot in self._slots)]
        self._count = 0

    def request(self, count: int) -> list[Command]:
        self._count = count
        return []

    def accept(self, replies: list[Reply]) -> list[bytes]:
        for start, end in self._spans:
            if self.cursor < end:
                self.cursor, keys = self._spool.page(max(start, self.cursor), end, self._count)
                return keys
        self.is_done = True
        return []

    def fraction_at(self, cursor: int) -> float:
        slot, place = divmod(cursor, 1 << SLOT_SHIFT)
        at = bisect_left(self._slots, slot)
        before = self._keys_before[at]
        if self._slots[at : at + 1] == [slot]:  # inside a slot, the places are a hash
            before += (self._keys_before[at + 1] - before) * place >> SLOT_SHIFT
        return before / max(1, self._keys_before[-1])

"""The keys in a backup."""

import random
from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import replace
from datetime import UTC, datetime

from keysweep.actions import Held, held
from keysweep.client.link import Reply
from keysweep.client.node import Node
from keysweep.errors import RefusedError
from keysweep.keys.hints import near_misses
from keysweep.keys.renaming import Renaming
from keysweep.keys.selection import Selection
from keysweep.keys.slots import ALL_SLOTS, slot_of, slot_ranges
from keysweep.sources import ListReader, Look, Reader, Sample, Source
from keysweep.sources.lists import UserList
from keysweep.spec.spelling import backup_listing
from keysweep.storage.backup_contents import Contents
from keysweep.storage.backup_format import (
    BIG_MARK,
    ENTRY_MARK,
    MEMBER_MARK,
    STRING_MARK,
    TOMBSTONE,
    BigValue,
    Container,
    Frame,
    is_entry,
    member_value,
    read_entry,
)
from keysweep.storage.backup_reader import BackupFile
from keysweep.storage.dumps import uncompressed_bytes
from keysweep.text import show

_SAMPLE_KEYS = 5000
_SAMPLE_BYTES = 4 << 20
# How the DUMP of a hash with field TTLs starts: 22 to 25 on Redis, and 22 on Valkey (rdb.h).
_FIELD_TTL_DUMPS = {bytes([type]) for type in range(22, 26)}


class Backup(Source):
    """Its keys carry their saved values or expiry times. `read` must come before the run."""

    whole = "the backup"
    needs_settled_slots = True
    is_on_server = False
    is_pinned = True

    def __init__(
        self, file: BackupFile, listed: UserList | None, renaming: Renaming | None
    ) -> None:
        """With `listed`, it yields only the keys that are in that list.

        With `renaming`, keys are selected by their saved names, and yielded under their new ones.
        """
        self.renaming = renaming
        self.file = file
        self.has_keys = file.header.kind != "members"
        self.container: Container | None = None  # of a backup of members, as it was last saved
        self.listed = listed
        self.text = listed.text if listed else self.text
        self.contents = Contents(file)
        self.saved = self.selected = 0
        self.largest_bytes = 0  # of the values that are restored whole
        self.big_values = 0  # those that are restored in pieces
        self.value_bytes = 0
        self.has_field_ttls = False
        self.longest_string = 0  # of those that are restored in pieces
        self.smallest_dump = b""  # of the first frame that has any
        self.first_keys: list[bytes] = []
        self.sampled: list[bytes] = []  # a fair one of the selected keys, without their values
        self.index: bytes | None = None  # that the selected keys were taken out of
        self._sample_size = _SAMPLE_KEYS
        file.close()  # until it is read: a folder can hold a thousand

    @property
    def created(self) -> datetime:
        return datetime.fromtimestamp(min(self.file.header.created_s, 2**32), UTC)

    @property
    def damage(self) -> str | None:
        """Why what it yields is not all that was saved."""
        if not self.file.damaged_at:
            return None
        return "the backup is damaged, so keys are missing; look for another copy of it"

    @property
    def unselected(self) -> dict[str, int]:
        if not (listed := self.listed):
            return {}
        return listed.unselected | {"not in the backup": listed.spool.count - self.selected}

    def slots(self, selection: Selection) -> int:
        if self.has_keys:
            return ALL_SLOTS if self.renaming else selection.slots
        return 1 << slot_of(self.container.key if self.container else b"")

    def reach(self, selection: Selection) -> int:
        return ALL_SLOTS  # the file may name an index in any slot

    def identity(self, selection: Selection) -> str:
        chosen = self.listed.identity(selection) if self.listed else selection.identity
        return repr((chosen, self.file.header, *self.file.state))

    def describe(self, selection: Selection) -> str:
        saved = self.file.header.kind.replace("ttls", "TTLs")
        if self.container:
            saved += f" of {show(self.container.key)}"
        names = f"{selection}, {self.renaming}" if self.renaming else selection
        return f"{names}, from the {saved} saved on {self.created:%Y-%m-%d %H:%M} UTC"

    def reader(self, node: Node, slots: int, selection: Selection) -> Reader:
        if self.has_keys:
            return _FrameReader(self, slots, of_index=False)
        return _FrameReader(self, ALL_SLOTS, of_index=False) if slots else ListReader([])

    def sample(self, selection: Selection) -> Sample:
        distinct = set(self.sampled) if self.selected else set()
        weights = dict.fromkeys(distinct, self.selected / max(1, len(distinct)))
        return Sample(weights, is_whole=True, total=self.saved)

    def why_nothing(self, selection: Selection, look: Look, elsewhere: list[str]) -> list[str]:
        if self.renaming and selection.pick(self.first_keys):
            return [f"No selected key in the backup starts with {show(self.renaming.old)}."]
        may_show = self.saved and not self.file.header.has_ids
        return near_misses(selection, self.first_keys) if may_show else []

    def _pick(self, keys: list[bytes], selection: Selection) -> list[bytes]:
        if self.renaming:
            keys = [key for key in keys if key.startswith(self.renaming.old)]
        keys = selection.pick(keys)
        return [key for key in keys if key in self.listed.spool] if self.listed else keys

    def frame(self, offset: int) -> Frame:
        """Its selected records, under the names that they are to have."""
        frame = self.contents.records(offset)
        if len(picked := self._pick(frame.keys, self._selection)) < len(frame):
            wanted = set(picked)
            frame = frame.only([at for at, key in enumerate(frame.keys) if key in wanted])
        return replace(frame, keys=list(map(self.renaming, frame.keys))) if self.renaming else frame

    def selected_keys(self, selection: Selection) -> Iterator[list[bytes]]:
        """Frame by frame, for a listing."""
        for offset in self.contents.offsets:
            yield self._pick(self.contents.records(offset).without(ENTRY_MARK).keys, selection)

    def read(self, selection: Selection, slack_ms: int, check: Callable[[], None]) -> None:
        """Check the whole file. `check` is called often, and may raise to end the reading."""
        self._selection = selection
        self.file.reopen()
        self.contents.read(slack_ms, lambda records: self._note(records, selection), check)
        sample = {key.record_id: key for key in map(held, self.sampled)}
        sampled = len(sample)
        for records in self.contents.overruled():
            check()
            for record in records:
                sample.pop(record.record_id, None)
            keys = [record.key for record in records if not is_entry(record)]
            self.saved -= len(keys)
            self.selected -= len(self._pick(keys, selection))
        if len(sample) < sampled:
            self.sampled = list(sample.values()) or self.sampled
        self._require_listed()

    def _require_listed(self) -> None:
        if self.listed and self.listed.spool.count and not self.selected:
            raise RefusedError(
                "none of the listed keys is in the backup; put a whole key on each line, and "
                f"compare them with what {backup_listing()} gives"
            )

    def _note(self, frame: Frame, selection: Selection) -> None:
        entries = frame.marked(ENTRY_MARK)
        if self._pick(entries.keys, selection):
            self.index = read_entry(entries.keys[0], entries.payloads[0]).index_key
        saved = frame.without(ENTRY_MARK, TOMBSTONE)
        picked = self._pick(saved.keys, selection)
        if self.listed and any(group.unusual for group in self.listed.grouped.groups):
            self.listed.grouped.see(saved.keys)  # here the file shows whether a row was misread
        if MEMBER_MARK in saved.marks:
            self.container = Container.decode(saved.payloads[-1])
        self.saved, self.selected = self.saved + len(saved), self.selected + len(picked)
        self.first_keys = self.first_keys or saved.keys
        self.largest_bytes = max(self.largest_bytes, max(map(len, saved.payloads), default=0))
        self.value_bytes += sum(map(len, saved.payloads))
        self.has_field_ttls |= not saved.marks.isdisjoint(_FIELD_TTL_DUMPS)
        for value in map(BigValue.decode, saved.marked(BIG_MARK).payloads):
            self.big_values += 1
            self.has_field_ttls |= value.has_field_ttls
            self.value_bytes += value.memory_bytes
            if value.type == "string":
                self.longest_string = max(self.longest_string, value.length)
        if not self.smallest_dump and saved.marks - {STRING_MARK, BIG_MARK, MEMBER_MARK}:
            self.smallest_dump = min(saved.without(STRING_MARK, BIG_MARK).payloads, key=len)
        places = dict(zip(saved.keys, range(len(saved)), strict=True))
        for record in (saved[places[key]] for key in self._make_room_for(picked)):
            key = Held(self.renaming(record.key) if self.renaming else record.key)
            key.expires_at_ms, key.record_id = record.expires_at_ms, record.record_id
            if self.file.header.kind in ("ttls", "names"):
                key.payload = record.payload
            self.sampled.append(key)

    def _make_room_for(self, keys: list[bytes]) -> list[bytes]:
        """Keeps the sample fair: these keys get the share of it that they have of all so far."""
        mean_bytes = sum(map(len, keys)) // max(1, len(keys))
        size = self._sample_size = min(self._sample_size, 1 + _SAMPLE_BYTES // (mean_bytes or 1))
        if self.selected <= size:
            return keys
        share = min(size, int(size * len(keys) / self.selected + random.random()))
        while len(self.sampled) > size - share:
            self.sampled.pop(random.randrange(len(self.sampled)))
        return random.sample(keys, share)

    def set_aside(self) -> None:
        self.sampled, self.first_keys = [], []  # the preview is over
        self.contents.close()
        self.file.close()

    def take_up(self, check: Callable[[], None]) -> None:
        self.file.reopen()
        self.contents.reopen(check)

    def close(self) -> None:
        if self.listed:
            self.listed.close()
        self.contents.close()
        self.file.close()


class IndexEntries(Source):
    """The members that a backup holds of one index."""

    has_keys = False
    needs_settled_slots = True

    def __init__(self, backup: Backup, index: bytes) -> None:
        self._backup = backup
        self._index = index

    def slots(self, selection: Selection) -> int:
        return 1 << slot_of(self._index)

    def reader(self, node: Node, slots: int, selection: Selection) -> Reader:
        if not slots:
            return ListReader([])  # the index's slot is half moved, and the run waits for it
        return _FrameReader(self._backup, ALL_SLOTS, of_index=True)


class _FrameReader(Reader):
    """Each shard's worker goes through the whole file, and keeps the keys of its own slots."""

    sends = False
    is_exact = True

    def __init__(self, backup: Backup, slots: int, *, of_index: bool) -> None:
        self._backup = backup
        self._contents = backup.contents
        self._of_index = of_index
        self._slot_ranges = None if slots == ALL_SLOTS else slot_ranges(slots)

    def accept(self, replies: list[Reply]) -> list[bytes]:
        offsets = self._contents.offsets
        if (at := bisect_left(offsets, self.cursor)) == len(offsets):
            self.is_done = True
            return []
        if self._slot_ranges is None:
            frame = self._backup.frame(offsets[at])
        else:
            frame = self._contents.records_in_slots(
                offsets[at], self._slot_ranges, self._backup.frame
            )
        self.cursor = offsets[at] + 1
        return _held(frame.marked(ENTRY_MARK) if self._of_index else frame.without(ENTRY_MARK))

    def fraction_at(self, cursor: int) -> float:
        return self._contents.fraction_before(cursor)


def _held(frame: Frame) -> list[bytes]:
    keys = list(map(Held, frame.keys))
    size = len if frame.marks <= {STRING_MARK, MEMBER_MARK} else uncompressed_bytes
    payloads = map(member_value, frame.payloads) if MEMBER_MARK in frame.marks else frame.payloads
    for key, payload, expires_at_ms in zip(keys, payloads, frame.expiry_times, strict=True):
        key.payload, key.expires_at_ms, key.size = payload, expires_at_ms, size(payload)
    return list(keys)

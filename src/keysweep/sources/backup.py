"""The keys in a backup."""

import random
from bisect import bisect_left
from contextlib import ExitStack, closing
from datetime import UTC, datetime
from pathlib import Path

from keysweep.actions import Held
from keysweep.client.link import Reply
from keysweep.client.probes import clock_offset_s
from keysweep.engine.channel import Channel
from keysweep.engine.scope import Scope, Sighting
from keysweep.engine.session import Session
from keysweep.engine.sources import KnownNames, Source
from keysweep.errors import RefusedError
from keysweep.keys import hints
from keysweep.keys.selection import Selection
from keysweep.keys.slots import ALL_SLOTS, each_slot, slot_of
from keysweep.storage.backup_contents import Contents
from keysweep.storage.backup_format import Record, is_entry, read_entry
from keysweep.storage.backup_reader import BackupFile
from keysweep.storage.checkpoint import Walk
from keysweep.storage.dump_size import uncompressed_bytes

_SAMPLE_NAMES = 5000
_SAMPLE_BYTES = 4 << 20
# MIGRATE sends a TTL and not an expiry time, so that shifts by however long the transfer takes,
# and by the difference between the two nodes' clocks.
_MIGRATION_MS = 1000


class BackupFrames(Source):
    """Each node's lane reads the whole file, and keeps the names of its own slots."""

    sends = False

    def __init__(
        self, contents: Contents, selection: Selection, walk: Walk, *, of_index: bool = False
    ) -> None:
        self.cursor = walk.cursor
        self._contents = contents
        self._selection = selection
        self._of_index = of_index
        is_all = of_index or walk.slots == ALL_SLOTS
        self._slots = None if is_all else frozenset(each_slot(walk.slots))

    def accept(self, replies: list[Reply]) -> list[bytes]:
        offsets = self._contents.offsets
        if (at := bisect_left(offsets, self.cursor)) == len(offsets):
            self.is_done = True
            return []
        self.cursor = offsets[at] + 1
        records = [r for r in self._contents.records(offsets[at]) if is_entry(r) == self._of_index]
        if self._slots is not None:
            records = [record for record in records if slot_of(record.name) in self._slots]
        return list(map(_held, records))

    def select(self, names: list[bytes]) -> list[bytes]:
        return self._selection.pick(names)

    def fraction_at(self, cursor: int) -> float:
        offsets = self._contents.offsets
        return bisect_left(offsets, cursor) / max(1, len(offsets))


def _held(record: Record) -> bytes:
    name = Held(record.name)
    name.payload, name.expires_at_ms = record.payload, record.expires_at_ms
    name.size = uncompressed_bytes(record.payload)
    return name


class Backup(Scope):
    whole = "the backup"
    is_on_server = False
    needs_settled_slots = True

    def __init__(self, path: Path, selection: Selection) -> None:
        super().__init__(selection)
        if selection.is_listed or selection.conditions.needs:
            raise RefusedError(
                "restore selects by name only: patterns, --prefix, --exclude, --regex"
            )
        self._closing = ExitStack()
        self.file = self._closing.enter_context(BackupFile(path))
        self.largest_bytes = 0
        self._saved = self._selected = 0
        self.some_payload = b""
        self.sample: list[bytes] = []
        self.index: bytes | None = None  # that the selected keys were taken out of
        self.slack_ms = 0
        self._others: list[bytes] = []
        self._sample_size = _SAMPLE_NAMES

    @property
    def identity(self) -> str:
        status = self.file.path.stat()
        return repr((self.selection.identity, self.file.header, status.st_size, status.st_mtime_ns))

    @property
    def reach(self) -> int:
        return ALL_SLOTS  # the file may name an index in any slot

    def open(self, session: Session) -> None:
        if session.topology.is_cluster and self.file.header.kind == "deadlines":
            offsets_s = [clock_offset_s(node.link) for node in session.snapshot.nodes]
            self.slack_ms = _MIGRATION_MS + round((max(offsets_s) - min(offsets_s)) * 1000)
        contents = self._closing.enter_context(closing(Contents(self.file, self.slack_ms)))
        contents.read(self._note, lambda: session.stop.sleep_until(0))
        self._contents = contents
        for records in contents.overruled():
            session.stop.sleep_until(0)
            names = [record.name for record in records if not is_entry(record)]
            self._saved -= len(names)
            self._selected -= len(self.selection.pick(names))

    def _note(self, records: list[Record]) -> None:
        if entries := list(filter(is_entry, records)):
            if self.selection.pick(entry.name for entry in entries):
                self.index = read_entry(entries[0].payload)[0]
            records = [record for record in records if not is_entry(record)]
        saved = {record.name: record for record in records if record.payload}
        names = [record.name for record in records if record.payload]
        picked = self.selection.pick(names)
        self._saved, self._selected = self._saved + len(names), self._selected + len(picked)
        self.largest_bytes = max([self.largest_bytes, *(len(r.payload) for r in records)])
        if names and not self._others:
            self._others = names
            self.some_payload = min((record.payload for record in saved.values()), key=len)
        chosen = self._make_room_for(picked)
        self.sample += [self._light(saved[name]) for name in chosen]

    def _make_room_for(self, names: list[bytes]) -> list[bytes]:
        """Keeps the sample fair: these names get the share of it that they have of all so far."""
        mean_bytes = sum(map(len, names)) // max(1, len(names))
        size = self._sample_size = min(self._sample_size, 1 + _SAMPLE_BYTES // (mean_bytes or 1))
        if self._selected <= size:
            return names
        share = min(size, int(size * len(names) / self._selected + random.random()))
        self.sample[:] = random.sample(self.sample, min(len(self.sample), size - share))
        return random.sample(names, share)

    def _light(self, record: Record) -> bytes:
        return _held(record._replace(payload=b"") if self.file.header.kind == "values" else record)

    def close(self) -> None:
        self._closing.close()

    def source(self, channel: Channel, walk: Walk) -> Source:
        return BackupFrames(self._contents, self.selection, walk)

    def index_entries(self, channel: Channel, walk: Walk) -> Source:
        if not walk.slots:
            return KnownNames([])  # the index's slot is half moved, and the run waits for it
        return BackupFrames(self._contents, self.selection, walk, of_index=True)

    def sight(self, session: Session, deadline: float) -> Sighting:
        names = set(self.sample) if self._selected else set()
        weights = dict.fromkeys(names, self._selected / max(1, len(names)))
        return Sighting(weights, is_whole=True, total=self._saved)

    def why_nothing(self, session: Session, sighting: Sighting, deadline: float) -> list[str]:
        return hints.near_misses(self.selection, self._others) if self._saved else []

    def __str__(self) -> str:
        header = self.file.header
        created = datetime.fromtimestamp(min(header.created_s, 2**32), UTC)
        return (
            f"{self.selection}, of the {header.kind} saved on {created:%Y-%m-%d %H:%M} UTC "
            f"from db {header.db} of {header.server}"
        )

"""The keys in a backup."""

import random
from bisect import bisect_left
from contextlib import ExitStack
from datetime import UTC, datetime
from pathlib import Path

from keysweep.errors import RefusedError
from keysweep.journal.backup_contents import Contents
from keysweep.journal.backup_format import Record
from keysweep.journal.backup_reader import BackupFile
from keysweep.journal.checkpoint import Walk
from keysweep.keys import hints
from keysweep.keys.selection import Selection
from keysweep.keys.slots import ALL_SLOTS, each_slot, slot_of
from keysweep.server.link import Reply
from keysweep.sweep.actions import Held
from keysweep.sweep.channel import Channel
from keysweep.sweep.scope import Scope, Sighting
from keysweep.sweep.session import Session
from keysweep.sweep.sources import Source

_SAMPLE_NAMES = 5000


class BackupFrames(Source):
    """Each node's lane reads the whole file, and keeps the names of its own slots."""

    sends = False

    def __init__(self, contents: Contents, selection: Selection, walk: Walk) -> None:
        self.cursor = walk.cursor
        self._contents = contents
        self._selection = selection
        self._slots = None if walk.slots == ALL_SLOTS else frozenset(each_slot(walk.slots))

    def accept(self, replies: list[Reply]) -> list[bytes]:
        offsets = self._contents.offsets
        if (at := bisect_left(offsets, self.cursor)) == len(offsets):
            self.is_done = True
            return []
        self.cursor = offsets[at] + 1
        records = self._contents.records(offsets[at])
        if self._slots is not None:
            records = [record for record in records if slot_of(record.name) in self._slots]
        return list(map(_held, records))

    def select(self, names: list[bytes]) -> list[bytes]:
        return self._selection.pick(names)

    def fraction(self) -> float:
        offsets = self._contents.offsets
        return bisect_left(offsets, self.cursor) / max(1, len(offsets))


def _held(record: Record) -> bytes:
    name = Held(record.name)
    name.payload, name.deadline_ms, name.size = (
        record.payload,
        record.deadline_ms,
        len(record.payload),
    )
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
        self._others: list[bytes] = []

    @property
    def identity(self) -> str:
        status = self.file.path.stat()
        return repr((self.selection.identity, self.file.header, status.st_size, status.st_mtime_ns))

    def open(self, session: Session) -> None:
        def note(records: list[Record]) -> None:
            session.stop.sleep_until(0)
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

        self._contents = Contents(self.file, note)
        self._saved -= len(self._contents.overruled)
        self._selected -= len(self.selection.pick(self._contents.overruled))

    def _make_room_for(self, names: list[bytes]) -> list[bytes]:
        """Keeps the sample fair: these names get the share of it that they have of all so far."""
        if self._selected <= _SAMPLE_NAMES:
            return names
        share = int(_SAMPLE_NAMES * len(names) / self._selected + random.random())
        self.sample[:] = random.sample(self.sample, min(len(self.sample), _SAMPLE_NAMES - share))
        return random.sample(names, share)

    def _light(self, record: Record) -> bytes:
        return _held(record._replace(payload=b"") if self.file.header.kind == "values" else record)

    def close(self) -> None:
        self._closing.close()

    def source(self, channel: Channel, walk: Walk) -> Source:
        return BackupFrames(self._contents, self.selection, walk)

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

"""The keys of a database, found with SCAN."""

import time
from dataclasses import replace

from keysweep.client.cursors import Cursors
from keysweep.client.link import Command, Reply
from keysweep.engine import looking
from keysweep.engine.channel import Channel
from keysweep.engine.scope import Scope, Sighting
from keysweep.engine.session import Session
from keysweep.engine.sources import Source, read_page
from keysweep.keys import hints
from keysweep.keys.conditions import Fact
from keysweep.keys.glob import escape
from keysweep.keys.selection import Selection
from keysweep.keys.slots import each_slot
from keysweep.storage.checkpoint import Walk

_SAMPLE_NAMES = 16_000
_ENOUGH_HITS_SHARE = 1 / 160  # of the sample
_WALKABLE_KEYS = 300_000  # a database this small is usually walked whole in the time there is


class KeyspaceWalk(Source):
    """SCAN until cursor 0. Empty pages and repeated names are normal."""

    scans = True

    def __init__(self, selection: Selection, cursors: Cursors, walk: Walk) -> None:
        self.cursor = walk.cursor
        self._selection = selection
        self._cursors = cursors
        self._slots = each_slot(walk.slots) if cursors.by_slot else []
        self._filters: Command = (b"MATCH", selection.server_pattern)
        if type := selection.conditions.type:
            self._filters += (b"TYPE", type.encode())

    def request(self, count: int) -> list[Command]:
        return [(b"SCAN", self.cursor, b"COUNT", count, *self._filters)]

    def accept(self, replies: list[Reply]) -> list[bytes]:
        self.cursor, names = read_page(replies[0])
        self.is_done = self.cursor == 0
        return names

    def select(self, names: list[bytes]) -> list[bytes]:
        return self._selection.pick(names)

    def fraction_at(self, cursor: int) -> float:
        return self._cursors.fraction(cursor, self._slots)

    def order(self, cursor: int) -> int | None:
        return self._cursors.order(cursor)


class Keyspace(Scope):
    can_grow = True

    def __init__(self, selection: Selection, sample_names: int = _SAMPLE_NAMES) -> None:
        super().__init__(selection)
        self._sample_names = sample_names

    @property
    def unchecked(self) -> frozenset[Fact]:
        return self.selection.conditions.needs - {"type"}

    def source(self, channel: Channel, walk: Walk) -> Source:
        return KeyspaceWalk(self.selection, channel.cursors, walk)

    def sight(self, session: Session, deadline: float) -> Sighting:
        """A sample; or a walk, where the database is small or the sample has too few hits."""
        sizes = [node.keys for node in session.snapshot.nodes]
        keys = None if None in sizes else sum(filter(None, sizes))
        sample = {}
        if keys is None or keys > _SAMPLE_NAMES:
            size = max(_SAMPLE_NAMES, min(self._sample_names, (keys or self._sample_names) // 2))
            sample = looking.sample(session, size, (deadline - time.monotonic()) * 0.35)
        hits = {name: sample[name] for name in self.selection.pick(sample)}
        sighting = Sighting(
            hits,
            is_whole=False,
            examined=len(sample),
            total=keys,
            unchecked=self.selection.conditions.needs,
            others=list(sample),
        )
        has_enough = len(hits) >= self._sample_names * _ENOUGH_HITS_SHARE
        if keys is not None and keys > _WALKABLE_KEYS and has_enough:
            return sighting
        walked = looking.walk_briefly(session, self, (deadline - time.monotonic()) * 0.65)
        if not walked.is_whole and (has_enough or len(hits) > walked.seen):
            return sighting
        examined = max(len(sample), int(walked.fraction * (keys or 0)))
        return replace(
            walked, examined=examined, total=keys, unchecked=self.unchecked, others=sighting.others
        )

    def why_nothing(self, session: Session, sighting: Sighting, deadline: float) -> list[str]:
        def some(pattern: bytes, count: int) -> list[bytes]:
            seconds = max(0.05, (deadline - time.monotonic()) * 0.6)
            scope = Keyspace(Selection(pattern))
            return list(looking.walk_briefly(session, scope, seconds, at_most=count).weights)

        sample = sighting.others or some(b"*", _SAMPLE_NAMES)
        if start := self.selection.globs[0].prefix[:200]:
            sample = sample + some(b"*" + escape(start) + b"*", 200)  # too rare for the sample
        return hints.near_misses(self.selection, sample) + other_databases(session)


def other_databases(session: Session) -> list[str]:
    counts: dict[int, int] = {}
    for node in session.snapshot.nodes:
        for db, keys in node.keys_by_database.items():
            counts[db] = counts.get(db, 0) + keys
    counts.pop(session.topology.access.db, None)
    listed = ", ".join(f"db {db} has {keys:,}" for db, keys in sorted(counts.items())[:8])
    return [f"Other databases hold keys: {listed}. Choose one with -n."] if counts else []

"""Keys that are given by name, in a list or an index. The keyspace is not scanned."""

from bisect import bisect_left

from keysweep.client.link import Command, Reply
from keysweep.engine.channel import Channel
from keysweep.engine.scope import Scope, Sighting
from keysweep.engine.session import Session
from keysweep.engine.sources import Source
from keysweep.keys.conditions import Fact
from keysweep.keys.selection import Selection
from keysweep.keys.slots import each_slot, slot_ranges
from keysweep.sources.keyspace import other_databases
from keysweep.storage.checkpoint import Walk
from keysweep.storage.spool import SLOT_SHIFT, Spool

_SAMPLE_NAMES = 5000


class SpoolPages(Source):
    sends = False

    def __init__(self, spool: Spool, walk: Walk) -> None:
        self.cursor = walk.cursor
        self._spool = spool
        self._slots = each_slot(walk.slots)
        self._spans = [(a << SLOT_SHIFT, b + 1 << SLOT_SHIFT) for a, b in slot_ranges(walk.slots)]
        self._count = 0

    def request(self, count: int) -> list[Command]:
        self._count = count
        return []

    def accept(self, replies: list[Reply]) -> list[bytes]:
        for start, end in self._spans:
            if self.cursor < end:
                self.cursor, names = self._spool.page(max(start, self.cursor), end, self._count)
                return names
        self.is_done = True
        return []

    def fraction_at(self, cursor: int) -> float:
        return bisect_left(self._slots, cursor >> SLOT_SHIFT) / max(1, len(self._slots))


class Listed(Scope):
    def __init__(self, selection: Selection) -> None:
        super().__init__(selection)
        self._spool = Spool()
        self._given = self._picked = 0

    @property
    def unchecked(self) -> frozenset[Fact]:
        return self.selection.conditions.needs or frozenset({"type"})  # the key may not exist

    def _add(self, names: list[bytes]) -> None:
        picked = self.selection.pick(names)
        self._given, self._picked = self._given + len(names), self._picked + len(picked)
        self._spool.add(picked)

    @property
    def unselected(self) -> dict[str, int]:
        return {
            "not selected by the patterns": self._given - self._picked,
            f"repeated in {self.whole}": self._picked - self._spool.count,
        }

    def close(self) -> None:
        self._spool.close()

    def source(self, channel: Channel, walk: Walk) -> Source:
        return SpoolPages(self._spool, walk)

    def sight(self, session: Session, deadline: float) -> Sighting:
        sample, count = self._spool.sample(_SAMPLE_NAMES), self._spool.count
        return Sighting(
            dict.fromkeys(sample, count / max(1, len(sample))),
            is_whole=True,
            examined=len(sample),
            total=count,
            unchecked=self.unchecked,
        )

    def why_nothing(self, session: Session, sighting: Sighting, deadline: float) -> list[str]:
        if not self._spool.count:
            return [
                f"The patterns rule out all of {self.whole}."
                if self._given
                else f"{self.whole.capitalize()} is empty."
            ]
        filters = " and passes the filters" * bool(self.selection.conditions.needs)
        return [f"None of the names looked at exists{filters}.", *other_databases(session)]

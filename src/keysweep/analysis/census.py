"""Adding up measured keys by shape."""

import threading
from bisect import bisect_left
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from itertools import repeat

from keysweep.analysis import naming
from keysweep.analysis.timeline import Timeline
from keysweep.analysis.usage import NO_TTL, TTL_EDGES_S, Largest, Usage
from keysweep.keys.conditions import BIG_KEY_BYTES, Columns, Facts
from keysweep.keys.shape_tree import ShapeTree

BIG = "big"
_EDGES_MS = [seconds * 1000 for seconds in TTL_EDGES_S.values()]
_MAX_NAME_BYTES = 1024  # of the one name that is kept for each shape

Marker = Callable[[bytes, Facts], Iterable[Hashable]]


@dataclass(frozen=True)
class Gravest:
    """Marks the keys that have no graver flaw than this."""

    flaw: naming.Flaw


class Census:
    """Lanes add to it from their own threads."""

    def __init__(self, separator: bytes, words: list[bytes], marker: Marker | None = None) -> None:
        self.tree = ShapeTree(Usage, separator, words)
        self.timeline = Timeline()
        self.usual_weight = 1.0
        self._marker = marker
        self._lock = threading.Lock()

    def add(self, found: Columns, at_ms: int, weights: Iterable[float] = ()) -> None:
        """`at_ms` is when they were measured, from the start of the audit."""
        names = found.names
        marker = self._marker or (_flaws if naming.may_be_flawed(names) else None)
        with self._lock:
            by_second = self.timeline.by_second
            rows = zip(*found, self.tree.place(names), weights or repeat(1), strict=False)
            for name, type, ttl_ms, _, size, usage, weight in rows:
                if ttl_ms < 0:
                    usage.cells[type, NO_TTL].add(weight, size)
                else:
                    usage.cells[type, bisect_left(_EDGES_MS, ttl_ms)].add(weight, size)
                    expires_at_ms = at_ms + ttl_ms
                    by_second[expires_at_ms // 1000] += weight
                    if not usage.first_ms <= expires_at_ms <= usage.last_ms:
                        usage.first_ms = min(usage.first_ms, expires_at_ms)
                        usage.last_ms = max(usage.last_ms, expires_at_ms)
                    if ttl_ms > usage.longest_ttl_ms:
                        usage.longest_ttl_ms = ttl_ms
                if size > usage.largest[0]:
                    usage.largest = Largest(size, type, name[:_MAX_NAME_BYTES])
                if size > BIG_KEY_BYTES:
                    usage.marked[BIG].add(weight, size)
                if marker:
                    for mark in marker(name, Facts(type, ttl_ms, 0, size)):
                        usage.marked[mark].add(weight, size)
            self.timeline.make_room()


def _flaws(name: bytes, facts: Facts) -> list[Hashable]:
    flaws = naming.flaws_in_text(name) if naming.may_be_flawed([name]) else []
    return [*flaws, *map(Gravest, flaws[:1])]

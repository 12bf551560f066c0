"""The statistics of an audit: keys and memory by shape, and when the keys will expire."""

import threading
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from itertools import chain, repeat
from statistics import median

from keysweep.analysis import naming
from keysweep.analysis.usage import NO_TTL, TTL_EDGES_S, Largest, Usage
from keysweep.keys.conditions import BIG_KEY_BYTES, Columns, Facts
from keysweep.keys.shape_tree import ShapeTree

BIG = "big"
_EDGES_MS = [seconds * 1000 for seconds in TTL_EDGES_S.values()]
_MAX_NAME_BYTES = 1024  # kept of each shape's largest key
_TIMELINE_BINS = 60
_MAX_EXACT_SECONDS = 60_000
_STORM_GAP_S = 2  # a shorter pause does not end a storm

# Says what there is to report about one key. The keys are then counted under each mark.
Marker = Callable[[bytes, Facts], Iterable[Hashable]]


@dataclass(frozen=True)
class WorstFlaw:
    """Marks the keys whose most serious flaw is this one."""

    flaw: naming.Flaw


@dataclass
class Storm:
    first_s: int
    last_s: int
    peak_per_second: float
    keys: float


class Timeline:
    """Keys by expiry time, in bounded memory: busy seconds are exact, the others are rounded."""

    def __init__(self) -> None:
        self.by_second: dict[int, float] = defaultdict(float)  # from the start of the audit
        self._rounded: dict[int, float] = defaultdict(float)

    def compact(self) -> None:
        if len(self.by_second) > _MAX_EXACT_SECONDS:
            typical = median(self.by_second.values())
            for second in [second for second, keys in self.by_second.items() if keys <= typical]:
                self._rounded[int(float(f"{second:.3g}"))] += self.by_second.pop(second)

    def bins(self, span_s: int) -> list[int]:
        counts = [0.0] * _TIMELINE_BINS
        for second, keys in chain(self.by_second.items(), self._rounded.items()):
            if second < span_s:
                counts[second * _TIMELINE_BINS // span_s] += keys
        return list(map(round, counts))

    def storms(self, per_second: float) -> list[Storm]:
        """The periods in which at least that many keys expire each second."""
        storms: list[Storm] = []
        for second, keys in sorted(self.by_second.items()):
            if keys < per_second:
                continue
            if not storms or second > storms[-1].last_s + _STORM_GAP_S:
                storms.append(Storm(second, second, 0, 0))
            storm = storms[-1]
            storm.last_s, storm.keys = second, storm.keys + keys
            storm.peak_per_second = max(storm.peak_per_second, keys)
        for storm in storms:  # add the partial seconds at both ends
            storm.keys += sum(
                self.by_second.get(s, 0) for s in (storm.first_s - 1, storm.last_s + 1)
            )
        return storms


class KeyStats:
    """Thread-safe: every shard worker adds its own batches."""

    def __init__(self, separator: bytes, words: list[bytes], marker: Marker | None = None) -> None:
        self.tree = ShapeTree(Usage, separator, words)
        self.timeline = Timeline()
        self.sample_weight = 1.0  # how many keys one sampled key stands for
        self._marker = marker
        self._lock = threading.Lock()

    def add(self, found: Columns, at_ms: int, weights: Iterable[float] = ()) -> None:
        """`at_ms` is when the keys were measured, counted from the start of the audit."""
        keys, marker = found.keys, self._marker
        may_be_flawed = not marker and naming.may_be_flawed(keys)
        with self._lock:
            by_second = self.timeline.by_second
            rows = zip(*found, self.tree.place(keys), weights or repeat(1), strict=False)
            for name, type, ttl_ms, _, size, usage, weight in rows:
                if ttl_ms < 0:
                    usage.by_type_and_ttl[type, NO_TTL].add(weight, size)
                else:
                    usage.by_type_and_ttl[type, bisect_left(_EDGES_MS, ttl_ms)].add(weight, size)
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
                elif may_be_flawed and (flaws := naming.flaws_in_text(name)):
                    for mark in (*flaws, WorstFlaw(flaws[0])):
                        usage.marked[mark].add(weight, size)
            self.timeline.compact()

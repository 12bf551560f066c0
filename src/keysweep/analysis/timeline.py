"""When the keys expire, and the storms in that: many keys that expire at the same time."""

import math
from collections import defaultdict
from dataclasses import dataclass
from itertools import chain
from statistics import median, median_high

_TIMELINE_BINS = 60
_MAX_EXACT_SECONDS = 60_000
_STORM_GAP_S = 2  # a shorter pause does not end a storm
_AROUND_S = 5  # on each side of a burst, to see how many keys expire there anyway
_SIGMAS = 6  # a sample has tens of thousands of seconds in which to look bunched by chance
_EDGE_SHARE = 0.1


@dataclass
class Storm:
    first_s: int
    last_s: int
    keys: float


class Timeline:
    """Keys by expiry time, in bounded memory: busy seconds are exact, the others are rounded."""

    def __init__(self) -> None:
        # The seconds are counted from about the audit's start.
        self.by_second: dict[int, float] = defaultdict(float)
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

    def storms(self, per_second: float, sample_weight: float) -> list[Storm]:
        """The periods in which at least that many keys expire within a second."""
        busy = set()
        for second, keys in self.by_second.items():
            if keys >= per_second:
                busy.add(second)
            if 2 * keys >= per_second:
                for pair in ((second - 1, second), (second, second + 1)):
                    busy.update(self._burst(pair, per_second, sample_weight))
        storms: list[Storm] = []
        for second in sorted(busy):
            if not storms or second > storms[-1].last_s + _STORM_GAP_S:
                storms.append(Storm(second, second, 0))
            storms[-1].last_s = second
        for storm in storms:
            storm.keys = sum(map(self._at, range(storm.first_s, storm.last_s + 1)))
            for edge, step in ((storm.first_s - 1, -1), (storm.last_s + 1, 1)):  # partly in it
                storm.keys += max(0, self._at(edge) - self._at(edge + step))
        return storms

    def _burst(self, pair: tuple[int, int], per_second: float, sample_weight: float) -> list[int]:
        """A burst of one second can fall into two of ours. These are the ones that hold it."""
        first, last = pair
        around = chain(range(first - _AROUND_S, first), range(last + 1, last + 1 + _AROUND_S))
        steady = median_high(map(self._at, around))
        extra = self._at(first) + self._at(last) - 2 * steady
        noise = math.sqrt(2 * steady * (sample_weight - 1))
        if steady + extra < per_second or extra <= _SIGMAS * noise:
            return []
        return [second for second in pair if self._at(second) - steady >= _EDGE_SHARE * extra]

    def _at(self, second: int) -> float:
        return self.by_second.get(second, 0)

"""When the keys will expire, in bounded memory: crowded seconds exactly, the others roughly."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import chain
from statistics import median

BINS = 60
_MAX_SECONDS = 60_000
_LULL_S = 2  # a storm goes on across a gap this short


@dataclass
class Storm:
    first_s: int
    last_s: int
    peak_per_second: float
    keys: float


class Timeline:
    def __init__(self) -> None:
        self.by_second: dict[int, float] = defaultdict(float)  # from the start of the audit
        self._rounded: dict[int, float] = defaultdict(float)

    def make_room(self) -> None:
        if len(self.by_second) > _MAX_SECONDS:
            usual = median(self.by_second.values())
            for second in [second for second, keys in self.by_second.items() if keys <= usual]:
                self._rounded[int(float(f"{second:.3g}"))] += self.by_second.pop(second)

    def bins(self, span_s: int) -> list[int]:
        counts = [0.0] * BINS
        for second, keys in chain(self.by_second.items(), self._rounded.items()):
            if second < span_s:
                counts[second * BINS // span_s] += keys
        return list(map(round, counts))

    def storms(self, per_second: float) -> list[Storm]:
        """The stretches in which at least that many keys expire each second."""
        storms: list[Storm] = []
        for second, keys in sorted(self.by_second.items()):
            if keys < per_second:
                continue
            if not storms or second > storms[-1].last_s + _LULL_S:
                storms.append(Storm(second, second, 0, 0))
            storm = storms[-1]
            storm.last_s, storm.keys = second, storm.keys + keys
            storm.peak_per_second = max(storm.peak_per_second, keys)
        for storm in storms:  # it seldom starts and ends with a second
            storm.keys += sum(
                self.by_second.get(s, 0) for s in (storm.first_s - 1, storm.last_s + 1)
            )
        return storms

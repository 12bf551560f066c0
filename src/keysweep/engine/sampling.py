"""A fair sample of a node's names, from pages spread evenly over its keyspace.

The first pages will not do: a half-finished delete has emptied them, and in a cluster they are
the first slots. RANDOMKEY will not either: it can loop for long among expired keys.
"""

import random
from bisect import bisect_right
from itertools import accumulate

from keysweep.client.cursors import Cursors
from keysweep.client.link import Command, ErrorReply, Reply
from keysweep.engine.sources import Source, read_page
from keysweep.keys.slots import each_slot, slot_of

_PAGE = 150  # many small pages tell more than a few large ones
_BYTES_PER_NAME = 128  # longer names make a smaller sample
_GOLDEN = 0.6180339887498949  # steps of this length cover a circle evenly, wherever they stop


class RandomPages(Source):
    """Keeps what it reads, with a weight for each name, and passes nothing on."""

    def __init__(self, cursors: Cursors, slots: int, keys: int | None, size: int) -> None:
        self._cursors = cursors
        self._keys = keys
        self._size = size
        self._slots = each_slot(slots) if cursors.by_slot else []
        self._slot_ends: list[int] = []  # the running total of the slots' sizes
        self._place = random.random()
        self._starts: list[int] = []
        self._pages: list[tuple[float, list[bytes]]] = []
        self._asked = 0
        self._bytes_left = size * _BYTES_PER_NAME

    def request(self, count: int) -> list[Command]:
        if uncounted := self._slots[len(self._slot_ends) :][: count // 2 + 1]:
            return [(b"CLUSTER", b"COUNTKEYSINSLOT", slot) for slot in uncounted]
        self._asked += count
        self._starts = [self._next_cursor() for _ in range(count // _PAGE or 1)]
        return [(b"SCAN", start, b"COUNT", min(count, _PAGE)) for start in self._starts]

    def _next_cursor(self) -> int:
        self._place = (self._place + _GOLDEN) % 1
        if not self._slots:
            return self._cursors.at(self._place)
        at = bisect_right(self._slot_ends, self._place * self._slot_ends[-1])
        return self._cursors.at(random.random(), self._slots[min(at, len(self._slots) - 1)])

    def accept(self, replies: list[Reply]) -> list[bytes]:
        if len(self._slot_ends) < len(self._slots):
            self._count_slots(replies)
            return []
        for start, reply in zip(self._starts, replies, strict=True):
            if isinstance(reply, ErrorReply) and "cursor" in str(reply):
                self.is_done = True  # a proxy that takes only cursors of its own
                return []
            end, names = read_page(reply)
            self._pages.append((self._density(start, end), names))
            self._bytes_left -= sum(map(len, names))
        self.is_done = self._asked >= self._size or self._bytes_left < 0
        return []

    def _count_slots(self, replies: list[Reply]) -> None:
        known = all(isinstance(reply, int) for reply in replies)
        sizes = replies if known else [1] * len(replies)
        before = self._slot_ends[-1] if self._slot_ends else 0
        self._slot_ends += [before + size for size in accumulate(sizes)]
        if known and len(self._slot_ends) == len(self._slots):
            self._keys = self._slot_ends[-1]

    def _density(self, start: int, end: int) -> float:
        """How many keys of the table one name of this page stands for."""
        if self._slots:
            return 1.0  # slots were drawn by their size
        span = (self._cursors.fraction(end, []) or 1.0) - self._cursors.fraction(start, [])
        return 1 / span if span > 0 else 1.0

    def weights(self) -> dict[bytes, float]:
        """Each sampled name with the number of the node's keys that it stands for."""
        weights: dict[bytes, float] = {}
        wanted = set(self._slots)
        for density, names in self._pages:
            for name in names:
                if len(wanted) > 64 or not wanted or slot_of(name) in wanted:
                    weights[name] = weights.get(name, 0.0) + density
        scale = (
            self._keys / sum(weights.values())
            if self._keys and weights
            else 1 / max(1, len(self._pages))
        )
        return {name: weight * scale for name, weight in weights.items()}

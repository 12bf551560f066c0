"""A fair sample of a node's keys, from pages spread evenly over its keyspace.

The first pages will not do: a half-finished delete has emptied them, and in a cluster they are
the first slots. RANDOMKEY will not either: it can loop for long among expired keys.
"""

import random
from bisect import bisect_right
from collections import deque
from itertools import accumulate

from keysweep.client.cursors import Cursors, cursors_of
from keysweep.client.link import Command, ErrorReply, Reply
from keysweep.client.node import Node
from keysweep.keys.selection import Selection
from keysweep.keys.slots import slot_of
from keysweep.sources import Reader, Source, read_page

_PAGE = 150  # many small pages tell more than a few large ones
_BYTES_PER_KEY = 128  # longer keys make a smaller sample
_GOLDEN = 0.6180339887498949  # steps of this length cover a circle evenly, wherever they stop


class RandomPages(Source):
    """It yields no keys. Afterwards, `weights` has them."""

    can_grow = True

    def __init__(self, keys_per_node: int) -> None:
        self._keys_per_node = keys_per_node
        self._readers: list[_RandomPagesReader] = []

    def reader(self, node: Node, slots: int, selection: Selection) -> Reader:
        reader = _RandomPagesReader(cursors_of(node, slots), node.keys, self._keys_per_node)
        self._readers.append(reader)
        return reader

    @property
    def nodes_sampled(self) -> int:
        return sum(each.has_answered for each in self._readers)

    def weights(self) -> dict[bytes, float]:
        """Each sampled key, with the number of keys that it stands for."""
        return {key: weight for each in self._readers for key, weight in each.weights().items()}


class _RandomPagesReader(Reader):
    is_pipelined = True

    def __init__(self, cursors: Cursors, node_keys: int | None, size: int) -> None:
        self._cursors = cursors
        self._node_keys = node_keys
        self._size = size
        self._slots = cursors.slots
        self._slot_ends: list[int] = []  # the running total of the slots' sizes
        self._place = random.random()
        self._requests: deque[tuple[list[int], int]] = deque()  # their cursors, and their COUNT
        self._pages: list[tuple[float, list[bytes]]] = []
        self._asked = self._slots_asked = self._counts = 0
        self._bytes_left = size * _BYTES_PER_KEY

    @property
    def can_request(self) -> bool:
        if self._slots_asked < len(self._slots):
            return True
        # The first page shows how long the keys are, and that the server takes such cursors.
        may_go_on = self._pages or not self._requests
        return bool(may_go_on) and len(self._slot_ends) == len(self._slots) and not self._has_enough

    @property
    def has_answered(self) -> bool:
        return self.is_done or bool(self._pages)

    @property
    def _has_enough(self) -> bool:
        return self._asked >= self._size or self._bytes_left < 0

    def request(self, count: int) -> list[Command]:
        if uncounted := self._slots[self._slots_asked : self._slots_asked + count // 2 + 1]:
            self._slots_asked += len(uncounted)
            return [(b"CLUSTER", b"COUNTKEYSINSLOT", slot) for slot in uncounted]
        self._asked += count
        starts = [self._next_cursor() for _ in range(count // _PAGE or 1)]
        self._requests.append((starts, min(count, _PAGE)))
        return [(b"SCAN", start, b"COUNT", min(count, _PAGE)) for start in starts]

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
        starts, count = self._requests.popleft()
        for start, reply in zip(starts, replies, strict=True):
            if isinstance(reply, ErrorReply) and "cursor" in str(reply):
                self.is_done = True  # a proxy that takes only cursors of its own
                return []
            end, keys = read_page(reply)
            self._pages.append((self._density(start, end, count), keys))
            self._counts += count
            self._bytes_left -= sum(map(len, keys))
        self.is_done = self._bytes_left < 0 or (self._has_enough and not self._requests)
        return []

    def _count_slots(self, replies: list[Reply]) -> None:
        known = all(isinstance(reply, int) for reply in replies)
        sizes = replies if known else [1] * len(replies)
        before = self._slot_ends[-1] if self._slot_ends else 0
        self._slot_ends += [before + size for size in accumulate(sizes)]
        if known and len(self._slot_ends) == len(self._slots):
            self._node_keys = self._slot_ends[-1]

    def _density(self, start: int, end: int, count: int) -> float:
        """How many keys of the table one key of this page stands for, times the page's COUNT.

        A busy server gets pages of a few keys, and each says little about the table.
        """
        if self._slots:
            return 1.0  # slots were drawn by their size
        span = (self._cursors.fraction(end) or 1.0) - self._cursors.fraction(start)
        return count / span if span > 0 else 1.0

    def weights(self) -> dict[bytes, float]:
        """Each sampled key with the number of the node's keys that it stands for."""
        weights: dict[bytes, float] = {}
        wanted = set(self._slots)
        for density, keys in self._pages:
            for key in keys:
                if len(wanted) > 64 or not wanted or slot_of(key) in wanted:
                    weights[key] = weights.get(key, 0.0) + density
        scale = (
            self._node_keys / sum(weights.values())
            if self._node_keys and weights
            else 1 / max(1, len(self._pages) if self._slots else self._counts)
        )
        return {key: weight * scale for key, weight in weights.items()}

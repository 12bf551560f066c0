"""Where in the keyspace a SCAN cursor points, and which ones to ask for. It sends nothing."""

import math
from bisect import bisect_left
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from heapq import heappop, heappush
from typing import NamedTuple, Protocol

from keysweep.client.link import UnavailableError
from keysweep.client.node import Node
from keysweep.keys.slots import SLOT_COUNT, each_slot, slot_of

_SLOT_BITS = 14
_REVERSED_BYTES = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))

_END = 1 << 80  # after every position
_WAITING_BYTES = 4 << 20  # of pages that have come before their turn
_BYTES_PER_KEY = 48  # what Python adds to its length
# The length of a page of n keys varies by about sqrt(n) keys. In those units:
_GUESS_SHORT_BY = 0.5  # repeated keys and small pages for gaps cost about the same here
_GAP_COVERED_BY = 2.0
_REMEMBERED = 0.9  # of the pages so far, in the estimate of how far one key takes a cursor
_MOST_RISE = 4  # one page can cross a long empty stretch, and says little about the next


def _reversed(number: int) -> int:
    return int.from_bytes((number % 2**64).to_bytes(8, "little").translate(_REVERSED_BYTES))


class Layout(Protocol):
    """How to compare cursors, and how to make one up."""

    def position(self, cursor: int) -> int:
        """A number that rises as a scan goes on."""

    def cursor(self, position: int) -> int: ...

    def fraction(self, cursor: int) -> float:
        """Of the scan that is done at this cursor."""

    def at_fraction(self, fraction: float) -> int:
        """The opposite of `fraction`, for one below 1."""


@dataclass(frozen=True)
class Offsets:
    """The cursors of GETRANGE, LRANGE and ZRANGE."""

    length: int

    def position(self, cursor: int) -> int:
        return cursor

    def cursor(self, position: int) -> int:
        return position

    def fraction(self, cursor: int) -> float:
        return cursor / self.length

    def at_fraction(self, fraction: float) -> int:
        return int(fraction * self.length)


@dataclass(frozen=True)
class Cursors:
    by_slot: bool
    may_be_guessed: bool = False  # the layout is known, so cursors can be compared and made up
    slots: Sequence[int] = ()  # that are to be scanned, if each has a table

    def order(self, cursor: int) -> int | None:
        """A number that rises as a scan goes on. None where the layout is not known for sure."""
        return self.position(cursor) if self.may_be_guessed else None

    def position(self, cursor: int) -> int:
        if not self.by_slot:
            return _reversed(cursor)
        return cursor % SLOT_COUNT << 64 | _reversed(cursor >> _SLOT_BITS)

    def cursor(self, position: int) -> int:
        slot, inside = divmod(position, 1 << 64)
        return _reversed(inside) << _SLOT_BITS | slot if self.by_slot else _reversed(inside)

    def fraction(self, cursor: int) -> float:
        if not self.by_slot:
            return _reversed(cursor) / 2**64
        inside, slots = _reversed(cursor >> _SLOT_BITS) / 2**64, self.slots
        return min(1.0, (bisect_left(slots, cursor % SLOT_COUNT) + inside) / max(1, len(slots)))

    def at(self, fraction: float, slot: int = 0) -> int:
        """A cursor at this fraction of the hash table (the slot's table, if each slot has one)."""
        inside = _reversed(int(fraction * 2**32) << 32)
        return inside << _SLOT_BITS | slot if self.by_slot else inside

    def at_fraction(self, fraction: float) -> int:
        if not (slots := self.slots):
            return self.at(fraction)
        at, inside = divmod(fraction * len(slots), 1)
        return self.at(inside, slots[min(int(at), len(slots) - 1)])


def cursors_of(node: Node, slots: int) -> Cursors:
    """Of its SCAN, for those slots."""
    if not node.myself:
        return table_cursors(node)
    by_slot = _scans_slot_by_slot(node)
    is_expected_by_slot = node.version >= ((8,) if node.product.startswith("Valkey") else (7, 4))
    known = table_cursors(node) if by_slot == is_expected_by_slot else Cursors(by_slot)
    return replace(known, by_slot=by_slot, slots=each_slot(slots) if by_slot else ())


def table_cursors(node: Node) -> Cursors:
    """Of one hash table, as HSCAN has them."""
    return Cursors(by_slot=False, may_be_guessed=node.has_known_cursors)


def _scans_slot_by_slot(node: Node) -> bool:
    (page,) = node.link.ask((b"SCAN", 0, b"COUNT", 20))
    if not isinstance(page, list) or not page[1]:
        return False
    slots = [slot_of(key) for key in page[1]]
    stays_in_slot = int(page[0]) % SLOT_COUNT == slots[-1]
    return slots == sorted(slots) and (len(set(slots)) > 1 or stays_in_slot)


class UnorderedCursorsError(UnavailableError):
    """A reply contradicts the layout of cursors, so the pages so far may have gaps."""

    def __init__(self) -> None:
        super().__init__("its cursors are not laid out as Redis's are, so it is scanned with one")


class OneCursor:
    def __init__(self, cursor: int = 0) -> None:
        self.cursor = cursor  # after the last page that was handed out
        self.is_done = False
        self._is_asked = False
        self._reply: tuple[int, list[bytes]] | None = None

    @property
    def can_ask(self) -> bool:
        return not (self._is_asked or self.is_done)

    def ask(self, count: int) -> list[tuple[int, int]]:
        """Cursors, each with its part of that count."""
        self._is_asked = True
        return [(self.cursor, count)]

    @property
    def awaits_guess(self) -> bool:
        """Whether the oldest cursor that was asked for is a guess."""
        return False

    def add(self, next_cursor: int, keys: list[bytes]) -> None:
        """The reply to the oldest cursor that was asked for."""
        self._reply = next_cursor, keys

    @property
    def has_page(self) -> bool:
        return self._reply is not None

    def next_page(self) -> list[bytes]:
        """If it has not come yet, there are no keys and the cursor stays."""
        if not self._reply:
            return []
        (self.cursor, keys), self._reply = self._reply, None
        self.is_done, self._is_asked = self.cursor == 0, False
        return keys


class _Range(NamedTuple):
    """A part of the table, in positions that rise as a scan goes on."""

    start: int
    end: int
    cursor: int  # of its start
    is_guess: bool  # else the server has given that cursor


class _Page(NamedTuple):
    start: int
    end: int
    next_cursor: int
    keys: list[bytes]


class ManyCursors(OneCursor):
    """Each position from `cursor` on is in a gap, in a range that is asked for, or in a page."""

    def __init__(self, layout: Layout, cursor: int = 0, total_count: int = 0) -> None:
        """`total_count` is about what one page of the whole table would take, if that is known."""
        super().__init__(cursor)
        self._layout = layout
        self._reached = layout.position(cursor)
        self._gaps = [_Range(self._reached, _END, cursor, is_guess=False)]  # a heap
        self._asked: deque[tuple[_Range, int]] = deque()  # each with its COUNT
        self._pages: list[_Page] = []  # a heap
        self._waiting_bytes = 0
        self._last_page_by = _END  # a page from here on has ended the table
        self._fractions = self._counts = 0.0  # of recent pages
        if total_count:
            self._learn(1 / total_count, 1)

    @property
    def can_ask(self) -> bool:
        while self._gaps and self._gaps[0].end <= self._reached:
            heappop(self._gaps)
        if not self._gaps or self.is_done:
            return False
        start, has_room = self._gaps[0].start, self._waiting_bytes < _WAITING_BYTES
        return start <= self._reached or (has_room and start < self._last_page_by)

    def ask(self, count: int) -> list[tuple[int, int]]:
        """Gaps come first, and the last cursor gets all that is left of the count."""
        cursors: list[tuple[int, int]] = []
        while count and self.can_ask:
            gap = self._first_gap()
            asking = min(count, self._count_to_cover(gap)) if self.can_ask else count
            if asking == count:
                gap = self._front_of(gap, count)
            self._asked.append((gap, asking))
            cursors.append((gap.cursor, asking))
            count -= asking
        return cursors

    def _first_gap(self) -> _Range:
        gap = heappop(self._gaps)
        if gap.start <= self._reached:
            gap = _Range(self._reached, gap.end, self.cursor, is_guess=False)
        while self._gaps and self._gaps[0].start <= gap.end:
            gap = gap._replace(end=max(gap.end, heappop(self._gaps).end))
        return gap

    def _count_to_cover(self, gap: _Range) -> int:
        if gap.end == _END or not self._fractions:
            return _END
        layout = self._layout
        length = layout.fraction(layout.cursor(gap.end)) - layout.fraction(gap.cursor)
        keys = max(0.0, length) * self._counts / self._fractions
        return math.ceil(keys + _GAP_COVERED_BY * math.sqrt(keys + 1))

    def _front_of(self, gap: _Range, count: int) -> _Range:
        """As much of the gap as that count will probably cover. The rest stays a gap."""
        if not self._fractions:
            return gap
        keys = count - _GUESS_SHORT_BY * math.sqrt(count)
        fraction = self._layout.fraction(gap.cursor) + keys * self._fractions / self._counts
        if fraction >= 1:
            return gap
        cursor = self._layout.at_fraction(fraction)
        if not gap.start < (guess := self._layout.position(cursor)) < gap.end:
            return gap
        heappush(self._gaps, _Range(guess, gap.end, cursor, is_guess=True))
        return gap._replace(end=guess)

    def next_page(self) -> list[bytes]:
        while self.has_page:
            page = heappop(self._pages)
            self._waiting_bytes -= _bytes_of(page.keys)
            if page.end > self._reached:  # else the pages before it have covered all of it
                self._reached, self.cursor = page.end, page.next_cursor
                self.is_done = page.end == _END
                return page.keys
        return []

    @property
    def has_page(self) -> bool:
        return bool(self._pages) and self._pages[0].start <= self._reached

    @property
    def awaits_guess(self) -> bool:
        return self._asked[0][0].is_guess

    def add(self, next_cursor: int, keys: list[bytes]) -> None:
        (asked, count), cursor = self._asked.popleft(), next_cursor
        if not cursor and asked.is_guess:
            # A server that knows no such cursor may answer just so. Only its own can end a scan.
            self._last_page_by = min(self._last_page_by, asked.start)
            heappush(self._gaps, asked)
            return
        end = self._layout.position(cursor) if cursor else _END
        if end <= asked.start:
            raise UnorderedCursorsError
        if end < asked.end:
            heappush(self._gaps, _Range(end, asked.end, cursor, is_guess=False))
        heappush(self._pages, _Page(asked.start, end, cursor, keys))
        self._waiting_bytes += _bytes_of(keys)
        if cursor:
            self._learn(self._layout.fraction(cursor) - self._layout.fraction(asked.cursor), count)

    def _learn(self, fraction: float, count: int) -> None:
        if self._fractions:
            fraction = min(fraction, _MOST_RISE * count * self._fractions / self._counts)
        self._fractions = self._fractions * _REMEMBERED + max(0.0, fraction)
        self._counts = self._counts * _REMEMBERED + count


def _bytes_of(keys: list[bytes]) -> int:
    return len(b"".join(keys)) + _BYTES_PER_KEY * (len(keys) + 1)

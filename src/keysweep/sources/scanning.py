"""SCAN, HSCAN, SSCAN or ZSCAN until cursor 0. Empty pages and repeated keys are normal.

One cursor gets one page for each round trip. But a cursor is a position in the hash table, and a
page holds every key from its cursor up to the next one, whatever the table's size. So where that
layout is known, a page can be asked for before the one in front of it has come: its cursor is a
guess at where that one will end. A guess that is too far leaves a gap, which is asked for next. One
that is too near repeats a few keys.

Pages are handed out in the order of their cursors, each beginning at or before the end of the last.
To the engine that is one scan with one cursor, in which keys repeat only just behind that cursor.
"""

import math
from collections import deque
from heapq import heappop, heappush
from typing import NamedTuple

from keysweep.client.cursors import Cursors
from keysweep.client.link import Command, ErrorReply, Reply, UnavailableError
from keysweep.keys.slots import each_slot
from keysweep.sources import Reader, read_page

_END = 1 << 80  # after every position
_WAITING_BYTES = 8 << 20  # of pages that have come before their turn
_BYTES_PER_KEY = 48  # what Python adds to its length
# The length of a page of n keys varies by about sqrt(n) keys. In those units:
_GUESS_SHORT_BY = 0.5  # repeated keys and small pages for gaps cost about the same here
_GAP_COVERED_BY = 2.0
_REMEMBERED = 0.9  # of the pages so far, in the estimate of how far one key takes a cursor
_MOST_RISE = 4  # one page can cross a long empty stretch, and says little about the next


class UnorderedCursorsError(UnavailableError):
    """A reply contradicts the layout of cursors, so the pages so far may have gaps."""

    def __init__(self) -> None:
        super().__init__("its cursors are not laid out as Redis's are, so it is scanned with one")


def scan_reader(
    start: Command, options: Command, cursors: Cursors, slots: int, stride: int = 1
) -> Reader:
    """With a `stride` of 2, values or scores come between the members."""
    kind = ManyCursors if cursors.may_be_guessed else OneCursor
    return kind(start, options, cursors, slots, stride)


class OneCursor(Reader):
    scans = True

    def __init__(
        self, start: Command, options: Command, cursors: Cursors, slots: int, stride: int
    ) -> None:
        self._start = start
        self._options = options
        self._cursors = cursors
        self._slots = each_slot(slots) if cursors.by_slot else []
        self._stride = stride
        self._name = bytes(start[0]).decode()
        self.seek(0)

    def seek(self, cursor: int) -> None:
        super().seek(cursor)
        self._is_asked = False

    @property
    def can_request(self) -> bool:
        return not self._is_asked

    def request(self, count: int) -> list[Command]:
        self._is_asked = True
        return [self._command(self.cursor, count)]

    def _command(self, cursor: int, count: int) -> Command:
        return (*self._start, cursor, b"COUNT", count, *self._options)

    def accept(self, replies: list[Reply]) -> list[bytes]:
        self.cursor, keys = self._read(replies[0])
        self.is_done, self._is_asked = self.cursor == 0, False
        return keys

    def _read(self, reply: Reply) -> tuple[int, list[bytes]]:
        cursor, keys = read_page(reply, self._name)
        return cursor, keys if self._stride == 1 else keys[:: self._stride]

    def fraction_at(self, cursor: int) -> float:
        return self._cursors.fraction(cursor, self._slots)

    def order(self, cursor: int) -> int | None:
        return self._cursors.order(cursor)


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

    is_pipelined = True

    def seek(self, cursor: int) -> None:
        super().seek(cursor)
        self._reached = self._cursors.position(cursor)
        self._gaps = [_Range(self._reached, _END, cursor, is_guess=False)]  # a heap
        self._asked: deque[tuple[_Range, int]] = deque()  # each with its COUNT
        self._pages: list[_Page] = []  # a heap
        self._waiting_bytes = 0
        self._last_page_by = _END  # a page from here on has ended the table
        self._fractions = self._counts = 0.0  # of recent pages

    @property
    def can_request(self) -> bool:
        while self._gaps and self._gaps[0].end <= self._reached:
            heappop(self._gaps)
        if not self._gaps:
            return False
        start, has_room = self._gaps[0].start, self._waiting_bytes < _WAITING_BYTES
        return start <= self._reached or (has_room and start < self._last_page_by)

    def request(self, count: int) -> list[Command]:
        """Gaps come first, and the last command gets all that is left of the count."""
        commands: list[Command] = []
        while count and self.can_request:
            gap = self._first_gap()
            asking = min(count, self._count_to_cover(gap)) if self.can_request else count
            if asking == count:
                gap = self._front_of(gap, count)
            self._asked.append((gap, asking))
            commands.append(self._command(gap.cursor, asking))
            count -= asking
        return commands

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
        length = self.fraction_at(self._cursors.cursor(gap.end)) - self.fraction_at(gap.cursor)
        keys = max(0.0, length) * self._counts / self._fractions
        return math.ceil(keys + _GAP_COVERED_BY * math.sqrt(keys + 1))

    def _front_of(self, gap: _Range, count: int) -> _Range:
        """As much of the gap as that count will probably cover. The rest stays a gap."""
        if not self._fractions:
            return gap
        keys = count - _GUESS_SHORT_BY * math.sqrt(count)
        fraction = self.fraction_at(gap.cursor) + keys * self._fractions / self._counts
        if fraction >= 1:
            return gap
        cursor = self._cursors.at_fraction(fraction, self._slots)
        if not gap.start < (guess := self._cursors.position(cursor)) < gap.end:
            return gap
        heappush(self._gaps, _Range(guess, gap.end, cursor, is_guess=True))
        return gap._replace(end=guess)

    def accept(self, replies: list[Reply]) -> list[bytes]:
        for reply in replies:
            self._file(*self._asked.popleft(), reply)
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

    def _file(self, asked: _Range, count: int, reply: Reply) -> None:
        if asked.is_guess and isinstance(reply, ErrorReply) and "cursor" in str(reply):
            raise UnorderedCursorsError  # a proxy that takes only cursors of its own
        cursor, keys = self._read(reply)
        if not cursor and asked.is_guess:
            # A server that knows no such cursor may answer just so. Only its own can end a scan.
            self._last_page_by = min(self._last_page_by, asked.start)
            heappush(self._gaps, asked)
            return
        end = self._cursors.position(cursor) if cursor else _END
        if end <= asked.start:
            raise UnorderedCursorsError
        if end < asked.end:
            heappush(self._gaps, _Range(end, asked.end, cursor, is_guess=False))
        heappush(self._pages, _Page(asked.start, end, cursor, keys))
        self._waiting_bytes += _bytes_of(keys)
        if cursor:
            self._learn(self.fraction_at(cursor) - self.fraction_at(asked.cursor), count)

    def _learn(self, fraction: float, count: int) -> None:
        if self._fractions:
            fraction = min(fraction, _MOST_RISE * count * self._fractions / self._counts)
        self._fractions = self._fractions * _REMEMBERED + max(0.0, fraction)
        self._counts = self._counts * _REMEMBERED + count


def _bytes_of(keys: list[bytes]) -> int:
    return len(b"".join(keys)) + _BYTES_PER_KEY * (len(keys) + 1)

"""The keys of a database, found with SCAN."""

from keysweep.client.cursors import (
    Cursors,
    ManyCursors,
    OneCursor,
    UnorderedCursorsError,
    cursors_of,
)
from keysweep.client.link import Command, ErrorReply, Reply
from keysweep.client.node import Node
from keysweep.keys.conditions import Fact
from keysweep.keys.glob import escape
from keysweep.keys.hints import near_misses
from keysweep.keys.selection import Selection
from keysweep.sources import ListReader, Look, Reader, Source, read_page

_HINT_KEYS = 16_000


class Keyspace(Source):
    can_grow = True

    def reader(self, node: Node, slots: int, selection: Selection) -> Reader:
        options: Command = (b"MATCH", selection.server_pattern)
        if type := selection.conditions.type:
            options += (b"TYPE", type.encode())
        return ScanReader((b"SCAN",), options, cursors_of(node, slots))

    def unchecked(self, selection: Selection) -> frozenset[Fact]:
        return selection.conditions.needs - {"type"}

    def why_nothing(self, selection: Selection, look: Look, elsewhere: list[str]) -> list[str]:
        keys = look(b"*", _HINT_KEYS)
        if start := selection.globs[0].prefix[:200]:  # such keys may be too rare for the sample
            keys = keys + look(b"*" + escape(start) + b"*", 200)
        return near_misses(selection, keys) + elsewhere


class WholeDatabase(Keyspace):
    """For a flush. Each node yields one item, which stands for all of its keys."""

    is_pinned = True

    def reader(self, node: Node, slots: int, selection: Selection) -> Reader:
        return ListReader([node.id.encode()])

    def describe(self, selection: Selection) -> str:
        return "every key in the database"

    def why_nothing(self, selection: Selection, look: Look, elsewhere: list[str]) -> list[str]:
        return elsewhere


class ScanReader(Reader):
    """SCAN, HSCAN, SSCAN or ZSCAN until cursor 0. Empty pages and repeated keys are normal."""

    scans = True

    def __init__(self, start: Command, options: Command, cursors: Cursors, stride: int = 1) -> None:
        """With a `stride` of 2, values or scores come between the members."""
        self.is_pipelined = cursors.may_be_guessed
        self._start = start
        self._options = options
        self._cursors = cursors
        self._stride = stride
        self._command = bytes(start[0]).decode()
        self.seek(0)

    def seek(self, cursor: int) -> None:
        super().seek(cursor)
        self._pages = ManyCursors(self._cursors, cursor) if self.is_pipelined else OneCursor(cursor)

    @property
    def can_request(self) -> bool:
        return self._pages.can_ask

    def request(self, count: int) -> list[Command]:
        asked = self._pages.ask(count)
        return [(*self._start, cursor, b"COUNT", part, *self._options) for cursor, part in asked]

    def accept(self, replies: list[Reply]) -> list[bytes]:
        pages = self._pages
        for reply in replies:
            if isinstance(reply, ErrorReply) and pages.awaits_guess and "cursor" in str(reply):
                raise UnorderedCursorsError  # a proxy that takes only cursors of its own
            cursor, keys = read_page(reply, self._command)
            pages.add(cursor, keys if self._stride == 1 else keys[:: self._stride])
        keys = pages.next_page()
        self.cursor, self.is_done = pages.cursor, pages.is_done
        return keys

    @property
    def has_page(self) -> bool:
        return self._pages.has_page

    def fraction_at(self, cursor: int) -> float:
        return self._cursors.fraction(cursor)

    def order(self, cursor: int) -> int | None:
        return self._cursors.order(cursor)

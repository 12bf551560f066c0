"""The keys of a database, found with SCAN."""

from keysweep.client.cursors import Cursors, cursors_of
from keysweep.client.link import Command, Reply
from keysweep.client.node import Node
from keysweep.keys.conditions import Fact
from keysweep.keys.selection import Selection
from keysweep.keys.slots import each_slot
from keysweep.sources import ListReader, Reader, Source, read_page


class Keyspace(Source):
    can_grow = True

    def reader(self, node: Node, slots: int, selection: Selection) -> Reader:
        options: Command = (b"MATCH", selection.server_pattern)
        if type := selection.conditions.type:
            options += (b"TYPE", type.encode())
        return ScanReader((b"SCAN",), options, cursors_of(node), slots)

    def unchecked(self, selection: Selection) -> frozenset[Fact]:
        return selection.conditions.needs - {"type"}


class WholeDatabase(Keyspace):
    """For a flush. Each node yields one item, which stands for all of its keys."""

    def reader(self, node: Node, slots: int, selection: Selection) -> Reader:
        return ListReader([node.id.encode()])

    def describe(self, selection: Selection) -> str:
        return "every key in the database"


class ScanReader(Reader):
    """SCAN, HSCAN, SSCAN or ZSCAN until cursor 0. Empty pages and repeated keys are normal."""

    scans = True

    def __init__(
        self, start: Command, options: Command, cursors: Cursors, slots: int, stride: int = 1
    ) -> None:
        """With a `stride` of 2, values or scores come between the members."""
        self._start = start
        self._options = options
        self._cursors = cursors
        self._slots = each_slot(slots) if cursors.by_slot else []
        self._stride = stride
        self._command = bytes(start[0]).decode()

    def request(self, count: int) -> list[Command]:
        return [(*self._start, self.cursor, b"COUNT", count, *self._options)]

    def accept(self, replies: list[Reply]) -> list[bytes]:
        self.cursor, keys = read_page(replies[0], self._command)
        self.is_done = self.cursor == 0
        return keys if self._stride == 1 else keys[:: self._stride]

    def fraction_at(self, cursor: int) -> float:
        return self._cursors.fraction(cursor, self._slots)

    def order(self, cursor: int) -> int | None:
        return self._cursors.order(cursor)

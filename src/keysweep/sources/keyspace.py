"""The keys of a database, found with SCAN."""

from keysweep.client.cursors import cursors_of
from keysweep.client.link import Command
from keysweep.client.node import Node
from keysweep.keys.conditions import Fact
from keysweep.keys.selection import Selection
from keysweep.sources import ListReader, Reader, Source
from keysweep.sources.scanning import scan_reader


class Keyspace(Source):
    can_grow = True

    def reader(self, node: Node, slots: int, selection: Selection) -> Reader:
        options: Command = (b"MATCH", selection.server_pattern)
        if type := selection.conditions.type:
            options += (b"TYPE", type.encode())
        return scan_reader((b"SCAN",), options, cursors_of(node), slots)

    def unchecked(self, selection: Selection) -> frozenset[Fact]:
        return selection.conditions.needs - {"type"}


class WholeDatabase(Keyspace):
    """For a flush. Each node yields one item, which stands for all of its keys."""

    def reader(self, node: Node, slots: int, selection: Selection) -> Reader:
        return ListReader([node.id.encode()])

    def describe(self, selection: Selection) -> str:
        return "every key in the database"

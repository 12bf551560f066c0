"""Which servers hold the keys right now. A standalone server is a topology of one."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field

from keysweep.client.access import Access
from keysweep.client.address import Address
from keysweep.client.link import DroppedError, Link
from keysweep.client.node import Node, read_new_node, read_node
from keysweep.client.turns import Call


@dataclass(frozen=True)
class Gap:
    """Slots that no reachable primary answers for."""

    place: str
    slots: int
    why: str


@dataclass(frozen=True)
class Snapshot:
    nodes: list[Node]
    gaps: list[Gap]
    replaced: tuple[str, ...] = ()  # busy nodes that have been replaced, and may not know it yet
    taken_at: float = field(default_factory=time.monotonic)


class Topology(ABC):
    """Keeps one connection to each node, and takes a topology snapshot when asked."""

    is_cluster = False

    def __init__(self, access: Access, call: Call) -> None:
        self.access = access
        self._call = call
        self._links: dict[str, Link] = {}

    @abstractmethod
    def take_snapshot(self, busy: Mapping[str, Node]) -> Snapshot:
        """Inspect the nodes again. The result leaves out `busy` ones, which workers are using."""

    @abstractmethod
    def replicas_of(self, node: Node) -> list[Address]: ...

    def inspect_owner(self, name: str, slot: int, told_by: Node) -> Node:
        """The primary that serves the slot, over the connection kept under `name`."""
        return self.inspect(name, told_by.address)

    def inspect(self, name: str, address: Address) -> Node:
        """Inspect a server, over the connection kept under `name` if that still works."""
        link = self._links.get(name)
        # A link that still awaits a reply is in use by a thread that timed out.
        if link and link.is_open and link.address == address and link.asked_at == math.inf:
            try:
                return read_node(link)
            except DroppedError:
                pass  # servers close idle connections
        elif link:
            link.close()
        link = self._links[name] = self.access.dialer.dial(address)
        link.share_server(self._call)
        return read_new_node(link, self.access.db)

    @property
    def bytes_sent(self) -> int:
        return sum(link.bytes_sent for link in list(self._links.values()))

    def set_aside(self) -> None:
        """Between runs. The next snapshot connects again."""
        self.close()
        while self._links:
            self._links.popitem()[1].free_buffer()

    def close(self) -> None:
        for link in list(self._links.values()):
            link.close()

"""Which servers hold the keys right now. A standalone server is a topology of one."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass

from keysweep.server.access import Access
from keysweep.server.address import Address
from keysweep.server.link import DroppedError, Link, UnavailableError
from keysweep.server.node import Node, inspect


@dataclass(frozen=True)
class Gap:
    """Slots that no reachable primary answers for."""

    place: str
    slots: int
    why: str


@dataclass(frozen=True)
class Survey:
    nodes: list[Node]
    gaps: list[Gap]
    deposed: tuple[str, ...] = ()  # busy nodes that have been replaced, and may not know it yet


class Topology(ABC):
    """Keeps one connection to each node, and looks at the nodes afresh when asked."""

    is_cluster = False

    def __init__(self, access: Access) -> None:
        self.access = access
        self._links: dict[str, Link] = {}

    @abstractmethod
    def survey(self, busy: Mapping[str, Node]) -> Survey:
        """Look at every node but the busy ones, whose connections are in use."""

    @abstractmethod
    def replicas_of(self, node: Node) -> list[Address]: ...

    def owner_of(self, slot: int, told_by: Node) -> Address:
        return told_by.link.address

    def look_at(self, name: str, address: Address) -> Node:
        """Inspect a server, over the connection kept under `name` if that still works."""
        link = self._links.get(name)
        # One with a reply still due belongs to a thread that has been given up on.
        if link and link.is_open and link.address == address and link.asked_at == math.inf:
            try:
                return inspect(link, self.access.db)
            except DroppedError:
                pass  # servers close idle connections
        elif link:
            link.close()
        link = self._links[name] = self.access.dialer.dial(address)
        try:
            link.ask((b"CLIENT", b"SETNAME", b"keysweep"))
        except UnavailableError as error:
            raise UnavailableError(f"{error}; check whether it needs --tls or --cert") from None
        return inspect(link, self.access.db)

    def close(self) -> None:
        for link in list(self._links.values()):
            link.close()

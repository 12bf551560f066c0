"""Which servers hold the keys right now. A standalone server is a topology of one."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from keysweep.client.access import Access
from keysweep.client.address import Address
from keysweep.client.link import DroppedError, Link, NeedsPasswordError, UnavailableError
from keysweep.client.node import (
    INSPECTION,
    INSPECTION_S,
    Info,
    Node,
    node_from,
    read_new_node,
    read_node,
)
from keysweep.client.sentinel import FAILOVER_POLL_S, Sentinels
from keysweep.client.turns import Call
from keysweep.errors import RefusedError
from keysweep.keys.slots import ALL_SLOTS

_UPTIME_SLACK_S = 2  # INFO gives whole seconds
_PING_SLACK_S = 1  # a sentinel may be late to read a primary's last reply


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
        self._inspecting: set[str] = set()  # a thread that has timed out may still be at it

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
        self._inspecting.add(name)
        try:
            node = self._inspect(name, address)
        finally:
            self._inspecting.discard(name)
        node.link.is_reusable &= node.is_primary
        return node

    def _inspect(self, name: str, address: Address) -> Node:
        link = self._links.get(name)
        # A link that still awaits a reply is in use by a thread that timed out.
        if link and link.is_open and link.address == address and link.asked_at == math.inf:
            try:
                return read_node(link)
            except DroppedError:
                pass  # servers close idle connections
        elif link:
            link.close()
        node = None if link else self._inspect_over_kept_link(address)
        if not node:
            link = self._links[name] = self.access.dialer.dial(address)
            link.share_server(self._call)
            node = read_new_node(link, self.access.db)
        self._links[name], node.link.is_reusable = node.link, True
        return node

    def _inspect_over_kept_link(self, address: Address) -> Node | None:
        """After a failover, the same address may lead a new connection to the new primary."""
        dialer = self.access.dialer
        if not (reused := dialer.reuse(address, self._call, INSPECTION, INSPECTION_S)):
            return None
        with suppress(UnavailableError, RefusedError):
            if (node := node_from(*reused)).is_primary:
                return node
        dialer.discard(reused[0])
        return None

    @property
    def bytes_sent(self) -> int:
        return sum(link.bytes_sent for link in list(self._links.values()))

    def set_aside(self) -> None:
        """Between runs. The next snapshot connects again."""
        self.close()
        while self._links:
            self._links.popitem()[1].free_buffer()

    def release(self) -> None:
        """Before `close`: let later calls have the connections that are fit for that."""
        for name, link in list(self._links.items()):
            if name not in self._inspecting:
                self.access.dialer.release(link)

    def close(self) -> None:
        for link in list(self._links.values()):
            link.close()


class Standalone(Topology):
    def __init__(self, access: Access, call: Call) -> None:
        super().__init__(access, call)
        name = access.sentinel_name
        self._sentinels = Sentinels(name, access.sentinels, call) if name else None
        self._place = f"the primary {name}" if name else str(access.seeds[0])
        # A replica that the user named can be read. A primary that becomes one cannot.
        self._must_be_primary = bool(name)
        self._replicas: set[Address] = set()
        self._found: Node | None = None  # by the last inspection

    def find(self) -> Node:
        address = self.access.seeds[0] if not self._sentinels else self._ask_sentinels()
        node = self.inspect("server", address)
        if self._must_be_primary and not node.is_primary:
            node.link.close()  # a name in DNS may lead to the new primary next time
            raise UnavailableError(f"it has become a replica of {node.primary_address}")
        if self._found and node.myself:
            raise UnavailableError("a node of a cluster answers at this address now")
        if self._found and not (self._sentinels or _may_succeed(node, self._found)):
            node.link.close()
            raise UnavailableError(
                "another server answers at this address now; check where the address leads"
            )
        self._must_be_primary, self._found = node.is_primary, node
        node.link.first_metrics = {}  # they may be those of an earlier call
        if self._sentinels:
            self._check_for_promotion(node)
        return node

    def find_after_failover(self) -> Node:
        """No failover will come if the sentinels still reach a primary that we could not."""
        patience, failed_at = self.access.dialer.patience, dict[str, float]()
        while True:
            tried_at = time.monotonic()
            try:
                return self.find()
            except UnavailableError as error:
                if not self._sentinels or isinstance(error, NeedsPasswordError):
                    raise
                patience.note_silence(self.access.name, time.monotonic() - tried_at)
                since = failed_at.setdefault(self._place, time.monotonic())
                is_alive = self._sentinels.primary_seen_at > since + _PING_SLACK_S
                if is_alive or patience.left_s(self.access.name) <= 0 or patience.is_stopped():
                    raise
            time.sleep(FAILOVER_POLL_S)

    @property
    def place(self) -> str:
        return self._place

    def take_snapshot(self, busy: Mapping[str, Node]) -> Snapshot:
        if busy:
            with suppress(UnavailableError, RefusedError):
                if self._sentinels and str(self._ask_sentinels()) not in busy:
                    return Snapshot([], [], tuple(busy))
            return Snapshot([], [])
        try:
            return Snapshot([self.find()], [])
        except (UnavailableError, RefusedError) as error:
            return Snapshot([], [Gap(self._place, ALL_SLOTS, str(error))])

    def replicas_of(self, node: Node) -> list[Address]:
        return [
            self.access.reach(Address(replica["ip"], int(replica["port"])))
            for replica in node.info.numbered("slave").values()
            if replica.get("ip") and int(replica.get("port", 0))
        ]

    def _ask_sentinels(self) -> Address:
        assert self._sentinels
        address = self.access.reach(self._sentinels.primary())
        self._place = str(address)
        return address

    def _check_for_promotion(self, node: Node) -> None:
        """Only the sentinel that leads a failover knows of it at once, and it may not be ours."""
        listed = set(self.replicas_of(node))
        for address in self._replicas - listed - {node.address}:
            try:
                other = self.inspect("former replica", address)
            except UnavailableError:
                continue
            if other.is_primary and other.info.get("master_replid2") == node.info["master_replid"]:
                raise UnavailableError(f"its replica {address} has been promoted")
        self._replicas = listed

    def release(self) -> None:
        super().release()
        if self._sentinels:
            self._sentinels.release()

    def close(self) -> None:
        super().close()
        if self._sentinels:
            self._sentinels.close()


def _may_succeed(node: Node, earlier: Node) -> bool:
    """Whether it is that server, has started since that last answered, or was its replica."""
    now, then = node.info, earlier.info
    if now.get("run_id") == then.get("run_id") or not ("run_id" in now and "run_id" in then):
        return True
    silent_s = time.monotonic() - earlier.link.answered_at
    if (now.number("uptime_in_seconds") or 0) <= silent_s + _UPTIME_SLACK_S:
        return True
    # A primary takes a new replication id when it gets its first replica, as in a migration.
    later = map(Info, list(earlier.link.first_metrics.values()))
    return any(_has_replicated(now, each) for each in (then, *later))


def _has_replicated(now: Info, then: Info) -> bool:
    if "master_replid" not in then:
        return False
    if then.get("master_replid") == now.get("master_replid"):
        return True
    # A copy that was started from an RDB has the old replication id too, but an older offset.
    offsets = [then.get("master_repl_offset")]
    offsets += [replica.get("offset") for replica in then.numbered("slave").values()]
    behind = min((int(each) for each in offsets if each and each.isdigit()), default=0)
    is_heir = then.get("master_replid") == now.get("master_replid2")
    return is_heir and (now.number("second_repl_offset") or 0) >= behind

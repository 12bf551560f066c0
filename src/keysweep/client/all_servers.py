"""Listing every server of a deployment, including replicas and unreachable servers."""

from collections.abc import Iterable
from contextlib import closing, suppress
from dataclasses import dataclass

from keysweep.client.address import Address
from keysweep.client.cluster import Cluster
from keysweep.client.link import UnavailableError
from keysweep.client.node import Member, Node, read_node, text_of
from keysweep.client.parallel import for_each
from keysweep.client.target import map_advice
from keysweep.client.topology import Snapshot, Topology
from keysweep.errors import RefusedError
from keysweep.text import to_bytes


@dataclass(frozen=True)
class Absent:
    place: str
    why: str


def list_servers(topology: Topology, snapshot: Snapshot) -> list[Node | Absent]:
    if isinstance(topology, Cluster):
        return _members(topology, snapshot)
    return _ReplicationTree(topology).servers(snapshot.nodes[0])


def inspect_again(topology: Topology, node: Node) -> Node:
    """Inspect the node again, reconnecting if needed. Its run_id must not have changed."""
    if not (node.myself or "run_id" in node.info):
        return read_node(node.link)  # a new connection could lead anywhere
    fresh = topology.inspect(f"again {node.id}", node.address)
    if (fresh.id, fresh.info.get("run_id")) != (node.id, node.info.get("run_id")):
        raise UnavailableError("it has restarted, or another server answers there now")
    return fresh


def _inspect(topology: Topology, address: Address, name: str) -> Node | Absent:
    try:
        return topology.inspect(f"server {name}", address)
    except (UnavailableError, RefusedError) as error:
        return Absent(str(address), str(error))


def _members(cluster: Cluster, snapshot: Snapshot) -> list[Node | Absent]:
    def inspect_member(member: Member) -> Node | Absent:
        if not member.port or "noaddr" in member.flags:
            return Absent(f"node {member.id[:8]}", "the cluster knows no address for it")
        found = _inspect(cluster, cluster.address_of(member), member.id)
        if isinstance(found, Node) and found.id != member.id:
            why = f"another server than node {member.id[:8]} answers there; {map_advice()}"
            return Absent(str(found.address), why)
        return found

    members = {member.id: member for node in snapshot.nodes for member in node.members}
    ordered = sorted(members.values(), key=lambda m: ("master" not in m.flags, m.ip, m.port))
    return for_each(inspect_member, ordered)


class _ReplicationTree:
    """A primary and all of its replicas, including replicas of replicas."""

    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        self._nodes: dict[str, Node] = {}  # by run_id: one server can have several addresses
        self._absent: dict[str, Absent] = {}

    def servers(self, seed: Node) -> list[Node | Absent]:
        chain = [seed]
        while not chain[-1].is_primary and (port := chain[-1].info.number("master_port")):
            address = self._topology.access.reach(Address(chain[-1].info["master_host"], port))
            if not (upstream := self._inspect_peer(address, chain[-1], chain)):
                break
            chain.append(upstream)
        for node in reversed(chain):
            self._add_with_replicas(node)
        for address in self._known_to_sentinels():
            if str(address) not in self._absent and (
                other := self._inspect_peer(address, seed, [])
            ):
                self._add_with_replicas(other)
        return [*self._nodes.values(), *self._absent.values()]

    def _add_with_replicas(self, node: Node) -> None:
        if node.run_id in self._nodes:
            return
        self._nodes[node.run_id] = node
        addresses = self._topology.replicas_of(node)
        if "role" not in node.info:
            self._mark_absent(f"any replicas of {node.address}", "INFO does not list them")
        elif len(addresses) < (node.info.number("connected_slaves") or 0):
            self._mark_absent(f"a replica of {node.address}", "it announces no address")
        seen = [node]
        for address in addresses:
            if replica := self._inspect_peer(address, node, seen):
                seen.append(replica)
                self._add_with_replicas(replica)

    def _inspect_peer(
        self, address: Address, peer: Node, distinct_from: Iterable[Node]
    ) -> Node | None:
        """Behind NAT an announced address can lead to an unrelated server, or a known one."""
        known = [node for node in self._nodes.values() if node.address == address]
        found = known[0] if known else _inspect(self._topology, address, str(address))
        if isinstance(found, Absent):
            self._mark_absent(found.place, found.why)
        elif found.run_id in [node.run_id for node in distinct_from]:
            self._mark_absent(
                f"the server announced at {address}",
                f"another server answers there; {map_advice()}",
            )
        elif found.info.get("master_replid") != peer.info.get("master_replid"):
            self._mark_absent(
                str(address),
                f"it does not share the data of {peer.address}; "
                f"wait for its first sync, or {map_advice()}",
            )
        else:
            return found
        return None

    def _known_to_sentinels(self) -> list[Address]:
        """They also know the replicas that are down, and that the primary no longer lists."""
        access = self._topology.access
        if not access.sentinel_name:
            return []
        question = (b"SENTINEL", b"REPLICAS", to_bytes(access.sentinel_name))
        answers = []
        for dialer, address in access.sentinels:
            with suppress(UnavailableError), closing(dialer.dial(address)) as link:
                answers += [reply for reply in link.ask(question) if isinstance(reply, list)]
        if not answers:
            self._mark_absent("the sentinels' replicas", "no sentinel answers SENTINEL REPLICAS")
        replicas = [dict(zip(r[::2], r[1::2], strict=True)) for each in answers for r in each]
        announced = [
            Address(text_of(replica[b"ip"]), int(replica[b"port"])) for replica in replicas
        ]
        return list(dict.fromkeys(map(access.reach, announced)))

    def _mark_absent(self, place: str, why: str) -> None:
        self._absent[place] = Absent(place, why)

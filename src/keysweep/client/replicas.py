"""Finding every replica that may serve reads of one primary's keys, or saying which is missing."""

from collections.abc import Iterable
from contextlib import closing, suppress

from keysweep.client.access import Access
from keysweep.client.address import Address
from keysweep.client.cluster import Cluster
from keysweep.client.link import UnavailableError
from keysweep.client.node import Node, is_following, text_of
from keysweep.client.target import map_advice
from keysweep.client.topology import Topology
from keysweep.errors import RefusedError
from keysweep.text import to_bytes


class MissingReplicaError(UnavailableError):
    """The message says which one, why, and what to do."""


def all_replicas(topology: Topology, primary: Node, met_before: Iterable[Address]) -> list[Node]:
    """Includes replicas of replicas. Each is in sync, and listed once even if it has aliases."""
    found: dict[str, Node] = {}

    def visit(address: Address, advice: str) -> None:
        try:
            node = topology.inspect(f"{primary.id} replica {address}", address)
        except (UnavailableError, RefusedError) as error:
            raise MissingReplicaError(
                f"its replica {address} may serve reads, and cannot be asked ({error}). {advice}"
            ) from None
        if not is_following(node.info, primary.info.get("master_replid")):
            raise MissingReplicaError(
                f"its replica {address} may serve reads, and the server at that address is not "
                f"in sync with it. {advice}"
            )
        found.setdefault(node.run_id, node)

    # These sources also know the replicas that have lost their connection.
    for address in _known_to_cluster(topology, primary):
        visit(address, f"Bring it back, remove it with CLUSTER FORGET, or {map_advice()}")
    for address in _known_to_sentinels(topology.access):
        visit(address, f"Bring it back, remove it with SENTINEL RESET, or {map_advice()}")
    for address in met_before:
        visit(address, "Bring it back")
    # Only the count tells that all have been found: two replicas can announce one address.
    tried = {node.address for node in found.values()}
    problem: MissingReplicaError | None = None
    while len(found) < sum(map(_replica_count, known := [primary, *found.values()])):
        announced = [each for node in known for each in _announced(topology.access, node)]
        if not (untried := [address for address in announced if address not in tried]):
            raise problem or MissingReplicaError(
                "one of its replicas may serve reads, and announces no address of its own. "
                "Set replica-announce-ip and replica-announce-port on it"
            )
        tried.add(untried[0])
        try:
            visit(untried[0], f"Wait until it is in sync, or {map_advice()}")
        except MissingReplicaError as error:
            problem = error  # it may have been found under another address
    return list(found.values())


def _replica_count(node: Node) -> int:
    return node.info.number("connected_slaves") or 0


def _announced(access: Access, node: Node) -> list[Address]:
    return [
        access.reach(Address(replica["ip"], int(replica["port"])))
        for replica in node.info.numbered("slave").values()
        if replica.get("ip") and int(replica.get("port", 0))
    ]


def _known_to_cluster(topology: Topology, primary: Node) -> list[Address]:
    if not isinstance(topology, Cluster):
        return []
    members = [member for member in primary.members if member.primary_id == primary.id]
    for member in members:
        if not member.port or "noaddr" in member.flags:
            raise MissingReplicaError(
                f"its replica {member.id} may serve reads, and the cluster knows no address for "
                "it. Bring it back, or remove it with CLUSTER FORGET"
            )
    return list(map(topology.address_of, members))


def _known_to_sentinels(access: Access) -> list[Address]:
    if not access.sentinel_name:
        return []
    for dialer, address in access.sentinels:
        with suppress(UnavailableError), closing(dialer.dial(address)) as link:
            (reply,) = link.ask((b"SENTINEL", b"REPLICAS", to_bytes(access.sentinel_name)))
            if isinstance(reply, list):
                rows = [dict(zip(row[::2], row[1::2], strict=True)) for row in reply]
                return [access.reach(Address(text_of(r[b"ip"]), int(r[b"port"]))) for r in rows]
    raise MissingReplicaError(
        "its replicas may serve reads, and no sentinel lists them. "
        "Allow SENTINEL REPLICAS (+sentinel|replicas) on the sentinels"
    )

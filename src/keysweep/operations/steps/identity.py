"""Asking a server who it is."""

import re
from contextlib import suppress

from keysweep.client.access import Access
from keysweep.client.address import Address
from keysweep.client.link import UnavailableError
from keysweep.client.node import Node
from keysweep.engine.deployment import Deployment
from keysweep.errors import RefusedError
from keysweep.storage.fingerprint import Fingerprint, short_ids


def fingerprint_of(target: Deployment) -> Fingerprint:
    node, access = target.nodes[0], target.topology.access
    if node.myself:
        members = sorted(node.members, key=lambda member: not member.slots)
        return Fingerprint(server=access.name, cluster=True, ids=short_ids(m.id for m in members))
    ids = short_ids(map(node.info.get, ("run_id", "master_replid", "master_replid2")))
    return Fingerprint(
        server=access.name,
        nodes=tuple(map(str, (node.address, *target.topology.replicas_of(node)))),
        ids=ids,
        by_sentinel=access.sentinel_name is not None,
        is_forwarded=_is_forwarded(node, access),
        own_address=_own_address(node, access) if ids[2:] else None,
    )


def _is_forwarded(node: Node, access: Access) -> bool:
    """Unless Sentinel or --map-address says that the address leads to this port."""
    address, port = node.address, node.info.number("tcp_port")
    if access.sentinel_name or not (port and address.port) or port == address.port:
        return False
    return access.reach(Address(address.host, port)) != address


def _own_address(node: Node, access: Access) -> str | None:
    """Its end of the connection, since one name or proxy may follow the primary around."""
    with suppress(UnavailableError, RefusedError):
        (reply,) = node.link.ask((b"CLIENT", b"INFO"))
        if isinstance(reply, bytes) and (found := re.search(rb"\bladdr=([!-~]+)", reply)):
            return str(access.reach(Address.parse(found[1].decode())))
    return None

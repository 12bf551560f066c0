"""Asking a server who it is."""

from keysweep.engine.deployment import Deployment
from keysweep.storage.fingerprint import ID_LENGTH, Fingerprint


def fingerprint_of(target: Deployment) -> Fingerprint:
    node, name = target.nodes[0], target.topology.access.name
    if node.myself:
        members = sorted(node.members, key=lambda member: not member.slots)
        return Fingerprint(server=name, cluster=True, ids=(*(m.id[:ID_LENGTH] for m in members),))
    ids = (node.info.get(field, "") for field in ("run_id", "master_replid", "master_replid2"))
    return Fingerprint(
        server=name,
        nodes=tuple(map(str, (node.address, *target.topology.replicas_of(node)))),
        ids=tuple(id[:ID_LENGTH] for id in ids if id.strip("0")),
    )

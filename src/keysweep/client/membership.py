"""Which nodes still belong to the cluster that the user named.

A cluster has no id. A node that is reset keeps its own, and can then join another cluster.
"""

from collections.abc import Mapping

from keysweep.client.node import Node


def still_members(nodes: list[Node], owned_before: Mapping[str, int]) -> list[Node]:
    """`owned_before` has each primary's slots as they were last seen."""
    knows = {node.id: {member.id for member in node.members} for node in nodes}
    # A node gives up its slots before it leaves, so one that still has them all has stayed.
    kept = {n.id for n in nodes if n.id in owned_before and not owned_before[n.id] & ~_slots(n)}
    witnesses = {id for id in kept if kept <= knows[id]}
    if not witnesses:
        counts = {id: slots.bit_count() for id, slots in owned_before.items()}
        witnesses = {
            id
            for id, known in knows.items()
            if 2 * sum(counts.get(each, 0) for each in known) > sum(counts.values()) or not counts
        }
    return [
        node
        for node in nodes
        if any(node.id in knows[witness] and witness in knows[node.id] for witness in witnesses)
    ]


def is_replaced(node: Node, others: list[Node]) -> bool:
    """Whether it claims a slot that another has won since, as a primary that was frozen does."""
    return any(
        _epoch(other) > _epoch(node)
        and _slots(other) & _slots(node) & ~(other.open_slots | node.open_slots)
        for other in others
        if other.id != node.id
    )


def _slots(node: Node) -> int:
    return node.myself.slots if node.myself and node.is_primary else 0


def _epoch(node: Node) -> int:
    return int(node.myself.epoch) if node.myself else 0

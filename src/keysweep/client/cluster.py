"""The primaries of a cluster. Gossip lags, so each node is trusted only about itself."""

import ipaddress
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress

from keysweep.client.access import Access
from keysweep.client.address import Address
from keysweep.client.link import UnavailableError
from keysweep.client.node import Member, Node
from keysweep.client.parallel import ParallelQuery
from keysweep.client.topology import Gap, Snapshot, Topology
from keysweep.client.turns import Call
from keysweep.errors import RefusedError
from keysweep.spec import options as opt


class WrongNodeError(RefusedError):
    """An address leads to another server than the cluster announced there."""


class Cluster(Topology):
    is_cluster = True

    def __init__(self, access: Access, call: Call, seed: Node, wanted_slots: int) -> None:
        super().__init__(access, call)
        self._wanted = wanted_slots
        self._seed_id, self._seed = seed.id, seed.address
        self._members = {member.id: member for member in seed.members}  # as gossip last had them
        self._owned_before: dict[str, int] = {}  # each primary's slots when a snapshot began
        self._is_first = True
        self._query = ParallelQuery(self._inspect_member)

    def take_snapshot(self, busy: Mapping[str, Node]) -> Snapshot:
        answers: dict[str, Node | Exception] = {}
        self._owned_before = {m.id: m.slots for m in self._members.values() if m.slots}
        # Ask every primary: that a node is importing a wanted slot may be known only to itself.
        primaries = [m for m in self._members.values() if "master" in m.flags]
        self._visit(
            [*busy, *(m.id for m in primaries if m.slots or "fail" not in m.flags)], busy, answers
        )
        if self._unclaimed(self._trusted(answers).values()):
            if not _nodes(self._trusted(answers).values()):
                self._ask_seed()
            self._visit(list(self._members), busy, answers)  # a promoted replica knows first
        is_first, self._is_first = self._is_first, False
        for answer in answers.values():
            if is_first and isinstance(answer, WrongNodeError):
                raise answer
        trusted = self._trusted(answers)
        self._forget_departed(_nodes(trusted.values()))
        current = [node for node in _nodes(trusted.values()) if node.is_primary]
        nodes = [n for n in current if n.held_slots & self._wanted and n.id not in busy]
        nodes.sort(key=lambda node: node.held_slots & -node.held_slots)
        replaced = [
            id
            for id, node in busy.items()
            if id not in [primary.id for primary in current]
            and (isinstance(answers[id], Node) or _is_replaced(node, current))
        ]
        return Snapshot(nodes, self._gaps(busy, trusted), tuple(replaced))

    def _trusted(self, answers: Mapping[str, Node | Exception]) -> dict[str, Node | Exception]:
        """The same answers, with an error for each node that the cluster no longer claims."""
        trusted = dict(answers)
        ours = _still_members(_nodes(answers.values()), self._owned_before)
        for node in _nodes(answers.values()):
            if not any(node is member for member in ours):
                trusted[node.id] = UnavailableError("it is no longer a member of this cluster")
            elif _is_replaced(node, ours):
                trusted[node.id] = UnavailableError("another primary has taken over its slots")
        return trusted

    def _forget_departed(self, nodes: list[Node]) -> None:
        if listed := {member.id for node in nodes for member in node.members}:
            self._members = {id: m for id, m in self._members.items() if id in listed}

    def replicas_of(self, node: Node) -> list[Address]:
        replicas = [m for m in node.members if m.primary_id == node.id and "fail" not in m.flags]
        return [self.address_of(member) for member in replicas if member.port]

    def inspect_owner(self, name: str, slot: int, told_by: Node) -> Node:
        for member in told_by.members:
            if member.slots >> slot & 1 and member.port:
                owner = self.inspect(name, self.address_of(member))
                if owner.id == member.id and told_by.id in [m.id for m in owner.members]:
                    return owner
        raise UnavailableError(f"no primary serves slot {slot}")

    def _visit(
        self, ids: Iterable[str], busy: Mapping[str, Node], answers: dict[str, Node | Exception]
    ) -> None:
        """Inspect these nodes, then any node that they say holds a wanted slot."""
        while fresh := [id for id in dict.fromkeys(ids) if id not in answers]:
            found = self._query.answers([(id, id in busy) for id in fresh])
            answers.update(zip(fresh, found, strict=True))
            trusted = self._trusted(answers)
            nodes = _nodes(trusted.values())
            self._members.update({member.id: member for node in nodes for member in node.members})
            self._members.update({node.id: node.myself for node in nodes if node.myself})
            newcomers = [m.id for m in self._members.values() if m.flags == {"master"}]
            ids = [*self._slots_by_holder(trusted), *newcomers]

    def _inspect_member(self, wanted: tuple[str, bool]) -> Node:
        member_id, is_busy = wanted
        member = self._members.get(member_id)
        if not member or not member.port:
            raise UnavailableError("the cluster knows no address for it")
        address = self.address_of(member)
        node = self.inspect(f"watch {member_id}" if is_busy else member_id, address)
        if node.id != member_id:
            node.link.close()
            raise WrongNodeError(
                f"the cluster announces its node {member_id[:8]} at {address}, but another "
                f"server answers there; give its real address with {opt.MAP_ADDRESS}"
            )
        return node

    def _ask_seed(self) -> None:
        """All node addresses may have changed, while the seed's host name still works."""
        with suppress(UnavailableError, RefusedError):
            seed = self.inspect("seed", self._seed)
            if seed.id in self._members and _still_members([seed], self._owned_before):
                self._members.update({member.id: member for member in seed.members})

    def _slots_by_holder(self, answers: Mapping[str, Node | Exception]) -> dict[str, int]:
        """For each node, the wanted slots in which any node says that it holds keys."""
        slots: dict[str, int] = defaultdict(int)
        for node in _nodes(answers.values()):
            for member in node.members:
                for id, held in ((member.id, member.slots), *member.migrating.items()):
                    slots[id] |= held & self._wanted
        return {id: held for id, held in slots.items() if held}

    def _unclaimed(self, answers: Iterable[Node | Exception]) -> int:
        slots = self._wanted
        for node in _nodes(answers):
            slots &= ~node.myself.slots if node.myself and node.is_primary else slots
        return slots

    def _gaps(self, busy: Mapping[str, Node], answers: Mapping[str, Node | Exception]) -> list[Gap]:
        by_holder = self._slots_by_holder(answers)
        unclaimed = unexplained = self._unclaimed([*busy.values(), *answers.values()])
        gaps = []
        for id, answer in answers.items():
            member = self._members.get(id)
            slots = by_holder.get(id, 0) | (member.slots & unclaimed if member else 0)
            if slots and not isinstance(answer, Node) and id not in busy:
                place = str(self.address_of(member)) if member and member.port else f"node {id[:8]}"
                gaps.append(Gap(place, slots, str(answer)))
                unexplained &= ~slots
        if unexplained and not busy:  # a busy node may have gained them since it was inspected
            gaps.append(Gap("the cluster", unexplained, "no primary serves these slots"))
        return gaps

    def address_of(self, member: Member) -> Address:
        # A node that has met no other does not know its own IP.
        if not member.ip or (member.id == self._seed_id and self._seed.port is None):
            return self._seed
        by_name = self._seed.port is not None and not _is_ip(self._seed.host)
        return self.access.reach(Address((by_name and member.hostname) or member.ip, member.port))


def _nodes(answers: Iterable[Node | Exception]) -> list[Node]:
    return [answer for answer in answers if isinstance(answer, Node)]


def _is_ip(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


def _still_members(nodes: list[Node], owned_before: Mapping[str, int]) -> list[Node]:
    """The nodes that still belong to the cluster that the user named.

    A cluster has no id, and a node that is reset keeps its node id and can join another cluster.
    So membership is judged from `owned_before`: each primary's slots as they were last seen.
    """
    knows = {node.id: {member.id for member in node.members} for node in nodes}
    # A node gives up its slots before it leaves, so one that still has them all has stayed.
    kept = {n.id for n in nodes if n.id in owned_before and not owned_before[n.id] & ~_slots(n)}
    confirmed = {id for id in kept if kept <= knows[id]}
    if not confirmed:
        counts = {id: slots.bit_count() for id, slots in owned_before.items()}
        confirmed = {
            id
            for id, known in knows.items()
            if 2 * sum(counts.get(each, 0) for each in known) > sum(counts.values()) or not counts
        }
    return [
        node
        for node in nodes
        if any(
            node.id in knows[member_id] and member_id in knows[node.id] for member_id in confirmed
        )
    ]


def _is_replaced(node: Node, others: list[Node]) -> bool:
    """Whether it claims a slot that another node has taken over, as after a freeze."""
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

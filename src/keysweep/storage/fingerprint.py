"""What a file keeps of a server, and the one rule by which that server is known again."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any, Self

from keysweep.spec import options as opt

ID_LENGTH = 12
_KEPT = 12  # of a large cluster's nodes


@dataclass(frozen=True, kw_only=True)
class Fingerprint:
    server: str  # as the user has named it
    cluster: bool = False
    nodes: tuple[str, ...] = ()  # the addresses of the primary, and then of its replicas
    ids: tuple[str, ...] = ()  # a cluster's node ids; else the run_id, then the replication ids
    # No file keeps the rest, which is about how the server is reached now.
    by_sentinel: bool = False
    is_forwarded: bool = False  # it listens on another port than the one that leads to it
    own_address: str | None = None  # of a former replica, as its primary would have listed it

    @classmethod
    def from_stored(cls, row: Mapping[str, Any]) -> Self:
        nodes, ids = tuple(row["nodes"]), tuple(row["ids"])
        return cls(server=str(row["server"]), cluster=row["cluster"], nodes=nodes, ids=ids)

    def stored(self) -> dict[str, Any]:
        """For a file in JSON."""
        kept = self.shortened()
        return {name: getattr(kept, name) for name in ("server", "cluster", "nodes", "ids")}

    def shortened(self) -> "Fingerprint":
        return replace(self, nodes=self.nodes[:_KEPT], ids=self.ids[:_KEPT])

    def is_same_process_or_cluster(self, other: "Fingerprint") -> bool:
        if self.cluster or other.cluster:
            # A node that is removed keeps its id, and may join another cluster.
            return 2 * len({*self.ids} & {*other.ids}) >= len(self.ids) > 0
        return bool(self.ids) and self.ids[:1] == other.ids[:1]


class Likeness(IntEnum):
    """How sure it is that a server is one that was seen before. Higher is surer."""

    OTHER = 0
    FORWARDED = 1  # other ids, behind the same proxy or port forward
    RESTARTED = 2  # other ids at the same address, which is all that a restart leaves
    UNCHECKED = 3  # the same address, and no ids to compare
    SERVICE = 4  # its promoted replica, or another node of the same primary and replicas
    SAME = 5  # the same process or cluster

    @property
    def is_proven(self) -> bool:
        return self >= Likeness.SERVICE


def recognize(known: Fingerprint, now: Fingerprint) -> Likeness:
    """An id outranks an address."""
    if known.is_same_process_or_cluster(now):
        return Likeness.SAME
    has_same_name = known.server == now.server
    has_same_address = has_same_name or _is_among(known.nodes[:1], now.nodes[:1])
    if not (known.ids and now.ids):
        return Likeness.UNCHECKED if has_same_address else Likeness.OTHER
    if known.cluster or now.cluster:
        return Likeness.OTHER
    # A copy that starts from an RDB inherits a replication id, just as a promoted replica does.
    # So one of the two must also have listed the other as its replica.
    has_failed_over = _is_among(known.ids[1:2], now.ids[2:]) and (
        _is_among([*now.nodes[:1], now.own_address], known.nodes[1:])
        or _is_among(known.nodes[:1], now.nodes[1:])
    )
    is_vouched_for = now.by_sentinel and has_same_name and _is_among(now.nodes[:1], known.nodes)
    if has_failed_over or is_vouched_for or _is_among(known.ids[1:2], now.ids[1:2]):
        return Likeness.SERVICE
    if not has_same_address:
        return Likeness.OTHER
    return Likeness.FORWARDED if now.is_forwarded else Likeness.RESTARTED


def is_still(known: Fingerprint, now: Fingerprint) -> bool:
    """Whether consent given for one holds for the other. An address counts only with no ids."""
    likeness = recognize(known, now)
    return likeness.is_proven or (likeness is Likeness.UNCHECKED and not known.ids)


def mapping_advice(now: Fingerprint) -> str:
    """A sentence to end the refusal of a server that is FORWARDED."""
    return (
        f". If it has only restarted, use {opt.MAP_ADDRESS} to map the port that it listens on, "
        f"at the same host, to {now.server}"
    )


def _is_among(some: Iterable[str | None], others: Iterable[str]) -> bool:
    return not set(some).isdisjoint(others)


def short_ids(ids: Iterable[str | None]) -> tuple[str, ...]:
    """A replication id that is not in use is all zeros."""
    return tuple(id[:ID_LENGTH] for id in ids if id and id.strip("0"))

"""One node's view of its cluster, as CLUSTER NODES gives it."""

import re
from dataclasses import dataclass

from keysweep.keys.slots import slot_range

_MARKER = re.compile(r"\[(\d+)-([<>])-(\w+)\]")


@dataclass(frozen=True)
class Member:
    id: str
    ip: str
    hostname: str
    port: int
    flags: frozenset[str]
    primary_id: str | None
    epoch: str
    slots: int
    # A node shows migrating and importing slots only on its own line.
    importing: int
    migrating: dict[str, int]  # by the id of the node that they go to


def parse_members(text: str) -> list[Member]:
    rows = (line.split() for line in text.splitlines())
    return [_member(row) for row in rows if len(row) >= 8 and "handshake" not in row[2]]


def _member(row: list[str]) -> Member:
    endpoint, _, extras = row[1].partition(",")
    ip, _, port = endpoint.partition("@")[0].rpartition(":")
    slots = importing = 0
    migrating: dict[str, int] = {}
    for field in row[8:]:
        if marker := _MARKER.fullmatch(field):
            slot = 1 << int(marker[1])
            if marker[2] == "<":
                importing |= slot
            else:
                migrating[marker[3]] = migrating.get(marker[3], 0) | slot
        else:
            first, _, last = field.partition("-")
            slots |= slot_range(int(first), int(last or first))
    return Member(
        id=row[0],
        ip=ip.strip("[]"),
        hostname=extras.partition(",")[0],
        port=int(port),
        flags=frozenset(row[2].split(",")),
        primary_id=None if row[3] == "-" else row[3],
        epoch=row[6],
        slots=slots,
        importing=importing,
        migrating=migrating,
    )

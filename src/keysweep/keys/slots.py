"""Cluster hash slots. A set of slots is an int with one bit for each."""

import re
from binascii import crc_hqx
from collections.abc import Iterable
from itertools import repeat

SLOT_COUNT = 16384
ALL_SLOTS = (1 << SLOT_COUNT) - 1


def hash_tag(key: bytes) -> bytes | None:
    tag, closed, _ = key.partition(b"{")[2].partition(b"}")
    return tag if tag and closed else None


def slot_of(key: bytes) -> int:
    return crc_hqx(key if 0x7B not in key else hash_tag(key) or key, 0) & 0x3FFF


def slots_of(keys: list[bytes]) -> list[int]:
    if b"{" in b"".join(keys):
        return list(map(slot_of, keys))
    return [crc & 0x3FFF for crc in map(crc_hqx, keys, repeat(0))]


def slot_range(first: int, last: int) -> int:
    return (1 << last + 1) - (1 << first)


def slot_ranges(slots: int) -> list[tuple[int, int]]:
    """The first and last slot of each unbroken run."""
    return [(run.start(), run.end() - 1) for run in re.finditer("1+", f"{slots:b}"[::-1])]


def from_ranges(ranges: Iterable[Iterable[int]]) -> int:
    slots = 0
    for first, last in ranges:
        slots |= slot_range(first, last)
    return slots


def each_slot(slots: int) -> list[int]:
    return [slot for first, last in slot_ranges(slots) for slot in range(first, last + 1)]


def show_slots(slots: int) -> str:
    return ",".join(str(a) if a == b else f"{a}-{b}" for a, b in slot_ranges(slots))

"""Where in the keyspace a SCAN cursor points.

A cursor counts through a hash table's buckets with its bits reversed, so reversing them gives
the fraction done, whatever the table's size. Newer cluster nodes keep a table for each slot,
and put the slot in the cursor's low 14 bits. No server promises this, so beyond estimates it is
relied on only where the version is known to do it.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from keysweep.client.node import Node
from keysweep.keys.slots import SLOT_COUNT, each_slot, slot_of

_SLOT_BITS = 14
_REVERSED_BYTES = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


def _reversed(number: int) -> int:
    return int.from_bytes((number % 2**64).to_bytes(8, "little").translate(_REVERSED_BYTES))


class Layout(Protocol):
    """How to compare cursors, and how to make one up."""

    def position(self, cursor: int) -> int:
        """A number that rises as a scan goes on."""

    def cursor(self, position: int) -> int: ...

    def fraction(self, cursor: int) -> float:
        """Of the scan that is done at this cursor."""

    def at_fraction(self, fraction: float) -> int:
        """The opposite of `fraction`, for one below 1."""


@dataclass(frozen=True)
class Offsets:
    """The cursors of GETRANGE, LRANGE and ZRANGE."""

    length: int

    def position(self, cursor: int) -> int:
        return cursor

    def cursor(self, position: int) -> int:
        return position

    def fraction(self, cursor: int) -> float:
        return cursor / self.length

    def at_fraction(self, fraction: float) -> int:
        return int(fraction * self.length)


@dataclass(frozen=True)
class Cursors:
    by_slot: bool
    may_be_guessed: bool = False  # the layout is known, so cursors can be compared and made up
    slots: Sequence[int] = ()  # that are to be scanned, if each has a table

    def order(self, cursor: int) -> int | None:
        """A number that rises as a scan goes on. None where the layout is not known for sure."""
        return self.position(cursor) if self.may_be_guessed else None

    def position(self, cursor: int) -> int:
        if not self.by_slot:
            return _reversed(cursor)
        return cursor % SLOT_COUNT << 64 | _reversed(cursor >> _SLOT_BITS)

    def cursor(self, position: int) -> int:
        slot, inside = divmod(position, 1 << 64)
        return _reversed(inside) << _SLOT_BITS | slot if self.by_slot else _reversed(inside)

    def fraction(self, cursor: int) -> float:
        if not self.by_slot:
            return _reversed(cursor) / 2**64
        inside, slots = _reversed(cursor >> _SLOT_BITS) / 2**64, self.slots
        return min(1.0, (bisect_left(slots, cursor % SLOT_COUNT) + inside) / max(1, len(slots)))

    def at(self, fraction: float, slot: int = 0) -> int:
        """A cursor at this fraction of the hash table (the slot's table, if each slot has one)."""
        inside = _reversed(int(fraction * 2**32) << 32)
        return inside << _SLOT_BITS | slot if self.by_slot else inside

    def at_fraction(self, fraction: float) -> int:
        if not (slots := self.slots):
            return self.at(fraction)
        at, inside = divmod(fraction * len(slots), 1)
        return self.at(inside, slots[min(int(at), len(slots) - 1)])


def cursors_of(node: Node, slots: int) -> Cursors:
    """Of its SCAN, for those slots."""
    if not node.myself:
        return table_cursors(node)
    by_slot = _scans_slot_by_slot(node)
    is_expected_by_slot = node.version >= ((8,) if node.product.startswith("Valkey") else (7, 4))
    known = table_cursors(node) if by_slot == is_expected_by_slot else Cursors(by_slot)
    return replace(known, by_slot=by_slot, slots=each_slot(slots) if by_slot else ())


def table_cursors(node: Node) -> Cursors:
    """Of one hash table, as HSCAN has them."""
    return Cursors(by_slot=False, may_be_guessed=node.has_known_cursors)


def _scans_slot_by_slot(node: Node) -> bool:
    (page,) = node.link.ask((b"SCAN", 0, b"COUNT", 20))
    if not isinstance(page, list) or not page[1]:
        return False
    slots = [slot_of(key) for key in page[1]]
    stays_in_slot = int(page[0]) % SLOT_COUNT == slots[-1]
    return slots == sorted(slots) and (len(set(slots)) > 1 or stays_in_slot)

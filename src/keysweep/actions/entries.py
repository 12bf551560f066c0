"""What the actions that work inside keys share: their parts, their counts and their backup."""

import secrets
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from operator import attrgetter
from typing import Any, Self, TypeVar, cast

from keysweep.actions import OnEntries, Outcome, Part
from keysweep.actions.saving import BYTES_PER_UNIT
from keysweep.client.link import Command, Reply
from keysweep.errors import FailedError
from keysweep.storage.backup_entries import REMOVED, Entry
from keysweep.storage.backup_format import Container
from keysweep.storage.backup_writer import BackupWriter

P = TypeVar("P", bound=Part)


class Watch:
    """Is told what becomes of each key, in a run or a dry run, on any thread."""

    def measured(self, keys: list[bytes], entries: int) -> None:
        """Keys of the right types, and the entries that they hold in all."""

    def read(self, entries: float) -> None:
        """Of those, so many more have been looked at, if each has to be."""

    def took(self, key: bytes, entries: int) -> None:
        """For a big key it is called many times."""

    def left(self, key: bytes, why: str, entries: int) -> None:
        """With no entries, the whole key was passed over."""

    def stays(self, oldest: float, *, is_time: bool) -> None:
        """The Unix time, or else the score, of the oldest entry that a trimmed key keeps."""

    def estimated(self) -> None:
        """Some of the numbers were not counted."""


@dataclass(frozen=True, kw_only=True)
class EntryWork:
    watch: Watch
    fresh: Callable[[list[bytes]], list[bytes]]  # drops what an earlier scan has met
    is_dry: bool
    may_estimate: bool = False  # for a preview
    backup: BackupWriter | None = None
    is_of_one_key: bool = False  # then a backup's records are named after the members

    def save(self, part: "Entries") -> None:
        if not self.backup:
            return
        key, type, expiry = bytes(part), part.type, part.expires_at_ms
        numbered = enumerate(part.entries, secrets.randbits(63))
        part.entries = [Entry(*entry[:3], id) for id, entry in numbered]
        if self.is_of_one_key:
            start = Container(key, type, expiry).payload_start
            records = [(member, start + value, at, id) for member, value, at, id in part.entries]
        else:
            records = [
                (key, Container(member, type, expiry).payload_start + value, at, id)
                for member, value, at, id in part.entries
            ]
        self.backup.add(records)

    def cancel(self, key: bytes, entries: list[Entry]) -> None:
        """Else `restore` would bring back what the application removed, or what is still there."""
        if self.backup:
            with suppress(FailedError):  # the next sync reports it
                self.backup.add(
                    [
                        (each.member if self.is_of_one_key else bytes(key), b"", 0, each.record_id)
                        for each in entries
                    ]
                )

    def confirm(self, key: bytes, entry: Entry) -> None:
        """A list has surely lost its saved entries up to this one, whatever it holds later."""
        if self.backup:
            with suppress(FailedError):
                self.backup.add([(bytes(key), b"", REMOVED, entry.record_id)])

    def pass_over(self, key: bytes, why: str, counts: dict[str, int]) -> None:
        self.watch.left(key, why, 0)
        counts[why] += 1


class Entries(Part):
    type: bytes
    entries: list[Entry]  # once they have been read
    scale = 1.0  # how many each stands for, in a preview

    @classmethod
    def of(cls, key: bytes, type: bytes, due: int) -> Self:
        part = cls(key)
        part.key, part.type, part.due = key, type, due
        return part

    def holding(self, entries: list[Entry]) -> Self:
        other = self.copy(len(entries))
        size = sum([len(entry.member) + len(entry.value) for entry in entries])
        other.entries, other.weight = entries, weight_of(size, len(entries))
        return other

    def copy(self, due: int) -> Self:
        other = type(self)(self)
        other.__dict__.update(self.__dict__, due=due)
        return other


def weight_of(size: int, entries: int, bytes_per_unit: int = BYTES_PER_UNIT) -> int:
    return 1 + size // max(1, entries) // bytes_per_unit


def as_parts(keys: list[bytes], kind: type[P]) -> list[P]:
    return cast(list[P], keys)


def answers(keys: list[bytes], replies: list[Reply], kind: type[P]) -> Iterator[tuple[P, Any]]:
    """Each slot has a script of its own, with an answer for each of its keys."""
    return zip(as_parts(keys, kind), chain.from_iterable(replies), strict=True)


@dataclass(eq=False)
class CountEntries(OnEntries):
    """The end of a dry run or a listing. `deliver` says how many of the allowed entries count."""

    watch: Watch
    deliver: Callable[[Any], int] = attrgetter("allowed")

    sends = False
    goes_by_slot = False
    is_limited = True

    def commands(self, keys: list[bytes]) -> list[Command]:
        return []

    def settle(self, keys: list[bytes], replies: list[Reply]) -> Outcome:
        outcome = Outcome()
        for part in as_parts(keys, Entries):
            count = self.deliver(part)
            self.watch.took(part.key, round(count * part.scale))
            outcome.listed += count
            part.due -= part.allowed
            if part.due:
                outcome.parts[self].append(part)
        return outcome

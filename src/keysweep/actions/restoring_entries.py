"""Putting members and list entries back."""

from collections.abc import Iterator
from itertools import chain

from keysweep.actions import Action, OnEntries, Outcome, Part, all_held
from keysweep.actions.entries import Entries, answers, as_parts
from keysweep.actions.restoring import EXPIRED, exists_again
from keysweep.client.link import Command, Reply
from keysweep.client.scripts import script
from keysweep.spec import options as opt
from keysweep.storage.backup_entries import (
    AFTER_ALL,
    END_ENTRIES,
    SEARCHED_ENTRIES,
    Entry,
    ListEnd,
    SavedEntries,
    is_from_head,
)
from keysweep.storage.backup_format import Container

OTHER_TYPE = "their key now has another type; rename or delete it"
NO_FIELD_TTLS = "fields with a TTL, which this server does not have"
BACK_ALREADY = "back in their list already"
_MEMBER_BYTES = 128  # of memory, besides its text


class Restored(Entries):
    pages: Iterator[tuple[bytes, list[Entry]]] = iter(())  # the types and entries after these


class PutEntries(OnEntries):
    """A key has one batch on its way at a time, so that a list keeps its order."""

    is_limited = True

    def __init__(self, *, has_field_ttls: bool, replace: bool, is_dry: bool = False) -> None:
        self.writes = not is_dry
        self._settings = (int(has_field_ttls), int(replace), int(is_dry))

    def commands(self, keys: list[bytes]) -> list[Command]:
        arguments: list[bytes | int] = []
        for part in as_parts(keys, Restored):
            entries = part.entries[: part.allowed]
            if part.type == b"list":
                entries = [
                    Entry(e.member, b"LPUSH" if is_from_head(e) else b"RPUSH") for e in entries
                ]
            arguments += (part.type, part.expires_at_ms, len(entries))
            arguments += chain.from_iterable([entry[:3] for entry in entries])
        source = script("members_put")
        return [(b"EVAL", source, len(keys), *keys, *self._settings, *arguments)]

    def settle(self, keys: list[bytes], replies: list[Reply]) -> Outcome:
        letters, outcome = b"".join(chain.from_iterable(replies)).decode(), Outcome()
        outcome.skipped = {exists_again(): letters.count("s"), EXPIRED: letters.count("l")}
        failed = {OTHER_TYPE: letters.count("t"), NO_FIELD_TTLS: letters.count("n")}
        outcome.failed = {why: count for why, count in failed.items() if count}
        if self.writes:
            outcome.changed = letters.count("c")
        else:
            outcome.listed = letters.count("c")
        for part in as_parts(keys, Restored):
            self.go_on(part, part.entries[part.allowed :], outcome)
        return outcome

    def go_on(self, part: Restored, entries: list[Entry], outcome: Outcome) -> None:
        if not entries:
            part.type, entries = next(part.pages, (part.type, []))
        if entries:
            outcome.parts[self].append(part.holding(entries))

    def growth_bytes(self, keys: list[bytes]) -> int:
        if self.is_follow_up or not self.writes:
            return 0  # a member that has just been removed must not wait for memory
        entries = chain.from_iterable(p.entries[: p.allowed] for p in as_parts(keys, Restored))
        return sum([len(entry.member) + len(entry.value) + _MEMBER_BYTES for entry in entries])


class OpenSaved(Action):
    """Finds out what each key of a backup lacks, and hands that on."""

    needs_primary = True

    def __init__(self, saved: SavedEntries, put: PutEntries, *, replace: bool) -> None:
        self._saved, self._put, self._replace = saved, put, replace

    def commands(self, keys: list[bytes]) -> list[Command]:
        arguments: list[bytes | int] = [END_ENTRIES, SEARCHED_ENTRIES]
        for container, last in map(self._saved.last, keys):
            if container.type == b"list":
                first = self._saved.first(container.key)
                arguments += (1 if is_from_head(last) else -1, first.member, last.member)
            else:
                arguments += (b"", b"", b"")
        return [(b"EVAL", script("list_ends"), len(keys), *keys, *arguments)]

    def settle(self, keys: list[bytes], replies: list[Reply]) -> Outcome:
        outcome, saved = Outcome(), self._saved
        lists: list[bytes] = []
        for key, (length, end, *found) in answers(keys, replies, Part):
            container, entry = saved.last(key)
            back: int | None = AFTER_ALL
            if container.type == b"list":
                inwards = end if is_from_head(entry) else end[::-1]
                back = saved.first_back(
                    key, ListEnd(length, inwards, *found), replace=self._replace
                )
                lists += [key] if back and self._put.writes else []
            if back is None:
                outcome.failed[
                    "cannot tell whether they are back in their list; look at it, and if none is, "
                    f"restore that key with {opt.REPLACE}"
                ] += saved.count(key)
                continue
            if back != AFTER_ALL:
                outcome.skipped[BACK_ALREADY] += saved.count(key, back)
            part = Restored.of(key, container.type, 0)
            part.expires_at_ms, part.pages = container.expires_at_ms, saved.entries(key, back)
            self._put.go_on(part, [], outcome)
        saved.begin(lists)
        return outcome


class PutMembers(Action):
    """For the backup of one key, whose members go through the engine as if they were keys."""

    goes_by_slot = False

    def __init__(self, container: Container, put: PutEntries) -> None:
        self._container, self._put, self.writes = container, put, put.writes
        self.bytes_per_unit = 2 * _MEMBER_BYTES

    def _part(self, members: list[bytes]) -> list[bytes]:
        key, type, expires_at_ms = self._container
        part = Restored.of(key, type, len(members))
        part.expires_at_ms, part.allowed = expires_at_ms, part.due
        part.entries = [Entry(each, each.payload, each.expires_at_ms) for each in all_held(members)]
        return [part]

    def commands(self, keys: list[bytes]) -> list[Command]:
        return self._put.commands(self._part(keys))

    def settle(self, keys: list[bytes], replies: list[Reply]) -> Outcome:
        return self._put.settle([], replies)

    def growth_bytes(self, keys: list[bytes]) -> int:
        return self._put.growth_bytes(self._part(keys))

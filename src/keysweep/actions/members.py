"""Removing members with a backup, or because their keys are gone, and putting them back.

A member is read, saved, and removed only if it is still as it was read. For a dangling member the
same script checks that its key does not exist. Across a cluster's slots no script can, so there the
steps are those of indexing.py: the key is looked for before the removal and again after it.
"""

import secrets
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from keysweep.actions import Action, Held, Outcome, all_held
from keysweep.actions.idle import PASSED, RULED_OUT, Verdicts
from keysweep.actions.indexing import is_announced
from keysweep.actions.restoring import EXPIRED, exists_again
from keysweep.actions.saving import (
    BYTES_PER_UNIT,
    COPY_S_PER_BYTE,
    latency_setting,
    save_again,
)
from keysweep.client.link import Command, ErrorReply, Reply
from keysweep.client.node import Node
from keysweep.client.probes import has_field_ttls, stop_touching
from keysweep.client.scripts import script
from keysweep.client.topology import Topology
from keysweep.errors import FailedError
from keysweep.keys.key_template import APP_MARK, WHOLE_KEYS, KeyTemplate
from keysweep.keys.slots import slot_of
from keysweep.spec import options as opt
from keysweep.storage.backup_format import Container
from keysweep.storage.backup_writer import BackupWriter

ANNOUNCED = "keysweep.app may be about to write its key, and prunes it itself"
UNCHECKED = "put back, because their key's slot moved just as they were removed; run it again"
OTHER_TYPE = "their key now has another type; rename or delete it"
NO_FIELD_TTLS = "fields with a TTL, which this server does not have"
_PUT_BACK = (
    "A key was created again just as its member was removed, so the member was put back. "
    "It is still counted as deleted."
)
_SMALL_BYTES = 512
_MEMBER_BYTES = 128  # of memory, besides its text


@dataclass
class MemberWork:
    """What one worker's actions share."""

    container: Container  # with its expiry time as last read
    has_field_ttls: bool
    runs_on: Node | None = None  # the container's node, if the worker's may be another
    template: KeyTemplate | None = None  # if the actions get the keys of dangling members
    backup: BackupWriter | None = None

    def members(self, keys: list[bytes]) -> list[bytes]:
        return (self.template or WHOLE_KEYS).ids_of(keys)

    def is_across_slots(self, key: bytes) -> bool:
        return bool(self.runs_on) and slot_of(key) != slot_of(self.container.key)

    def call(self, name: str, absent: list[bytes], *arguments: bytes | int) -> Command:
        start: Command = (len(absent) + 1, self.container.key, *absent, self.container.type)
        source = script("clock", "member_types", name)
        return (b"EVAL", source, *start, int(self.has_field_ttls), *arguments)

    def as_read(self, keys: list[bytes]) -> list[bytes | int]:
        """Each member, with its value and its expiry time."""
        pairs = zip(self.members(keys), all_held(keys), strict=True)
        return [each for member, key in pairs for each in (member, key.payload, key.expires_at_ms)]

    def cancel_records(self, keys: list[bytes]) -> None:
        """Else `restore` would bring back a member that the application removed."""
        if self.backup:
            pairs = zip(self.members(keys), all_held(keys), strict=True)
            with suppress(FailedError):  # the next sync reports it
                self.backup.add([(bytes(member), b"", 0, key.record_id) for member, key in pairs])


def member_work(
    topology: Topology,
    node: Node,
    container: Container | None,
    template: KeyTemplate | None = None,
    backup: BackupWriter | None = None,
) -> MemberWork:
    """It reaches the one key whose members change, from any shard."""
    # An empty backup has no container, and gives the actions no member.
    container, holder = container or Container(b"", b"set"), None
    slot = slot_of(container.key)
    if node.myself and (template or not node.myself.slots >> slot & 1):
        holder = topology.inspect_owner(f"{node.id} members", slot, node)
    link = (holder or node).link
    stop_touching(link)
    has_ttls = container.type == b"hash" and has_field_ttls(link)
    return MemberWork(container, has_ttls, holder, template, backup)


def removing_members(
    work: MemberWork, max_latency_s: float, note: Callable[[str], None]
) -> list[Action]:
    is_across_slots = work.template is not None and work.runs_on is not None
    if not (work.backup or is_across_slots):
        return [_Remove(work, compares=False)]
    reading, removing = _Read(work, max_latency_s), _Remove(work, compares=True)
    saving = [_Save(work)] if work.backup else []
    if not is_across_slots:
        return [reading, *saving, removing]
    put_back = PutMembers(work, replace=False)
    put_back.is_follow_up = True
    return [reading, FindDangling(), *saving, removing, _FindRecreated(work, note), put_back]


class FindDangling(Action):
    """Passes on the keys that do not exist."""

    needs_primary = True  # a new key may not have reached a replica

    def __init__(self, verdicts: Verdicts | None = None) -> None:
        self._verdicts = verdicts

    def commands(self, keys: list[bytes]) -> list[Command]:
        return [(b"EXISTS", key) for key in keys]

    def settle(self, keys: list[bytes], replies: list[Reply]) -> Outcome:
        absent = [key for key, count in zip(keys, replies, strict=True) if count == 0]
        if self._verdicts is not None:
            self._verdicts |= dict.fromkeys(keys, RULED_OUT) | dict.fromkeys(absent, PASSED)
        return Outcome(onward=absent, ruled_out=len(keys) - len(absent))


class _OnContainer(Action):
    """A member carries its value or score as its payload."""

    goes_by_slot = False
    bytes_per_unit = BYTES_PER_UNIT

    def __init__(self, work: MemberWork) -> None:
        self._work = work
        self.runs_on = work.runs_on


class _Read(_OnContainer):
    """Short values are read at once. Others come again with their size, so room is made."""

    needs_primary = True

    def __init__(self, work: MemberWork, max_latency_s: float) -> None:
        super().__init__(work)
        self._longest = int(max_latency_s / (2 * COPY_S_PER_BYTE))  # a removal takes two copies
        self._reads_mark = work.container.type == b"zset" and work.template is not None

    def commands(self, keys: list[bytes]) -> list[Command]:
        room = b"".join([b"1" if key.size else b"0" for key in all_held(keys)])
        settings = (self._longest, _SMALL_BYTES, room)
        members = [*self._work.members(keys), *([APP_MARK] if self._reads_mark else [])]
        return [self._work.call("members_read", [], *settings, *members)]

    def settle(self, keys: list[bytes], replies: list[Reply]) -> Outcome:
        work, outcome = self._work, Outcome(skipped=Counter(), failed=Counter())
        key_expires_at_ms, values, times = replies[0] if replies else (-1, [], [])
        mark: bytes | None = None
        if self._reads_mark and replies:
            (*values, mark), times = values, times[:-1]
        for key, value, expires_at_ms in zip(all_held(keys), values, times, strict=True):
            if value is None:
                outcome.gone += 1
            elif isinstance(value, int):
                self._too_long(key, value, outcome)
            elif is_announced(value, mark) and work.is_across_slots(key):
                outcome.skipped[ANNOUNCED] += 1
            else:
                key.payload, key.expires_at_ms = value, expires_at_ms
                outcome.onward.append(key)
        if outcome.onward:
            work.container = work.container._replace(expires_at_ms=key_expires_at_ms)
        return outcome

    def _too_long(self, key: Held, length: int, outcome: Outcome) -> None:
        if length <= self._longest:
            key.size = length
            outcome.again.append(key)
        else:
            setting = latency_setting(2 * length * COPY_S_PER_BYTE)
            outcome.failed[f"too big to back up; {opt.MAX_LATENCY} {setting} would take them"] += 1


class _Save(_OnContainer):
    sends = False

    def commands(self, keys: list[bytes]) -> list[Command]:
        return []

    def settle(self, keys: list[bytes], replies: list[Reply]) -> Outcome:
        work, start, records = self._work, self._work.container.payload_start, []
        assert work.backup
        numbered = enumerate(all_held(keys), secrets.randbits(63))
        for member, (record_id, key) in zip(work.members(keys), numbered, strict=True):
            key.record_id = record_id
            records.append((member, start + key.payload, key.expires_at_ms, record_id))
        work.backup.add(records)
        return Outcome(onward=keys)


class _Remove(_OnContainer):
    writes = True

    def __init__(self, work: MemberWork, *, compares: bool) -> None:
        super().__init__(work)
        self._compares = compares
        self.sync = work.backup.sync if work.backup else None

    def _split(self, keys: list[bytes]) -> tuple[list[bytes], list[bytes]]:
        """The keys that the script can look for, and the others."""
        work = self._work
        if work.template is None:
            return [], keys
        far = dict.fromkeys(filter(work.is_across_slots, keys))
        return [key for key in keys if key not in far], list(far)

    def commands(self, keys: list[bytes]) -> list[Command]:
        work, (near, far) = self._work, self._split(keys)
        if self._compares:
            arguments = work.as_read(near + far)
        else:
            arguments = [each for member in work.members(near + far) for each in (member, b"", b"")]
        return [work.call("members_remove", near, *arguments)]

    def settle(self, keys: list[bytes], replies: list[Reply]) -> Outcome:
        (near, far), letters = self._split(keys), b"".join(replies).decode()
        changed, gone, ruled_out = map(letters.count, "cgf")
        outcome = Outcome(changed=changed, gone=gone, ruled_out=ruled_out, failed=Counter())
        untouched: list[bytes] = []
        for at, (key, letter) in enumerate(zip(all_held(near + far), letters, strict=True)):
            if letter != "c":
                untouched.append(key)
            elif at >= len(near):
                outcome.absent.append(key)
            if letter == "x":
                save_again(key, outcome)
        self.release(untouched)
        return outcome

    def release(self, keys: list[bytes]) -> None:
        self._work.cancel_records(keys)


class _FindRecreated(FindDangling):
    is_follow_up = True

    def __init__(self, work: MemberWork, note: Callable[[str], None]) -> None:
        self._work = work
        self._note = note

    def expects(self, error: ErrorReply) -> bool:
        return True  # the key may exist

    def settle(self, keys: list[bytes], replies: list[Reply]) -> Outcome:
        if 1 in replies:
            self._note(_PUT_BACK)
        doubts = sum(isinstance(reply, ErrorReply) for reply in replies)
        onward = [key for key, reply in zip(keys, replies, strict=True) if reply != 0]
        return Outcome(onward=onward, failed={UNCHECKED: doubts} if doubts else {})


class PutMembers(_OnContainer):
    """A dry run passes on the members that it would put back."""

    def __init__(self, work: MemberWork, *, replace: bool, dry_run: bool = False) -> None:
        super().__init__(work)
        self.writes = not dry_run
        self._settings = (int(replace), int(dry_run))

    def commands(self, keys: list[bytes]) -> list[Command]:
        work = self._work
        settings = (*self._settings, work.container.expires_at_ms)
        return [work.call("members_put", [], *settings, *work.as_read(keys))]

    def settle(self, keys: list[bytes], replies: list[Reply]) -> Outcome:
        letters = b"".join(replies).decode()
        self._work.cancel_records(keys)
        failed = {OTHER_TYPE: letters.count("t"), NO_FIELD_TTLS: letters.count("n")}
        outcome = Outcome(
            skipped={exists_again(): letters.count("s"), EXPIRED: letters.count("l")},
            failed={why: count for why, count in failed.items() if count},
        )
        if self.writes:
            outcome.changed = letters.count("c")
        else:
            outcome.onward = [key for key, each in zip(keys, letters, strict=True) if each == "c"]
        return outcome

    def growth_bytes(self, keys: list[bytes]) -> int:
        if self.is_follow_up or not self.writes:
            return 0  # a member that has just been removed must not wait for memory
        return sum(len(key) + key.size + _MEMBER_BYTES for key in all_held(keys))

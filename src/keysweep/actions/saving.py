"""Changing keys with a backup: save, make durable, then change only what is still as it was."""

import hashlib
import math
import secrets
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain

from keysweep.actions import Held, Outcome, Scripted, held, size_of
from keysweep.actions.expiring import TOO_LATE, UNCHANGED, TtlChange, TtlScript
from keysweep.actions.inspecting import Skip
from keysweep.client.link import Reply
from keysweep.client.scripts import script
from keysweep.errors import FailedError
from keysweep.keys.conditions import Conditions, Facts
from keysweep.keys.expiry import NO_EXPIRY
from keysweep.storage.backup_writer import BackupWriter

# DUMP and RESTORE of a hash table, for each byte of its MEMORY USAGE. Strings cost less.
DUMP_S_PER_BYTE = 10e-9
BYTES_PER_UNIT = 256
_SMALL_BYTES = 512
_LONGEST_PLAIN_PAYLOAD = 200  # as in lua/unlink_saved.lua
MAX_TRIES = 20
KEPT_CHANGING = f"they changed {MAX_TRIES} times between being saved and being reached"


@dataclass(frozen=True)
class SizeLimit:
    max_latency_s: float
    restorable_bytes: int  # the longest argument that the server takes

    @property
    def largest(self) -> int:
        return min(int(self.max_latency_s / DUMP_S_PER_BYTE), self.restorable_bytes)

    def refusal(self, size: int) -> str:
        if size > self.restorable_bytes:
            return "too big for RESTORE (proto-max-bulk-len), so they cannot be backed up"
        # With room to spare: the size may be an estimate from a few elements.
        needed_ms = 1.5 * size * DUMP_S_PER_BYTE * 1000
        power = 10 ** math.floor(math.log10(needed_ms))
        setting = min(step * power for step in (1, 2, 5, 10) if step * power >= needed_ms)
        return f"too big to back up; --max-latency {setting:g}ms would take them"

    def judge(self, key: bytes, facts: Facts) -> Skip | None:
        return (
            Skip(self.refusal(facts.size), is_failure=True) if facts.size > self.largest else None
        )


def _save(backup: BackupWriter, keys: list[Held]) -> list[bytes]:
    for record_id, key in enumerate(keys, secrets.randbits(63)):
        key.record_id = record_id
    backup.add([(key, key.payload, key.expires_at_ms, key.record_id) for key in keys])
    return list(keys)


class SaveValues(Scripted):
    """Small values are dumped at once. Others come again with their size, so room is made."""

    bytes_per_unit = BYTES_PER_UNIT

    def __init__(self, conditions: Conditions, limit: SizeLimit, backup: BackupWriter) -> None:
        source = script("conditions", "clock", "dump")
        super().__init__(source, conditions, limit.largest, _SMALL_BYTES)
        self._limit = limit
        self._backup = backup

    def arguments(self, keys: list[bytes]) -> list[bytes | int]:
        return [b"".join([b"1" if size_of(key) else b"0" for key in keys])]

    def settle(self, keys: list[bytes], replies: list[Reply]) -> Outcome:
        outcome, saved, limit = Outcome(failed=Counter()), [], self._limit
        for key, reply in zip(map(held, keys), chain.from_iterable(replies), strict=True):
            match reply:
                case bytes():
                    key.expires_at_ms, key.payload = NO_EXPIRY, reply
                case [int(), bytes()]:
                    key.expires_at_ms, key.payload = reply
                case int() if reply <= limit.largest and not key.size:
                    key.size = reply
                    outcome.again.append(key)
                    continue
                case int():
                    outcome.failed[limit.refusal(reply)] += 1
                    continue
                case _:
                    if reply == [b"g"]:
                        outcome.absent.append(key)
                    else:
                        outcome.ruled_out += 1
                    continue
            if len(key.payload) > limit.restorable_bytes:
                outcome.failed[limit.refusal(len(key.payload))] += 1
            else:
                saved.append(key)
        outcome.gone, outcome.onward = len(outcome.absent), _save(self._backup, saved)
        for key in saved:  # from here on, only what shows that the value is still the same
            if len(key.payload) > _LONGEST_PLAIN_PAYLOAD:
                key.payload = hashlib.sha1(key.payload, usedforsecurity=False).hexdigest().encode()
            if key.expires_at_ms != NO_EXPIRY:
                key.payload = b"@%d:%b" % (key.expires_at_ms, key.payload)
        return outcome


class SaveTtls(TtlScript):
    def __init__(self, conditions: Conditions, change: TtlChange, backup: BackupWriter) -> None:
        super().__init__("plan_expiry", conditions, change)
        self._backup = backup

    def settle(self, keys: list[bytes], replies: list[Reply]) -> Outcome:
        flat, saved = list(chain.from_iterable(replies)), []
        letters = b"".join(flat[::3]).decode()
        for key, letter, old, new in zip(
            map(held, keys), letters, flat[1::3], flat[2::3], strict=True
        ):
            if letter == "c":
                key.expires_at_ms, key.payload = old, b"%d" % new
                saved.append(key)
        outcome = self.change.outcome(letters)
        outcome.onward = _save(self._backup, saved)
        return outcome


class _IfAsSaved(Scripted):
    writes = True

    def __init__(
        self, source: bytes, conditions: Conditions, backup: BackupWriter, *settings: int
    ) -> None:
        super().__init__(source, conditions, *settings)
        self._backup = backup
        self.sync = backup.sync

    def settle(self, keys: list[bytes], replies: list[Reply]) -> Outcome:
        letters = b"".join(replies).decode()
        outcome = Outcome(changed=letters.count("c"), gone=letters.count("g"), failed=Counter())
        outcome.ruled_out = letters.count("f")
        outcome.skipped[UNCHANGED] = letters.count("s")
        outcome.failed[TOO_LATE] = letters.count("l")
        if outcome.changed == len(keys):
            outcome.absent = keys
            return outcome
        untouched: list[bytes] = []
        for key, letter in zip(map(held, keys), letters, strict=True):
            if letter in "cg":
                outcome.absent.append(key)
            if letter != "c":
                untouched.append(key)
            if letter == "x":
                key.tries += 1
                if key.tries < MAX_TRIES:
                    outcome.again.append(key)
                else:
                    outcome.failed[KEPT_CHANGING] += 1
        self.release(untouched)
        return outcome

    def release(self, keys: list[bytes]) -> None:
        """Else `restore` would bring back a key that the application removed, or an older value."""
        with suppress(FailedError):  # the next sync reports it, once this batch has been counted
            self._backup.add([(bytes(key), b"", 0, held(key).record_id) for key in keys])


class UnlinkSaved(_IfAsSaved):
    bytes_per_unit = BYTES_PER_UNIT

    def __init__(self, conditions: Conditions, limit: SizeLimit, backup: BackupWriter) -> None:
        source = script("conditions", "clock", "unlink_saved")
        super().__init__(source, conditions, backup, limit.largest)

    def arguments(self, keys: list[bytes]) -> list[bytes | int]:
        return [key.payload for key in map(held, keys)]


class SetSavedTtl(_IfAsSaved):
    def __init__(self, conditions: Conditions, change: TtlChange, backup: BackupWriter) -> None:
        source = script("conditions", "clock", "expiry", "swap_expiry")
        super().__init__(source, conditions, backup, 0)
        self._retiming = change

    def arguments(self, keys: list[bytes]) -> list[bytes | int]:
        return [each for n in map(held, keys) for each in (b"%d" % n.expires_at_ms, n.payload)]

    def growth_bytes(self, keys: list[bytes]) -> int:
        return self._retiming.growth_bytes(len(keys))

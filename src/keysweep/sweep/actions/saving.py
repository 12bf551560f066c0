"""Changing keys with a backup: save, make durable, then change only what is still as it was."""

import hashlib
import math
import secrets
from collections import Counter
from dataclasses import dataclass
from itertools import chain

from keysweep.journal.backup_format import Record
from keysweep.journal.backup_writer import BackupWriter
from keysweep.keys.conditions import Conditions, Facts
from keysweep.server.link import Reply
from keysweep.server.scripts import script
from keysweep.sweep.actions import Held, Outcome, Scripted, held
from keysweep.sweep.actions.looking import Spared
from keysweep.sweep.actions.retiming import TOO_LATE, Planning, Retiming

# DUMP and RESTORE of a hash table, for each byte of its MEMORY USAGE. Strings cost less.
DUMP_S_PER_BYTE = 10e-9
BYTES_PER_UNIT = 256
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
        return f"too big to back up unnoticed; --max-latency {setting:g}ms would take them"

    def judge(self, name: bytes, facts: Facts) -> Spared | None:
        return (
            Spared(self.refusal(facts.size), is_failure=True) if facts.size > self.largest else None
        )


def _threes(replies: list[Reply]) -> list[tuple[str, int, Reply]]:
    flat = list(chain.from_iterable(replies))
    return list(zip(b"".join(flat[::3]).decode(), flat[1::3], flat[2::3], strict=True))


def _save(backup: BackupWriter, saved: list[tuple[bytes, int, bytes]]) -> list[Held]:
    names, first_ticket = [], secrets.randbits(63)
    for ticket, (name, deadline_ms, payload) in enumerate(saved, first_ticket):
        name = held(name)
        name.deadline_ms, name.payload, name.ticket = deadline_ms, payload, ticket
        names.append(name)
    backup.add([Record(name, name.payload, name.deadline_ms, name.ticket) for name in names])
    return names


class SaveValues(Scripted):
    needs_primary = True
    bytes_per_unit = BYTES_PER_UNIT

    def __init__(self, conditions: Conditions, limit: SizeLimit, backup: BackupWriter) -> None:
        super().__init__(script("conditions", "clock", "dump"), conditions, limit.largest)
        self._limit = limit
        self._backup = backup

    def settle(self, names: list[bytes], replies: list[Reply]) -> Outcome:
        outcome, saved = Outcome(failed=Counter()), []
        for name, (letter, deadline_ms, payload) in zip(names, _threes(replies), strict=True):
            if letter == "c" and len(payload) <= self._limit.restorable_bytes:
                saved.append((name, deadline_ms, payload))
            elif letter in "bc":
                outcome.failed[self._limit.refusal(payload if letter == "b" else len(payload))] += 1
            outcome.gone += letter == "g"
        for name in _save(self._backup, saved):
            name.payload = hashlib.sha1(name.payload, usedforsecurity=False).hexdigest().encode()
            outcome.onward.append(name)
        return outcome


class SaveDeadlines(Planning):
    needs_primary = True

    def __init__(self, conditions: Conditions, retiming: Retiming, backup: BackupWriter) -> None:
        super().__init__("plan_deadlines", conditions, retiming)
        self._backup = backup

    def settle(self, names: list[bytes], replies: list[Reply]) -> Outcome:
        plans = _threes(replies)
        outcome = self.retiming.outcome("".join([letter for letter, _, _ in plans]))
        pairs = zip(names, plans, strict=True)
        saved = [(name, old, b"%d" % new) for name, (letter, old, new) in pairs if letter == "c"]
        outcome.onward += _save(self._backup, saved)
        return outcome


class _IfAsSaved(Scripted):
    writes = True

    def __init__(
        self, source: bytes, conditions: Conditions, backup: BackupWriter, *settings: int
    ) -> None:
        super().__init__(source, conditions, *settings)
        self._backup = backup
        self.gate = backup.sync

    def settle(self, names: list[bytes], replies: list[Reply]) -> Outcome:
        letters = b"".join(replies).decode()
        outcome = Outcome(changed=letters.count("c"), gone=letters.count("g"), failed=Counter())
        outcome.skipped["already has that deadline"] = letters.count("s")
        outcome.failed[TOO_LATE] = letters.count("l")
        withdrawn = []
        for name, letter in zip(map(held, names), letters, strict=True):
            if letter in "cg":
                outcome.onward.append(name)
            if letter != "c":
                # Else `restore` would bring back a key that the application itself removed.
                withdrawn.append(Record(name, b"", 0, name.ticket))
            if letter == "x":
                name.tries += 1
                if name.tries < MAX_TRIES:
                    outcome.again.append(name)
                else:
                    outcome.failed[KEPT_CHANGING] += 1
        self._backup.add(withdrawn)
        return outcome


class UnlinkSaved(_IfAsSaved):
    bytes_per_unit = BYTES_PER_UNIT

    def __init__(self, conditions: Conditions, limit: SizeLimit, backup: BackupWriter) -> None:
        source = script("conditions", "clock", "unlink_saved")
        super().__init__(source, conditions, backup, limit.largest)

    def arguments(self, names: list[bytes]) -> list[bytes | int]:
        return [each for name in map(held, names) for each in (name.deadline_ms, name.payload)]


class RetimeSaved(_IfAsSaved):
    def __init__(self, conditions: Conditions, retiming: Retiming, backup: BackupWriter) -> None:
        source = script("conditions", "clock", "deadlines", "swap_deadlines")
        super().__init__(source, conditions, backup)
        self._retiming = retiming

    def arguments(self, names: list[bytes]) -> list[bytes | int]:
        return [each for n in map(held, names) for each in (b",%d," % n.deadline_ms, n.payload)]

    def growth_bytes(self, names: list[bytes]) -> int:
        return self._retiming.growth_bytes(len(names))

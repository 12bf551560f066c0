"""Giving keys other names. RENAMENX keeps a value and its TTL, and never overwrites."""

from collections.abc import Callable
from itertools import chain

from keysweep.actions import Action, Local, Outcome, Scripted, all_held
from keysweep.actions.inspecting import Skip
from keysweep.actions.saving import cancel_saved, save
from keysweep.client.link import Command, ErrorReply, Reply
from keysweep.client.scripts import script
from keysweep.keys.conditions import Conditions
from keysweep.keys.policy import Protection
from keysweep.storage.backup_format import STRING_MARK
from keysweep.storage.backup_writer import BackupWriter

TAKEN = "the other name is taken"
PROTECTED_NAME = Skip("the policy protects the other name")
EMPTY_NAME = Skip("the new name would be empty", is_failure=True)
_ROUNDING_BYTES = 16  # a longer name may need the allocator's next size

# For each key, the name that it has and the one that it is to get.
Moves = Callable[[list[bytes]], list[tuple[bytes, bytes]]]


class JudgeNames(Local):
    def __init__(self, judge: Callable[[bytes], Skip | None]) -> None:
        self._judge = judge

    def settle(self, keys: list[bytes], replies: list[Reply]) -> Outcome:
        outcome = Outcome()
        for key in keys:
            if skip := self._judge(key):
                skip.count_in(outcome)
            else:
                outcome.onward.append(key)
        return outcome


class WouldRename(Action):
    """Passes on the keys whose new name is free. Only those go into a backup: after a crash, its
    restore could otherwise take the key that was in the way.
    """

    commands_per_key = 2
    needs_primary = True

    def __init__(self, moves: Moves, backup: BackupWriter | None = None) -> None:
        self._moves = moves
        self._backup = backup

    def commands(self, keys: list[bytes]) -> list[Command]:
        return [(b"PTTL", name) for name in chain.from_iterable(self._moves(keys))]

    def settle(self, keys: list[bytes], replies: list[Reply]) -> Outcome:
        ttls = zip(keys, replies[::2], replies[1::2], strict=True)
        free, gone = [key for key, old, new in ttls if new == -2 != old], replies[::2].count(-2)
        if self._backup:
            names = [STRING_MARK + new for _, new in self._moves(free)]
            free = save(self._backup, all_held(free), names)
        return Outcome(gone=gone, failed={TAKEN: len(keys) - len(free) - gone}, onward=free)


class RenameKeys(Action):
    writes = True
    commands_per_key = 1

    def __init__(self, moves: Moves, backup: BackupWriter | None = None) -> None:
        self._moves = moves
        self._backup = backup
        self.sync = backup.sync if backup else None

    def commands(self, keys: list[bytes]) -> list[Command]:
        return [(b"RENAMENX", old, new) for old, new in self._moves(keys)]

    def expects(self, error: ErrorReply) -> bool:
        return "no such key" in str(error)

    def settle(self, keys: list[bytes], replies: list[Reply]) -> Outcome:
        if replies.count(1) == len(keys):
            return Outcome(changed=len(keys))
        return self._outcome(keys, "".join({1: "c", 0: "t"}.get(n, "g") for n in replies))

    def _outcome(self, keys: list[bytes], letters: str) -> Outcome:
        self.release([key for key, letter in zip(keys, letters, strict=True) if letter != "c"])
        return Outcome.of_letters(letters, skipped={}, failed={"t": TAKEN})

    def release(self, keys: list[bytes]) -> None:
        if self._backup:
            cancel_saved(self._backup, keys)

    def growth_bytes(self, keys: list[bytes]) -> int:
        longer = sum(len(new) - len(old) for old, new in self._moves(keys[:1]))
        return len(keys) * (longer + _ROUNDING_BYTES) if longer > 0 else 0


class RenameIf(Scripted, RenameKeys):
    commands_per_key = 0

    def __init__(self, conditions: Conditions, moves: Moves, backup: BackupWriter | None) -> None:
        Scripted.__init__(self, script("rename"), conditions)
        RenameKeys.__init__(self, moves, backup)

    def commands(self, keys: list[bytes]) -> list[Command]:
        return super().commands(keys + [new for _, new in self._moves(keys)])

    def expects(self, error: ErrorReply) -> bool:
        return False

    def settle(self, keys: list[bytes], replies: list[Reply]) -> Outcome:
        return self._outcome(keys, b"".join(replies).decode())


def renaming_back(protection: Protection, last: type[WouldRename | RenameKeys]) -> list[Action]:
    """For the keys of a backup, which carry the names that they were given."""

    def moves(keys: list[bytes]) -> list[tuple[bytes, bytes]]:
        return [(key.payload[1:], bytes(key)) for key in all_held(keys)]

    def judge(key: bytes) -> Skip | None:
        return PROTECTED_NAME if protection.covers(moves([key])[0][0]) else None

    return [JudgeNames(judge), last(moves)]

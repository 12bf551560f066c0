"""Actions that remove things."""

from keysweep.actions import Action, Outcome, Scripted
from keysweep.client.link import Command, Reply
from keysweep.client.scripts import script
from keysweep.keys.conditions import Conditions


class Unlink(Action):
    writes = True

    def commands(self, names: list[bytes]) -> list[Command]:
        return [(b"UNLINK", *names)]

    def settle(self, names: list[bytes], replies: list[Reply]) -> Outcome:
        changed = sum(replies)
        return Outcome(changed=changed, gone=len(names) - changed, absent=names)


class UnlinkIf(Scripted):
    writes = True

    def __init__(self, conditions: Conditions) -> None:
        super().__init__(script("conditions", "unlink"), conditions)

    def settle(self, names: list[bytes], replies: list[Reply]) -> Outcome:
        letters = b"".join(replies).decode()
        absent = [name for name, letter in zip(names, letters, strict=True) if letter in "cg"]
        changed, gone, ruled_out = map(letters.count, "cgf")
        return Outcome(changed=changed, gone=gone, ruled_out=ruled_out, absent=absent)


class RemoveMembers(Unlink):
    def __init__(self, command: bytes, key: bytes) -> None:
        self._start = (command, key)

    def commands(self, names: list[bytes]) -> list[Command]:
        return [(*self._start, *names)]


class Flush(Action):
    """Takes one name, which stands for all the keys of a node."""

    names_are_keys = False

    def __init__(self, *, for_real: bool) -> None:
        self.writes = for_real

    def commands(self, names: list[bytes]) -> list[Command]:
        return [(b"DBSIZE",), *[(b"FLUSHDB", b"ASYNC")] * self.writes]

    def settle(self, names: list[bytes], replies: list[Reply]) -> Outcome:
        keys = replies[0] if replies else 0
        return Outcome(changed=keys) if self.writes else Outcome(listed=keys)

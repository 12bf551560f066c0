"""Actions that remove things."""

from keysweep.actions import Action, Outcome, Scripted
from keysweep.client.link import Command, ErrorReply, Reply, pack_unordered
from keysweep.client.scripts import script
from keysweep.errors import FailedError
from keysweep.keys.conditions import LEFT_INDEX, Conditions
from keysweep.spec.spelling import delete_all


def without_flushdb() -> str:
    return f"{delete_all()} empties the database without it"


class Unlink(Action):
    writes = True

    def commands(self, keys: list[bytes]) -> list[Command]:
        return [(b"UNLINK", *keys)]

    def packed(self, keys: list[bytes]) -> bytes | None:
        return pack_unordered(b"UNLINK", keys)

    def settle(self, keys: list[bytes], replies: list[Reply]) -> Outcome:
        changed = sum(replies)
        return Outcome(changed=changed, gone=len(keys) - changed, absent=keys)


class UnlinkIf(Scripted):
    writes = True

    def __init__(self, conditions: Conditions, *removal: bytes) -> None:
        """With a `removal`, ZREM or SREM, each key's member leaves the index in the same step."""
        super().__init__(script("unlink"), conditions, *removal)
        self.unindexes = bool(removal)

    def settle(self, keys: list[bytes], replies: list[Reply]) -> Outcome:
        letters = b"".join(replies).decode()
        absent = [key for key, letter in zip(keys, letters, strict=True) if letter in "cg"]
        changed, gone, ruled_out = map(letters.count, "cgf")
        skipped = {LEFT_INDEX: letters.count("i")}
        return Outcome(changed, gone, skipped=skipped, ruled_out=ruled_out, absent=absent)


class RemoveMembers(Unlink):
    def __init__(self, command: bytes, container: bytes) -> None:
        self._start = (command, container)

    def commands(self, keys: list[bytes]) -> list[Command]:
        return [(*self._start, *keys)]

    def packed(self, keys: list[bytes]) -> None:
        return None


class CountDatabase(Action):
    """Takes one item, which stands for all the keys of a node."""

    goes_by_slot = False

    def commands(self, keys: list[bytes]) -> list[Command]:
        return [(b"DBSIZE",)]

    def settle(self, keys: list[bytes], replies: list[Reply]) -> Outcome:
        return Outcome(listed=sum(replies))


class FlushDatabase(CountDatabase):
    writes = True

    def commands(self, keys: list[bytes]) -> list[Command]:
        return [(b"DBSIZE",), (b"FLUSHDB", b"ASYNC")]

    def expects(self, error: ErrorReply) -> bool:
        return "flushdb" in str(error).lower()

    def settle(self, keys: list[bytes], replies: list[Reply]) -> Outcome:
        if replies and isinstance(replies[1], ErrorReply):
            raise FailedError(f"the server refuses FLUSHDB: {replies[1]}. {without_flushdb()}")
        return Outcome(changed=replies[0] if replies else 0)

"""A key of an index changes only while the index lists it.

Where one script can reach both, lua/conditions.lua checks that. Elsewhere the index is asked just
before each batch of changes, and after the wait for its backup. A key can still leave the index in
that last round trip. So its digest is taken first, and if it is written before its change, it
starts again.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, compress, groupby

from keysweep.actions import Action, Held, Outcome, Scripted, all_held
from keysweep.actions.saving import BYTES_PER_UNIT, DUMP_S_PER_BYTE, MAX_TRIES, read_again
from keysweep.client.link import Command, ErrorReply, Reply, UnavailableError
from keysweep.client.node import Node
from keysweep.client.probes import may_run, stop_touching
from keysweep.client.scripts import script
from keysweep.client.topology import Topology
from keysweep.errors import FailedError, RefusedError
from keysweep.keys.conditions import LEFT_INDEX, Conditions, Listing
from keysweep.keys.slots import slot_of
from keysweep.spec import options as opt
from keysweep.spec.spelling import call
from keysweep.storage.key_sets import SeenKeys

IsListed = Callable[[bytes], bool]
# The actions of a change. A big value goes its own way, and must ask for itself.
Changing = Callable[[Conditions, IsListed], list[Action]]


def no_need_to_ask(key: bytes) -> bool:
    return True


@dataclass
class Membership:
    """That of one command, in one database."""

    index: Listing
    topology: Topology
    some_keys: list[bytes]
    # Members that this run has taken out. A restart can bring back their keys, which must go.
    removed: SeenKeys
    slots: set[int]  # those of all the keys, if that is known
    max_latency_s: float
    compares: bool  # whether a change that cannot reach the index is given each key's digest

    def admit(self, node: Node) -> None:
        if not may_run(node.link, self.index.lookup, b"member"):
            name = self.index.lookup.decode()
            raise RefusedError(
                f"{opt.INDEX} needs {name}, to see that a key is still listed when it changes, and "
                f"{node.address} denies it; allow it (+{name.lower()})"
            )
        if not (self.compares and self._crosses_slots(node)):
            return
        if not (may_run(node.link, b"DUMP") and may_run(node.link, b"MEMORY USAGE")):
            raise RefusedError(
                f"across slots, {opt.INDEX} needs DUMP and MEMORY USAGE, to see that a key has not "
                f"been written since the index was read, and {node.address} denies or lacks them; "
                f"allow them (+dump +memory|usage), or {_by_list()}"
            )

    def guarded(self, node: Node, conditions: Conditions, change: Changing) -> list[Action]:
        if self._is_within_reach(node):
            return change(replace(conditions, listed_in=self.index), no_need_to_ask)
        conditions_of_change = replace(conditions, is_compared=self.compares)
        actions = change(conditions_of_change, partial(self._is_listed, node))
        at = next(at for at, action in enumerate(actions) if action.writes)
        if self.compares:
            actions[at] = _IfUnwritten(self, actions[at])
        actions.insert(at, _StillListed(self, self._holder(node, "members"), actions[at]))
        return [_TakeDigests(self, conditions), *actions] if self.compares else actions

    def by_id(self, keys: list[bytes]) -> list[list[Held]]:
        """Neighbours that belong to one member."""
        rows = zip(self.index.naming.ids_of(keys), all_held(keys), strict=True)
        return [[key for _, key in own] for _, own in groupby(rows, lambda row: row[0])]

    def _crosses_slots(self, node: Node) -> bool:
        return bool(node.myself) and self.slots != {slot_of(self.index.key)}

    def _is_within_reach(self, node: Node) -> bool:
        """Not across slots or in a migration, nor for a user who may only read the index."""
        index, keys, slot = self.index.key, self.some_keys, slot_of(self.index.key)
        if self._crosses_slots(node) or (node.myself and node.open_slots >> slot & 1):
            return False
        alone, together = node.link.ask(
            (b"EVAL", b"return 1", 1, index), (b"EVAL", b"return 1", len(keys) + 1, index, *keys)
        )
        is_denied = isinstance(alone, ErrorReply) and alone.denies_key
        return not (
            is_denied or (isinstance(together, ErrorReply) and together.code == "CROSSSLOT")
        )

    def _holder(self, node: Node, purpose: str) -> Node:
        name = f"{node.id} index {purpose}"
        holder = self.topology.inspect_owner(name, slot_of(self.index.key), node)
        stop_touching(holder.link)
        return holder

    def _is_listed(self, node: Node, key: bytes) -> bool:
        """On a connection of its own, since the others may have replies due."""
        holder = self._holder(node, "big values")
        (reply,) = holder.link.ask(self.lookup([key]))
        if isinstance(reply, ErrorReply):
            kind = UnavailableError if reply.is_temporary or reply.is_redirect else FailedError
            raise kind(f"{holder.address} does not show the members of the index: {reply}")
        return not self.missing([key], reply)

    def lookup(self, keys: list[bytes]) -> Command:
        return (self.index.lookup, self.index.key, *self.index.naming.ids_of(keys))

    def missing(self, keys: list[bytes], answers: list[Reply]) -> set[bytes]:
        left = [key for key, each in zip(keys, answers, strict=True) if not self.index.has(each)]
        if not left:
            return set()
        self.removed.expect_repeats()
        return set(left) - self.removed.repeats(left)


def _by_list() -> str:
    return f"list the keys with {call('scan')}, and give that list to {opt.KEYS_FROM}"


class WithinScores(Action):
    """Takes members of the index, and passes on those whose scores select them."""

    goes_by_slot = False

    def __init__(self, index: Listing) -> None:
        self._index = index

    def commands(self, keys: list[bytes]) -> list[Command]:
        return [(self._index.lookup, self._index.key, *keys)]

    def settle(self, keys: list[bytes], replies: list[Reply]) -> Outcome:
        return Outcome(onward=list(compress(keys, map(self._index.has, chain(*replies)))))


class _TakeDigests(Scripted):
    """A value that needs more room comes again with its size, so that its batch is smaller."""

    bytes_per_unit = BYTES_PER_UNIT
    needs_primary = is_perishable = True

    def __init__(self, membership: Membership, conditions: Conditions) -> None:
        super().__init__(script("digest"), conditions)
        self._by_id = membership.by_id
        self._largest = int(membership.max_latency_s / DUMP_S_PER_BYTE)

    def arguments(self, keys: list[bytes]) -> list[bytes | int]:
        return [key.room for key in all_held(keys)]

    def settle(self, keys: list[bytes], replies: list[Reply]) -> Outcome:
        answers, outcome = chain.from_iterable(replies), Outcome()
        for of_id in self._by_id(keys):
            queue = outcome.onward
            for key in of_id:
                key.digest, size = next(answers), next(answers)
                if key.room < size <= self._largest:
                    key.size, key.room, queue = size, min(2 * size, self._largest), outcome.again
            queue += of_id
        return outcome


class _IfUnwritten(Action):
    """A change whose script answers with a letter for each key, and x if its digest differs."""

    writes = True
    bytes_per_unit = BYTES_PER_UNIT

    def __init__(self, membership: Membership, change: Action) -> None:
        assert isinstance(change, Scripted)
        self._by_id, self._change = membership.by_id, change
        self.sync, change.digests = change.sync, self._digests
        self._giving_up = (
            f"they were written during each of {MAX_TRIES} checks that the index still lists them; "
            f"to change them all the same, {_by_list()}"
        )

    def _digests(self, keys: list[bytes]) -> bytes:
        ids = self._by_id(keys)
        return b"= " + b",".join(
            [b" ".join([b"%d %b" % (key.room, key.digest) for key in of_id]) for of_id in ids]
        )

    def commands(self, keys: list[bytes]) -> list[Command]:
        return self._change.commands(keys)

    def settle(self, keys: list[bytes], replies: list[Reply]) -> Outcome:
        letters = b"".join(replies)
        are_written = [letter == ord("x") for letter in letters]
        unwritten = [key for key, is_so in zip(keys, are_written, strict=True) if not is_so]
        outcome = self._change.settle(unwritten, [letters.replace(b"x", b"")])
        if written := list(compress(keys, are_written)):
            self.release(written)
        for key in all_held(written):
            read_again(key, outcome, self._giving_up)
        return outcome

    def release(self, keys: list[bytes]) -> None:
        self._change.release(keys)

    def growth_bytes(self, keys: list[bytes]) -> int:
        return self._change.growth_bytes(keys)


class _StillListed(Action):
    goes_by_slot = False
    is_perishable = True

    def __init__(self, membership: Membership, holder: Node, change: Action) -> None:
        self._membership = membership
        self._change = change
        self.runs_on = holder
        self.sync, change.sync = change.sync, None

    def commands(self, keys: list[bytes]) -> list[Command]:
        return [self._membership.lookup(keys)]

    def settle(self, keys: list[bytes], replies: list[Reply]) -> Outcome:
        missing = self._membership.missing(keys, replies[0] if replies else [])
        if not missing:
            return Outcome(onward=keys)
        self.release([key for key in keys if key in missing])
        onward = [key for key in keys if key not in missing]
        return Outcome(skipped={LEFT_INDEX: len(missing)}, onward=onward)

    def release(self, keys: list[bytes]) -> None:
        self._change.release(keys)
